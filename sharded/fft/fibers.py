"""One transform along one axis. A fiber is cut into shorter transforms if it must be, or if that costs less."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph.build import placed
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.graph.results import ResultType
from sharded.kernels.libraries.fourier import Fourier, transform_additions
from sharded.ops.base.array_steps import along, converted, joined, reshaped, with_length
from sharded.ops.base.composite import Operation
from sharded.ops.base.elementwise import from_parts
from sharded.ops.base.operands import INDEX
from sharded.ops.base.ufuncs import cos, rint, sin
from sharded.ops.creation.arrays import zeros
from sharded.ops.creation.ranges import arange
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.transforms.custom import linear_map

ALWAYS_WHOLE = 32
"""Fibers up to this long are never cut, however small memory is."""
FIBERS_IN_MEMORY = 32
"""A whole fiber takes no more than one part in this many of a device's memory."""


@dataclass(frozen=True)
class Transform(Operation):
    """One transform of every fiber, which the limits of the plan may cut into shorter ones."""

    op: Fourier

    def definition(self, *inputs: Array) -> Array:
        return linear_map(functools.partial(transform, self.op), functools.partial(_transposed, self.op))(*inputs)

    def fast_form(self, limits: Limits, *inputs: Array) -> Array:
        return _forward(limits, self.op, *inputs)

    def batched(self, mapped: tuple[bool, ...]) -> Transform:
        return Transform(replace(self.op, axis=self.op.axis + 1))


def transform(op: Fourier, x: Array) -> Array:
    """`x` has the dtype and the length that `op` takes. The result has its sharding."""
    return Transform(op)([x], _result_type(op, x))[0]


def _result_type(op: Fourier, x: Array) -> ResultType:
    dtype = np.finfo(x.dtype).dtype if op.kind == "irfft" else np.result_type(x.dtype, 1j)
    length = op.length // 2 + 1 if op.kind == "rfft" else op.length
    return ResultType(with_length(x.shape, op.axis, length), dtype, node_of(x).placement)


def resized(x: Array, axis: int, length: int) -> Array:
    """Cut short, or followed by zeros."""
    if length <= x.shape[axis]:
        return along(x, axis, slice(length))
    return joined([x, zeros(with_length(x.shape, axis, length - x.shape[axis]), x.dtype)], axis)


def _forward(limits: Limits, op: Fourier, x: Array) -> Array:
    if not x.size or _takes_whole_fibers(limits, op, x):
        result = _by_kernel(op, x)
    elif (rows := _factor(op.length, _longest_fiber(limits, x))) > 1:
        result = (_four_step_to_real if op.kind == "irfft" else _four_step)(limits, op, x, rows)
    elif op.kind == "rfft":
        full = _bluestein(limits, replace(op, kind="fft"), converted(x, np.result_type(x.dtype, 1j)))
        result = resized(full, op.axis, op.length // 2 + 1)
    elif op.kind == "irfft":
        result = _bluestein(limits, replace(op, kind="ifft"), resized(_doubled(op, x), op.axis, op.length)).real
    else:
        result = _bluestein(limits, op, x)
    return wrap(placed(node_of(result), node_of(x).placement))


def _transposed(op: Fourier, cotangent: Array) -> Array:
    if op.kind == "rfft":
        return transform(replace(op, kind="fft"), resized(cotangent, op.axis, op.length)).real
    if op.kind == "irfft":
        return _doubled(op, transform(replace(op, kind="rfft"), cotangent).conj())
    return transform(op, cotangent)  # its matrix is symmetric


def _longest_fiber(limits: Limits, x: Array) -> int:
    return max(ALWAYS_WHOLE, limits.memory // FIBERS_IN_MEMORY // np.result_type(x.dtype, 1j).itemsize)


def _takes_whole_fibers(limits: Limits, op: Fourier, x: Array) -> bool:
    """They must fit. If they are too few to go round the devices that share them, it must also cost less."""
    n, fibers, devices = op.length, x.size // x.shape[op.axis], node_of(x).placement.grid[op.axis]
    if n > _longest_fiber(limits, x):
        return False
    if n <= ALWAYS_WHOLE or fibers >= devices:
        return True
    itemsize, elements = np.result_type(x.dtype, 1j).itemsize, n / 2 if op.is_real else n
    speed = math.sqrt(max(1, min(devices, limits.devices_per_host) // fibers))  # its threads share the memory's speed
    whole = Work(transform_additions(n) / speed, memory_bytes=6 * itemsize, moved_bytes=2 * itemsize).times(elements)
    if (rows := _factor(n, n)) > 1:
        additions, transforms = transform_additions(rows) + transform_additions(n // rows), 1
    else:  # as a convolution, of twice the length
        additions, transforms, elements = 2 * transform_additions(1 << n.bit_length() // 2), 3, 2 * n
    each = Work(additions, memory_bytes=20 * itemsize, moved_bytes=3 * itemsize)
    cut = each.times(elements * fibers / devices).plus(Work(messages=devices - 1, blocks=2).times(4))
    return limits.cost(whole) <= transforms * limits.cost(cut)


def _by_kernel(op: Fourier, x: Array) -> Array:
    labels = tuple(range(x.ndim))
    output = tuple("result" if label == op.axis else label for label in labels)
    blockwise = Blockwise(op, (labels,), output, frozenset([op.axis, "result"]), workspace=op.workspace)
    return wrap(Node(blockwise, (node_of(x),), *_result_type(op, x)))


def _counting(length: int, axis: int, ndim: int) -> Array:
    return reshaped(arange(length), (length, *[1] * (ndim - axis - 1)))


def _doubled(op: Fourier, half: Array) -> Array:
    """Half of a real signal's spectrum, where each term also stands for its mirror image if it has one."""
    k = _counting(half.shape[op.axis], op.axis, half.ndim)
    return half * converted(2 - (2 * k % op.length == 0), np.finfo(half.dtype).dtype)


def _roots_of_unity(sign: int, exponents: Array, order: int, dtype: np.dtype) -> Array:
    """The exponents are integers within `order` of zero, so the error does not grow with the length."""
    part = np.finfo(dtype).dtype
    wide = np.promote_types(part, float).type
    angle = converted(exponents, wide) * (sign * 8 * np.arctan(wide(1)) / order)
    return from_parts(converted(cos(angle), part), converted(sin(angle), part))


def _factor(length: int, most: int) -> int:
    """The largest one up to `most` and the square root."""
    return next(each for each in range(min(math.isqrt(length), most), 0, -1) if length % each == 0)


def _turned(op: Fourier, matrix: Array) -> Array:
    """Each element times the root of unity to the power of its row times its column.

    Those are products of two short tables for each row, which take far fewer sines.
    """
    axis, ndim, columns = op.axis, matrix.ndim + 1, matrix.shape[op.axis + 1]
    rows, short = _counting(matrix.shape[axis], axis, ndim), _factor(columns, columns)
    coarse, fine = (
        _roots_of_unity(op.sign, rows * own, op.length, matrix.dtype)
        for own in (_counting(columns // short, axis + 1, ndim) * short, _counting(short, axis + 2, ndim))
    )
    return matrix * reshaped(coarse * fine, (len(rows), columns, *rows.shape[3:]))


def _four_step(limits: Limits, op: Fourier, x: Array, rows: int) -> Array:
    """Folds each fiber into a matrix, transforms its columns, turns each element, and transforms its rows.

    Real columns give only the upper rows, of which the others are mirror images.
    """
    axis, columns, length = op.axis, op.length // rows, _result_type(op, x).shape[op.axis]
    matrix = _forward(limits, replace(op, length=rows), reshaped(x, with_length(x.shape, axis, rows, columns)))
    along_rows = Fourier("fft" if op.is_real else op.kind, columns, axis + 1, op.power)
    matrix = _forward(limits, along_rows, _turned(op, matrix))
    if op.is_real:
        columns = -(-length // rows)
        lower = along(along(matrix, axis, slice((rows - 1) // 2, 0, -1)), axis + 1, slice(None, None, -1)).conj()
        matrix = joined([resized(own, axis + 1, columns) for own in (matrix, lower)], axis)
    return resized(reshaped(matrix.swapaxes(axis, axis + 1), with_length(x.shape, axis, rows * columns)), axis, length)


def _four_step_to_real(limits: Limits, op: Fourier, x: Array, rows: int) -> Array:
    """The steps of a real `_four_step`, backwards."""
    axis, columns = op.axis, op.length // rows
    spectrum = joined([x, along(x, axis, slice((op.length - 1) // 2, 0, -1)).conj()], axis)
    matrix = reshaped(spectrum, with_length(x.shape, axis, columns, rows)).swapaxes(axis, axis + 1)
    matrix = _forward(limits, Fourier("ifft", columns, axis + 1, op.power), resized(matrix, axis, rows // 2 + 1))
    return reshaped(_forward(limits, replace(op, length=rows), _turned(op, matrix)), spectrum.shape)


def square_residues(k: Array, modulus: int) -> Array:
    """`k ** 2` less a nearby multiple of `modulus`. Both may overflow, but their difference is exact."""
    return k * k - converted(rint(k * (k / modulus)), INDEX) * modulus


def _bluestein(limits: Limits, op: Fourier, x: Array) -> Array:
    """As a convolution with a chirp, which can be padded to a length that has factors."""
    import scipy.fft

    def chirp(k: Array) -> Array:
        return _roots_of_unity(op.sign, square_residues(k, 2 * op.length), 2 * op.length, x.dtype)

    padded = Fourier("fft", scipy.fft.next_fast_len(2 * op.length - 1), op.axis, 0)
    k = _counting(padded.length, op.axis, x.ndim)
    response = _forward(limits, replace(padded, axis=0), chirp(k - (k >= op.length) * padded.length).conj())
    weights = chirp(k[: op.length])
    spectrum = _forward(limits, padded, resized(x * weights, op.axis, padded.length)) * response
    convolved = _forward(limits, replace(padded, kind="ifft", power=1), spectrum)
    return resized(convolved, op.axis, op.length) * weights / np.finfo(x.dtype).dtype.type(op.length) ** op.power
