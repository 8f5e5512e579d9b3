"""A user's function as a kernel: how it gets to the devices, and how blocks become its arguments there."""

from __future__ import annotations

import functools
import io
import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from sharded.kernels.dtypes import kind_of
from sharded.sharding.box import Shape, part_of


class CodePickler(cloudpickle.Pickler):
    """A class that goes by value loses its id, by which a local device would overwrite the program's own."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        is_by_value = reduced is not NotImplemented and reduced[0].__name__ == "_make_skeleton_class"
        if not is_by_value or issubclass(obj, BaseException):  # the program must be able to catch its own errors
            return reduced
        make, (*arguments, _, extra), *rest = reduced
        return make, (*arguments, None, extra), *rest


class Shipped:
    """A user's function, pickled at the call with copies of its variables. What can be imported goes by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {function!r}")
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        try:
            CodePickler(file := io.BytesIO()).dump(function)
            self._pickled = file.getvalue()
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"{self.__name__} cannot be sent to the devices: {error}") from error

    @property
    def nbytes(self) -> int:
        """About what it takes where it runs: the pickle, and the variables in that."""
        return 2 * len(self._pickled)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return pickle.loads(self._pickled)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {"__name__": self.__name__, "_pickled": self._pickled}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shipped) and self._pickled == other._pickled

    def __hash__(self) -> int:
        return hash(self._pickled)


@dataclass(frozen=True)
class Bound:
    """A function of arrays alone, with its other arguments fixed."""

    function: Callable[..., Any]
    constants: dict[int, Any]
    """By position."""
    options: dict[str, Any]
    keywords: tuple[str, ...] = ()
    """The names under which the last arrays are passed."""

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, *blocks: np.ndarray, **options: Any) -> Any:
        remaining = iter(blocks)
        count = len(blocks) + len(self.constants) - len(self.keywords)
        arguments = [self.constants[at] if at in self.constants else next(remaining) for at in range(count)]
        return self.function(*arguments, **dict(zip(self.keywords, remaining)), **self.options, **options)


@dataclass(frozen=True)
class _Adapter:
    """A kernel that goes by the name of the function that it calls."""

    function: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return self.function.__name__

    @property
    def nbytes(self) -> int:
        return getattr(self.function, "nbytes", 0)


@dataclass(frozen=True)
class Overlapping(_Adapter):
    """Takes blocks with halos and then, for each open axis, their positions in the padded array.

    An open axis has no boundary: its padding is a filler that the function must not see.
    """

    depths: tuple[tuple[int, int], ...]
    open_lengths: tuple[tuple[int, int], ...]
    """Each open axis, with its length before padding."""
    trim: bool
    sources: tuple[int | None, ...]
    """For each axis of the result, that of the blocks which it follows; None for a new one."""

    def __call__(self, *inputs: np.ndarray) -> Any:
        count = len(inputs) - len(self.open_lengths)
        shape, fillers = inputs[0].shape, [(0, 0)] * len(self.depths)
        for (axis, length), positions in zip(self.open_lengths, inputs[count:]):
            before = self.depths[axis][0]
            fillers[axis] = max(0, before - int(positions[0])), max(0, int(positions[-1]) + 1 - before - length)
        real = tuple(slice(before, length - after) for (before, after), length in zip(fillers, shape))
        blocks = [np.asarray(block[real]) for block in inputs[:count]]
        result = np.asarray(self.function(*blocks))
        if not self.trim:
            return result
        if result.ndim != len(self.sources) or any(
            axis is not None and length != blocks[0].shape[axis] for axis, length in zip(self.sources, result.shape)
        ):
            raise ValueError(
                f"{self.__name__} returned shape {result.shape} for a block of shape {blocks[0].shape}: "
                f"pass trim=False if it removes the overlap itself"
            )
        spans = zip(self.depths, fillers, shape)
        kept = [slice(depth[0] - gone[0], length - depth[1] - gone[0]) for depth, gone, length in spans]
        return result[tuple(slice(None) if axis is None else kept[axis] for axis in self.sources)]


@dataclass(frozen=True)
class AlongFibers(_Adapter):
    """Calls a function of one fiber on each fiber along the last axis."""

    def __call__(self, block: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(self.function, -1, block)


@dataclass(frozen=True)
class Narrowing(_Adapter):
    """Gives results the integer dtypes that were declared for them, where that changes no value."""

    dtypes: tuple[np.dtype, ...]

    def __call__(self, *blocks: np.ndarray) -> Any:
        results = self.function(*blocks)
        if len(self.dtypes) == 1:
            return _narrowed(results, self.dtypes[0])
        return tuple(map(_narrowed, results, self.dtypes)) if isinstance(results, tuple) else results


def _narrowed(result: Any, dtype: np.dtype) -> Any:
    if dtype.kind not in "biu" or np.asarray(result).dtype.kind not in "iuf":
        return result
    with np.errstate(invalid="ignore"):
        converted = np.asarray(result).astype(dtype, copy=False)
    return converted if converted is result or np.array_equal(converted, result) else result


CellAxes = tuple[tuple[Any, tuple[int, ...]], ...]
"""For each axis of an array, its label and its length in each cell."""


@dataclass(frozen=True)
class EachCell(_Adapter):
    """Calls a function on each cell of stacks of them, without their fillers. The last blocks number the cells."""

    loop: tuple[Any, ...]
    """The labels of the leading axes."""
    inputs: tuple[CellAxes, ...]
    outputs: tuple[tuple[CellAxes, np.dtype], ...]

    def __call__(self, *blocks: np.ndarray) -> Any:
        counts = [block.ravel().tolist() for block in blocks[len(self.inputs) :]]
        shape = tuple(map(len, counts))
        stacks = [np.broadcast_to(x, shape + x.shape[len(shape) :]) for x in blocks[: len(self.inputs)]]
        results = [np.zeros((*shape, *(max(own) for _, own in axes)), dtype) for axes, dtype in self.outputs]
        for at in np.ndindex(shape):
            numbers = {label: own[i] for label, own, i in zip(self.loop, counts, at)}

            def cell(stack: np.ndarray, axes: CellAxes) -> np.ndarray:
                return stack[(*at, *(slice(own[numbers.get(label, 0)]) for label, own in axes), ...)]  # noqa: B023

            made = self.function(numbers, *map(cell, stacks, self.inputs))
            for result, (axes, dtype), own in zip(results, self.outputs, made, strict=True):
                place = cell(result, axes)
                place[...] = checked_block(_narrowed(own, dtype), place.shape, dtype, self.__name__)
        return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class Located(_Adapter):
    """A function of one cell of a grid, which is told where that is as Dask tells it."""

    asked: tuple[str, ...]
    """Which it takes of `block_info` and `block_id`."""
    positions: tuple[int, ...]
    """Of the arrays among its arguments."""
    grid: tuple[Shape, ...]
    """The lengths of the cells along each axis of the arrays."""
    output: dict[Any, Shape]
    """The same for the result, by the number of the axis that each of its own follows, or by a new label."""
    dtype: np.dtype | None = None
    halos: Sequence[np.ndarray] = ()
    """If any are to be trimmed off the result: those before and after each cell, along each axis."""

    @functools.cached_property
    def _cuts(self) -> list[list[list[int]]]:
        output = [
            (self.halos[label].sum(1) + own).tolist() if self.halos and isinstance(label, int) else own
            for label, own in self.output.items()
        ]
        return [[list(itertools.accumulate(own, initial=0)) for own in side] for side in (self.grid, output)]

    def __call__(self, numbers: dict[Any, int], *cells: np.ndarray) -> list[np.ndarray]:
        place = tuple(numbers.get(label, 0) for label in self.output)
        own = tuple(numbers.get(axis, 0) for axis in range(len(self.grid)))
        info: dict[int | None, Any] = {at: _block_info(self._cuts[0], own) for at in self.positions}
        info[None] = _block_info(self._cuts[1], place)
        shape = tuple(stop - start for start, stop in info[None]["array-location"])
        info[None] |= {"chunk-shape": shape, "dtype": self.dtype}
        told = {"block_info": info, "block_id": place}
        result = self.function(*cells[: len(self.positions)], **{name: told[name] for name in self.asked})
        if self.dtype is None:
            return [np.asarray(result)]
        result = checked_block(result, shape, self.dtype, self.__name__)
        for axis, (label, at) in enumerate(zip(self.output, place)):
            if self.halos and isinstance(label, int):
                result = result[(slice(None),) * axis + (slice(self.halos[label][at, 0], None),)]
        return [part_of(result, tuple(range(lengths[at]) for lengths, at in zip(self.output.values(), place)))]


def _block_info(cuts: Sequence[Sequence[int]], place: Shape) -> dict[str, Any]:
    return {
        "shape": tuple(own[-1] for own in cuts),
        "num-chunks": tuple(len(own) - 1 for own in cuts),
        "array-location": [(own[at], own[at + 1]) for own, at in zip(cuts, place)],
        "chunk-location": place,
    }


@dataclass(frozen=True)
class Looped:
    """Calls `kernel` for each index along the first axis of the blocks that are `batched`."""

    kernel: Callable[..., Any]
    batched: tuple[bool, ...]
    has_several_results: bool

    @property
    def __name__(self) -> str:
        return getattr(self.kernel, "__name__", type(self.kernel).__name__.lower())

    @property
    def nbytes(self) -> int:
        return getattr(self.kernel, "nbytes", 0)

    def __call__(self, *blocks: np.ndarray) -> Any:
        count = len(blocks[self.batched.index(True)])
        calls = ([x[i, ...] if own else x for x, own in zip(blocks, self.batched)] for i in range(count))
        results = [self.kernel(*each) for each in calls]
        if self.has_several_results and isinstance(results[0], tuple | list):
            return tuple(map(np.stack, zip(*results)))
        return np.stack(results)


def is_users(kernel: Callable[..., Any]) -> bool:
    """Whether a kernel calls a user's function."""
    return is_users(kernel.kernel) if isinstance(kernel, Looped) else isinstance(kernel, Shipped | _Adapter | Bound)


def checked_block(result: object, shape: Shape, dtype: np.dtype, source: str) -> np.ndarray:
    block = np.asarray(result)
    if block.shape != shape:
        raise ValueError(f"{source} returned a block of shape {block.shape}, where {shape} was expected")
    if not np.can_cast(block.dtype, dtype, "same_kind"):
        raise TypeError(f"{source} returned a block of dtype {block.dtype}, where {dtype} was expected")
    converted = block.astype(dtype, copy=False)
    if block.dtype.kind == dtype.kind in "SU" and block.itemsize > dtype.itemsize and (converted != block).any():
        raise ValueError(f"{source} returned strings too long for {dtype}: ask for a dtype such as {block.dtype}")
    return converted


def sample(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A stand-in for a block. Floats differ, so that matrices have inverses and fibers have a spread."""
    if kind_of(dtype) not in "fc":
        return np.ones(shape, dtype)
    return np.random.default_rng(0).uniform(0.25, 0.75, math.prod(shape)).astype(dtype).reshape(shape)
