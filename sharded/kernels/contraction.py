"""Multiplying two blocks and summing over the labels that they share: on BLAS, unless the product is thin or small."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sharded.kernels.compiled.routines import few_vectors
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.compiled.routines.small_products import LONGEST_SIDE, are_small, small_products
from sharded.kernels.compiled.routines.thin_product import is_thin, may_be_thin, thin_product
from sharded.kernels.compiled.routines.vector_products import column_dots, has_rows, row_dots
from sharded.kernels.dtypes import BFLOAT16, FLOAT32, is_narrow
from sharded.kernels.elementwise import CAST
from sharded.kernels.libraries import resources
from sharded.kernels.program import Instruction, Program
from sharded.sharding.box import Shape, whole

Labels = tuple[Hashable, ...]

_EXACT_BELOW = 1 << 53
"""Sums of integers are exact in float64 up to here."""
_WORTH_CONVERTING = 4
"""The rows and columns from which integers go faster through floating-point BLAS."""
_WORTH_A_CALL = 64
"""The length from which a BLAS call for each dot product of a batch pays."""
_KEEPS_THE_GIL = 500
"""`np.matmul` blocks other threads unless its result has more elements than this."""
_WORTH_COMPILING = 1 << 17
"""The elements in an operand."""
_WORTH_A_PASS = 64
"""The shorter side of a matrix from which a few vectors go faster without BLAS."""
_DOT_ROW = 4096
"""A long dot product is summed in rows of this length."""
_WIDENING = Program((BFLOAT16,), (Instruction(CAST, (0,), FLOAT32),), stores=(1,))


@dataclass(frozen=True)
class Contraction:
    """An einsum of two blocks of one dtype. Each label is in at least two of the three, and once in each.

    Narrow floats are multiplied in float32 and give that, so that their totals are rounded only once.
    """

    left: Labels
    right: Labels
    output: Labels

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        strides = (a if a.size >= b.size else b).strides
        return _prepared(self.left, self.right, self.output, a.shape, b.shape, strides, a.dtype, b.dtype)(a, b)


@dataclass(frozen=True)
class ConjugateDots:
    """Dot products with the first block conjugated, without a copy. It is no `Contraction`, which passes may remake."""

    plain: Contraction
    """The same without the conjugate. Both blocks have the same labels."""

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        _, first, second, result = _as_matrices(self.plain, a.shape, b.shape, a.strides)
        a, b = a.transpose(first.axes).reshape(first.shape), b.transpose(second.axes).reshape(second.shape)
        with resources.BLAS_THREADS:
            return np.vecdot(a, b.mT).reshape(result.shape).transpose(result.axes)


@dataclass(frozen=True)
class BothWays:
    """For some rows of a matrix `a`: their terms of `a @ x` and of `y @ a`, in one vector. `y` may be `a @ x`."""

    rows: int
    """Of the whole matrix."""

    def __call__(self, a: np.ndarray, x: np.ndarray, positions: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        out = np.zeros(self.rows + a.shape[1], a.dtype)
        dots, sums = out[positions[0] :][: len(a)], out[self.rows :]
        if a.size >= _WORTH_COMPILING and has_rows(a) and can_compile():
            few_vectors.both_ways(a, np.ascontiguousarray(x), y if y is None else np.ascontiguousarray(y), dots, sums)
        else:
            dots[:] = _multiply(a, x[:, None]).reshape(-1)
            sums[:] = _multiply((dots if y is None else y)[None], a).reshape(-1)
        return out


class _Arrangement(NamedTuple):
    axes: list[int]
    shape: list[int]


@functools.lru_cache(maxsize=1024)
def _prepared(
    left: Labels, right: Labels, output: Labels, a: Shape, b: Shape, strides: Shape, dtype: np.dtype, other: np.dtype
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A contraction of blocks of these shapes. Most are plain matrices, which go straight to BLAS."""
    is_swapped, first, second, result = _as_matrices(Contraction(left, right, output), a, b, strides)
    *batch, rows, depth = first.shape
    columns = second.shape[-1]

    def in_any_way(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = (b, a) if is_swapped else (a, b)
        a, b = a.transpose(first.axes).reshape(first.shape), b.transpose(second.axes).reshape(second.shape)
        return _multiply(a, b).reshape(result.shape).transpose(result.axes)

    is_plain = dtype.char in "fd" and dtype.isnative and dtype == other and min(rows, columns) > 1
    if batch:
        is_plain = is_plain and max(rows, depth, columns) > LONGEST_SIDE
    else:
        is_plain = is_plain and rows * columns > _KEEPS_THE_GIL and not may_be_thin(rows, depth, columns)
    if not is_plain:
        return in_any_way
    # Where a stack's rows can lie as the result has them, no copy has to put them there.
    is_in_order = result.shape == [*batch, rows, columns] and result.axes[-1] == len(batch) + 1
    shape = tuple(result.shape[axis] for axis in result.axes) if is_in_order else (*batch, rows, columns)
    back = sorted(range(len(result.axes)), key=result.axes.__getitem__)

    def by_blas(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = (b, a) if is_swapped else (a, b)
        a, b = a.transpose(first.axes).reshape(first.shape), b.transpose(second.axes).reshape(second.shape)
        a, b, out = _for_blas(a), _for_blas(b), resources.empty(shape, dtype)
        with resources.BLAS_THREADS:
            np.matmul(a, b, out.transpose(back) if is_in_order else out)
        return out if is_in_order else out.reshape(result.shape).transpose(result.axes)

    return by_blas


@functools.lru_cache(maxsize=1024)
def _as_matrices(
    op: Contraction, a: Shape, b: Shape, larger_strides: Shape
) -> tuple[bool, _Arrangement, _Arrangement, _Arrangement]:
    """Whether the blocks change places, how they then become stacks of matrices, and how the product goes back."""
    left, right, sizes = op.left, op.right, dict(zip(op.left + op.right, a + b))
    # Summed axes go in the larger block's own order, so that merging them needs no copy.
    strides = dict(zip(left if math.prod(a) >= math.prod(b) else right, larger_strides))
    summed = sorted((label for label in strides if label not in op.output), key=lambda label: -strides[label])
    batch = [label for label in op.output if label in left and label in right]
    rows = [label for label in op.output if label not in right]
    columns = [label for label in op.output if label not in left]
    if is_swapped := bool(rows and columns and op.output[-1] in rows):  # so that the result is row-major
        left, right, rows, columns = right, left, columns, rows

    def matrices(labels: Labels, *groups: list) -> _Arrangement:
        shape = [sizes[label] for label in batch] + [math.prod(map(sizes.__getitem__, own)) for own in groups]
        return _Arrangement([labels.index(label) for own in (batch, *groups) for label in own], shape)

    order = batch + rows + columns
    result = _Arrangement(list(map(order.index, op.output)), [sizes[label] for label in order])
    return is_swapped, matrices(left, rows, summed), matrices(right, summed, columns), result


def contraction_workspace(dtype: np.dtype) -> int:
    """Operands may be copied for BLAS, and integers and narrow floats widened as well, with their product."""
    if is_narrow(dtype):
        return 2 * FLOAT32.itemsize // dtype.itemsize
    return 1 + 16 // dtype.itemsize if dtype.kind in "biu" else 1


def _multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The elements of `a @ b`, in any shape, for stacks of matrices."""
    if is_narrow(a.dtype):
        a, b = _widened(a), _widened(b)
    rows, columns, dtype = a.shape[-2], b.shape[-1], a.dtype
    is_compilable = dtype.char in "fd" and dtype.isnative and dtype == b.dtype and a.shape[-1] == b.shape[-2]
    if is_compilable and max(a.size, b.size) >= _WORTH_COMPILING and can_compile():
        product = _vector_product(a, b) if a.ndim == 2 else _stacked_products(a, b)
        if product is not None:
            return product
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


def _widened(x: np.ndarray) -> np.ndarray:
    """A stack of narrow matrices as float32, with the same axis contiguous."""
    if x.dtype != BFLOAT16 or x.size < _WORTH_COMPILING or not can_compile():
        return x.astype(FLOAT32)
    from sharded.kernels.compiled.loop import compiled_loop  # here, so that `import sharded` loads no compiler

    is_transposed = abs(x.strides[-2]) < abs(x.strides[-1])
    rows = x.mT if is_transposed else x
    compiled_loop(_WIDENING).run([rows], [out := resources.empty(rows.shape, FLOAT32)], whole(out.shape), out.shape)
    return out.mT if is_transposed else out


def _vector_product(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """By a compiled kernel, if one of the two is a vector or a few, and the other has a contiguous axis."""
    if 1 not in (len(a), b.shape[1]):
        return _few_vectors(a, b)
    matrix, vector = (a, b[:, 0]) if b.shape[1] == 1 else (b.T, a[0])
    if len(matrix) == 1:
        return _long_dot(matrix[0], vector) if has_rows(matrix) and has_rows(vector) else None
    if has_rows(matrix):
        return row_dots(matrix, np.ascontiguousarray(vector))
    return column_dots(matrix.T, vector) if has_rows(matrix.T) else None


def _few_vectors(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    is_right = b.shape[1] < len(a)
    vectors, matrix = (b.T, a.T) if is_right else (a, b)
    if not 1 < len(vectors) <= few_vectors.most_vectors() or min(matrix.shape) < _WORTH_A_PASS or is_thin(a, b):
        return None
    if has_rows(matrix):
        product = few_vectors.weighted_rows(vectors, matrix)
    elif has_rows(matrix.T):
        product = few_vectors.dots_with_rows(vectors, matrix.T)
    else:
        return None
    return np.ascontiguousarray(product.T) if is_right else product


def _long_dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    end = len(a) - len(a) % _DOT_ROW
    return row_dots(a[:end].reshape(-1, _DOT_ROW), b[:end].reshape(-1, _DOT_ROW)).sum() + (a[end:] * b[end:]).sum()


def _stacked_products(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """By a compiled kernel, if the matrices are small, or are vectors in stacks with a contiguous axis."""
    if a.shape[:-2] != b.shape[:-2]:
        return None
    if are_small(a, b):
        return small_products(a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]))
    if a.ndim == 3 and a.shape[1] == b.shape[2] == 1:
        a, b = a[:, 0], b[:, :, 0]
        if has_rows(a) and has_rows(b):
            return row_dots(a, b)
        if has_rows(a.T) and has_rows(b.T):
            return column_dots(a.T, b.T)
    return None


def _has_long_contiguous_rows(*stacks: np.ndarray) -> bool:
    return all(x.shape[-1] >= _WORTH_A_CALL and x.strides[-1] == x.itemsize for x in stacks)


def _magnitude(x: np.ndarray) -> int:
    return max(int(x.max()), -int(x.min()))


def _float_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if is_thin(a, b):
        return thin_product(a, b)
    a, b = _for_blas(a), _for_blas(b)
    with resources.BLAS_THREADS:
        if a.ndim == 2 and len(a) * b.shape[1] <= _KEEPS_THE_GIL and a.flags.forc and b.flags.forc and a.shape[1] > 1:
            return np.dot(a, b)
        return np.matmul(a, b, out=resources.empty((*a.shape[:-1], b.shape[-1]), a.dtype))


def _for_blas(x: np.ndarray) -> np.ndarray:
    """BLAS takes matrices with one axis contiguous, and the other at any pitch that does not overlap."""
    if x.flags.c_contiguous:
        return x
    for inner, outer in ((-1, -2), (-2, -1)):
        contiguous = x.shape[inner] == 1 or x.strides[inner] == x.itemsize
        if contiguous and (x.shape[outer] == 1 or x.strides[outer] >= x.shape[inner] * x.itemsize):
            return x
    return np.ascontiguousarray(x)
