"""The elementwise kernels whose compiled form gives the very bits that NumPy gives."""

from __future__ import annotations

import functools
import operator
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sharded.kernels.compiled import bfloat16, complex_lanes
from sharded.kernels.compiled.complex_lanes import Pair, is_pair, part_dtype
from sharded.kernels.compiled.ir import BOOL, FLOAT64, INT32, INT64, Code, Lanes, fma, is_representable, where
from sharded.kernels.compiled.math.vector_math import FUNCTIONS
from sharded.kernels.dtypes import BFLOAT16, FLOAT32, working_dtype
from sharded.kernels.elementwise import Kernel

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _extremum(largest: bool, x: Lanes, y: Lanes) -> Lanes:
    if x.dtype.kind == "f" and not _IS_X86:
        return x.intrinsic("maximum" if largest else "minimum", y)
    # NumPy follows the processor, and x86 takes the second of two zeros whatever their signs.
    chosen = where(x > y if largest else x < y, x, y)
    return where(x.isnan(), x, chosen) if x.dtype.kind == "f" else chosen


def _extremum_skipping_nan(largest: bool, x: Lanes, y: Lanes) -> Lanes:
    return where(y.isnan(), x, where(x.isnan(), y, _extremum(largest, x, y)))


def _sign(x: Lanes) -> Lanes:
    return where(x.isnan(), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def _shift_fits(amount: Lanes) -> Lanes:
    return amount.bits() < 8 * amount.dtype.itemsize


def _unsigned_divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Processors divide vectors only of floats. Each estimate of the quotient is low, the last by 0 or 1."""
    real = FLOAT64 if x.dtype.itemsize > 2 else np.dtype(np.float32)
    inverse = (1 - 4 * float(np.finfo(real).eps)) / y.astype(real)  # low by more than four roundings add
    quotient, rest = x.like(0), x
    for _ in range(1 + (x.dtype.itemsize == 8)):
        estimate = (rest.astype(real) * inverse).astype(x.dtype)
        quotient, rest = quotient + estimate, rest - estimate * y
    return where(rest >= y, quotient + 1, quotient), where(rest >= y, rest - y, rest)


def _integer_divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    divisor = where(y.differs(0), y, 1)
    quotient, rest = (own.view(x.dtype) for own in _unsigned_divmod(abs(x).bits(), abs(divisor).bits()))
    if x.dtype.kind == "i":
        is_negative = (x ^ divisor) < 0
        rounds_down = is_negative & rest.differs(0)
        quotient = where(rounds_down, ~quotient, where(is_negative, -quotient, quotient))
        rest = where(x < 0, -rest, rest)
        rest = where(rounds_down, rest + y, rest)
    return where(y.differs(0), quotient, 0), rest


def _fmod(x: Lanes, y: Lanes) -> Lanes:
    """Exact. While the quotient is small, rounding makes it at most one too large; the C library takes the rest."""
    size, step = abs(x), abs(y)
    quotient = (size / step).intrinsic("trunc")
    rest = fma(-quotient, step, size)
    result = where(rest < 0, rest + step, rest).intrinsic("copysign", x)
    hard = (quotient >= 2.0 ** np.finfo(x.dtype).nmant) | step.equals(np.inf)
    return x.code.if_any(hard, lambda: x.binary("frem", y), lambda: result)


def _float_divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Rounds where NumPy does, and gives zeros the signs that it gives them."""
    rest = _fmod(x, y)
    rounded_up = rest.differs(0) & ((rest < 0) ^ (y < 0))
    nearly_whole = (x - rest) / y - rounded_up.astype(x.dtype)
    floor = nearly_whole.intrinsic("floor")
    quotient = where(nearly_whole - floor > 0.5, floor + 1, floor)
    quotient = where(nearly_whole.equals(0), (x * 0) * y.like(1).intrinsic("copysign", y), quotient)
    remainder = where(rounded_up, rest + y, rest).intrinsic("copysign", y)
    return where(y.equals(0), x * y.like(np.inf).intrinsic("copysign", y), quotient), remainder


def _divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Rounds down."""
    return _float_divmod(x, y) if x.dtype.kind == "f" else _integer_divmod(x, y)


def _rounding(intrinsic: str) -> Callable[[Lanes], Lanes]:
    return lambda x: x.intrinsic(intrinsic) if x.dtype.kind == "f" else x


_ANY, _NUMBERS, _INTEGERS, _BITS, _FLOATS = "biuf", "iuf", "iu", "biu", "f"

OPERATIONS: dict[str, tuple[str, Callable[..., Lanes]]] = {
    "add": (_ANY, lambda x, y: x | y if x.dtype == BOOL else x + y),
    "subtract": (_NUMBERS, operator.sub),
    "multiply": (_ANY, operator.mul),
    "divide": (_FLOATS, operator.truediv),
    "floor_divide": (_NUMBERS, lambda x, y: _divmod(x, y)[0]),
    "remainder": (_NUMBERS, lambda x, y: _divmod(x, y)[1]),
    "fmod": (_FLOATS, _fmod),
    "negative": (_NUMBERS, operator.neg),
    "positive": (_NUMBERS, lambda x: x),
    "conjugate": (_NUMBERS, lambda x: x),
    "real": (_ANY, lambda x: x),
    "absolute": (_ANY, abs),
    "fabs": (_FLOATS, abs),
    "square": (_NUMBERS, lambda x: x * x),
    "reciprocal": (_FLOATS, lambda x: 1 / x),
    "sqrt": (_FLOATS, lambda x: x.intrinsic("sqrt")),
    "sign": (_NUMBERS, _sign),
    "copysign": (_FLOATS, lambda x, y: x.intrinsic("copysign", y)),
    "signbit": (_FLOATS, lambda x: x.view(np.dtype(f"i{x.dtype.itemsize}")) < 0),
    "latest": (_FLOATS, lambda x, y: where(y.isnan(), x, y)),
    "maximum": (_ANY, functools.partial(_extremum, True)),
    "minimum": (_ANY, functools.partial(_extremum, False)),
    "fmax": (_ANY, functools.partial(_extremum_skipping_nan, True)),
    "fmin": (_ANY, functools.partial(_extremum_skipping_nan, False)),
    "floor": (_ANY, _rounding("floor")),
    "ceil": (_ANY, _rounding("ceil")),
    "trunc": (_ANY, _rounding("trunc")),
    "rint": (_FLOATS, _rounding("rint")),
    "equal": (_ANY, Lanes.equals),
    "not_equal": (_ANY, Lanes.differs),
    "less": (_ANY, operator.lt),
    "less_equal": (_ANY, operator.le),
    "greater": (_ANY, operator.gt),
    "greater_equal": (_ANY, operator.ge),
    "logical_and": (_ANY, lambda x, y: x.astype(BOOL) & y.astype(BOOL)),
    "logical_or": (_ANY, lambda x, y: x.astype(BOOL) | y.astype(BOOL)),
    "logical_xor": (_ANY, lambda x, y: x.astype(BOOL) ^ y.astype(BOOL)),
    "logical_not": (_ANY, lambda x: x.equals(0)),
    "bitwise_and": (_BITS, operator.and_),
    "bitwise_or": (_BITS, operator.or_),
    "bitwise_xor": (_BITS, operator.xor),
    "invert": (_BITS, operator.invert),
    "left_shift": (_INTEGERS, lambda x, y: where(_shift_fits(y), x << y, 0)),
    "right_shift": (_INTEGERS, lambda x, y: where(_shift_fits(y), x >> y, -(x < 0).astype(x.dtype))),
    "isnan": (_ANY, Lanes.isnan),
    "isinf": (_FLOATS, lambda x: abs(x).equals(np.inf)),
    "isfinite": (_FLOATS, Lanes.isfinite),
}
"""By name: the kinds of operand that a kernel takes, all of one dtype, and how to compute it."""


def _cast(x: Lanes, dtype: np.dtype) -> Lanes | None:
    if x.dtype.kind != "f" or dtype.kind in "bf":
        return x.astype(dtype)
    if not _IS_X86 or dtype not in (INT32, INT64):
        return None
    # Out of range, NumPy gives what the processor does: on x86, the lowest integer.
    lowest = float(np.iinfo(dtype).min)
    return where(abs(x) < -lowest, x, lowest).astype(dtype)


def apply(kernel: Kernel, operands: Sequence[Lanes], dtype: np.dtype) -> Lanes | None:
    """Emits a kernel. Returns None if it has no exact compiled form for these types."""
    first = operands[0]
    result = None
    if dtype == BFLOAT16:
        result = first if kernel.name == "cast" else apply(kernel, operands, FLOAT32)
        return result and bfloat16.rounded(kernel, result)
    if any(is_pair(x.dtype) for x in operands) or is_pair(dtype):
        result = complex_lanes.apply(kernel.name, operands, dtype)
    elif kernel.vector:
        result = FUNCTIONS[kernel.name](*operands)
    elif kernel.name == "cast":
        result = _cast(first, dtype)
    elif kernel.name == "bitcast" and BOOL not in (first.dtype, dtype):
        result = first.view(dtype)
    elif kernel.name == "where" and operands[1].dtype == operands[2].dtype:
        result = where(first.astype(BOOL), operands[1], operands[2])
    elif kernel.name in OPERATIONS and all(x.dtype == first.dtype for x in operands):
        kinds, operation = OPERATIONS[kernel.name]
        result = operation(*operands) if first.dtype.kind in kinds else None
    return result if result is not None and result.dtype == dtype else None


def has_lanes(dtype: np.dtype) -> bool:
    """Whether a compiled program can load and store it."""
    return is_representable(dtype) or is_pair(dtype) or dtype == BFLOAT16


def lane_dtype(dtype: np.dtype) -> np.dtype:
    """That of the vectors which hold such numbers in registers."""
    return working_dtype(part_dtype(dtype))


def can_apply(kernel: Kernel, operands: Sequence[np.dtype], dtype: np.dtype) -> bool:
    if not operands or not all(map(has_lanes, [*operands, dtype])):
        return False
    if BFLOAT16 in (*operands, dtype) and not bfloat16.is_as_float32(kernel, [*operands, dtype]):
        return False
    code = Code()
    zeros = [code.constant(0, lane_dtype(operand), 1) for operand in operands]
    values: list[Any] = [Pair(x, x) if is_pair(operand) else x for x, operand in zip(zeros, operands)]
    return apply(kernel, values, dtype) is not None
