"""The monoid that stands for a sum of floats under `sh.init(reproducible=True)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.binned_sums import bins
from sharded.kernels.binned_sums.monoid import BinnedSum
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.dtypes import BFLOAT16, FLOAT32, kind_of
from sharded.kernels.monoids import Monoid, State, UfuncMonoid
from sharded.kernels.program import Fold, Program
from sharded.sharding.box import whole

_CALL = 1 << 13
"""What a call of the NumPy form costs, in elements."""
_patience = 1 << 21
"""The elements that NumPy may still take in this process, which cost about as much as compiling does."""


def _compiles(elements: int) -> bool:
    global _patience
    _patience -= elements + _CALL
    return _patience < 0 and can_compile()


class ReproducibleSum(BinnedSum):
    """Turns to machine code once that pays, outside compiled loops too: on the driver, in merges and at the end.

    Both forms give the same bits, so it does not matter when.
    """

    def _lift_real(self, x: np.ndarray, axes: tuple[int, ...]) -> State:
        if not _compiles(x.size):
            return super()._lift_real(x, axes)
        x = x if x.dtype == BFLOAT16 else x.astype(bins.FLOAT64 if x.itemsize == 8 else FLOAT32, copy=False)
        return _loop(x.dtype, self.carries, axes)([x], [], whole(x.shape), x.shape)[0]

    def _apply(
        self, function: Callable[..., bins.Parts], parts: Sequence[np.ndarray], outs: Sequence[np.ndarray]
    ) -> None:
        if not _compiles(outs[0].size):
            return super()._apply(function, parts, outs)
        from sharded.kernels.compiled.routines.lanewise import lanewise  # so that `import sharded` loads no compiler

        lanewise(function, parts, outs)


@functools.lru_cache(maxsize=256)
def _loop(dtype: np.dtype, carries: bool, axes: tuple[int, ...]) -> Callable[..., list[State]]:
    from sharded.kernels.compiled.loop import compiled_loop

    return compiled_loop(Program((dtype,), (), folds=(Fold(BinnedSum(np.add, dtype, carries), (0,), axes),))).run


def has_reproducible_sum(dtype: np.dtype) -> bool:
    """The bins cover the range of float64, and so not that of a long double."""
    return kind_of(dtype) in "fc" and dtype.char not in "gG"


def reproducible_form(monoid: Monoid, terms: int) -> Monoid:
    """For fibers of so many terms. Anything but a sum of floats stays as it is."""
    is_sum = type(monoid) in (UfuncMonoid, ReproducibleSum) and monoid.ufunc is np.add  # type: ignore[attr-defined]
    if is_sum and has_reproducible_sum(monoid.dtype):
        return ReproducibleSum(np.add, monoid.dtype, terms > bins.MOST_UNCARRIED)
    return monoid
