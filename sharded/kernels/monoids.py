"""Reductions as monoids: lift a block to a state, merge states, finish the last one."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sharded.kernels.dtypes import BFLOAT16, FLOAT32, infinity, is_ml_float, kind_of, working_dtype
from sharded.kernels.libraries import resources
from sharded.sharding.box import Box, Shape

State = tuple[np.ndarray, ...]
Item = TypeVar("Item")

FAN_IN = 16
"""The most terms that are combined one after another, as in NumPy's own pairwise sum."""
_SHORT_FIBER = 128
"""NumPy's pairwise sum cuts no fiber up to this long. We leave those to NumPy whole, and so have its very bits."""

_MERGED_AT_ONCE = 8192
"""So that the temporaries of a merge stay in cache."""
_SELECTIONS = (np.minimum, np.maximum, np.fmin, np.fmax)


class Monoid(ABC):
    """A reduction whose states, each a tuple of arrays, merge in any grouping."""

    dtype: np.dtype
    """Of the finished result."""
    cost = 1
    """Of its NumPy form, beside that of a plain sum."""

    @property
    @abstractmethod
    def state_dtypes(self) -> tuple[np.dtype, ...]: ...

    @property
    @abstractmethod
    def exact(self) -> bool:
        """Whether merging is free of rounding, so that its order does not matter."""

    @property
    def sent_dtypes(self) -> tuple[np.dtype, ...]:
        """Those to which a device rounds its state before that travels to another."""
        return self.state_dtypes

    @functools.cached_property
    def state_itemsize(self) -> int:
        return sum(dtype.itemsize for dtype in self.state_dtypes)

    @abstractmethod
    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        """New arrays, without `axes`, for the block that lies at `box` in an array of `shape`."""

    @abstractmethod
    def merge(self, a: State, b: State) -> State:
        """`a` comes before `b`. May overwrite and return `a`; never writes to `b`."""

    @abstractmethod
    def finish(self, state: State) -> np.ndarray: ...


def without_axes(items: tuple[Item, ...], axes: tuple[int, ...]) -> tuple[Item, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def neutral(ufunc: np.ufunc, dtype: np.dtype) -> np.ndarray:
    """The value that an associative ufunc ignores, which extrema have too, though NumPy gives them no identity."""
    if ufunc.identity is not None:
        return np.asarray(ufunc.reduce(np.empty(0, dtype)), dtype)
    highest = ufunc in (np.minimum, np.fmin)
    if kind_of(dtype) in "fcmM" and ufunc in (np.fmin, np.fmax):
        return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)
    if kind_of(dtype) in "fc":
        end = infinity(dtype) if highest else -infinity(dtype)
        return np.array(complex(end, end) if dtype.kind == "c" else end, dtype)
    if dtype.kind in "mM":
        return np.array(np.iinfo(np.int64).max * (1 if highest else -1)).view(dtype)
    if dtype.kind == "b":
        return np.array(highest)
    return np.array(np.iinfo(dtype).max if highest else np.iinfo(dtype).min, dtype)


@functools.cache
def widened(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64)


def reduce_as_tree(ufunc: np.ufunc, x: np.ndarray, axes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Reduces as a tree along any axes, where NumPy does so only along the one that is contiguous."""
    loop = None if dtype.kind in "mM" else dtype
    trailing = not axes or (x.flags.c_contiguous and min(axes) == x.ndim - len(axes))
    if trailing and (len(axes) < 2 or ufunc.identity is not None):
        return np.asarray(ufunc.reduce(x, axes, loop))
    if len(axes) == 1 and x.shape[axes[0]] <= _SHORT_FIBER:
        return np.asarray(ufunc.reduce(x, axes, loop))
    kept = without_axes(x.shape, axes)
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):
        before = (slice(None),) * axis
        while x.shape[axis] > FAN_IN and not (x.flags.c_contiguous and axis == x.ndim - 1):
            groups, extra = divmod(x.shape[axis], FAN_IN)
            grouped = x.shape[:axis] + (FAN_IN, groups) + x.shape[axis + 1 :]
            partial = ufunc.reduce(x[*before, extra:].reshape(grouped), axis, loop)
            if extra:
                first = partial[*before, :1]
                ufunc(first, ufunc.reduce(x[*before, :extra], axis, loop, keepdims=True), out=first)
            x = partial
        x = ufunc.reduce(x, axis, loop, keepdims=True)
    return x.reshape(kept)


@dataclass(frozen=True)
class UfuncMonoid(Monoid):
    """Reduces one operand, already of `dtype`, by an associative and commutative ufunc."""

    ufunc: np.ufunc
    dtype: np.dtype

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        dtype = np.dtype(self.dtype)
        if self.ufunc is np.add and kind_of(dtype) in "fc":
            return (widened(dtype),)
        return (FLOAT32 if is_ml_float(dtype) and not self.exact else dtype,)

    @functools.cached_property
    def sent_dtypes(self) -> tuple[np.dtype, ...]:
        """A sum is rounded once at each level of a tree, as a pairwise sum is. Its parts need float32's range."""
        dtype = np.dtype(self.dtype)
        if self.ufunc is not np.add or self.exact or len(self.state_dtypes) > 1:
            return self.state_dtypes
        return (dtype if dtype == BFLOAT16 else working_dtype(dtype),)

    @property
    def exact(self) -> bool:
        return kind_of(np.dtype(self.dtype)) not in "fc" or self.ufunc in _SELECTIONS

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        return (reduce_as_tree(self.ufunc, operands[0], axes, self.state_dtypes[0]),)

    def merge(self, a: State, b: State) -> State:
        self.ufunc(a[0], b[0], out=a[0])
        return a

    def finish(self, state: State) -> np.ndarray:
        return state[0].astype(self.dtype, copy=False)


class KernelTotals(UfuncMonoid):
    """Adds what a kernel has summed itself, as BLAS does. That is rounded already, so wider states gain nothing.

    Only narrow floats are widened, since the sum of a few parts may overflow where that of all does not.
    """

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return (working_dtype(np.dtype(self.dtype)),)


def add_parts(x: np.ndarray) -> np.ndarray:
    """The sum along the first axis, which is short."""
    dtype = working_dtype(x.dtype)
    return np.add.reduce(x, 0, dtype, out=resources.empty(x.shape[1:], dtype))


def _real_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The real part of `a * conj(b)`."""
    return a.real * b.real + a.imag * b.imag if a.dtype.kind == "c" else a * b


@dataclass(frozen=True)
class Variance(Monoid):
    """The variance of `(x,)`, or of `(x, mask)`, which counts only some elements. The state is (count, mean, M2)."""

    operand_dtype: np.dtype
    dtype: np.dtype
    ddof: float

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        wide = widened(self.operand_dtype)
        real = np.finfo(wide).dtype
        return real, wide, real

    @property
    def exact(self) -> bool:
        return False

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        real, wide, _ = self.state_dtypes
        x, mask = operands[0], operands[1] if len(operands) > 1 else None
        if mask is None:
            count = np.full(without_axes(x.shape, axes), math.prod(x.shape[axis] for axis in axes), real)
        else:
            count = reduce_as_tree(np.add, mask, axes, real)
            x = np.where(mask, x, 0)
        mean = reduce_as_tree(np.add, x, axes, wide)
        mean /= np.maximum(count, 1)
        deviation = np.asarray(x - mean.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)]))
        if mask is not None:
            deviation = np.where(mask, deviation, 0)
        squares = _real_product(deviation, deviation) if wide != real else np.square(deviation, out=deviation)
        return count, mean, reduce_as_tree(np.add, np.asarray(squares), axes, real)

    def merge(self, a: State, b: State) -> State:
        if a[0].size > _MERGED_AT_ONCE and all(part.flags.c_contiguous for part in (*a, *b)):
            for start in range(0, a[0].size, _MERGED_AT_ONCE):
                tile = slice(start, start + _MERGED_AT_ONCE)
                self.merge(*(tuple(part.reshape(-1)[tile] for part in state) for state in (a, b)))
            return a
        count, mean, squares = a
        share = b[0] / np.maximum(count + b[0], 1)
        delta = b[1] - mean
        squares += b[2]
        # The weight goes in first: it is 0 for an empty part, and `delta` squared may overflow.
        squares += _real_product(delta, delta * (count * share))
        mean += delta * share
        count += b[0]
        return a

    def finish(self, state: State) -> np.ndarray:
        count, _, squares = state
        with np.errstate(all="ignore"):
            return np.asarray(squares / np.maximum(count - self.ddof, 0), self.dtype)


def index_steps(axes: tuple[int, ...], box: Box, shape: Shape) -> tuple[int, tuple[int, ...]]:
    """The row-major index within `axes` of a box's first element, and its step along each axis."""
    first, weight, steps = 0, 1, [0] * len(box)
    for axis in reversed(axes):
        first += box[axis].start * weight
        steps[axis] = box[axis].step * weight
        weight *= shape[axis]
    return first, tuple(steps)


@dataclass(frozen=True)
class ArgExtremum(Monoid):
    """`argmax` or `argmin`. The state is (value, index). The first NaN wins, and ties go to the lowest index."""

    largest: bool
    operand_dtype: np.dtype

    dtype = np.dtype(np.intp)

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return np.dtype(self.operand_dtype), self.dtype

    @property
    def exact(self) -> bool:
        return True

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        x = operands[0]
        kept = without_axes(x.shape, axes)
        fibers = x.transpose(without_axes(tuple(range(x.ndim)), axes) + axes).reshape(math.prod(kept), -1)
        position = fibers.argmax(axis=1) if self.largest else fibers.argmin(axis=1)
        value = fibers[np.arange(len(fibers)), position]
        first, steps = index_steps(axes, box, shape)
        index = np.full(len(fibers), first, self.dtype)
        for axis in reversed(axes):
            position, along = np.divmod(position, x.shape[axis])
            index += along * steps[axis]
        return value.reshape(kept), index.reshape(kept)

    def merge(self, a: State, b: State) -> State:
        (value, index), (rival, rival_index) = a, b
        is_nan, rival_is_nan, earlier = value != value, rival != rival, rival_index < index
        with np.errstate(invalid="ignore"):
            beats = (rival > value if self.largest else rival < value) | ((rival == value) & earlier)
        wins = np.where(is_nan, rival_is_nan & earlier, rival_is_nan | beats)
        np.copyto(value, rival, where=wins)
        np.copyto(index, rival_index, where=wins)
        return a

    def finish(self, state: State) -> np.ndarray:
        return state[1]


def subtree_size(count: int) -> int:
    """The largest power of `FAN_IN` up to a count."""
    size = 1
    while size * FAN_IN <= count:
        size *= FAN_IN
    return size


class Accumulator:
    """Merges a sequence of states as a fixed tree, holding one state for each of its levels."""

    def __init__(self, monoid: Monoid) -> None:
        self._monoid = monoid
        self._levels: list[tuple[State, int]] = []
        """Each with the number of states that are merged into it, which falls from first to last."""

    @staticmethod
    def most_states(monoid: Monoid, count: int) -> int:
        """How many it holds at once while `count` are added, the one being added included."""
        return min(count, 2 if monoid.exact else 1 + math.ceil(math.log(max(2, count), FAN_IN)))

    def add(self, state: State, count: int = 1) -> None:
        """Takes the state over: its arrays may be overwritten, unless they are read-only.

        With a `count`, it is what the next so many states would have been merged into.
        """
        full = FAN_IN * subtree_size(count)
        while self._levels and (self._monoid.exact or self._levels[-1][1] < full):
            earlier, merged = self._levels.pop()
            state, count = self._monoid.merge(earlier, state), merged + count
            if count < full:
                break
            full *= FAN_IN
        self._levels.append((tuple(part if part.flags.writeable else np.array(part) for part in state), count))

    def result(self) -> State:
        """The merge of all that was added, which is at least one state. Leaves the accumulator empty."""
        state, _ = self._levels.pop()
        while self._levels:
            state = self._monoid.merge(self._levels.pop()[0], state)
        return state


def merge_all(monoid: Monoid, parts: Sequence[Callable[[Item], State]], source: Item) -> State:
    """As an `Accumulator` merges the states that these read from a source. Only the first may be overwritten."""
    state = parts[0](source)
    if len(parts) <= FAN_IN:
        for read in parts[1:]:
            state = monoid.merge(state, read(source))
        return state
    accumulator = Accumulator(monoid)
    accumulator.add(state)
    for read in parts[1:]:
        for array in (state := read(source)):
            array.setflags(write=False)
        accumulator.add(state)
    return accumulator.result()
