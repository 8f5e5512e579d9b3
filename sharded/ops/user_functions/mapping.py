"""Running a user's NumPy function on the blocks of arrays."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.kernels.user_functions import Bound, Located, Overlapping, Shipped
from sharded.ops.base.array_steps import flattened, positions
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_dtype, as_node, as_shape
from sharded.ops.manipulation.padding import pad
from sharded.ops.user_functions.binding import SAMPLE_LENGTH, USER_WORKSPACE, bound, sample_shape, trial
from sharded.ops.user_functions.located import chunks_for, map_located, places_asked, resized, with_overlap
from sharded.ops.user_functions.whole_axes import declared_whole, may_mix_elements
from sharded.sharding.box import Shape
from sharded.sharding.chunking import Chunks, Lengths, Standing

__all__ = ["map_blocks", "map_overlap"]

_PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "periodic": "wrap", "nearest": "edge", "none": "empty"}
"""The boundaries whose names are not those of `pad`."""


def _array_positions(args: Sequence[Any]) -> tuple[int, ...]:
    return tuple(at for at, x in enumerate(args) if isinstance(x, Array | np.ndarray | list))


def _operands(func: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> tuple[Shipped, list[Node]]:
    """The function of the arrays among the arguments, and those broadcast together."""
    arrays = _array_positions(args)
    constants = {at: x for at, x in enumerate(args) if at not in arrays}
    function = Shipped(bound(func, constants, options))
    nodes = [as_node(x) for at, x in enumerate(args) if at not in constants]
    if not nodes:
        raise TypeError(f"there is no array among the arguments for {function.__name__}")
    shape = build.broadcast_shape([node.shape for node in nodes])
    leader = max(nodes, key=lambda node: node.size)
    stretched = [build.broadcast(node, shape) for node in nodes]
    if leader.shape == shape:  # a small operand must not outrank it for having been stretched
        stretched = [x if x is node else build.pin(x, leader.placement) for x, node in zip(stretched, nodes)]
    return function, stretched


def _result_dtype(function: Shipped, nodes: Sequence[Node], block: Shape, dtype: DTypeLike) -> np.dtype:
    if dtype is None:
        dtype = np.asarray(trial(function, [(block, x.dtype) for x in nodes], "dtype=")).dtype
    return as_dtype(dtype)


def _located_dtype(kernel: Located, nodes: Sequence[Node], block: Shape, dtype: DTypeLike) -> Located:
    """The samples pass for whole arrays of one chunk."""
    if dtype is None:
        output = {label: (block[label],) if isinstance(label, int) else own for label, own in kernel.output.items()}
        small = replace(kernel, grid=tuple((length,) for length in block), output=output, halos=())
        dtype = trial(Bound(small, {0: {}}, {}), [(block, x.dtype) for x in nodes], "dtype=")[0].dtype
    return replace(kernel, dtype=as_dtype(dtype))


def _axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    return () if axes is None else normalize_axis_tuple(axes, ndim)


def _result_axes(
    count: int, dropped: Sequence[int], new_axis: Axes, chunks: Sequence[int] | None
) -> tuple[list[Any], dict[Any, int]]:
    """The labels of the result's axes, which are the numbers of those that stay, and the lengths of the new ones."""
    output: list[Any] = [axis for axis in range(count) if axis not in dropped]
    ndim = len(output) + (0 if new_axis is None else np.size(new_axis))
    if chunks is not None and len(chunks) != ndim:
        raise ValueError(f"chunks must have an entry for each of the result's {ndim} axes, not {len(chunks)}")
    new_sizes: dict[Any, int] = {}
    for axis in sorted(_axes(new_axis, ndim)):
        output.insert(axis, ("new", axis))
        new_sizes["new", axis] = 1 if chunks is None else operator.index(np.sum(chunks[axis]))
    return output, new_sizes


def _dask_options(func: Callable[..., Any], options: dict[str, Any], *names: str) -> list[Any]:
    """Takes these out of the options, unless `func` has a parameter of that name. None for those that are absent."""
    code = getattr(inspect.unwrap(getattr(func, "func", func)), "__code__", None)
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return [None if name in own else options.pop(name, None) for name in names]


def map_blocks(
    func: Callable[..., Any],
    *args: Any,
    dtype: DTypeLike = None,
    whole_axes: Axes = None,
    drop_axis: Axes = None,
    new_axis: Axes = None,
    chunks: Sequence[Any] | None = None,
    **kwargs: Any,
) -> Array:
    """Calls `func` on the devices, on matching read-only NumPy blocks of arrays that broadcast together.

    Blocks may have any shape, except that `whole_axes` are never cut, and `func` returns one of the same shape.
    It may remove the axes in `drop_axis`, which are whole too, and add those in `new_axis`, whose lengths are 1
    or else their entries in `chunks`. Other arguments are passed as they are. Without `dtype`, `func` is first
    called on small samples.

    If `func` has a parameter `block_info` or `block_id`, it gets what Dask would give it, and its blocks are the
    arrays' declared chunks, or fixed slabs if they have none. `chunks` then has the lengths of the result's chunks,
    and without arrays, it alone makes the grid.
    """
    asked, arrays = places_asked(func, args, kwargs), _array_positions(args)
    if asked and not arrays and chunks is not None:
        return _from_places(Shipped(bound(func, dict(enumerate(args)), kwargs)), asked, chunks, dtype)
    function, nodes = _operands(func, args, kwargs)
    shape = nodes[0].shape
    labels, dropped = tuple(range(len(shape))), _axes(drop_axis, len(shape))
    whole = {*_axes(whole_axes, len(shape)), *dropped}
    output, new_sizes = _result_axes(len(shape), dropped, new_axis, chunks)
    declared = declared_whole(nodes, [labels] * len(nodes)) if may_mix_elements(func) else set()
    block = sample_shape(shape, whole, declared)
    whole |= declared
    if asked or (chunks is not None and any(x.chunks for x in nodes)):
        cut = chunks_for(nodes, whole)
        standing, grid = max((own.standing for own in cut), default=Standing.FREE), _chunk_lengths(cut, shape)
        lengths = same = _result_lengths(grid, output, new_sizes)
        if chunks is not None and standing >= (Standing.FOUND if asked else Standing.ASKED):
            lengths = {label: resized(own, entry) for (label, own), entry in zip(same.items(), chunks)}
        if asked or lengths != same:
            kernel = Located(function, asked, arrays, grid, lengths)
            return map_located(_located_dtype(kernel, nodes, block, dtype), nodes, standing)
    op = Blockwise(
        function, (labels,) * len(nodes), tuple(output), frozenset([*whole, *new_sizes]), workspace=USER_WORKSPACE
    )
    return wrap(build.blockwise(op, nodes, _result_dtype(function, nodes, block, dtype), new_sizes))


def _chunk_lengths(chunks: Chunks, shape: Shape) -> tuple[Lengths, ...]:
    return tuple(own.lengths(length) for own, length in zip(chunks, shape))


def _result_lengths(grid: Sequence[Lengths], output: Sequence[Any], new_sizes: dict[Any, int]) -> dict[Any, Lengths]:
    return {label: (new_sizes[label],) if label in new_sizes else grid[label] for label in output}


def _from_places(function: Shipped, asked: tuple[str, ...], chunks: Sequence[Any], dtype: DTypeLike) -> Array:
    """An array that is made from nothing but the places of its chunks."""
    grid = tuple(as_shape(own) for own in chunks)
    kernel = Located(function, asked, (), grid, dict(enumerate(grid)))
    block = tuple(min(sum(own), SAMPLE_LENGTH) for own in grid)
    return map_located(_located_dtype(kernel, [], block, dtype), [], Standing.ASKED)


def _per_axis(value: Any, ndim: int, default: Any, name: str) -> list[Any]:
    if isinstance(value, dict):
        by_axis = {normalize_axis_index(axis, ndim): own for axis, own in value.items()}
        return [by_axis.get(axis, default) for axis in range(ndim)]
    if not isinstance(value, tuple | list):
        return [value] * ndim
    if len(value) != ndim:
        raise ValueError(f"{name} must have an entry for each of the {ndim} axes, not {len(value)}")
    return list(value)


def _depth_pair(depth: Any) -> tuple[int, int]:
    before, after = map(operator.index, depth if isinstance(depth, tuple | list) else (depth, depth))
    if min(before, after) < 0:
        raise ValueError(f"depth cannot be negative, but it is {depth}")
    return before, after


def _with_boundary(x: Node, depths: Sequence[tuple[int, int]], boundaries: Sequence[Any]) -> Node:
    padded = wrap(x)
    for axis, (depth, boundary) in enumerate(zip(depths, boundaries)):
        if isinstance(boundary, str):
            padded = pad(padded, {axis: depth}, _PAD_MODES.get(boundary, boundary))
        else:
            padded = pad(padded, {axis: depth}, constant_values=boundary)
    return node_of(padded)


def map_overlap(
    func: Callable[..., Any],
    *args: ArrayLike,
    depth: Any,
    boundary: Any = "none",
    dtype: DTypeLike = None,
    trim: bool = True,
    **kwargs: Any,
) -> Array:
    """As `map_blocks`, but each block comes with `depth` more elements on each side, which are then trimmed off.

    `depth` is an integer or, by axis in a tuple or a dict, an integer or a pair (before, after). `boundary` says
    what lies beyond the array, for all axes or by axis: "none" (blocks end where the array does), "reflect" (which
    repeats the edge, as in Dask and SciPy), "mirror" (which does not), "periodic", "nearest", a constant, or any
    other mode of `pad`. With `trim=False`, `func` removes the overlap itself. `drop_axis`, `new_axis` and `chunks`
    are as in `map_blocks`, unless `func` has a parameter of that name. As in Dask, `block_info` describes an array in
    which each chunk has its overlap.
    """
    drop_axis, new_axis, chunks = _dask_options(func, kwargs, "drop_axis", "new_axis", "chunks")
    function, nodes = _operands(func, args, kwargs)
    shape = nodes[0].shape
    dropped = _axes(drop_axis, len(shape))
    output, new_sizes = _result_axes(len(shape), dropped, new_axis, chunks)
    depths = tuple(map(_depth_pair, _per_axis(depth, len(shape), 0, "depth")))
    boundaries = ["none" if own is None else own for own in _per_axis(boundary, len(shape), None, "boundary")]
    halo, labels = tuple(map(sum, depths)), tuple(range(len(shape)))
    declared = declared_whole(nodes, [labels] * len(nodes)) if may_mix_elements(func) else set()
    whole = {*dropped, *(axis for axis in declared if not halo[axis])}
    block = tuple(map(operator.add, sample_shape(shape, dropped, whole), halo))
    open_axes = [
        axis for axis in labels if halo[axis] and isinstance(boundaries[axis], str) and boundaries[axis] == "none"
    ]
    if asked := places_asked(func, args, kwargs):
        cut = chunks_for(nodes, set(dropped))
        grid = _chunk_lengths(cut, shape)
        located = Located(function, asked, _array_positions(args), grid, _result_lengths(grid, output, new_sizes))
        located = _located_dtype(located, nodes, block, dtype)
        if 0 not in shape:
            nodes, halos = with_overlap([_with_boundary(x, depths, boundaries) for x in nodes], grid, depths, open_axes)
            grid = tuple(tuple((own.sum(1) + lengths).tolist()) for own, lengths in zip(halos, grid))
            located = replace(located, grid=grid, halos=halos if trim else ())
        return map_located(located, nodes, max((own.standing for own in cut), default=Standing.FREE))
    dtype = _result_dtype(function, nodes, block, dtype)
    if 0 in shape:
        lengths = tuple((dict(enumerate(shape)) | new_sizes)[label] for label in output)
        return wrap(build.full(np.zeros((), dtype), lengths, dtype, nodes[0].placement.with_axes([()] * len(lengths))))
    padded = [_with_boundary(x, depths, boundaries) for x in nodes]
    lines = [positions(padded[0].shape, axis, padded[0].placement) for axis in open_axes]
    sources = tuple(None if label in new_sizes else label for label in output)
    kernel = Overlapping(function, depths, tuple((axis, shape[axis]) for axis in open_axes), trim, sources)
    inputs = (*[labels] * len(padded), *((axis,) for axis in open_axes))
    halo = tuple(0 if axis is None else halo[axis] for axis in sources)
    op = Blockwise(kernel, inputs, tuple(output), frozenset([*whole, *new_sizes]), workspace=USER_WORKSPACE, halo=halo)
    return wrap(build.blockwise(op, [*padded, *(node_of(flattened(line)) for line in lines)], dtype, new_sizes))
