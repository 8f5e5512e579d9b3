"""Monoids that keep track of magnitudes, since a part of a sum or a product may overflow where the whole does not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sharded.kernels.dtypes import finfo, kind_of
from sharded.kernels.monoids import Monoid, State, UfuncMonoid, reduce_as_tree, widened, without_axes
from sharded.sharding.box import Box, Shape

_EXPONENT = np.dtype(np.int64)
_RISING = (np.hypot, np.logaddexp, np.logaddexp2)
ABOVE_ONE = 1 + 2.0**-52
_MANTISSAS = 512
"""The product of this many is still a normal number."""


def _scaled(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.asarray(np.ldexp(x, exponent))
    result = np.empty_like(x)
    result.real, result.imag = np.ldexp(x.real, exponent), np.ldexp(x.imag, exponent)
    return result


def _split(x: np.ndarray) -> State:
    """As `np.frexp`. The parts of a complex number share an exponent."""
    if x.dtype.kind == "c":
        exponent = np.frexp(np.maximum(abs(x.real), abs(x.imag)))[1]
        mantissa = _scaled(x, -exponent)
    else:
        mantissa, exponent = np.frexp(x)
    return np.asarray(mantissa), np.asarray(exponent, _EXPONENT)


class Product(UfuncMonoid):
    """A floating-point product. The state is (mantissa, exponent), which neither overflows nor underflows."""

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return widened(self.dtype), _EXPONENT

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        x, wide = operands[0], widened(self.dtype)
        try:
            with np.errstate(over="raise", under="raise"):
                return _split(np.asarray(np.multiply.reduce(x, axes, wide)))
        except FloatingPointError:
            pass
        kept = without_axes(x.shape, axes)
        fibers = np.moveaxis(x, axes, range(-len(axes), 0)).astype(wide, "C", copy=False).reshape(math.prod(kept), -1)
        fibers, exponents = _split(fibers)
        exponent = exponents.sum(axis=1)
        while fibers.shape[1] > 1:
            fibers, exponents = _split(np.multiply.reduceat(fibers, np.arange(0, fibers.shape[1], _MANTISSAS), axis=1))
            exponent += exponents.sum(axis=1)
        return fibers.reshape(kept), exponent.reshape(kept)

    def merge(self, a: State, b: State) -> State:
        mantissa, exponent = _split(a[0] * b[0])
        exponent += a[1]
        exponent += b[1]
        return mantissa, exponent

    def finish(self, state: State) -> np.ndarray:
        return _scaled(*state).astype(self.dtype, copy=False)


class BoundedTotal(UfuncMonoid):
    """A floating-point sum or product. The state is (total, bound), and no partial result exceeds the bound.

    That is the sum of the magnitudes, or the product of those above 1. A negative factor counts as just above 1 at
    least, so the bound is 1 only if all factors lie in [0, 1].
    """

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        wide = widened(self.dtype)
        return wide, np.finfo(wide).dtype

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        x = np.ascontiguousarray(operands[0])  # so that both reductions round alike
        sizes = np.abs(x)
        if self.ufunc is np.multiply:
            sizes = np.maximum(sizes, np.where(x.real < 0, ABOVE_ONE, 1.0))
        return tuple(reduce_as_tree(self.ufunc, part, axes, own) for part, own in zip((x, sizes), self.state_dtypes))

    def merge(self, a: State, b: State) -> State:
        for own, other in zip(a, b):
            self.ufunc(own, other, out=own)
        return a

    def may_leave_range(self, state: State) -> np.ndarray:
        """Where some order of the terms could overflow or underflow. A NaN among them decides the result in any."""
        (total, bound), limits = state, finfo(self.dtype)
        if self.ufunc is np.add:
            return bound > limits.max / 2
        least = 2 * limits.smallest_normal
        return (bound > 1 / least) | (abs(total) < bound * least)  # total / bound is the product of those below 1


def scan_direction(monoid: Monoid, own: State, through: State) -> np.ndarray:
    """1 where a scan never falls within a part, -1 where it never rises, and else 0.

    `own` is the total of that part, and `through` includes the earlier ones.
    """
    assert isinstance(monoid, UfuncMonoid)
    if not isinstance(monoid, BoundedTotal) or monoid.dtype.kind == "c":
        return np.array(int(monoid.ufunc in _RISING))
    total, bound = own
    if monoid.ufunc is np.add:
        direction = np.sign(total) * (abs(total) == bound)
    else:
        direction = np.sign(through[0]) * np.where(bound == 1, -1, total == bound)
    return np.where(monoid.may_leave_range(through) | np.isnan(direction), 0, direction)


def is_float_product(ufunc: object, dtype: np.dtype) -> bool:
    return ufunc is np.multiply and kind_of(dtype) in "fc"


def reduction_monoid(ufunc: np.ufunc, dtype: np.dtype) -> UfuncMonoid:
    return (Product if is_float_product(ufunc, dtype) else UfuncMonoid)(ufunc, dtype)


def scan_monoid(ufunc: np.ufunc, dtype: np.dtype) -> UfuncMonoid:
    """Gives the totals from which the devices along a scan's axis start."""
    return (BoundedTotal if ufunc in (np.add, np.multiply) and kind_of(dtype) in "fc" else UfuncMonoid)(ufunc, dtype)
