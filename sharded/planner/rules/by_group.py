"""Rules for reducing groups: into a table that each device keeps, or a stretch of whole groups at a time."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.graph import primitives as p
from sharded.planner.cost.kernels import blockwise_work
from sharded.planner.fusion.analysis import inherited_locality
from sharded.planner.fusion.iteration_space import blockwise_space, in_place
from sharded.planner.rules.arithmetic import BLOCKWISE
from sharded.planner.rules.common import box_bytes
from sharded.planner.values import Locality, Space
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap, irregular
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.needs import GroupNeeds, Step, longest_stretch

_CODES, _DATA = 1, 2
"""Their places among the inputs."""


def _maps(value: Any) -> list[IndexMap]:
    maps, op = list(BLOCKWISE.maps(value)), value.op
    if op.stretches is None:
        return maps
    stretch = irregular((0,), zlib.crc32(op.stretches), along=0)
    return [IndexMap([stretch if x == p.MEMBER else index for x, index in zip(*own)]) for own in zip(op.inputs, maps)]


def _locate(value: Any) -> Locality:
    """A grain holds the groups of about one of the data's."""
    locality = inherited_locality(value)
    if value.op.stretches is None or locality.grain is None:
        return locality
    data, axis = value.inputs[_DATA], value.op.inputs[_DATA].index(p.MEMBER)
    groups = value.shape[0] * (data.grain[axis] if data.grain else 1) // data.shape[axis]
    return locality._replace(grain=(max(1, groups), *locality.grain[1:]))


def _must_store(value: Any) -> bool:
    """A loop over a small result would not divide the reading of the data among the devices."""
    return value.shard_bytes <= value.limits.block_bytes or BLOCKWISE.must_store(value)


def _spaces(value: Any) -> list[Space]:
    op = value.op
    if op.stretches is not None:
        whole = frozenset(axis for axis, label in enumerate(op.output) if label in op.whole)
        layout = value.layout if any(value.layout.grid[axis] > 1 for axis in whole) else in_place(value)
        return [Space.over(layout, value, whole=whole)]
    space, labels = blockwise_space(value, op), op.inputs[_DATA]
    if op.reduced:  # as a reduction does, it goes where the data is
        axes = [labels.index(label) if label in labels else None for label in (*op.output, *op.reduced)]
        space = replace(space, layout=in_place(value.inputs[_DATA]).select_axes(axes, space.layout.shape))
    return [space]


def _tile_bytes(op: Any, extents: dict[p.Label, int]) -> int:
    lengths = dict(op.lengths) | extents
    return op.kernel.scratch_bytes(*(tuple(lengths.get(x, 1) for x in op.inputs[own]) for own in (_CODES, _DATA)))


def _scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    op = step.op
    extent = tuple(n if label in op.whole else own for label, own, n in zip(op.output, extent, step.shape))
    extents = dict(zip(op.output, extent)) | {p.MEMBER: longest_stretch(op.stretches, extent[0]) if op.stretches else 0}
    return box_bytes(step, extent), math.prod(extent) * op.kernel.result_bytes + _tile_bytes(op, extents)


def _sink_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    """Beside the table: the tiles of a block, or at last the results."""
    if not (op := value.op).reduced:
        return BLOCKWISE.sink_bytes(value, extent, operand_bytes, only_copies)
    extents = dict(zip(op.output, extent))
    rows = operand_bytes // (math.prod(extent[1:]) * value.inputs[_DATA].dtype.itemsize)
    extents |= dict.fromkeys(op.reduced, 1) | {op.reduced[0]: max(1, rows)}
    return 0, max(_tile_bytes(op, extents), math.prod(extent) * (value.dtype.itemsize + 1))


def _work(step: Any, steps: Sequence[Step], extent: Shape, walk: Any, limits: Limits) -> Work:
    inputs = [own for _, own, _ in step.needs.extents(step, steps, extent)]
    return blockwise_work(step.op, inputs, math.prod(extent), limits.tuning)._replace(
        memory_bytes=box_bytes(step, extent)
    )


BY_GROUP = replace(
    BLOCKWISE,
    maps=_maps,
    locate=_locate,
    must_store=_must_store,
    spaces=_spaces,
    sink_bytes=_sink_bytes,
    needs=GroupNeeds(),
    scratch=_scratch,
    work=_work,
)
