"""Rules for where data enters a plan and where it leaves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.planner.blocking.materialize import is_reread
from sharded.planner.cost.reading import Walk, reading_blocks, reading_file, writing_file
from sharded.planner.fusion.iteration_space import on_grain, own_space
from sharded.planner.rules.common import STEP, always, box_bytes, opaque_work, own_name
from sharded.planner.values import Locality, Space
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.needs import Step

IOTA = STEP
ARGUMENT = replace(STEP, scratch=always((0, 0)), work=always(Work()))


def _locate_held(value: Any) -> Locality:
    grain = None if value.limits.fits(value.shard_bytes) else value.limits.disk_grain(value.op.block, value.dtype)
    return Locality(True, False, grain, tuple(range(value.ndim)))


def _read_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    return box_bytes(step, extent), min(box_bytes(step, extent), 2 * limits.transfer_bytes)


def _block_cuts(step: Any) -> list[tuple[int, tuple[int, ...]]]:
    return list(zip(step.op.block, step.op.layout.cuts))


def _read_work(step: Any, steps: Sequence[Step], extent: Shape, walk: Walk, limits: Limits) -> Work:
    return reading_blocks(extent, step.op.block, step.op.layout, step.dtype, walk, limits)


READ = replace(STEP, locate=_locate_held, scratch=_read_scratch, cuts=_block_cuts, work=_read_work)


def _locate_file(value: Any) -> Locality:
    stored = value.op.stored
    grain = stored.chunks or value.limits.disk_grain(stored.file_shape, value.dtype, stored.order)
    return Locality(False, True, grain, stored.order)


def _file_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    return box_bytes(step, extent), step.op.stored.scratch_for(extent)


def _file_work(step: Any, steps: Sequence[Step], extent: Shape, walk: Walk, limits: Limits) -> Work:
    return reading_file(extent, step.op.stored, walk, limits)


FILE = replace(
    STEP,
    fills=always(False),
    locate=_locate_file,
    scratch=_file_scratch,
    is_read_badly=is_reread,
    work=_file_work,
    names=lambda op: [f"read {op.stored.title}"],
)

CALLBACK = replace(
    STEP,
    must_store=lambda value: 4 * value.shard_bytes <= value.limits.scratch,
    cost=always(1),
    spaces=lambda value: [replace(own_space(value), whole=frozenset(range(value.ndim)))],
    shares_loops=False,
    scratch=lambda step, extent, *_: (box_bytes(step, extent),) * 2,
    work=opaque_work,
    names=own_name,
)


def _writers(value: Any) -> list[Space]:
    """Each stored chunk has one writer, and so has each short run of a file without chunks."""
    (x,), chunks = value.inputs, value.op.chunks
    layout = on_grain(value, chunks or (None if value.on_devices else x.grain))
    run = None if chunks else value.limits.disk_grain(value.shape, value.dtype)
    if run:  # in short runs where it is, or in long ones after moving
        here, there = (
            writing_file(own.largest_shard, x.shape, None, x.dtype) for own in (layout, on_grain(value, run))
        )
        if value.limits.cost(there._replace(moved_bytes=there.file_bytes)) < value.limits.cost(here):
            layout = on_grain(value, run)
    return [Space.over(layout.without_replicas(), x, grain=chunks, preferred_grain=run)]


def _write_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    size = math.prod(extent) * value.dtype.itemsize
    return 0 if only_copies else size, value.op.scratch or size


WRITE = replace(
    STEP,
    maps=lambda value: [IndexMap.identity(value.ndim)],
    must_store=always(True),
    spaces=_writers,
    sink_bytes=_write_bytes,
)
