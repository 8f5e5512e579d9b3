"""Runs a fused program over blocks, in the tier that suits it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.binned_sums.monoid import BinnedSum
from sharded.kernels.compiled.loop import Empty, compiled_loop
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.fused.interpreter import Arrays, Interpreter, RegisterCode, picker
from sharded.kernels.fused.tiers import Division, Subprogram, divide
from sharded.kernels.monoids import Monoid, State, UfuncMonoid, without_axes
from sharded.kernels.program import Program
from sharded.kernels.tiles import Runner, Scratch, run_in_tiles, state_bytes, tile_size
from sharded.sharding.box import Box, Shape, shape_of, size_of

Bound = Callable[[Arrays, Arrays], list[State]]
"""A kernel for one box. It takes the operands and the outs."""

_RESIDUAL_BYTES = 8
_NUMPY_CALL, _COMPILED_CALL = 2000, 10_000
"""What a call costs, in the units of `Limits.compile_above`."""
_NUMPY_FOLD = 4
"""How many of NumPy's elementwise calls a reduction is worth."""
_PATIENCE = 8
_SHAPES_COUNTED = 64


class FusedKernel:
    """A program in its tier. `large` says that compiling is worth its cost. It holds no data between calls.

    One that `streams` has outs that will have left the caches before they are read. States that are likely to be
    stored as they are come from `empty`. One that is not large is compiled too, once NumPy has spent some times
    `compile_above` on blocks of one shape. That is not if its results could depend on the tier.
    """

    def __init__(
        self,
        program: Program,
        large: bool,
        streams: bool = False,
        empty: Empty = np.empty,
        compile_above: float = math.inf,
    ) -> None:
        self._prepared, self._large, self._streams, self._empty = _prepare(program), large, streams, empty
        self._patience = _PATIENCE * compile_above

    def run(self, operands: Arrays, outs: Arrays, box: Box, shape: Shape) -> list[State]:
        """Fills `outs` and returns a state for each fold, for the block at `box` in an array of `shape`."""
        return self._in_tier(self._large, box, shape)(operands, outs)

    def over(self, box: Box, shape: Shape) -> Bound:
        """The same as a function of the operands and the outs, for a box that may come many times."""
        prepared, patience = self._prepared, self._patience
        run, gain = self._in_tier(self._large, box, shape), prepared.saving(size_of(box))
        if self._large or gain <= 0 or not prepared.may_change_tier:
            return run
        lost = prepared.lost(shape_of(box))

        def run_or_compile(operands: Arrays, outs: Arrays) -> list[State]:
            nonlocal run, gain
            if gain:
                lost[0] += gain
                if lost[0] > patience:
                    run, gain = self._in_tier(True, box, shape), 0
            return run(operands, outs)

        return run_or_compile

    def _in_tier(self, compiles: bool, box: Box, shape: Shape) -> Bound:
        prepared, streams, empty = self._prepared, self._streams, self._empty
        division = prepared.division if compiles and can_compile() else None
        if division is None and size_of(box) <= prepared.tile_size:
            return functools.partial(prepared.code.run, shape_of(box), box, shape)
        if division and division.interpreted is None and len(division.compiled) == 1:
            (part,) = division.compiled
            loop = compiled_loop(part.program, streams).over(box, shape, empty)
            reads, writes = picker(part.reads), picker(part.writes)
            return lambda operands, outs: loop(reads(arrays := [*operands, *outs]), writes(arrays))

        def run(operands: Arrays, outs: Arrays) -> list[State]:
            runner = _DividedRunner(division, streams, empty) if division else Interpreter(prepared.code)
            if division and division.interpreted is None:
                return runner.run(operands, outs, box, shape)
            return run_in_tiles(runner.run, prepared.program.folds, prepared.tile_size, operands, outs, box, shape)

        return run


def _is_exact(monoid: Monoid) -> bool:
    return isinstance(monoid, BinnedSum) or (type(monoid) is UfuncMonoid and monoid.dtype.kind in "biu")


def scratch_bytes(program: Program, block: Shape) -> int:
    """A bound on the array data that `FusedKernel.run` allocates in either tier, the states included."""
    prepared = _prepare(program)
    tile = min(math.prod(block), prepared.tile_size) * prepared.bytes_per_element
    rounded = sum(math.prod(without_axes(block, fold.axes)) for fold in program.folds if not fold.monoid.exact)
    return tile + state_bytes(program.folds, block, prepared.tile_size) + rounded * _RESIDUAL_BYTES


def saving(program: Program, elements: int) -> int:
    """What compiling saves at each call on so many elements: nothing, unless all of the program can be compiled."""
    prepared = _prepare(program)
    return prepared.saving(elements) if prepared.division and not prepared.division.interpreted else 0


class _DividedRunner:
    def __init__(self, division: Division, streams: bool, empty: Empty) -> None:
        self._scratch = Scratch(division.scratch)
        empty = np.empty if division.interpreted else empty  # those of tiles are copied
        self._subprograms: list[tuple[Subprogram, Runner]] = [
            (p, functools.partial(compiled_loop(p.program, streams).run, empty=empty)) for p in division.compiled
        ]
        if division.interpreted is not None:
            self._subprograms.insert(
                0, (division.interpreted, Interpreter(_prepare(division.interpreted.program).code).run)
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
        self.program = program
        self.code = RegisterCode(program)
        widest = max((dtype.itemsize for dtype in program.operands), default=0)
        slots = sum(dtype.itemsize for dtype in self.code.slots)
        self.tile_size = tile_size(widest + slots + max((f.monoid.state_itemsize for f in program.folds), default=0))
        self.lost: Callable[[Shape], list[int]] = functools.lru_cache(_SHAPES_COUNTED)(lambda block: [0])
        """What compiling would have saved so far on blocks of a shape."""

    def saving(self, elements: int) -> int:
        """What compiling would save on a block."""
        count = len(self.program.instructions) + _NUMPY_FOLD * sum(fold.monoid.cost for fold in self.program.folds)
        return (count - 1) * elements + count * _NUMPY_CALL - _COMPILED_CALL if count > 1 else 0

    @functools.cached_property
    def may_change_tier(self) -> bool:
        """The tiers may differ in the last bits of a fold of floats, and in the sign of a NaN."""
        shows_signs = any(step.kernel.name in ("copysign", "signbit") for step in self.program.instructions)
        return not shows_signs and all(_is_exact(fold.monoid) for fold in self.program.folds)

    @functools.cached_property
    def division(self) -> Division | None:
        return divide(self.program)

    @functools.cached_property
    def bytes_per_element(self) -> int:
        program, division = self.program, self.division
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
