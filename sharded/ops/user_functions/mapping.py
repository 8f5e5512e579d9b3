"""Running a user's NumPy function on the blocks of arrays."""

from __future__ import annotations

import inspect
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.kernels.user_functions import Bound, Overlapping, Shipped, sample
from sharded.ops.base.array_steps import flattened, positions
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_dtype, as_node
from sharded.ops.base.sources import is_source
from sharded.ops.base.ufunc_class import ufunc
from sharded.ops.manipulation.padding import pad
from sharded.sharding.box import Shape

__all__ = ["map_blocks", "map_overlap"]

USER_WORKSPACE = 3
"""How many temporaries of a block's size a user's function is assumed to hold at once."""
SAMPLE_LENGTH = 2
_LARGEST_SAMPLE = 1 << 24

_PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "periodic": "wrap", "nearest": "edge", "none": "empty"}
"""The boundaries whose names are not those of `pad`."""


def _for_blocks(func: Callable[..., Any]) -> Callable[..., Any]:
    """Blocks are NumPy's arrays, so one of our own functions stands for NumPy's of that name."""
    if isinstance(func, ufunc):
        return func._native or func
    is_ours = inspect.isfunction(func) and str(func.__module__).split(".")[:2] in (["sharded"], ["sharded", "ops"])
    return getattr(np, func.__name__, func) if is_ours else func


def bound(
    func: Callable[..., Any], constants: dict[int, Any], options: dict[str, Any], keywords: tuple[str, ...] = ()
) -> Bound:
    if not callable(func):
        raise TypeError(f"expected a function as the first argument, not {type(func).__name__}")
    for name, value in (*constants.items(), *options.items()):
        if isinstance(value, Array):
            raise TypeError(f"argument {name!r} would go to every device whole: if it is small, pass np.asarray of it")
    return Bound(_for_blocks(func), constants, options, keywords)


def trial(function: Callable[..., Any], inputs: Sequence[tuple[Shape, np.dtype]], remedy: str) -> Any:
    """What a function returns for stand-ins of the given shapes and dtypes."""
    problem = f"could not infer the result of {function.__name__} from a call on small samples"
    if any(np.prod(shape, dtype=float) > _LARGEST_SAMPLE for shape, _ in inputs):
        raise ValueError(f"{problem}, as its whole axes are too long: pass {remedy}")
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return function(*(sample(*each) for each in inputs))
    except Exception as error:
        raise ValueError(f"{problem}, which raised {error!r}: pass {remedy}") from error


def _operands(func: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> tuple[Shipped, list[Node]]:
    """The function of the arrays among the arguments, and those broadcast together."""
    constants = {at: x for at, x in enumerate(args) if not (isinstance(x, Array | np.ndarray | list) or is_source(x))}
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
        new_sizes["new", axis] = 1 if chunks is None else operator.index(chunks[axis])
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
    chunks: Sequence[int] | None = None,
    **kwargs: Any,
) -> Array:
    """Calls `func` on the devices, on matching read-only NumPy blocks of arrays that broadcast together.

    Blocks may have any shape, except that `whole_axes` are never cut, and `func` returns one of the same shape.
    It may remove the axes in `drop_axis`, which are whole too, and add those in `new_axis`, whose lengths are 1
    or else their entries in `chunks`. Other arguments are passed as they are. Without `dtype`, `func` is first
    called on small samples.
    """
    function, nodes = _operands(func, args, kwargs)
    shape = nodes[0].shape
    labels, dropped = tuple(range(len(shape))), _axes(drop_axis, len(shape))
    whole = {*_axes(whole_axes, len(shape)), *dropped}
    output, new_sizes = _result_axes(len(shape), dropped, new_axis, chunks)
    block = tuple(length if axis in whole else min(length, SAMPLE_LENGTH) for axis, length in enumerate(shape))
    op = Blockwise(
        function, (labels,) * len(nodes), tuple(output), frozenset([*whole, *new_sizes]), workspace=USER_WORKSPACE
    )
    return wrap(build.blockwise(op, nodes, _result_dtype(function, nodes, block, dtype), new_sizes))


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
    are as in `map_blocks`, unless `func` has a parameter of that name.
    """
    drop_axis, new_axis, chunks = _dask_options(func, kwargs, "drop_axis", "new_axis", "chunks")
    function, nodes = _operands(func, args, kwargs)
    shape = nodes[0].shape
    dropped = _axes(drop_axis, len(shape))
    output, new_sizes = _result_axes(len(shape), dropped, new_axis, chunks)
    depths = tuple(map(_depth_pair, _per_axis(depth, len(shape), 0, "depth")))
    boundaries = ["none" if own is None else own for own in _per_axis(boundary, len(shape), None, "boundary")]
    halo, labels = tuple(map(sum, depths)), tuple(range(len(shape)))
    block = tuple((shape[axis] if axis in dropped else min(shape[axis], SAMPLE_LENGTH)) + halo[axis] for axis in labels)
    dtype = _result_dtype(function, nodes, block, dtype)
    if 0 in shape:
        lengths = tuple((dict(enumerate(shape)) | new_sizes)[label] for label in output)
        return wrap(build.full(np.zeros((), dtype), lengths, dtype, nodes[0].placement.with_axes([()] * len(lengths))))
    padded = [_with_boundary(x, depths, boundaries) for x in nodes]
    open_axes = [
        axis for axis in labels if halo[axis] and isinstance(boundaries[axis], str) and boundaries[axis] == "none"
    ]
    lines = [positions(padded[0].shape, axis, padded[0].placement) for axis in open_axes]
    sources = tuple(None if label in new_sizes else label for label in output)
    kernel = Overlapping(function, depths, tuple((axis, shape[axis]) for axis in open_axes), trim, sources)
    inputs = (*[labels] * len(padded), *((axis,) for axis in open_axes))
    halo = tuple(0 if axis is None else halo[axis] for axis in sources)
    op = Blockwise(
        kernel, inputs, tuple(output), frozenset([*dropped, *new_sizes]), workspace=USER_WORKSPACE, halo=halo
    )
    return wrap(build.blockwise(op, [*padded, *(node_of(flattened(line)) for line in lines)], dtype, new_sizes))
