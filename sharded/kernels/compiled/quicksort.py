"""NumPy's unstable sort, argsort and partition, by its AVX2 routines where the AVX-512 ones are slower.

NumPy picks by the CPU's features alone. Its AVX-512 routines rest on a compressing store, which Zen 4 does in
microcode, so they take three to five times as long there. The others are found by their C++ symbols, which spell out
the signature: a NumPy that changes it, or hides them, is simply called in the usual way.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator

import numpy as np

from sharded.kernels.compiled.lanes import Lanes
from sharded.kernels.compiled.routine import routine
from sharded.machine import is_zen_4
from sharded.sharding.box import as_slices, blocks, fit_block, whole

COMPILED_FROM = 1 << 16
_REGISTER_BYTES = 2048
"""A lane that fits in the registers of AVX-512 is sorted there, with no such store."""
_TILE_ELEMENTS = 1 << 14

_TARGETS = ("X86_V3", "AVX2")
"""The same instructions, as NumPy names them from 2.4 on, and before."""
_MANGLED_TYPES = {"f4": "f", "f8": "d", "i4": "i", "i8": "l", "u4": "j", "u8": "m"}
_MANGLED_PARAMETERS = {"QSort": "PT_l", "QSelect": "PT_ll", "ArgQSort": "PT_Pll"}


def sort(x: np.ndarray) -> None:
    """In place, along the last axis."""
    if not (function := _function_for("QSort", x)):
        x.sort()
        return
    for index, tile in _dense_tiles(x):
        _call_on_lanes(function, [tile], x.shape[-1])
        if tile is not x:
            x[index] = tile


def partition(x: np.ndarray, rank: int) -> None:
    """In place, along the last axis."""
    if x.flags.carray and 0 <= rank < x.shape[-1] and (function := _function_for("QSelect", x)):
        _call_on_lanes(function, [x], x.shape[-1], rank)
    else:
        x.partition(rank)


def argsort(x: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    if not (function := _function_for("ArgQSort", x)):
        return np.argsort(x)
    order, positions = np.empty(x.shape, np.intp), np.arange(min(x.shape[-1], _TILE_ELEMENTS))
    for start in range(0, x.shape[-1], len(positions)):  # one long lane has no room for a second array of indices
        order[..., start : start + len(positions)] = positions[: x.shape[-1] - start] + start
    for index, tile in _dense_tiles(x):
        _call_on_lanes(function, [tile, order[index]], x.shape[-1])
    return order


def _dense_tiles(x: np.ndarray) -> Iterator[tuple[tuple, np.ndarray]]:
    """`x` itself, or copies of a few lanes at a time, each with an index that is one run of a row-major array."""
    if x.flags.c_contiguous and x.flags.aligned:
        yield (), x
        return
    for box in blocks(whole(x.shape[:-1]), fit_block(x.shape[:-1], max(1, _TILE_ELEMENTS // x.shape[-1]))):
        yield as_slices(box), np.array(x[as_slices(box)], order="C")


def _function_for(name: str, x: np.ndarray) -> int | None:
    worthwhile = x.size >= COMPILED_FROM and x.shape[-1] * x.itemsize > _REGISTER_BYTES and is_zen_4()
    return _address(name, x.dtype) if worthwhile and (x.flags.writeable or name == "ArgQSort") else None


@functools.cache
def _address(name: str, dtype: np.dtype) -> int | None:
    if not dtype.isnative or not (element := _MANGLED_TYPES.get(dtype.str[1:])):
        return None
    try:
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    except (ImportError, OSError):
        return None
    for full_name in (f"{name}_{target}" for target in _TARGETS):
        symbol = f"_ZN2np10qsort_simd{len(full_name)}{full_name}I{element}EEv{_MANGLED_PARAMETERS[name]}"
        if function := getattr(library, symbol, None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


def _call_on_lanes(function: int, arrays: list[np.ndarray], length: int, *rest: int) -> None:
    """Gives it the address of a lane in each of the dense arrays, the lane's length, and the rest."""
    starts, steps = [x.ctypes.data for x in arrays] + [length, *rest], [length * x.itemsize for x in arrays]
    _compiled(len(starts))(function, arrays[0].size // length, *starts, *steps, *[0] * (1 + len(rest)))


@functools.cache
def _compiled(arity: int) -> Callable[..., None]:
    """Loops in machine code, since a call from Python for each lane would fight other threads for the GIL."""

    def emit(function: Lanes, count: Lanes, *numbers: Lanes) -> None:
        def call(lane: Lanes, _: list[Lanes]) -> list[Lanes]:
            function.call(*[start + lane * step for start, step in zip(numbers[:arity], numbers[arity:])])
            return []

        function.code.loop(count, [], call)

    return routine(2 + 2 * arity, emit)
