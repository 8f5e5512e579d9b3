"""Rules for where data enters a plan and where it leaves."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from sharded.planner.blocking.materialize import is_reread
from sharded.planner.fusion.iteration_space import on_grain, own_space
from sharded.planner.rules.common import STEP, always, box_bytes, opaque_work, own_name
from sharded.planner.values import Locality, Space
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.reshape import count_runs
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

IOTA = STEP
ARGUMENT = replace(STEP, scratch=always((0, 0)))


def _locate_held(value: Any) -> Locality:
    grain = None if value.limits.fits(value.shard_bytes) else value.limits.disk_grain(value.op.block, value.dtype)
    return Locality(True, False, grain, tuple(range(value.ndim)))


def _read_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    return box_bytes(step, extent), min(box_bytes(step, extent), 2 * limits.transfer_bytes)


def _block_cuts(step: Any) -> list[tuple[int, tuple[int, ...]]]:
    return list(zip(step.op.block, step.op.layout.cuts))


READ = replace(STEP, locate=_locate_held, scratch=_read_scratch, cuts=_block_cuts)


def _locate_file(value: Any) -> Locality:
    stored = value.op.stored
    grain = stored.chunks or value.limits.disk_grain(stored.file_shape, value.dtype, stored.order)
    return Locality(False, True, grain, stored.order)


def _file_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    size = box_bytes(step, extent)
    return size, step.op.stored.scratch_bytes if step.op.stored.chunks else size


FILE = replace(
    STEP,
    fills=always(False),
    locate=_locate_file,
    scratch=_file_scratch,
    is_read_badly=is_reread,
    work=lambda step, steps, elements, limits: Work(file_bytes=elements * step.dtype.itemsize),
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
    if run and count_runs(tuple(map(min, run, layout.largest_shard)), value.shape) > value.limits.tuning.most_visits:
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
