"""Runs a compilable program, whose folds all have the same axes, in one pass over a block."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from sharded.kernels.compiled.access import CACHE_LINE, SWEPT_BYTES, Access
from sharded.kernels.compiled.arithmetic import lane_dtype
from sharded.kernels.compiled.codegen import Variant, generate, lane_folds, state_dtypes
from sharded.kernels.compiled.nest import ALONG, FoldNests, Loop, Nest, elementwise_nests
from sharded.kernels.monoids import State, Variance, index_steps, without_axes
from sharded.kernels.program import Program
from sharded.sharding.box import Box, Shape, shape_of

_VECTOR_BYTES = 64
"""A cache line: enough registers at once to hide the latency of their arithmetic."""
_MOST_LANES = 32
_MOST_VECTORS, _UNROLLED_COST = 8, 96
"""A step takes several vectors if the lanes are to cover short axes, while all their arithmetic costs no more."""
_SHORTEST_STREAM = 2048
"""In bytes. The lines at both ends of a row go through the caches."""
_LAUNCHES_KEPT = 1024
_HEADER_BYTES, _pointer_at = object.__basicsize__, ctypes.c_size_t.from_address

Empty = Callable[[Shape, np.dtype], np.ndarray]
_Geometry = tuple[Shape, tuple[int, ...], np.dtype]
"""The shape, strides and dtype of an array."""


@dataclass(frozen=True)
class _Launch:
    """The calls that go over blocks of one geometry."""

    calls: list[tuple[Callable[[int, bytes], None], int]]
    tables: list[np.ndarray]
    """Keeps alive the memory that the calls point to."""
    kept: Shape
    single_strip: bool
    pack: Callable[..., bytes]


_geometry = attrgetter("shape", "strides", "dtype")


def address_of(x: np.ndarray) -> int:
    """`x.ctypes.data`, in a sixth of its time. NumPy's ABI has the pointer right after the header of the object."""
    return _pointer_at(id(x) + _HEADER_BYTES).value


def _trailing(operands: Sequence[np.ndarray], addresses: Sequence[int]) -> frozenset[int]:
    """The operands that follow closely behind another, as those of a stencil do. They need no prefetching."""
    long = sorted((x.strides, addresses[at], at) for at, x in enumerate(operands) if x.nbytes >= SWEPT_BYTES)
    return frozenset(
        at
        for (strides, address, at), (others, ahead, _) in itertools.pairwise(long)
        if strides == others and ahead - address <= SWEPT_BYTES and min(strides) >= 0
    )


def _width(program: Program) -> int:
    dtypes = (*program.operands, *(step.dtype for step in program.instructions))
    sizes = [lane_dtype(dtype).itemsize for dtype in dtypes]
    sizes += [8 for fold in program.folds if isinstance(fold.monoid, Variance)]
    # Polynomials are long chains of dependent steps, so they need more lanes in flight.
    vectors = 2 if any(step.kernel.vector for step in program.instructions) else 1
    return min(vectors * _VECTOR_BYTES // max(sizes), _MOST_LANES)


def _strides_in(block: Shape, geometry: _Geometry, dtype: np.dtype, may_broadcast: bool) -> tuple[int, ...]:
    shape, strides, found = geometry
    # Machine code checks nothing, so a mismatch here would read or write out of bounds.
    if found != dtype or (np.broadcast_shapes(shape, block) if may_broadcast else shape) != block:
        raise ValueError(f"a kernel for {dtype} over a block of shape {block} was given {found} of shape {shape}")
    return (0,) * (len(block) - len(shape)) + tuple(step * (n > 1) for n, step in zip(shape, strides))


def _state_strides(block: Shape, axes: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    kept = [1 if axis in axes else extent for axis, extent in enumerate(block)]
    return tuple(dtype.itemsize * math.prod(kept[axis + 1 :]) * (n > 1) for axis, n in enumerate(kept))


def _fills_lines(nest: Nest, access: Access) -> bool:
    """Whether nearly all that a strip writes to the last out can be whole cache lines."""
    across, along = nest.lanes[: ALONG + 1]
    strides = across.strides[-1] * (across.extent > 1), along.strides[-1] * along.extent
    is_long = along.strides[-1] * nest.strip.extent >= _SHORTEST_STREAM
    return access.steps[ALONG] is not None and is_long and not any(stride % CACHE_LINE for stride in strides)


class CompiledLoop:
    """A program as machine code, compiled for each geometry of block that it meets. Threads may share it.

    If it `streams`, its outs are written past the caches where that is quicker.
    """

    def __init__(self, program: Program, streams: bool = False) -> None:
        self._program, self._streams, self._width = program, streams, _width(program)
        self._folds = lane_folds(program)
        self._axes = program.folds[0].axes if program.folds else ()
        self._is_indexed = any(fold.is_indexed for fold in self._folds)
        self._launch = functools.lru_cache(_LAUNCHES_KEPT)(self._make_launch)
        self._function = functools.cache(self._compile)

    def run(
        self,
        operands: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
        box: Box,
        shape: Shape,
        empty: Empty = np.empty,
    ) -> list[State]:
        """The states are arrays from `empty`."""
        return self.over(box, shape, empty)(operands, outs)

    def over(self, box: Box, shape: Shape, empty: Empty) -> Callable[[Sequence[Any], Sequence[Any]], list[State]]:
        """The same for one box, as a function of the operands and the outs."""
        block, folds = shape_of(box), self._folds
        first, steps = index_steps(self._axes, box, shape) if self._is_indexed else (0, None)
        latest: tuple[list[_Geometry], Any] = [], None

        def run(operands: Sequence[np.ndarray], outs: Sequence[np.ndarray]) -> list[State]:
            nonlocal latest
            arrays = [*map(np.asarray, operands), *outs]
            addresses, states = list(map(address_of, arrays)), []
            if (geometry := list(map(_geometry, arrays))) != latest[0] or not geometry:
                trailing = _trailing(arrays[: len(operands)], addresses)
                latest = geometry, self._launch(block, tuple(geometry), steps, trailing)
            launch = latest[1]
            if steps is not None:
                addresses.append(first)
            for fold in folds:
                state = [empty(launch.kept, dtype) for dtype in state_dtypes(fold, launch.single_strip)]
                for part, identity in zip(state, [*fold.identity, 0]):
                    if not launch.single_strip:
                        part.fill(identity)
                    addresses.append(address_of(part))
                states.append(tuple(state[: len(fold.dtypes)]))
                arrays += state
            packed = launch.pack(*addresses)
            for function, table in launch.calls:
                function(table, packed)
            return states

        return run

    def _compile(self, variant: Variant) -> Callable[[int, bytes], None]:
        from sharded.kernels.compiled.llvm import load

        return load(generate(self._program, variant))

    def _make_launch(
        self, block: Shape, arrays: tuple[_Geometry, ...], steps: tuple[int, ...] | None, trailing: frozenset[int]
    ) -> _Launch:
        program = self._program
        dtypes = [*program.operands, *map(program.dtype_of, program.stores)]
        streams = [
            (_strides_in(block, geometry, dtype, may_broadcast=at < len(program.operands)), dtype.itemsize)
            for at, (geometry, dtype) in enumerate(zip(arrays, dtypes, strict=True))
        ]
        if steps is not None:
            streams.append((steps, 1))
        reduced = math.prod(block[axis] for axis in self._axes)
        for single_strip in (True, False):
            parts = [dtype for fold in self._folds for dtype in state_dtypes(fold, single_strip)]
            every = streams + [(_state_strides(block, self._axes, dtype), dtype.itemsize) for dtype in parts]
            axes = [
                Loop(extent, tuple(strides[axis] for strides, _ in every), axis in self._axes)
                for axis, extent in enumerate(block)
            ]
            nests = self._nests(axes, len(every), len(arrays))
            if all(nest.reduced_in_strip == reduced for nest in nests):
                break
        tables = [nest.table() for nest in nests]
        variants = [self._variant(nest, every, single_strip, trailing) for nest in nests]
        calls = [(self._function(variant), table.ctypes.data) for variant, table in zip(variants, tables)]
        return _Launch(
            calls, tables, without_axes(block, self._axes), single_strip, struct.Struct(f"{len(every)}Q").pack
        )

    def _nests(self, axes: Sequence[Loop], streams: int, arrays: int) -> list[Nest]:
        program, width = self._program, self._width
        if self._folds:
            is_exact = not self._is_indexed and all(fold.monoid.exact for fold in program.folds)
            return FoldNests(streams, arrays, is_exact).build(axes, width)
        cost = sum(instruction.kernel.cost for instruction in program.instructions)
        most_lanes = width * max(1, min(_MOST_VECTORS, _UNROLLED_COST // max(1, cost)))
        line = CACHE_LINE // program.dtype_of(program.stores[-1]).itemsize
        return elementwise_nests(axes, streams, line if width < line <= most_lanes // 2 else width, most_lanes)

    def _variant(
        self, nest: Nest, streams: Sequence[tuple[tuple[int, ...], int]], single_strip: bool, trailing: frozenset[int]
    ) -> Variant:
        operands, arrays = len(self._program.operands), len(self._program.operands) + len(self._program.stores)
        shape = tuple(loop.extent for loop in nest.lanes)
        merges_lanes = nest.lanes[ALONG].reduced and shape[ALONG] > 1
        accesses = [
            Access.of(
                (1, 1) if at >= arrays and (merges_lanes or (at == arrays and self._is_indexed)) else shape,
                [loop.strides[at] for loop in nest.lanes],
                itemsize,
                is_written=at >= operands,
            )
            for at, (_, itemsize) in enumerate(streams)
        ]
        constants = tuple(at for at in range(operands) if not any(streams[at][0]))
        sweeps = tuple(0 if at in trailing else nest.sweep(at, SWEPT_BYTES) for at in range(arrays))
        is_streamed = self._streams and not self._folds and _fills_lines(nest, accesses[-1])
        width = min(self._width, math.prod(shape))
        return Variant(width, tuple(accesses), constants, sweeps, merges_lanes, single_strip, is_streamed)


compiled_loop = functools.lru_cache(maxsize=256)(CompiledLoop)
