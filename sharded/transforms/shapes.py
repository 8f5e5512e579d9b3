"""`eval_shape`: the types of a function's results, from those of its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded import running, trees
from sharded.array import Array, node_of, wrap
from sharded.autodiff.bodies import stand_in
from sharded.autodiff.tracing import Trace
from sharded.graph.results import ResultType
from sharded.ops.base.operands import WEAK, DTypeLike, as_dtype, as_shape, new_placement
from sharded.random.streams import rewinding
from sharded.sharding.shardings import PartitionSpec, Sharding
from sharded.transforms.boundary import check_callable

__all__ = ["ShapeDtypeStruct", "eval_shape"]

_NO_CONTENTS = (
    "a value inside eval_shape has a shape and a dtype but no contents: use sh.where or sh.cond in place of `if` or a "
    "boolean mask, and close over an array whose values are needed"
)


@dataclass(frozen=True, init=False, repr=False)
class ShapeDtypeStruct:
    """The shape and dtype of an array, and its sharding if that is chosen, without any data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: Any

    def __init__(self, shape: Any, dtype: DTypeLike, *, sharding: Any = None) -> None:
        if dtype is None:
            raise ValueError("a ShapeDtypeStruct needs a dtype, not None")
        if not isinstance(sharding, Sharding | PartitionSpec | None):
            raise TypeError(f"sharding must be a Sharding, a PartitionSpec or None, not {sharding!r}")
        vars(self).update(shape=as_shape(shape), dtype=as_dtype(dtype), sharding=sharding)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __repr__(self) -> str:
        sharding = "" if self.sharding is None else f", sharding={self.sharding!r}"
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype}{sharding})"


def is_typed(leaf: Any) -> bool:
    return not isinstance(leaf, type) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _described(leaf: Any) -> ShapeDtypeStruct:
    if isinstance(leaf, Array):
        return ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding if leaf.committed else None)
    if isinstance(leaf, ShapeDtypeStruct):
        return leaf
    if type(leaf) in WEAK:
        return ShapeDtypeStruct((), type(leaf))
    if not is_typed(leaf):
        raise TypeError(f"eval_shape describes arrays and trees of them, but a result is a {type(leaf).__name__}")
    return ShapeDtypeStruct(leaf.shape, leaf.dtype)


def _placed(x: ShapeDtypeStruct) -> ResultType:
    return ResultType(x.shape, x.dtype, new_placement(x.shape, x.dtype, x.sharding))


def eval_shape(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of `fun(*args, **kwargs)` with a `ShapeDtypeStruct` for each array. Nothing is computed.

    An argument may have a `ShapeDtypeStruct`, or anything else with a shape and a dtype, in place of an array.
    A result has a sharding if it would be committed. Random generators stay where they are.
    """
    check_callable(fun, "eval_shape")
    trace = Trace(abstract=True, active=False)

    def argument(leaf: Any) -> Any:
        if not is_typed(leaf):
            return leaf
        like = node_of(leaf) if isinstance(leaf, Array) else _placed(_described(leaf))
        return wrap(stand_in(like, trace, _NO_CONTENTS), is_value=False)

    with running.tracing("eval_shape"), rewinding():
        args, kwargs = trees.map_leaves(argument, (args, kwargs))
        return trees.map_leaves(_described, fun(*args, **kwargs))
