"""Generates the function that runs a program over one loop nest."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels.compiled.arithmetic import apply
from sharded.kernels.compiled.folds import LaneFold, lane_fold
from sharded.kernels.compiled.ir import BOOL, BYTE, FLOAT64, INT64, SCALAR, Code, Lanes
from sharded.kernels.program import Program

_START_ROW, _LANE_ROW, _STRIP_ROW, _MIDDLE_ROW, _OUTER_ROWS = range(5)
"""The rows of `Nest.table`."""


class Access(enum.Enum):
    """Where the lanes of a stream lie."""

    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    BROADCAST = enum.auto()
    CONSTANT = enum.auto()
    """One element for the whole block."""


@dataclass(frozen=True)
class Variant:
    """What a function is specialised for. Extents, strides and the values of scalars are its arguments."""

    width: int
    accesses: tuple[Access, ...]
    merges_lanes: bool
    """The lanes lie along a reduced axis."""
    single_strip: bool
    """One strip covers the reduced axes, so states are only written, and have no residual."""


def lane_folds(program: Program) -> list[LaneFold]:
    folds = [lane_fold(fold.monoid, [program.dtype_of(value) for value in fold.arguments]) for fold in program.folds]
    return [fold for fold in folds if fold is not None]


def state_dtypes(fold: LaneFold, single_strip: bool) -> tuple[np.dtype, ...]:
    return fold.dtypes + (FLOAT64,) * (fold.has_residual and not single_strip)


def generate(program: Program, variant: Variant) -> str:
    """The streams are the operands, the outs, the index if a fold needs one, and the parts of each state."""
    return _Generator(program, variant).code.source()


class _Generator:
    def __init__(self, program: Program, variant: Variant) -> None:
        self.code = Code()
        self._program, self._variant = program, variant
        self._folds = lane_folds(program)
        self._arrays = len(program.operands) + len(program.stores)
        self._table = Lanes(self.code, "%table", INT64, SCALAR)
        self._rows, starts = self._row(_START_ROW)
        _, self._lane_strides = self._row(_LANE_ROW)
        self._strip_steps, self._strip_strides = self._row(_STRIP_ROW)
        self._middle_steps, self._middle_strides = self._row(_MIDDLE_ROW)
        addresses = Lanes(self.code, "%addresses", INT64, SCALAR)
        self._starts = [start + (addresses + 8 * at).load(INT64, SCALAR) for at, start in enumerate(starts)]
        self._constants = {
            stream: self._load(stream, self._starts[stream], dtype, variant.width)
            for stream, dtype in enumerate(program.operands)
            if variant.accesses[stream] is Access.CONSTANT
        }
        depth = self._rows - _OUTER_ROWS
        (count,) = self.code.loop(depth, [depth.like(1)], lambda at, n: [n[0] * self._row(at + _OUTER_ROWS)[0]])
        self.code.loop(count, [], self._outer_step)

    def _row(self, row: Lanes | int) -> tuple[Lanes, list[Lanes]]:
        columns = len(self._variant.accesses) + 1
        address = self._table + self._table.like(row) * (8 * columns)
        extent, *strides = [(address + 8 * column).load(INT64, SCALAR) for column in range(columns)]
        return extent, strides

    def _outer_step(self, counter: Lanes, _: list[Lanes]) -> list[Lanes]:
        """The outer loops run as one, whose counter has a digit for each of them."""

        def move_by_digit(level: Lanes, carried: list[Lanes]) -> list[Lanes]:
            rest, *addresses = carried
            extent, strides = self._row(level + _OUTER_ROWS)
            digit = rest.binary("urem", extent)
            return [rest.binary("udiv", extent), *(at + digit * step for at, step in zip(addresses, strides))]

        _rest, *addresses = self.code.loop(self._rows - _OUTER_ROWS, [counter, *self._starts], move_by_digit)
        self.code.loop(self._middle_steps, addresses, self._middle_step)
        return []

    def _middle_step(self, _: Lanes, addresses: list[Lanes]) -> list[Lanes]:
        empty = [fold.begin(self.code, self._variant.width) for fold in self._folds]

        def regroup(carried: Sequence[Lanes]) -> list[list[Lanes]]:
            parts = iter(carried[self._arrays :])
            return [[next(parts) for _ in strip] for strip in empty]

        def step(counter: Lanes, carried: list[Lanes]) -> list[Lanes]:
            values = self._evaluate(carried[: self._arrays])
            following = [at + stride for at, stride in zip(carried[: self._arrays], self._strip_strides)]
            for fold, strip, spec in zip(self._folds, regroup(carried), self._program.folds):
                following += fold.step(strip, [values[value] for value in spec.arguments], counter)
            return following

        initial = [*addresses[: self._arrays], *(part for strip in empty for part in strip)]
        self._merge_strips(regroup(self.code.loop(self._strip_steps, initial, step)), addresses)
        return [at + stride for at, stride in zip(addresses, self._middle_strides)]

    def _evaluate(self, addresses: Sequence[Lanes]) -> list[Lanes]:
        program = self._program
        values = [
            self._constants.get(stream) or self._load(stream, addresses[stream], dtype, self._variant.width)
            for stream, dtype in enumerate(program.operands)
        ]
        for instruction in program.instructions:
            result = apply(instruction.kernel, [values[at] for at in instruction.arguments], instruction.dtype)
            assert result is not None
            values.append(result)
        for stream, value in enumerate(program.stores, len(program.operands)):
            self._store(stream, addresses[stream], values[value])
        return values

    def _merge_strips(self, strips: Sequence[Sequence[Lanes]], addresses: Sequence[Lanes]) -> None:
        variant, stream = self._variant, self._arrays
        index = []
        if any(fold.is_indexed for fold in self._folds):
            lanes = self.code.pack([self._table.like(lane) for lane in range(variant.width)])
            first = addresses[stream].splat(variant.width) + lanes * self._lane_strides[stream].splat(variant.width)
            index = [first, self._strip_strides[stream].splat(variant.width)]
            stream += 1
        for fold, strip in zip(self._folds, strips):
            state = fold.close(strip, self._strip_steps, index)
            while variant.merges_lanes and (half := state[0].width // 2):
                state = fold.merge(*([part.take(range(at, at + half)) for part in state] for at in (0, half)))
            parts = list(enumerate(state_dtypes(fold, variant.single_strip), stream))
            if not variant.single_strip:
                held = [self._load(at, addresses[at], dtype, state[0].width) for at, dtype in parts]
                state = fold.merge(held, state)
            for (at, _), part in zip(parts, state):
                self._store(at, addresses[at], part)
            stream += len(parts)

    def _lane_addresses(self, stream: int, address: Lanes, width: int) -> list[Lanes]:
        addresses = [address]
        while len(addresses) < width:
            addresses.append(addresses[-1] + self._lane_strides[stream])
        return addresses

    def _load(self, stream: int, address: Lanes, dtype: np.dtype, width: int) -> Lanes:
        stored, access = BYTE if dtype == BOOL else dtype, self._variant.accesses[stream]
        if access is Access.CONTIGUOUS:
            value = address.load(stored, width)
        elif access is Access.STRIDED:
            value = self.code.pack([at.load(stored, SCALAR) for at in self._lane_addresses(stream, address, width)])
        else:
            value = address.load(stored, SCALAR).splat(width)
        return value.astype(dtype)

    def _store(self, stream: int, address: Lanes, value: Lanes) -> None:
        value = value.astype(BYTE) if value.dtype == BOOL else value
        if self._variant.accesses[stream] is Access.CONTIGUOUS:
            address.store(value)
            return
        for lane, at in enumerate(self._lane_addresses(stream, address, value.width)):
            at.store(value.lane(lane))
