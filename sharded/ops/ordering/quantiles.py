"""Exact medians, quantiles and percentiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Ranked
from sharded.graph.results import ResultType
from sharded.kernels.dtypes import FLOAT32, is_ml_float, kind_of
from sharded.kernels.monoids import without_axes
from sharded.kernels.ordering import sieve
from sharded.kernels.ordering.quantiles import MEDIAN, FiberQuantiles, FromPairs, PairStarts, QuantileRule
from sharded.ops.base.array_steps import flattened, from_front, stretched, to_back, to_front
from sharded.ops.base.composite import Operation
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import INDEX, ArrayLike, Axes, as_array, as_axes, as_node, deliver
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.ufunc_reduce import stand_in
from sharded.ops.ordering import costs
from sharded.ops.ordering.sorting import sort, sorted_by, take_in_fibers
from sharded.ops.reductions.statistics import aligned_weights
from sharded.sharding.box import Shape
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]


@dataclass(frozen=True)
class _Fibers:
    """An array with the axes that a quantile goes over moved to the end."""

    node: Node
    kept: Shape

    @classmethod
    def of(cls, x: Node, axes: tuple[int, ...]) -> _Fibers:
        return cls(to_back(x, sorted(axes)), without_axes(x.shape, axes))

    @property
    def length(self) -> int:
        return math.prod(self.node.shape[len(self.kept) :])

    @property
    def flat(self) -> Array:
        return wrap(build.reshape(self.node, (*self.kept, self.length)))

    def can_stay_whole(self, limits: Limits, workspace: int) -> bool:
        """Whether each fits, and keeping it on one device leaves the work spread as well as it was."""
        x = self.node
        if self.length * x.dtype.itemsize * (1 + workspace) > limits.scratch // 2:
            return False
        is_cut = math.prod(x.placement.grid[len(self.kept) :]) > 1
        return not is_cut or x.nbytes <= limits.block_bytes or math.prod(self.kept) >= math.prod(x.placement.grid)


def _in_one_pass(fibers: _Fibers, rule: QuantileRule, q: ArrayLike) -> Node:
    x, labels, kept = fibers.node, tuple(range(fibers.node.ndim)), len(fibers.kept)
    kernel = FiberQuantiles(rule, x.ndim - kept)
    workspace = kernel.workspace(fibers.length * x.dtype.itemsize, len(q))
    op = Blockwise(kernel, (labels, ("q",)), ("q", *labels[:kept]), frozenset(["q", *labels[kept:]]), None, workspace)
    return build.blockwise(op, [x, as_node(q)], rule.dtype)


def _by_sieving(fibers: _Fibers, rule: QuantileRule, q: Array) -> Node:
    """For one fiber."""
    x = as_node(flattened(wrap(fibers.node)))
    count = as_node((wrap(fibers.node) == wrap(fibers.node)).sum() if rule.skips_nan else x.size, INDEX)
    with_last, whole = not rule.skips_nan and kind_of(x.dtype) in "fmM", frozenset(["q", "pair", "rank"])
    op = Blockwise(PairStarts(rule, with_last), ((), ("q",)), ("pair",), whole)
    starts = build.blockwise(op, [count, as_node(q)], INDEX, {"pair": q.size + with_last})
    pairs = Node(Ranked((0,), 2), (x, starts), (2 * starts.size,), x.dtype, x.placement.with_axes([()]))
    op = Blockwise(FromPairs(rule), ((), ("q",), ("pair",), ("rank",)), ("q",), whole)
    return build.reshape(build.blockwise(op, [count, as_node(q), starts, pairs], rule.dtype), (q.size, *fibers.kept))


def _take(x: Array, ranks: ArrayLike) -> Array:
    """Along the last axis."""
    indices = as_node(ranks)
    return take_in_fibers(x, wrap(build.broadcast(indices, (*x.shape[:-1], indices.shape[-1]))), -1)


def _count(x: Array, rule: QuantileRule) -> Any:
    return (x == x).sum(axis=-1, keepdims=True) if rule.skips_nan else x.shape[-1]


def _last_axis_first(x: Array) -> Node:
    return to_front(as_node(x), [x.ndim - 1])


@dataclass(frozen=True)
class _Quantiles(Operation):
    """Quantiles over the last `fiber_axes` axes, for a vector `q`, whose axis is at `position` in the result."""

    rule: QuantileRule
    fiber_axes: int
    position: int = 0

    def _fibers(self, x: Array) -> _Fibers:
        return _Fibers(as_node(x), x.shape[: x.ndim - self.fiber_axes])

    def definition(self, x: Array, q: Array) -> Array:  # type: ignore[override]
        ordered = sort(self._fibers(x).flat)
        found = self.rule(functools.partial(_take, ordered), _count(ordered, self.rule), q)
        return wrap(from_front(_last_axis_first(found), [self.position]))

    def fast_form(self, limits: Limits, x: Array, q: Array) -> Array | None:  # type: ignore[override]
        found = costs.cheapest(limits, self._algorithms(limits, self._fibers(x), q))
        return None if found is None else wrap(from_front(found, [self.position]))

    def _algorithms(self, limits: Limits, fibers: _Fibers, q: Array) -> Iterator[costs.Algorithm[Node | None]]:
        x, length, count = fibers.node, fibers.length, math.prod(fibers.kept)
        devices, itemsize = math.prod(x.placement.grid), x.dtype.itemsize
        own, parts = x.size / devices, math.prod(x.placement.grid[len(fibers.kept) :])
        reading = costs.in_blocks(limits, own, itemsize)
        if fibers.can_stay_whole(limits, FiberQuantiles(self.rule, 1).workspace(length * itemsize, q.size)):
            busiest = math.ceil(count / devices) * length
            fetching = Work(moved_bytes=busiest * itemsize * (1 - 1 / parts), messages=parts - 1)
            work = costs.in_blocks(limits, busiest, itemsize).plus(fetching, costs.halving(limits, busiest, length))
            yield work, lambda: _in_one_pass(fibers, self.rule, q)
        sorting = costs.halving(limits, own, length).plus(costs.shuffling(limits, own, itemsize, parts))
        if count == 1 and length > 1 and kind_of(x.dtype) in sieve.KINDS:
            sieving = Work(additions=4 * own * (q.size + 1), messages=(3 + q.size) * (parts - 1), blocks=2)
            passed = own * sieve.share_passed(q.size, sieve.sample_size(q.size, own, limits.elements(itemsize)))
            rest = costs.halving(limits, passed, length), costs.storing(limits, passed, itemsize).times(2)
            yield reading.times(2).plus(sieving, *rest), lambda: _by_sieving(fibers, self.rule, q)
        yield reading.plus(sorting, Work(messages=3 * (parts - 1), blocks=3)), lambda: None

    def batched(self, mapped: tuple[bool, ...]) -> _Quantiles | None:
        return replace(self, position=self.position + 1) if mapped == (True, False) else None


def _by_weight(fibers: _Fibers, weights: _Fibers, rule: QuantileRule, q: ArrayLike) -> Node:
    """The first value at which the running share of the weight reaches each `q`."""
    values, given = fibers.flat, weights.flat
    ordered, masses = sorted_by(values, values.ndim - 1, values, given)
    masses, count = masses.astype(float), _count(ordered, rule)
    if rule.skips_nan:
        masses = where(ordered == ordered, masses, 0.0)
    running = masses.cumsum(axis=-1)
    total = running[..., -1:]
    if (given < 0).any() | (~((total > 0) & (total < math.inf)) & (count > 0)).any():
        raise ValueError("Weights must be non-negative and finite, and not all zero.")
    shares = (running / total).astype(q.dtype)[..., None, :]
    ranks = ((shares < q[:, None]) | (shares == 0)).sum(axis=-1)
    result, last = _take(ordered, ranks), ordered[..., -1:]
    return _last_axis_first(result if rule.skips_nan else where(last != last, last, result))


def _statistic(
    reference: Callable[..., Any],
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes,
    out: Any,
    method: str,
    keepdims: bool,
    weights: ArrayLike = None,
) -> Array:
    """`reference` is NumPy's function. On a stand-in of one element it raises the errors and shows the dtype."""
    x, name = as_node(a), reference.__name__
    axes, trial = as_axes(axis, x.ndim), stand_in(x)
    is_weak, is_traced = type(q) in (int, float), isinstance(q, Array) and bool(as_node(q).traces)
    q = q if is_traced else np.asarray(q)
    q = q.astype(FLOAT32) if is_ml_float(q.dtype) else q  # ranks are computed in its dtype
    options: dict[str, Any] = {}
    if not name.endswith(MEDIAN):
        known_q = np.zeros(q.shape, q.dtype) if is_traced else q.item() if is_weak else q
        options = {"q": known_q, "method": method, "weights": None if weights is None else np.ones(trial.shape)}
    if is_ml_float(x.dtype):  # NumPy's functions do not all take it, so it follows the rules of float16
        sample = np.asarray(reference(trial.astype(np.float16), axis=axis, **options))
        sample = sample.astype(x.dtype) if sample.dtype == np.float16 else sample
    else:
        sample = np.asarray(reference(trial, axis=axis, **options), x.dtype if x.dtype.kind in "SU" else None)
    shape = sample.shape[: sample.ndim - x.ndim + len(axes)] + tuple(
        1 if own in axes else length for own, length in enumerate(x.shape) if keepdims or own not in axes
    )
    if not x.size or not q.size:
        filler = sample.flat[0] if sample.size else 0
        return deliver(build.full(filler, shape, sample.dtype, x.placement.with_axes([()] * len(shape))), out)

    q = q.reshape(-1) / 100 if name.endswith("percentile") else q.reshape(-1)
    if kind_of(q.dtype) != "f":  # just 0 and 1, which need no interpolation
        q, method = q.astype(float), "lower" if method == "linear" else method
    rule = QuantileRule(method, name.startswith("nan") and kind_of(x.dtype) in "fcmM", is_weak, sample.dtype)
    fibers = _Fibers.of(x, axes)
    if weights is not None:
        each = stretched(aligned_weights(as_array(weights), x.shape, axis), x.shape)
        result = _by_weight(fibers, _Fibers.of(as_node(each), axes), rule, q)
    else:
        q = as_array(q)
        described = ResultType.of(_in_one_pass(fibers, rule, q))
        result = as_node(_Quantiles(rule, len(axes))([wrap(fibers.node), q], described)[0])
    return deliver(build.reshape(result, shape), out)


def median(
    a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The middle value, or the mean of the middle two. The input is never overwritten."""
    return _statistic(np.median, a, 0.5, axis, out, MEDIAN, keepdims)


def nanmedian(
    a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The median of the values that are not NaN."""
    return _statistic(np.nanmedian, a, 0.5, axis, out, MEDIAN, keepdims)


def _like(reference: Callable[..., Any], summary: str) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike = None,
    ) -> Array:
        return _statistic(reference, a, q, axis, out, method, keepdims, weights)

    function.__name__ = function.__qualname__ = reference.__name__
    function.__doc__ = summary
    return function


quantile = _like(np.quantile, "The exact quantiles, for `q` from 0 to 1, by any of NumPy's methods.")
percentile = takes_out_sharding(
    _like(np.percentile, "The exact percentiles, for `q` from 0 to 100, by any of NumPy's methods.")
)
nanquantile = _like(np.nanquantile, "The quantiles of the values that are not NaN.")
nanpercentile = _like(np.nanpercentile, "The percentiles of the values that are not NaN.")
