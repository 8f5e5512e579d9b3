"""Generates the function that runs a program over one loop nest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels.compiled import bfloat16, complex_lanes
from sharded.kernels.compiled.access import CACHE_LINE, Access, load, prefetch_sweep, store
from sharded.kernels.compiled.arithmetic import apply
from sharded.kernels.compiled.folds import LaneFold, lane_fold
from sharded.kernels.compiled.ir import BOOL, BYTE, FLOAT64, INT64, SCALAR, Code, Lanes, where
from sharded.kernels.compiled.nest import ALONG
from sharded.kernels.dtypes import BFLOAT16
from sharded.kernels.program import Program

_STORED = {BOOL: BYTE, BFLOAT16: bfloat16.STORED}
"""For the dtypes that registers hold otherwise than memory does."""


@dataclass(frozen=True)
class Variant:
    """What a function is specialised for. Extents, long strides and the values of scalars are its arguments."""

    width: int
    """Of the vectors that the arithmetic is done in."""
    accesses: tuple[Access, ...]
    constants: tuple[int, ...]
    """The operands that have one element for the whole block."""
    sweeps: tuple[int, ...]
    """For each operand and out, its `Nest.sweep`."""
    merges_lanes: bool
    """The lanes lie along a reduced axis."""
    single_strip: bool
    """One strip covers the reduced axes, so states are only written, and have no residual."""
    streams: bool
    """The outs are written past the caches."""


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
        self._shape = variant.accesses[0].shape
        rows, starts = self._row(0)  # as in `Nest.table`
        *lanes, strip, middle = [self._row(1 + at) for at in range(len(self._shape) + 2)]
        self._lane_strides = list(zip(*(strides for _, strides in lanes)))
        (self._strip_steps, self._strip_strides), (self._middle_steps, self._middle_strides) = strip, middle
        self._outer_row = len(lanes) + 3
        self._depth = rows - self._outer_row
        addresses = Lanes(self.code, "%addresses", INT64, SCALAR)
        self._starts = [start + (addresses + 8 * at).load(INT64, SCALAR) for at, start in enumerate(starts)]
        self._constants = {at: self._load(at, self._starts[at], program.operands[at]) for at in variant.constants}
        one = self._depth.like(1)
        (count,) = self.code.loop(self._depth, [one], lambda at, n: [n[0] * self._row(at + self._outer_row)[0]])
        self.code.loop(count, [], self._outer_step)
        if variant.streams:
            self.code.fence()

    def _row(self, row: Lanes | int) -> tuple[Lanes, list[Lanes]]:
        columns = len(self._variant.accesses) + 1
        address = self._table + self._table.like(row) * (8 * columns)
        extent, *strides = [(address + 8 * column).load(INT64, SCALAR) for column in range(columns)]
        return extent, strides

    def _outer_step(self, counter: Lanes, _: list[Lanes]) -> list[Lanes]:
        """The outer loops run as one, whose counter has a digit for each of them."""

        def move_by_digit(level: Lanes, carried: list[Lanes]) -> list[Lanes]:
            rest, *addresses = carried
            extent, strides = self._row(level + self._outer_row)
            digit = rest.binary("urem", extent)
            return [rest.binary("udiv", extent), *(at + digit * step for at, step in zip(addresses, strides))]

        _rest, *addresses = self.code.loop(self._depth, [counter, *self._starts], move_by_digit)
        self.code.loop(self._middle_steps, addresses, self._middle_step)
        return []

    def _middle_step(self, _: Lanes, addresses: list[Lanes]) -> list[Lanes]:
        (self._fold_strip if self._folds else self._elementwise_strip)(addresses)
        return [at + stride for at, stride in zip(addresses, self._middle_strides)]

    def _elementwise_strip(self, addresses: list[Lanes]) -> None:
        """The first and the last step may overlap their neighbours, so that all others are whole and aligned."""
        length = self._shape[ALONG]
        early, last = self._early_start(addresses[-1]), self._strip_steps - length
        dtypes = [*self._program.operands, *map(self._program.dtype_of, self._program.stores)]
        strides = [  # as constants where they are known, which saves a register and a product for each
            stride if length == 1 or (own := access.steps[ALONG]) is None else own * dtype.itemsize
            for stride, access, dtype in zip(self._strip_strides, self._variant.accesses, dtypes)
        ]

        def step(counter: Lanes, _: list[Lanes]) -> list[Lanes]:
            position = counter * length - early
            position = where(position < last, where(position > 0, position, 0), last)
            self._evaluate([at + position * stride for at, stride in zip(addresses, strides)])
            return []

        self.code.loop((self._strip_steps + early + (length - 1)).binary("udiv", length), [], step)

    def _early_start(self, address: Lanes) -> Lanes:
        """How far before this address of the last out a strip would have to start for it to write whole lines."""
        step = self._variant.accesses[-1].steps[ALONG]
        if not (self._variant.streams and step):
            return address.like(0)
        pitch = step * self._program.dtype_of(self._program.stores[-1]).itemsize
        unit = math.gcd(pitch, CACHE_LINE)
        period = CACHE_LINE // unit
        return address.binary("udiv", unit) * pow(pitch // unit, -1, period) & period - 1

    def _fold_strip(self, addresses: list[Lanes]) -> None:
        empty = self._empty_strips(addresses)

        def regroup(carried: Sequence[Lanes]) -> list[list[Lanes]]:
            parts = iter(carried[self._arrays :])
            return [[next(parts) for _ in strip] for strip in empty]

        def step(counter: Lanes, carried: list[Lanes]) -> list[Lanes]:
            (values,) = self._evaluate(carried[: self._arrays])
            following = [at + stride for at, stride in zip(carried[: self._arrays], self._strip_strides)]
            for fold, strip, spec in zip(self._folds, regroup(carried), self._program.folds):
                following += fold.step(strip, [values[value] for value in spec.arguments], counter)
            return following

        initial = [*addresses[: self._arrays], *(part for strip in empty for part in strip)]
        self._merge_strips(regroup(self.code.loop(self._strip_steps, initial, step)), addresses)

    def _empty_strips(self, addresses: Sequence[Lanes]) -> list[Sequence[Lanes]]:
        variant, strips = self._variant, []
        stream = self._arrays + any(fold.is_indexed for fold in self._folds)
        for fold in self._folds:
            if fold.resumes and not variant.single_strip:
                (held,) = self._load(stream, addresses[stream], fold.dtypes[0])
                strips.append(fold.resume(held.take([0] * variant.width) if variant.merges_lanes else held))
            else:
                strips.append(fold.begin(self.code, variant.width))
            stream += len(state_dtypes(fold, variant.single_strip))
        return strips

    def _evaluate(self, addresses: Sequence[Lanes]) -> list[list[Lanes]]:
        """All the program's values, for each vector of the lanes."""
        program, operands = self._program, []
        for stream, dtype in enumerate(program.operands):
            if stream not in self._constants:
                self._prefetch(stream, addresses[stream], dtype.itemsize)
            operands.append(self._constants.get(stream) or self._load(stream, addresses[stream], dtype))
        vectors = list(map(list, zip(*operands)))
        for values in vectors:
            for instruction in program.instructions:
                result = apply(instruction.kernel, [values[at] for at in instruction.arguments], instruction.dtype)
                assert result is not None
                values.append(result)
        for stream, value in enumerate(program.stores, len(program.operands)):
            is_dense = self._variant.accesses[stream].steps[ALONG] is not None
            if is_dense and not (self._variant.streams or self._folds):
                if self._variant.sweeps[stream]:
                    self._prefetch(stream, addresses[stream], program.dtype_of(value).itemsize)
                else:
                    self._prefetch_strip(stream, addresses[stream], 1)
            self._store(stream, addresses[stream], [values[value] for values in vectors], program.dtype_of(value))
        return vectors

    def _prefetch(self, stream: int, address: Lanes, itemsize: int) -> None:
        access, direction = self._variant.accesses[stream], self._variant.sweeps[stream]
        across = math.prod(n for n, step in zip(access.shape, access.steps) if step) * itemsize
        if direction:
            prefetch_sweep(access, address, itemsize, direction)
        elif access.steps[0] and access.steps[ALONG] is None and 2 * across >= CACHE_LINE:
            # Each row of a transposed array is a stream, and they are more than the processor follows by itself.
            self._prefetch_strip(stream, address, max(1, 2 * CACHE_LINE // across))

    def _prefetch_strip(self, stream: int, address: Lanes, ahead: int) -> None:
        """Asks for the same lanes of a later strip."""
        later = address + self._middle_strides[stream] * ahead
        for start, _ in self._variant.accesses[stream].segments(later, self._lane_strides[stream]):
            start.prefetch()

    def _merge_strips(self, strips: Sequence[Sequence[Lanes]], addresses: Sequence[Lanes]) -> None:
        variant, stream = self._variant, self._arrays
        index = []
        if any(fold.is_indexed for fold in self._folds):
            lanes = self.code.pack([self._table.like(lane) for lane in range(variant.width)])
            offsets = lanes * self._lane_strides[stream][ALONG].splat(variant.width)
            first = addresses[stream].splat(variant.width) + offsets
            index = [first, self._strip_strides[stream].splat(variant.width)]
            stream += 1
        for fold, strip in zip(self._folds, strips):
            state = fold.close(strip, self._strip_steps, index)
            while variant.merges_lanes and (half := state[0].width // 2):
                state = fold.merge(*([part.take(range(at, at + half)) for part in state] for at in (0, half)))
            parts = list(enumerate(state_dtypes(fold, variant.single_strip), stream))
            if not variant.single_strip:
                held = [self._load(at, addresses[at], dtype)[0] for at, dtype in parts]
                state = fold.merge(held, state)
            for (at, dtype), part in zip(parts, state):
                self._store(at, addresses[at], [part.astype(dtype) if dtype.kind == "i" else part], dtype)
            stream += len(parts)

    def _load(self, stream: int, address: Lanes, dtype: np.dtype) -> list[Lanes]:
        access = self._variant.accesses[stream]
        if complex_lanes.is_pair(dtype):
            return complex_lanes.load(access, address, self._lane_strides[stream], dtype, self._variant.width)
        vectors = load(access, address, self._lane_strides[stream], _STORED.get(dtype, dtype), self._variant.width)
        return [bfloat16.loaded(x) if dtype == BFLOAT16 else x.astype(dtype) for x in vectors]

    def _store(self, stream: int, address: Lanes, vectors: Sequence[Lanes], dtype: np.dtype) -> None:
        if dtype in _STORED:
            vectors = [bfloat16.to_store(x) if dtype == BFLOAT16 else x.astype(BYTE) for x in vectors]
        write = complex_lanes.store if complex_lanes.is_pair(vectors[0].dtype) else store
        write(self._variant.accesses[stream], address, self._lane_strides[stream], vectors, self._variant.streams)
