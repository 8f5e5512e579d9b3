"""Every elementwise ufunc of NumPy, under its own name."""

import numpy as np

from sharded.ops.base.ufunc_class import from_numpy

absolute = from_numpy(np.absolute)
add = from_numpy(np.add)
arccos = from_numpy(np.arccos)
arccosh = from_numpy(np.arccosh)
arcsin = from_numpy(np.arcsin)
arcsinh = from_numpy(np.arcsinh)
arctan = from_numpy(np.arctan)
arctan2 = from_numpy(np.arctan2)
arctanh = from_numpy(np.arctanh)
bitwise_and = from_numpy(np.bitwise_and)
bitwise_count = from_numpy(np.bitwise_count)
bitwise_or = from_numpy(np.bitwise_or)
bitwise_xor = from_numpy(np.bitwise_xor)
cbrt = from_numpy(np.cbrt)
ceil = from_numpy(np.ceil)
conjugate = from_numpy(np.conjugate)
copysign = from_numpy(np.copysign)
cos = from_numpy(np.cos)
cosh = from_numpy(np.cosh)
deg2rad = from_numpy(np.deg2rad)
degrees = from_numpy(np.degrees)
divide = from_numpy(np.divide)
divmod = from_numpy(np.divmod)
equal = from_numpy(np.equal)
exp = from_numpy(np.exp)
exp2 = from_numpy(np.exp2)
expm1 = from_numpy(np.expm1)
fabs = from_numpy(np.fabs)
float_power = from_numpy(np.float_power)
floor = from_numpy(np.floor)
floor_divide = from_numpy(np.floor_divide)
fmax = from_numpy(np.fmax)
fmin = from_numpy(np.fmin)
fmod = from_numpy(np.fmod)
frexp = from_numpy(np.frexp)
gcd = from_numpy(np.gcd)
greater = from_numpy(np.greater)
greater_equal = from_numpy(np.greater_equal)
heaviside = from_numpy(np.heaviside)
hypot = from_numpy(np.hypot)
invert = from_numpy(np.invert)
isfinite = from_numpy(np.isfinite)
isinf = from_numpy(np.isinf)
isnan = from_numpy(np.isnan)
isnat = from_numpy(np.isnat)
lcm = from_numpy(np.lcm)
ldexp = from_numpy(np.ldexp)
left_shift = from_numpy(np.left_shift)
less = from_numpy(np.less)
less_equal = from_numpy(np.less_equal)
log = from_numpy(np.log)
log10 = from_numpy(np.log10)
log1p = from_numpy(np.log1p)
log2 = from_numpy(np.log2)
logaddexp = from_numpy(np.logaddexp)
logaddexp2 = from_numpy(np.logaddexp2)
logical_and = from_numpy(np.logical_and)
logical_not = from_numpy(np.logical_not)
logical_or = from_numpy(np.logical_or)
logical_xor = from_numpy(np.logical_xor)
maximum = from_numpy(np.maximum)
minimum = from_numpy(np.minimum)
modf = from_numpy(np.modf)
multiply = from_numpy(np.multiply)
negative = from_numpy(np.negative)
nextafter = from_numpy(np.nextafter)
not_equal = from_numpy(np.not_equal)
positive = from_numpy(np.positive)
power = from_numpy(np.power)
rad2deg = from_numpy(np.rad2deg)
radians = from_numpy(np.radians)
reciprocal = from_numpy(np.reciprocal)
remainder = from_numpy(np.remainder)
right_shift = from_numpy(np.right_shift)
rint = from_numpy(np.rint)
sign = from_numpy(np.sign)
signbit = from_numpy(np.signbit)
sin = from_numpy(np.sin)
sinh = from_numpy(np.sinh)
spacing = from_numpy(np.spacing)
sqrt = from_numpy(np.sqrt)
square = from_numpy(np.square)
subtract = from_numpy(np.subtract)
tan = from_numpy(np.tan)
tanh = from_numpy(np.tanh)
trunc = from_numpy(np.trunc)

abs = absolute
acos = arccos
acosh = arccosh
asin = arcsin
asinh = arcsinh
atan = arctan
atan2 = arctan2
atanh = arctanh
bitwise_invert = invert
bitwise_left_shift = left_shift
bitwise_not = invert
bitwise_right_shift = right_shift
conj = conjugate
mod = remainder
pow = power
true_divide = divide

__all__ = [
    "abs",
    "absolute",
    "acos",
    "acosh",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_count",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "conj",
    "conjugate",
    "copysign",
    "cos",
    "cosh",
    "deg2rad",
    "degrees",
    "divide",
    "divmod",
    "equal",
    "exp",
    "exp2",
    "expm1",
    "fabs",
    "float_power",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "frexp",
    "gcd",
    "greater",
    "greater_equal",
    "heaviside",
    "hypot",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "isnat",
    "lcm",
    "ldexp",
    "left_shift",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "mod",
    "modf",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "power",
    "rad2deg",
    "radians",
    "reciprocal",
    "remainder",
    "right_shift",
    "rint",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "spacing",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "true_divide",
    "trunc",
]  # fmt: skip
