"""bfloat16 in registers: lanes of float32 whose low halves are zero. As in ml_dtypes, each result is rounded."""

from __future__ import annotations

import platform
from collections.abc import Sequence

import numpy as np

from sharded.kernels.compiled.ir import BOOL, FLOAT64, Lanes, where
from sharded.kernels.dtypes import BFLOAT16, FLOAT32
from sharded.kernels.elementwise import Kernel

STORED, _WORD = np.dtype(np.uint16), np.dtype(np.uint32)

_ROUNDED = frozenset({"cast", "add", "subtract", "multiply", "divide", "square", "reciprocal", "sqrt"})
_EXACT = frozenset(
    """where negative positive conjugate absolute fabs copysign signbit floor ceil trunc rint equal not_equal less
    less_equal greater greater_equal logical_and logical_or logical_xor logical_not isnan isinf isfinite""".split()  # noqa: SIM905
)
if platform.machine().lower() in ("x86_64", "amd64"):  # elsewhere, those of float32 choose otherwise between zeros
    _EXACT |= {"maximum", "minimum", "fmax", "fmin"}


def is_as_float32(kernel: Kernel, dtypes: Sequence[np.dtype]) -> bool:
    """Whether a kernel that takes or gives bfloat16 is that of float32, rounded."""
    is_known = kernel.vector or kernel.name in _ROUNDED or kernel.name in _EXACT
    return is_known and all(dtype in (BFLOAT16, FLOAT32, FLOAT64, BOOL) for dtype in dtypes)


def loaded(stored: Lanes) -> Lanes:
    return (stored.astype(_WORD) << 16).view(FLOAT32)


def to_store(x: Lanes) -> Lanes:
    return (x.bits() >> 16).astype(STORED)


def rounded(kernel: Kernel, x: Lanes) -> Lanes:
    """A kernel's result to the nearest, with ties to even."""
    if kernel.name in _EXACT:
        return x
    x = _rounded_to_odd(x) if x.dtype == FLOAT64 else x.astype(FLOAT32)
    bits = x.bits()
    nearest = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(FLOAT32)
    # Plain arithmetic gives a NaN of its operands' or the default one, and neither has low bits that could carry.
    return where(x.isnan(), x.like(np.nan), nearest) if kernel.vector or kernel.name == "cast" else nearest


def _rounded_to_odd(x: Lanes) -> Lanes:
    """As float32, with the last bit set if any were lost, so that rounding again is as good as rounding once."""
    nearest = x.astype(FLOAT32)
    back = nearest.astype(FLOAT64)
    return (nearest.bits() - (abs(back) > abs(x)).astype(_WORD) | back.differs(x).astype(_WORD)).view(FLOAT32)
