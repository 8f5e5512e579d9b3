"""Complex numbers in compiled loops, as vectors of real and of imaginary parts that round as NumPy's loops do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from sharded.kernels.compiled import access
from sharded.kernels.compiled.access import Access
from sharded.kernels.compiled.ir import BOOL, Lanes, fma, shuffled, where


class Pair(NamedTuple):
    """Stands where `Lanes` would."""

    re: Lanes
    im: Lanes

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.re.dtype.char.upper())


def is_pair(dtype: np.dtype) -> bool:
    return dtype.char in "FD" and dtype.isnative


def part_dtype(dtype: np.dtype) -> np.dtype:
    """That of the vectors which hold such numbers."""
    return np.dtype(dtype.char.lower()) if is_pair(dtype) else dtype


def _of_parts(own: Access) -> Access:
    return Access((*own.shape, 2), (*(step and 2 * step for step in own.steps), 1))


def load(own: Access, address: Lanes, strides: Sequence[Lanes], dtype: np.dtype, width: int) -> list[Any]:
    vectors = access.load(_of_parts(own), address, strides, part_dtype(dtype), 2 * width)
    return [Pair(x.take(range(0, x.width, 2)), x.take(range(1, x.width, 2))) for x in vectors]


def store(own: Access, address: Lanes, strides: Sequence[Lanes], pairs: Sequence[Any], streams: bool) -> None:
    vectors = [shuffled([(part, at) for at in range(x.re.width) for part in x]) for x in pairs]
    access.store(_of_parts(own), address, strides, vectors, streams)


def _multiply(x: Pair, y: Pair) -> Pair:
    return Pair(fma(x.re, y.re, -(x.im * y.im)), fma(x.re, y.im, x.im * y.re))


def _divide(x: Pair, y: Pair) -> Pair:
    """By Smith's method, which scales by the larger part."""
    is_wide, is_zero = abs(y.re) >= abs(y.im), y.re.equals(0) & y.im.equals(0)
    larger, smaller = where(is_wide, y.re, y.im), where(is_wide, y.im, y.re)
    ratio = smaller / larger
    scale = 1 / (larger + smaller * ratio)
    scaled = Pair(x.re * ratio, x.im * ratio)
    parts = where(is_wide, x.re + scaled.im, scaled.re + x.im), where(is_wide, x.im - scaled.re, scaled.im - x.re)
    return Pair(*(where(is_zero, own * np.inf, part * scale) for own, part in zip(x, parts)))


def _absolute(x: Pair) -> Lanes:
    re, im = abs(x.re), abs(x.im)
    larger, smaller = where(re > im, re, im), where(re > im, im, re)
    ratio = where(larger.equals(0), smaller, smaller / larger)
    size = fma(ratio, ratio, 1).intrinsic("sqrt") * larger
    return where(re.equals(np.inf), re, where(im.equals(np.inf), im, size))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: Pair(x.re + y.re, x.im + y.im),
    "subtract": lambda x, y: Pair(x.re - y.re, x.im - y.im),
    "multiply": _multiply,
    "divide": _divide,
    "square": lambda x: _multiply(x, x),
    "negative": lambda x: Pair(-x.re, -x.im),
    "positive": lambda x: x,
    "conjugate": lambda x: Pair(x.re, -x.im),
    "absolute": _absolute,
    "real": lambda x: x.re,
    "imag": lambda x: x.im,
    "equal": lambda x, y: x.re.equals(y.re) & x.im.equals(y.im),
    "not_equal": lambda x, y: x.re.differs(y.re) | x.im.differs(y.im),
    "isnan": lambda x: x.re.isnan() | x.im.isnan(),
    "isfinite": lambda x: x.re.isfinite() & x.im.isfinite(),
}


@functools.cache
def _rounds_alike(name: str, dtype: np.dtype) -> bool:
    """Whether NumPy's loop for this processor has the formula above. Builds differ in which products they fuse."""
    if name not in ("absolute", "divide", "multiply", "square"):
        return True
    a, b, c, d = np.sqrt(np.arange(2, 150, dtype=part_dtype(dtype))).reshape(4, -1)
    x, y = (a + 1j * b).astype(dtype), (d + 1j * c).astype(dtype)

    def fused(*terms: np.ndarray) -> np.ndarray:
        rows = zip(*(each.tolist() for each in terms))
        return np.array([float(Fraction(u) * Fraction(v) + Fraction(w)) for u, v, w in rows], a.dtype)

    if name == "absolute":
        return np.array_equal(abs(x), np.sqrt(fused(a / b, a / b, np.ones_like(a))) * b)
    if name == "divide":
        scale = 1 / (d + c * (ratio := c / d))
        return np.array_equal(x / y, (a + b * ratio) * scale + 1j * ((b - a * ratio) * scale))
    actual, (d, c) = (np.square(x), (a, b)) if name == "square" else (x * y, (d, c))
    return np.array_equal(actual, fused(a, d, -(b * c)) + 1j * fused(a, c, b * d))


def _cast(x: Any, dtype: np.dtype) -> Any:
    part = part_dtype(dtype)
    if not isinstance(x, Pair):
        return Pair(real := x.astype(part), real.like(0))
    if dtype == BOOL:
        return x.re.differs(0) | x.im.differs(0)
    if is_pair(dtype):
        return Pair(x.re.astype(part), x.im.astype(part))
    return x.re.astype(dtype) if dtype.kind == "f" else None


def apply(name: str, operands: Sequence[Any], dtype: np.dtype) -> Any:
    """For a kernel that takes or gives complex numbers. None if it has no exact compiled form."""
    first, last = operands[0], operands[-1]
    if name == "cast":
        return _cast(first, dtype)
    if name == "where" and first.dtype == BOOL and operands[1].dtype == last.dtype == dtype:
        return Pair(*(where(first, *parts) for parts in zip(operands[1], last)))
    if name == "complex" and first.dtype == last.dtype == part_dtype(dtype):
        return Pair(first, last)
    is_known = name in _OPERATIONS and isinstance(first, Pair) and first.dtype == last.dtype
    return _OPERATIONS[name](*operands) if is_known and _rounds_alike(name, first.dtype) else None
