"""Special functions. SciPy is slow to import, so that waits until one is used."""

from __future__ import annotations

import inspect

import numpy as np

from sharded.kernels.elementwise import TRANSCENDENTAL_COST, Kernel


def scipy_ufunc(name: str) -> np.ufunc:
    import scipy.special

    return inspect.unwrap(getattr(scipy.special, name))  # SCIPY_ARRAY_API=1 puts a function around it


def _hurwitz_zeta(order: np.ndarray, x: np.ndarray, *, out: np.ndarray) -> None:
    scipy_ufunc("zeta")(order, x, out)


HURWITZ_ZETA = Kernel("hurwitz_zeta", _hurwitz_zeta, TRANSCENDENTAL_COST)
"""Up to a factor, the derivatives of the digamma function."""
