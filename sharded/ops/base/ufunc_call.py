"""Calling a NumPy ufunc on sharded arrays, with NumPy's own promotion and errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.array import Array, node_of, rebind, wrap
from sharded.graph import build
from sharded.graph.build import is_weak, number_type
from sharded.graph.node import Node
from sharded.kernels.dtypes import kind_of, narrowed_result
from sharded.kernels.elementwise import WHERE, Kernel, ufunc_kernel
from sharded.kernels.vector_functions import CUBE, uses_vector_math
from sharded.ops.base.operands import BOOL, ArrayLike, as_dtype, as_node, broadcast_to_shape, check_out
from sharded.ops.base.strides import laid_out_in
from sharded.running import current_fleet

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_SIMPLE_POWERS: dict[complex, np.ufunc] = {2: np.square, 1: np.positive, 0.5: np.sqrt, -1: np.reciprocal}

Operand = Node | int | float | complex


@functools.lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, dtypes: tuple, signature: Any, casting: Any) -> tuple[np.dtype, ...]:
    options = {} if signature is None else {"signature": signature}
    if casting != "same_kind" and any(isinstance(each, type) for each in dtypes):
        # `resolve_dtypes` can crash on a Python scalar that the rule refuses, so a real call judges it.
        samples = [x(1) if isinstance(x, type) else None if x is None else np.empty(0, x) for x in dtypes]
        ufunc(*samples[: ufunc.nin], out=tuple(samples[ufunc.nin :]), casting=casting, **options)
        casting = "unsafe"
    return tuple(map(as_dtype, ufunc.resolve_dtypes(dtypes, casting=casting, **options)))


def _converted(x: Operand, dtype: np.dtype, like: Node | None) -> Node:
    if isinstance(x, Node):
        return build.cast(x, dtype)
    return build.scalar(x, dtype, like.placement.fleet if like else current_fleet())


def _is_beyond(x: Operand, dtype: np.dtype) -> bool:
    return isinstance(x, int) and dtype.kind in "iu" and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


def apply_ufunc(
    ufunc: np.ufunc,
    args: Sequence[ArrayLike],
    outs: Sequence[np.dtype | None] | None = None,
    signature: Any = None,
    casting: Any = "same_kind",
) -> list[Node]:
    """A node for each output, in the dtype of the loop that NumPy would choose."""
    operands: list[Any] = []
    kind: Any
    types, like, has_weak = [], None, False
    for x in args:
        if (kind := type(x)) not in (int, float, complex):
            x = node_of(x) if kind is Array else as_node(x)
            like, kind, has_weak = like or x, x.dtype, has_weak or is_weak(x)
        operands.append(x)
        types.append(kind)
    dtypes: tuple = tuple(types)
    if has_weak:  # an integer is compared at full width, since narrowing it might change its value
        kinds = "fc" if ufunc in _COMPARISONS else "ifc"
        dtypes = tuple(
            number_type(x) if is_weak(x) and kind_of(own) in kinds else own for x, own in zip(operands, dtypes)
        )
    stays_weak = has_weak and all(isinstance(own, type) for own in dtypes) and signature is None
    if like is None and ufunc in _COMPARISONS:
        dtypes = tuple(np.asarray(x).dtype for x in operands)
    loop = _loop(ufunc, (*dtypes, *(outs or (None,) * ufunc.nout)), signature, casting)
    if ufunc in _COMPARISONS and any(map(_is_beyond, operands, loop)):  # it compares as infinity does
        operands = [math.inf * (1 if x > 0 else -1) if isinstance(x, int) else x for x in operands]
        loop = (np.dtype(float), np.dtype(float), BOOL)
    exponent = _known_exponent(operands[1], loop[0]) if ufunc is np.power else None
    if exponent is not None and (simpler := _simple_power(_converted(operands[0], loop[0], like), exponent)):
        return [build.weak(simpler) if stays_weak else simpler]
    inputs = [_converted(x, dtype, like) for x, dtype in zip(operands, loop)]
    results = [build.elementwise(ufunc_kernel(ufunc, i), inputs, own) for i, own in enumerate(loop[len(inputs) :])]
    if dtypes[0] is not loop[-1] and signature is None and (not outs or outs[0] is None):
        results = [build.cast(x, narrowed_result(dtypes, x.dtype)) for x in results]
    return [build.weak(x) if x.dtype.char in "ldD" else x for x in results] if stays_weak else results


def _known_exponent(exponent: Operand, dtype: np.dtype) -> complex | None:
    if isinstance(exponent, Node):
        if exponent.shape or exponent.value is None or exponent.traces or exponent.placement.committed:
            return None
        exponent = exponent.value.item()
    elif _is_beyond(exponent, dtype):
        raise OverflowError(f"Python integer {exponent} out of bounds for {dtype}")
    if dtype.kind in "iu" and exponent.real < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return exponent


def _simple_power(base: Node, exponent: complex) -> Node | None:
    def step(kernel: Kernel, x: Node) -> Node:
        return build.elementwise(kernel, [x], x.dtype)

    if exponent in _SIMPLE_POWERS and (kind_of(base.dtype) == "f" or exponent == 2):
        return step(ufunc_kernel(_SIMPLE_POWERS[exponent]), base)
    if exponent in (3, 4) and uses_vector_math(math.prod(base.shape), base.dtype):
        square = ufunc_kernel(np.square)  # twice over, it is off by at most 1.92 ulp
        return step(CUBE, base) if exponent == 3 else step(square, step(square, base))
    return None


def call_ufunc(
    ufunc: np.ufunc,
    *args: ArrayLike,
    out: Any = None,
    where: ArrayLike = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    signature: Any = None,
    order: Any = "K",
    subok: bool = True,
) -> Any:
    operands, outs = split_outputs(ufunc, args, out)
    if dtype is not None:
        if signature is not None:
            raise TypeError("cannot specify both 'signature' and 'dtype'")
        signature = (None,) * ufunc.nin + (type(np.dtype(dtype)),) * ufunc.nout
    dtypes = [None if each is None else each.dtype for each in outs]
    return deliver_outputs(apply_ufunc(ufunc, operands, dtypes, signature, casting), outs, where, operands, order)


def split_outputs(ufunc: Any, args: Sequence[ArrayLike], out: Any) -> tuple[Sequence[ArrayLike], list[Array | None]]:
    """The operands, and an entry for each output, whether it was given by position or as `out`."""
    if not ufunc.nin <= len(args) <= ufunc.nin + ufunc.nout or (len(args) > ufunc.nin and out is not None):
        raise TypeError(f"{ufunc.__name__}() takes {ufunc.nin} operands and then {ufunc.nout} outputs, not {len(args)}")
    if isinstance(out, tuple) and len(out) != ufunc.nout:
        raise ValueError(f"out must have one entry for each of the {ufunc.nout} outputs of {ufunc.__name__}")
    if isinstance(out, Array) and ufunc.nout > 1:
        raise TypeError(f"out must be a tuple, since {ufunc.__name__} has {ufunc.nout} outputs")
    outs = args[ufunc.nin :] or (out if isinstance(out, tuple) else () if out is None or out is ... else (out,))
    checked = [None if each is None else check_out(each) for each in outs]
    return args[: ufunc.nin], checked + [None] * (ufunc.nout - len(outs))


def deliver_outputs(
    nodes: Sequence[Node],
    outs: Sequence[Array | None],
    where: ArrayLike,
    operands: Sequence[ArrayLike] = (),
    order: str | None = "K",
) -> Any:
    mask = None if where is True else as_mask(where)
    written = [_masked(node, each, mask) for node, each in zip(nodes, outs)]
    for node, each in zip(written, outs):
        if each is not None:
            rebind(each, node)
    results = [laid_out_in(order, wrap(node), operands) if each is None else each for node, each in zip(written, outs)]
    return results[0] if len(results) == 1 else tuple(results)


def as_mask(where: ArrayLike) -> Node:
    mask = as_node(where)
    if mask.dtype != BOOL and isinstance(where, np.ndarray | Array):
        raise TypeError(f"where must be boolean, not {mask.dtype}")
    return build.cast(mask, BOOL)


def _masked(result: Node, out: Array | None, mask: Node | None) -> Node:
    if out is None:
        if mask is None:
            return result
        return build.broadcast(result, build.broadcast_shape([result.shape, mask.shape]))
    old = node_of(out)
    result = build.cast(result, old.dtype)
    if mask is not None:
        result = build.elementwise(WHERE, [mask, result, old], old.dtype)
    return broadcast_to_shape(result, old.shape)
