"""Elementwise kernels: every NumPy ufunc, and the few functions that NumPy does not offer as one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.kernels.dtypes import kind_of

VECTOR_MATH = frozenset(
    """exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 power hypot cbrt sin cos tan arcsin arccos arctan
    arctan2 sinh cosh tanh arcsinh arccosh arctanh""".split()  # noqa: SIM905
)

_ARITHMETIC = frozenset(
    """add subtract multiply divide negative positive absolute fabs square reciprocal sqrt sign conjugate
    maximum minimum fmax fmin clip floor ceil trunc rint equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert left_shift
    right_shift isnan isinf isfinite isnat signbit copysign latest""".split()  # noqa: SIM905
)
_NEVER_RAISE = _ARITHMETIC | VECTOR_MATH - {"power"} | {"floor_divide", "fmod", "remainder"}
TRANSCENDENTAL_COST = 10


@dataclass(frozen=True)
class Kernel:
    """A function of single elements. Its operands arrive already cast to the types that it takes."""

    name: str
    function: Callable[..., Any]
    """Called as `function(*operands, out=out)`. Operands broadcast against `out` and never overlap it."""
    cost: int = 1
    """Roughly, in additions."""
    vector: bool = False
    """Our SIMD implementation is the one to use, in both tiers."""
    workspace: int = 0
    """The bytes that it allocates for each element, besides copies of its operands."""

    @property
    def never_raises(self) -> bool:
        """Whether it is known to accept any numbers. NumPy's `power` refuses some integers."""
        return self.vector or self.name in _NEVER_RAISE or self in (CAST, WHERE, REAL, IMAG, COMPLEX)


@dataclass(frozen=True)
class _OneOutput:
    ufunc: np.ufunc
    output: int

    def __call__(self, *operands: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.ufunc(*operands)[self.output]


class _Latest:
    """Acts as a ufunc: its second operand, or the first where that is NaN or NaT. Associative, not commutative."""

    __name__, nout = "latest", 1

    def __reduce__(self) -> str:
        return "LATEST"

    def __call__(self, earlier: np.ndarray, later: np.ndarray, out: Any = None, casting: Any = None) -> np.ndarray:
        if out is None:
            out = np.empty_like(later)
        is_known = later == later  # `out` may be either operand
        np.copyto(out, earlier, where=~is_known)
        np.copyto(out, later, where=is_known)
        return out

    def accumulate(self, x: np.ndarray, axis: int, dtype: Any, out: np.ndarray) -> None:
        out[...] = x
        rows = np.moveaxis(out, axis, 0)
        for level in range((len(rows) - 1).bit_length()):
            later = rows[1 << level :]
            np.copyto(later, rows[: len(later)], where=later != later)


LATEST: Any = _Latest()


@functools.cache
def ufunc_kernel(ufunc: np.ufunc, output: int = 0) -> Kernel:
    """The kernel for one output of a ufunc. Only NumPy's own go by their bare name."""
    name = ufunc.__name__
    if getattr(np, name, None) is not ufunc and ufunc is not LATEST:
        name = f"ufunc:{name}"
    cost = 1 if name in _ARITHMETIC else TRANSCENDENTAL_COST
    if ufunc.nout == 1:
        return Kernel(name, ufunc, cost)
    return Kernel(f"{name}[{output}]", _OneOutput(ufunc, output), cost)


def _cast(x: np.ndarray, *, out: np.ndarray) -> None:
    drops_imaginary = x.dtype.kind == "c" and kind_of(out.dtype) in "iuf"
    np.copyto(out, x.real if drops_imaginary else x, casting="unsafe")


def _where(condition: np.ndarray, x: np.ndarray, y: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = np.where(condition, x, y)


def _real(x: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = x.real


def _imag(x: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = x.imag


def _complex(real: np.ndarray, imag: np.ndarray, *, out: np.ndarray) -> None:
    out.real, out.imag = real, imag


def _bitcast(x: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = x.view(out.dtype)


CAST = Kernel("cast", _cast)
WHERE = Kernel("where", _where)
REAL = Kernel("real", _real)
IMAG = Kernel("imag", _imag)
COMPLEX = Kernel("complex", _complex)
BITCAST = Kernel("bitcast", _bitcast)
"""The same bytes as another type of the same size."""
