"""Runs a fused program over blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from sharded.kernels.interpreter import Interpreter, Schedule
from sharded.kernels.monoids import State, UfuncMonoid
from sharded.kernels.program import Program
from sharded.kernels.tiles import run_in_tiles, state_bytes, tile_size
from sharded.sharding.box import Box, Shape


class FusedKernel:
    """A program with its scratch, for one thread at a time. `large` says that compiling is worth its cost."""

    def __init__(self, program: Program, large: bool) -> None:
        schedule, size, _ = _prepare(program)
        self._run = functools.partial(run_in_tiles, Interpreter(schedule).run, program.folds, size)

    def run(
        self, operands: Sequence[np.ndarray], outs: Sequence[np.ndarray], box: Box, shape: Shape
    ) -> list[State]:
        """Fills `outs` and returns a state for each fold, for the block at `box` in an array of `shape`."""
        return self._run(operands, outs, box, shape)


def scratch_bytes(program: Program, block: Shape) -> int:
    """A bound on the array data that `FusedKernel.run` allocates, the states included."""
    _, size, per_element = _prepare(program)
    return min(math.prod(block), size) * per_element + state_bytes(program.folds, block, size)


@functools.lru_cache(maxsize=256)
def _prepare(program: Program) -> tuple[Schedule, int, int]:
    """The schedule, the elements in a tile, and the bytes of scratch for each of them."""
    schedule = Schedule(program)
    slots = sum(dtype.itemsize for dtype in schedule.slots)
    # One call at a time holds temporaries: NumPy's buffers, flat copies, or those of a lift.
    calls = [
        step.dtype.itemsize + sum(program.dtype_of(value).itemsize for value in step.arguments)
        for step in program.instructions
    ]
    lifts = [
        fold.monoid.state_itemsize * (2 if isinstance(fold.monoid, UfuncMonoid) else 3)
        for fold in program.folds
    ]
    widest = max((dtype.itemsize for dtype in program.operands), default=0)
    return schedule, tile_size(slots + widest), slots + max(calls + lifts, default=0)
