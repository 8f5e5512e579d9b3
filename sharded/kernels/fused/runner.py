"""Runs a fused program over blocks, in the tier that suits it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from sharded.kernels.compiled.loop import Empty, compiled_loop
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.fused.interpreter import Interpreter, RegisterCode
from sharded.kernels.fused.tiers import Division, Subprogram, divide
from sharded.kernels.monoids import State, UfuncMonoid, without_axes
from sharded.kernels.program import Program
from sharded.kernels.tiles import Runner, Scratch, run_in_tiles, state_bytes, tile_size
from sharded.sharding.box import Box, Shape, shape_of

_RESIDUAL_BYTES = 8


class FusedKernel:
    """A program with its scratch, for one thread at a time. `large` says that compiling is worth its cost.

    One that `streams` has outs that will have left the caches before they are read. States that are likely to be
    stored as they are come from `empty`.
    """

    def __init__(self, program: Program, large: bool, streams: bool = False, empty: Empty = np.empty) -> None:
        prepared = _prepare(program)
        division = prepared.division if large and can_compile() else None
        self._run: Runner = _DividedRunner(division, streams, empty).run if division else Interpreter(prepared.code).run
        if division is None or division.interpreted is not None:
            self._run = functools.partial(run_in_tiles, self._run, program.folds, prepared.tile_size)

    def run(self, operands: Sequence[np.ndarray], outs: Sequence[np.ndarray], box: Box, shape: Shape) -> list[State]:
        """Fills `outs` and returns a state for each fold, for the block at `box` in an array of `shape`."""
        return self._run(operands, outs, box, shape)


def scratch_bytes(program: Program, block: Shape) -> int:
    """A bound on the array data that `FusedKernel.run` allocates in either tier, the states included."""
    prepared = _prepare(program)
    tile = min(math.prod(block), prepared.tile_size) * prepared.bytes_per_element
    rounded = sum(math.prod(without_axes(block, fold.axes)) for fold in program.folds if not fold.monoid.exact)
    return tile + state_bytes(program.folds, block, prepared.tile_size) + rounded * _RESIDUAL_BYTES


class _DividedRunner:
    def __init__(self, division: Division, streams: bool, empty: Empty) -> None:
        self._scratch = Scratch(division.scratch)
        empty = np.empty if division.interpreted else empty  # those of tiles are copied
        self._subprograms: list[tuple[Subprogram, Runner]] = [
            (p, functools.partial(compiled_loop(p.program, streams).run, empty=empty)) for p in division.compiled
        ]
        if division.interpreted is not None:
            self._subprograms.insert(
                0, (division.interpreted, Interpreter(RegisterCode(division.interpreted.program)).run)
            )

    def run(self, operands: Sequence[np.ndarray], outs: Sequence[np.ndarray], box: Box, shape: Shape) -> list[State]:
        arrays = [*operands, *outs, *self._scratch.shaped(shape_of(box))]
        states: dict[int, State] = {}
        for part, runner in self._subprograms:
            reads, writes = [arrays[at] for at in part.reads], [arrays[at] for at in part.writes]
            states.update(zip(part.folds, runner(reads, writes, box, shape)))
        return [states[at] for at in range(len(states))]


class _Prepared:
    """What all the kernels of one program share."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.code = RegisterCode(program)
        widest = max((dtype.itemsize for dtype in program.operands), default=0)
        slots = sum(dtype.itemsize for dtype in self.code.slots)
        self.tile_size = tile_size(widest + slots + max((f.monoid.state_itemsize for f in program.folds), default=0))

    @functools.cached_property
    def division(self) -> Division | None:
        return divide(self._program)

    @functools.cached_property
    def bytes_per_element(self) -> int:
        program, division = self._program, self.division
        tiers = [self.code.slots]
        if division and division.interpreted:
            tiers.append([*division.scratch, *RegisterCode(division.interpreted.program).slots])
        # One call at a time holds temporaries: NumPy's buffers, flat copies, or those of a lift.
        calls = [
            step.kernel.workspace + sum(own.itemsize for own in (step.dtype, *map(program.dtype_of, step.arguments)))
            for step in program.instructions
        ]
        calls += [fold.monoid.state_itemsize * (2 if type(fold.monoid) is UfuncMonoid else 3) for fold in program.folds]
        return max(sum(dtype.itemsize for dtype in slots) for slots in tiers) + max(calls, default=0)


_prepare = functools.lru_cache(maxsize=256)(_Prepared)
