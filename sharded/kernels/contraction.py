"""Multiplying two blocks and summing over the labels that they share: on BLAS, unless the product is thin."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from sharded.kernels.compiled.routines.thin_product import is_thin, thin_product

Labels = tuple[Hashable, ...]

_EXACT_BELOW = 1 << 53
"""Sums of integers are exact in float64 up to here."""
_WORTH_CONVERTING = 4
"""The rows and columns from which integers go faster through floating-point BLAS."""
_WORTH_A_CALL = 64
"""The length from which a BLAS call for each dot product of a batch pays."""
_KEEPS_THE_GIL = 500
"""`np.matmul` blocks other threads unless its result has more elements than this."""


@dataclass(frozen=True)
class Contraction:
    """An einsum of two blocks of one dtype. Each label is in at least two of the three, and once in each."""

    left: Labels
    right: Labels
    output: Labels

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        sizes = dict(zip(self.left + self.right, a.shape + b.shape))
        batch = [label for label in self.output if label in self.left and label in self.right]
        rows = [label for label in self.output if label not in self.right]
        columns = [label for label in self.output if label not in self.left]
        # Summed axes go in the larger block's own order, so that merging them needs no copy.
        strides = dict(zip(self.left, a.strides) if a.size >= b.size else zip(self.right, b.strides))
        summed = sorted((label for label in strides if label not in self.output), key=lambda label: -strides[label])

        def matrices(x: np.ndarray, labels: Labels, first: list, second: list) -> np.ndarray:
            x = x.transpose([labels.index(label) for label in batch + first + second])
            return x.reshape(*x.shape[: len(batch)], *(math.prod(map(sizes.__getitem__, g)) for g in (first, second)))

        if rows and columns and self.output[-1] in rows:  # the other way round, the result is row-major
            order = batch + columns + rows
            product = _multiply(matrices(b, self.right, columns, summed), matrices(a, self.left, summed, rows))
        else:
            order = batch + rows + columns
            product = _multiply(matrices(a, self.left, rows, summed), matrices(b, self.right, summed, columns))
        return product.reshape([sizes[label] for label in order]).transpose(list(map(order.index, self.output)))


def contraction_workspace(dtype: np.dtype) -> int:
    """Operands may be copied for BLAS, and integers widened as well, with their product."""
    return 1 + 16 // dtype.itemsize if dtype.kind in "biu" else 1


def _multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` for stacks of matrices."""
    rows, columns, dtype = a.shape[-2], b.shape[-1], a.dtype
    if dtype.char in "fdFD":
        if a.ndim > 2 and rows == columns == 1 and not _has_long_contiguous_rows(a, b.mT):
            return np.einsum("...ik,...kj->...ij", a, b)
        return _float_product(a, b)
    if dtype.kind == "f":
        return a @ b
    if dtype.kind in "biu" and min(rows, columns) >= _WORTH_CONVERTING and a.size and b.size:
        if dtype.kind == "b":
            return _float_product(a.astype(np.float32), b.astype(np.float32)) > 0
        if _magnitude(a) * _magnitude(b) * a.shape[-1] < _EXACT_BELOW:
            return _float_product(a.astype(float), b.astype(float)).astype(np.int64).astype(dtype, copy=False)
    return np.einsum("...ik,...kj->...ij", a, b)


def _has_long_contiguous_rows(*stacks: np.ndarray) -> bool:
    return all(x.shape[-1] >= _WORTH_A_CALL and x.strides[-1] == x.itemsize for x in stacks)


def _magnitude(x: np.ndarray) -> int:
    return max(int(x.max()), -int(x.min()))


def _float_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if is_thin(a, b):
        return thin_product(a, b)
    a, b = _for_blas(a), _for_blas(b)
    if a.ndim == 2 and len(a) * b.shape[1] <= _KEEPS_THE_GIL and a.flags.forc and b.flags.forc and a.shape[1] > 1:
        return np.dot(a, b)
    return np.matmul(a, b)


def _for_blas(x: np.ndarray) -> np.ndarray:
    """BLAS takes matrices with one axis contiguous, and the other at any pitch that does not overlap."""
    for inner, outer in ((-1, -2), (-2, -1)):
        contiguous = x.shape[inner] == 1 or x.strides[inner] == x.itemsize
        if contiguous and (x.shape[outer] == 1 or x.strides[outer] >= x.shape[inner] * x.itemsize):
            return x
    return np.ascontiguousarray(x)
