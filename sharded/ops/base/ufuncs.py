"""Every elementwise ufunc of NumPy, under each of its names. The stub declares their types."""

import numpy as np

from sharded.ops.base.ufunc_class import from_numpy

_NAMES = {
    "arithmetic": "add subtract multiply divide true_divide floor_divide remainder mod fmod divmod gcd lcm reciprocal",
    "signs": "negative positive absolute abs fabs sign signbit copysign heaviside conjugate conj",
    "powers": "power pow float_power sqrt cbrt square hypot exp exp2 expm1",
    "logarithms": "log log2 log10 log1p logaddexp logaddexp2",
    "trigonometry": "sin cos tan arcsin asin arccos acos arctan atan arctan2 atan2 degrees rad2deg radians deg2rad",
    "hyperbolic": "sinh cosh tanh arcsinh asinh arccosh acosh arctanh atanh",
    "bits": "bitwise_and bitwise_or bitwise_xor invert bitwise_invert bitwise_not bitwise_count",
    "shifts": "left_shift bitwise_left_shift right_shift bitwise_right_shift",
    "comparisons": "equal not_equal less less_equal greater greater_equal maximum minimum fmax fmin",
    "logic": "logical_and logical_or logical_xor logical_not isfinite isinf isnan isnat",
    "floating point": "floor ceil trunc rint modf frexp ldexp nextafter spacing",
}

__all__ = sorted(name for names in _NAMES.values() for name in names.split())
globals().update({name: from_numpy(getattr(np, name)) for name in __all__})
