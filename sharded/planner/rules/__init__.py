"""The table of primitives: one record of `Rules` for each. Importing this fills it."""

from dataclasses import replace

from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.planner.rules import (
    arithmetic,
    by_group,
    common,
    control,
    dynamic,
    gather,
    look_up,
    movement,
    routed_gather,
    scan,
    shuffles,
    sort,
    sources,
)
from sharded.planner.values import RULES, PartialReduce, Parts
from sharded.stages.loop import Argument, Fused, Read, Write

RULES.update(
    {
        Read: sources.READ,
        Argument: sources.ARGUMENT,
        Write: sources.WRITE,
        Fused: arithmetic.FUSED,
        p.Iota: sources.IOTA,
        p.File: sources.FILE,
        p.Callback: sources.CALLBACK,
        p.Elementwise: arithmetic.ELEMENTWISE,
        p.Reduce: arithmetic.REDUCE,
        PartialReduce: arithmetic.PARTIAL_REDUCE,
        Parts: arithmetic.PARTS,
        p.Blockwise: arithmetic.BLOCKWISE,
        p.ByGroup: by_group.BY_GROUP,
        p.View: movement.VIEW,
        p.Assemble: movement.ASSEMBLE,
        p.DynamicSlice: dynamic.DYNAMIC_SLICE,
        p.DynamicUpdate: dynamic.DYNAMIC_UPDATE,
        p.Reshape: movement.RESHAPE,
        p.Gather: gather.GATHER,
        p.Pin: movement.PIN,
        p.Result: movement.RESULT,
        p.Scan: scan.SCAN,
        p.RoutedGather: routed_gather.ROUTED_GATHER,
        p.Select: shuffles.SELECT,
        p.Scatter: shuffles.SCATTER,
        p.Sort: sort.SORT,
        p.Ranked: sort.RANKED,
        p.LookUp: look_up.LOOK_UP,
        Repeat: control.CONTROL,
        Branch: control.CONTROL,
        p.After: common.STEP,  # its value is a view
        # These never become values: a rewrite spells out the first, and a snapshot takes out the others.
        p.Composite: common.COMPOSITE,
        p.Known: common.STEP,
        p.Mark: common.STEP,
        p.Placeholder: replace(common.STEP, fills=common.always(False)),
    }
)
