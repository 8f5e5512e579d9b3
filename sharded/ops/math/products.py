"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.contract import contract
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Label
from sharded.graph.results import ResultType
from sharded.kernels.contraction import ConjugateDots, Contraction
from sharded.kernels.dtypes import is_ml_float
from sharded.ops.base.array_steps import to_back
from sharded.ops.base.composite import shortcut
from sharded.ops.base.driver import primitives as on_driver
from sharded.ops.base.joining import stack
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_dtype, as_node, check_out, deliver
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.shapes import moveaxis
from sharded.ops.base.ufunc_call import apply_ufunc
from sharded.ops.base.ufunc_reduce import only_out
from sharded.ops.math.sparse_products import as_factor, cast_factor, contract_factors
from sharded.sharding.box import Shape

__all__ = ["cross", "dot", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot", "vecdot", "vecmat"]

Term = tuple[Node, tuple[Label, ...]]
"""An operand, and a label for each of its axes."""


def without_stretched(x: Node, labels: Sequence[Label], sizes: dict[Label, int]) -> Term:
    """Drops the axes of length 1 that broadcast against a longer one, so that nothing is repeated."""
    kept = [axis for axis, label in enumerate(labels) if x.shape[axis] == sizes[label]]
    axes = [(kept.index(axis), 0, 1) if axis in kept else (None, 0, 0) for axis in range(x.ndim)]
    return build.view(x, axes, tuple(x.shape[axis] for axis in kept)), tuple(labels[axis] for axis in kept)


@functools.lru_cache(maxsize=256)
def _loop_dtype(left: np.dtype, right: np.dtype, dtype: np.dtype | None, casting: Any) -> np.dtype:
    if dtype is None and (is_ml_float(left) or is_ml_float(right)):
        dtype = np.result_type(left, right)
    if dtype is not None and is_ml_float(dtype):  # NumPy's matmul has no loop for it, and would give float32
        return np.multiply.resolve_dtypes((left, right, None), casting=casting, signature=(None, None, dtype))[2]
    options: dict[str, Any] = {} if dtype is None else {"signature": (None, None, dtype)}
    return np.matmul.resolve_dtypes((left, right, None), casting=casting, **options)[2]


def _factors(x1: ArrayLike, x2: ArrayLike, dtype: DTypeLike = None, casting: Any = "same_kind") -> tuple[Node, Node]:
    a, b = as_factor(x1), as_factor(x2)
    loop = _loop_dtype(a.dtype, b.dtype, None if dtype is None else as_dtype(dtype), casting)
    return cast_factor(a, loop), cast_factor(b, loop)


def _conjugate(x: Node) -> Node:
    return apply_ufunc(np.conjugate, [wrap(x)])[0] if x.dtype.kind == "c" else x


def _conjugate_dots(a: Node, b: Node, product: Callable[[Node, Node], Node]) -> Node:
    """`product(conj(a), b)`, which only sums along axes that the two share."""
    if a.dtype.kind == "c" and a.shape == b.shape:
        plain = product(a, b)
        if isinstance(op := plain.op, Blockwise) and op.inputs[0] == op.inputs[1]:
            labels = op.inputs[0]
            fast = replace(op, kernel=ConjugateDots(Contraction(labels, labels, op.output)))
            node = Node(fast, plain.inputs, *ResultType.of(plain))
            return node_of(shortcut(node, 0, _conjugated_first, labels, op.output))
    return product(_conjugate(a), b)


def _conjugated_first(a: Array, b: Array, labels: Sequence[Label], output: Sequence[Label]) -> Array:
    return wrap(contract(_conjugate(node_of(a)), labels, node_of(b), labels, output))


def _flat(x: Node) -> Node:
    return build.reshape(x, (x.size,))


def _moved_last(x: Node, axis: int) -> Node:
    return to_back(x, [normalize_axis_index(axis, x.ndim)])


def _batched(name: str, a: Node, a_core: str, b: Node, b_core: str) -> Node:
    """Sums over the core label "k". The axes before the core ones broadcast."""
    sizes: dict[Label, int] = {}
    for position, (x, core) in enumerate([(a, a_core), (b, b_core)]):
        if x.ndim < len(core):
            raise ValueError(
                f"{name}: Input operand {position} does not have enough dimensions (has {x.ndim}, needs {len(core)})"
            )
        for label, length in zip(core, x.shape[-len(core) :]):
            if sizes.setdefault(label, length) != length:
                raise ValueError(
                    f"{name}: shapes {a.shape} and {b.shape} have a mismatch in their core dimension "
                    f"(size {length} is different from {sizes[label]})"
                )
    batch = build.broadcast_shape([a.shape[: -len(a_core)], b.shape[: -len(b_core)]])
    sizes.update(zip(range(-len(batch), 0), batch))
    left = without_stretched(a, [*range(len(a_core) - a.ndim, 0), *a_core], sizes)
    right = without_stretched(b, [*range(len(b_core) - b.ndim, 0), *b_core], sizes)
    return contract_factors(*left, *right, [*range(-len(batch), 0), *(a_core + b_core).replace("k", "")])


def _along(name: str, a: Node, a_core: str, b: Node, b_core: str, axes: Any, keepdims: bool = False) -> Node:
    """As `_batched`, with the core axes of the operands and of the result where `axes` says, as for a gufunc."""
    counts = [len(a_core), len(b_core), len(a_core + b_core) - 2 + bool(keepdims)]
    if axes is None or a.ndim < counts[0] or b.ndim < counts[1]:
        return _batched(name, a, a_core, b, b_core)
    if len(axes) == 2 and len(a_core + b_core) == 2:
        axes = [*axes, (-1,) * counts[2]]
    if [np.size(own) for own in axes] != counts:
        raise ValueError(f"axes must name {counts} axes of the two operands and the result, not {axes}")
    a, b = (to_back(x, normalize_axis_tuple(own, x.ndim)) for x, own in zip((a, b), axes))
    product = _batched(name, a, a_core, b, b_core)
    if keepdims:
        product = build.expand_dims(product, [product.ndim])
    return as_node(moveaxis(wrap(product), range(-counts[2], 0), axes[2]))


@takes_out_sharding
def matmul(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Any = None,
    *,
    dtype: DTypeLike = None,
    casting: Any = "same_kind",
    order: Any = "K",
    axes: Any = None,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """The matrix product, `x1 @ x2`. It always has full precision, whatever `precision` asks."""
    is_usual = out is None and dtype is None and axes is None and preferred_element_type is None
    if is_usual and (quick := on_driver.product(x1, x2)) is not None:
        return quick
    a, b = _factors(x1, x2, preferred_element_type if dtype is None else dtype, casting)
    cores = "ik" if a.ndim > 1 else "k", "kj" if b.ndim > 1 else "k"
    return deliver(_along("matmul", a, cores[0], b, cores[1], axes), only_out(out), casting)


def matvec(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Any = None,
    *,
    dtype: DTypeLike = None,
    casting: Any = "same_kind",
    order: Any = "K",
    axes: Any = None,
) -> Array:
    """The products of a stack of matrices with a stack of vectors."""
    a, b = _factors(x1, x2, dtype, casting)
    return deliver(_along("matvec", a, "ik", b, "k", axes), only_out(out), casting)


def vecmat(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Any = None,
    *,
    dtype: DTypeLike = None,
    casting: Any = "same_kind",
    order: Any = "K",
    axes: Any = None,
) -> Array:
    """The products of a stack of vectors, conjugated, with a stack of matrices."""
    a, b = _factors(x1, x2, dtype, casting)
    return deliver(_along("vecmat", _conjugate(a), "k", b, "kj", axes), only_out(out), casting)


def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Any = None,
    *,
    axis: int = -1,
    keepdims: bool = False,
    dtype: DTypeLike = None,
    casting: Any = "same_kind",
    order: Any = "K",
    axes: Any = None,
) -> Array:
    """Dot products along an axis, with the first operand conjugated."""
    if axes is not None and axis != -1:
        raise TypeError("cannot specify both 'axis' and 'axes'")
    a, b = _factors(x1, x2, dtype, casting)
    axes = [axis] * (3 if keepdims else 2) if axes is None else axes
    product = _conjugate_dots(a, b, lambda a, b: _along("vecdot", a, "k", b, "k", axes, keepdims))
    return deliver(product, only_out(out), casting)


def _over_axes(a: Node, a_axes: Sequence[int], b: Node, b_axes: Sequence[int]) -> Node:
    """Sums over pairs of axes. The result has the other axes of `a`, and then those of `b`."""
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ValueError(
            f"shapes {a.shape} and {b.shape} not aligned: shape-mismatch for sum over axes {a_axes} and {b_axes}"
        )
    paired = dict(zip(b_axes, a_axes))
    left, right = range(a.ndim), [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return contract_factors(a, left, b, right, [label for label in (*left, *right) if label not in a_axes])


def _summing(a: Node, b: Node, b_axis: int) -> Node:
    """Over the last axis of `a`, unless either is a scalar."""
    return _over_axes(a, [a.ndim - 1], b, [b_axis]) if a.ndim and b.ndim else _over_axes(a, [], b, [])


@takes_out_sharding
def dot(
    a: ArrayLike, b: ArrayLike, out: Any = None, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Array:
    """Sums over the last axis of `a` and the last but one of `b`, at full precision whatever `precision` asks."""
    if out is None and preferred_element_type is None and (quick := on_driver.product(a, b)) is not None:
        return quick
    left, right = _factors(a, b, preferred_element_type)
    if out is not None and check_out(out).dtype != left.dtype:
        raise ValueError(f"output array is not acceptable: it must have dtype {left.dtype}, not {out.dtype}")
    return deliver(_summing(left, right, max(right.ndim - 2, 0)), out)


def inner(a: ArrayLike, b: ArrayLike, /) -> Array:
    """Sums over the last axis of each."""
    left, right = _factors(a, b)
    return wrap(_summing(left, right, right.ndim - 1))


def vdot(a: ArrayLike, b: ArrayLike, /) -> Array:
    """The dot product of the flattened arrays, with the first conjugated."""
    left, right = _factors(a, b)
    if left.shape != right.shape:
        left, right = _flat(left), _flat(right)
    axes = list(range(left.ndim))
    return wrap(_conjugate_dots(left, right, lambda a, b: _over_axes(a, axes, b, axes)))


@takes_out_sharding
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Array:
    """Sums over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    left, right = _factors(a, b)
    a_axes, b_axes = axes if isinstance(axes, Iterable) else (range(-operator.index(axes), 0), range(axes))
    a_axes, b_axes = normalize_axis_tuple(a_axes, left.ndim), normalize_axis_tuple(b_axes, right.ndim)
    return wrap(_over_axes(left, a_axes, right, b_axes), is_value=False)


def _times(a: Node, b: Node) -> Node:
    return apply_ufunc(np.multiply, [wrap(a), wrap(b)])[0]


def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Array:
    """Each element of `a` times each element of `b`, as a matrix."""
    return deliver(_times(build.expand_dims(_flat(as_node(a)), [1]), _flat(as_node(b))), out, "same_kind")


def _spaced(x: Node, ndim: int, offset: int) -> Node:
    """With its axes at every other place of `2 * ndim`, aligned to the end."""
    own = range(2 * (ndim - x.ndim) + offset, 2 * ndim, 2)
    return build.expand_dims(x, [axis for axis in range(2 * ndim) if axis not in own])


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a copy of `b` for each element of `a`, scaled by it."""
    left, right = as_node(a), as_node(b)
    ndim = max(left.ndim, right.ndim)
    product = _times(_spaced(left, ndim, 0), _spaced(right, ndim, 1))
    shape: Shape = tuple(map(operator.mul, product.shape[::2], product.shape[1::2]))
    return wrap(build.reshape(product, shape))


def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross products of vectors with three components. Those with two are taken to lie in a plane."""
    if axis is not None:
        axisa = axisb = axisc = axis
    left, right = as_node(a), as_node(b)
    if not left.ndim or not right.ndim:
        raise ValueError("At least one array has zero dimension")
    dtype = np.promote_types(left.dtype, right.dtype)
    u, v = wrap(_moved_last(build.cast(left, dtype), axisa)), wrap(_moved_last(build.cast(right, dtype), axisb))
    if not {u.shape[-1], v.shape[-1]} <= {2, 3}:
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")

    def component(i: int, j: int) -> Array:
        if j >= v.shape[-1] or i >= u.shape[-1]:
            return -(u[..., j] * v[..., i])
        forward = u[..., i] * v[..., j]
        return forward - u[..., j] * v[..., i] if j < u.shape[-1] and i < v.shape[-1] else forward

    if u.shape[-1] == v.shape[-1] == 2:
        return component(0, 1)
    return stack([component(1, 2), component(2, 0), component(0, 1)], axisc)
