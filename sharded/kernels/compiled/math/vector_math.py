"""Transcendental functions in SIMD form, for float32 and float64, within 2 ulp.

Each reduces its argument to a short interval, with the constants split in two so that the reduction
loses nothing, and evaluates a polynomial there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from sharded.kernels.compiled.ir import Lanes
from sharded.kernels.compiled.math import exponentials, logarithms, powers, trigonometry
from sharded.kernels.compiled.math.floats import LN2, LN10

FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log2": functools.partial(logarithms.log_to_base, LN2),
    "log10": functools.partial(logarithms.log_to_base, LN10),
    "log1p": logarithms.log1p,
    "logaddexp": logarithms.logaddexp,
    "logaddexp2": logarithms.logaddexp2,
    "arcsinh": logarithms.arcsinh,
    "arccosh": logarithms.arccosh,
    "arctanh": logarithms.arctanh,
    "power": powers.power,
    "cube": powers.cube,
    "hypot": powers.hypot,
    "cbrt": powers.cbrt,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "arcsin": trigonometry.arcsin,
    "arccos": trigonometry.arccos,
    "arctan": trigonometry.arctan,
    "arctan2": trigonometry.arctan2,
}
