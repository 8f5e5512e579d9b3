"""The generator that users hold, with its shuffles and choices."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, is_abstract, node_of, rebind, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import finfo, kind_of
from sharded.ops.base.array_steps import along, flattened, placed, replaced, reshaped
from sharded.ops.base.operands import ArrayLike, as_array, as_node
from sharded.ops.base.ufuncs import log
from sharded.ops.ordering.sets import unique
from sharded.ops.ordering.sorting import argsort, sorted_by
from sharded.random.continuous import Continuous
from sharded.random.discrete import Discrete
from sharded.random.seeds import TracedSeed
from sharded.random.streams import batch_shape, parameter, refuse

_SPARSE = 64
"""A sample without replacement is drawn directly if the population is this many times as large."""


def _like(values: Array, x: Node, device: Any) -> Array:
    return wrap(build.pin(node_of(values), x.placement)) if device is None else placed(values, device)


def _probabilities(p: ArrayLike, population: int) -> Any:
    given = parameter(p, None)
    p = parameter(given)
    if p.shape != (population,):
        raise ValueError(f"p must be 1-dimensional and as long as a, {population}, but it has shape {p.shape}")
    refuse(~(p >= 0), "Probabilities are not non-negative, or contain NaN")
    precision = max(finfo(given.dtype if kind_of(given.dtype) == "f" else float).eps, np.finfo(float).eps)
    refuse(abs(p.sum() - 1) > math.sqrt(precision), "Probabilities do not sum to 1")
    return p


class Generator(Continuous, Discrete):
    """A random number generator with NumPy's methods and distributions, and a stream of our own.

    Each method also takes `device=`. Results are lazy, and any part of one can be computed without the rest.
    """

    def __repr__(self) -> str:
        return f"<sharded.random.Generator after {self._calls} calls>"

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, independent of this one and of each other."""
        if self._traced_draws():
            raise TypeError("under jit(replay=True) each call would get the same children: spawn them outside it")
        self._before_change()
        children = [type(self)(seed) for seed in self._seed.spawn(n_children)]
        for child in children:
            child._is_unseeded = self._is_unseeded
            if isinstance(self._seed, TracedSeed):
                child._seeded_at = self._seeded_at
        return children

    def _order(self, length: int) -> Array:
        return argsort(self._draw(length, None).bits())

    def permutation(self, x: ArrayLike, axis: int = 0, *, device: Any = None) -> Array:
        """A copy of an array with its slices along `axis` in random order; for an integer, of `arange(x)`."""
        if isinstance(x, int | np.integer):
            return placed(self._order(max(int(x), 0)), device)
        node = as_node(x)
        axis = normalize_axis_index(axis, node.ndim)
        if node.ndim == 1:
            return _like(sorted_by(self._draw(node.size, None).bits(), 0, wrap(node))[0], node, device)
        return _like(along(wrap(node), axis, self._order(node.shape[axis])), node, device)

    def shuffle(self, x: Array, axis: int = 0) -> None:
        """Puts the slices of an array along `axis` in random order, in place."""
        if not isinstance(x, Array):
            raise TypeError(f"shuffle changes a sharded array, not a {type(x).__name__}: use permutation for a copy")
        rebind(x, node_of(self.permutation(x, axis)))

    def permuted(self, x: ArrayLike, *, axis: int | None = None, out: Any = None, device: Any = None) -> Array:
        """Shuffles each 1-d slice along `axis` independently, or all the elements if that is None."""
        node = as_node(x)
        if out is not None and (not isinstance(out, Array) or not np.can_cast(node.dtype, out.dtype)):
            raise TypeError(f"out must be a sharded array that can hold {node.dtype}")
        if out is not None and out.shape != node.shape:
            raise ValueError("out must have the same shape as x")
        if axis is None:
            shuffled = build.reshape(node_of(self.permutation(flattened(wrap(node)))), node.shape)
        else:
            axis = normalize_axis_index(axis, node.ndim)
            shuffled = node_of(sorted_by(self._draw(None, None, wrap(node)).bits(), axis, wrap(node))[0])
        if out is None:
            return _like(wrap(shuffled), node, device)
        rebind(out, build.cast(shuffled, out.dtype))
        return out

    def choice(
        self,
        a: ArrayLike,
        size: Any = None,
        replace: bool = True,
        p: ArrayLike = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        device: Any = None,
    ) -> Array:
        """A sample of the slices of `a` along `axis`, or of `arange(a)`, with probabilities `p`."""
        source = parameter(a, None)
        if source.ndim:
            axis = normalize_axis_index(axis, source.ndim)
        elif source.dtype.kind not in "iu":
            raise ValueError(f"a must be a sequence or an integer, not {type(a).__name__}")
        population = source.shape[axis] if source.ndim else operator.index(source)
        shape = batch_shape(size)
        count = math.prod(shape)
        if population <= 0 and count:
            raise ValueError("a must be a positive integer or a non-empty array, unless no samples are taken")
        p = None if p is None else _probabilities(p, population)
        if not replace and count:
            index = reshaped(self._distinct(population, count, p), shape)
        elif p is None or not count:
            index = self.integers(population, size=shape)
        else:
            limits = as_array((p * 2.0**62).astype(np.int64).cumsum())  # integers sum alike on every mesh
            total = limits[-1] if is_abstract(node_of(limits)) else int(limits[-1])
            index = limits.searchsorted(self.integers(total, size=shape), side="right")
        return wrap(node_of(placed(along(as_array(source), axis, index) if source.ndim else index, device)))

    def _distinct(self, population: int, count: int, p: Any) -> Array:
        if count > population:
            raise ValueError("Cannot take a larger sample than population when replace is False")
        if p is not None:
            refuse((p > 0).sum() < count, "Fewer non-zero entries in p than size")
            # Each item waits an exponential time at its own rate, and the first to arrive are chosen.
            waits = log(self.standard_exponential(population)) - log(p + (p == 0))
            return argsort(replaced(waits, p == 0, math.inf))[:count].copy()
        if population < _SPARSE * count:
            return self._order(population)[:count].copy()
        while True:  # draws with replacement and drops the repeats, which are few
            distinct = unique(self.integers(population, size=count + count // 16 + 16))
            if len(distinct) >= count:
                return distinct[self._order(len(distinct))[:count]]


def default_rng(seed: Any = None) -> Generator:
    """A generator from anything that seeds NumPy's. With no seed, from the operating system's entropy.

    The seed, or any part of one, may be a mapped or traced integer array, as in `[0, sh.axis_index("i")]`. Each device,
    example or step then gets the numbers of its own seed.
    """
    return seed if isinstance(seed, Generator) else Generator(seed)
