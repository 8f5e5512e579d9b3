"""Rules for reducing groups: into a table that each device keeps, or a stretch of whole groups at a time."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.graph import primitives as p
from sharded.kernels.monoids import without_axes
from sharded.planner.cost.kernels import blockwise_work
from sharded.planner.fusion.analysis import inherited_locality
from sharded.planner.fusion.iteration_space import blockwise_space, in_place
from sharded.planner.rules.arithmetic import BLOCKWISE
from sharded.planner.rules.common import box_bytes
from sharded.planner.values import Locality, Space
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap, irregular
from sharded.sharding.layout import Layout, even_cuts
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
    """Codes are small beside the data, and so may move. A grain holds the groups of about one of the data's."""
    data, locality = value.inputs[_DATA], inherited_locality(value)
    locality = locality._replace(on_devices=data.on_devices or data.stored)
    if value.op.stretches is None or locality.grain is None:
        return locality
    axis = value.op.inputs[_DATA].index(p.MEMBER)
    groups = value.shape[0] * (data.grain[axis] if data.grain else 1) // data.shape[axis]
    return locality._replace(grain=(max(1, groups), *locality.grain[1:]))


def _must_store(value: Any) -> bool:
    """A loop over a small result would not divide the reading of the data among the devices."""
    return value.shard_bytes <= value.limits.block_bytes or BLOCKWISE.must_store(value)


def _spaces(value: Any) -> list[Space]:
    op, data = value.op, value.inputs[_DATA]
    if op.stretches is not None:
        whole = frozenset(axis for axis, label in enumerate(op.output) if label in op.whole)
        layout = in_place(value)
        layout = value.layout if any(layout.grid[axis] > 1 for axis in whole) else layout
        elements = value.limits.elements(value.dtype.itemsize) * value.size // max(value.size, data.size)
        return [Space.over(layout, value, whole=whole, elements=max(1, elements))]
    space, labels = blockwise_space(value, op), op.inputs[_DATA]
    if op.reduced:
        axes = [labels.index(label) if label in labels else None for label in (*op.output, *op.reduced)]
        space = replace(space, layout=_adding_layout(value, data).select_axes(axes, space.layout.shape))
    return [space]


def _adding_layout(value: Any, data: Any) -> Layout:
    """Where the data is. A file may instead be cut between any chunks, so that fewer devices have the same table."""
    present, limits, reduced = in_place(data), value.limits, value.op.kernel.axes
    if data.stored or data.on_devices or data.grain is None:
        return present

    def cost(layout: Layout) -> float:
        nbytes, parts = layout.shard_size * data.dtype.itemsize, math.prod(layout.grid[axis] for axis in reduced)
        table = value.shape[0] * math.prod(without_axes(layout.largest_shard, reduced)) * value.monoid.state_itemsize
        merging = limits.storing(table).plus(Work(moved_bytes=table * (1 - 1 / parts), messages=parts - 1))
        return limits.cost(Work(file_bytes=nbytes, coded_bytes=nbytes).plus(merging.times(parts > 1)))

    def cut(parts: dict[int, int]) -> Layout:
        cuts = [even_cuts(n, parts.get(axis, 1), unit) for axis, (n, unit) in enumerate(zip(data.shape, data.grain))]
        return Layout(cuts, [owners[:1] for owners in present.owners])

    count, pairs = len(present.owners), itertools.combinations(range(data.ndim), 2)
    factors = [factor for factor in range(1, count + 1) if not count % factor]
    others = [cut({a: factor, b: count // factor}) for a, b in pairs for factor in factors]
    best = min(others, key=cost, default=present)
    return best if cost(best) < cost(present) * (1 - limits.tuning.margin) else present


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
