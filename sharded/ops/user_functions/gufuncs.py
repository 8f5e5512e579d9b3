"""Running a user's NumPy function on fibers and other core dimensions, and looping over the rest."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.graph.results import ResultType, blockwise
from sharded.kernels.user_functions import AlongFibers, Narrowing, Shipped
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_dtype, as_node, as_shape
from sharded.ops.user_functions.binding import SAMPLE_LENGTH, USER_WORKSPACE, bound, sample_shape, trial
from sharded.ops.user_functions.whole_axes import declared_whole, may_mix_elements, uncut
from sharded.sharding.box import Shape

__all__ = ["apply_along_axis", "apply_gufunc", "apply_over_axes", "vectorize"]

Core = tuple[str, ...]
"""The names of an argument's core dimensions."""

_CORE = r"\((?:\w+(?:,\w+)*,?)?\)"
_SIGNATURE = re.compile(rf"{_CORE}(?:,{_CORE})*->{_CORE}(?:,{_CORE})*")


def _parse(signature: str) -> list[list[Core]]:
    """The inputs and the outputs."""
    text = "".join(signature.split())
    if not _SIGNATURE.fullmatch(text):
        raise ValueError(f"not a valid gufunc signature: {signature!r}; one is '(i,j),(j)->(i)'")
    return [[tuple(re.findall(r"\w+", core)) for core in re.findall(_CORE, side)] for side in text.split("->")]


def _core_sizes(nodes: Sequence[Node], cores: Sequence[Core], given: Mapping[str, int]) -> dict[Any, int]:
    sizes = dict(given)
    for x, core in zip(nodes, cores):
        for name, length in zip(core, x.shape[x.ndim - len(core) :]):
            if sizes.setdefault(name, int(name) if name.isdigit() else length) != length:
                raise ValueError(f"core dimension {name!r} has lengths {sizes[name]} and {length}")
    return sizes


def _core_positions(
    inputs: Sequence[Core], outputs: Sequence[Core], axes: Any, axis: int | None, keepdims: bool
) -> list[Any]:
    """Where the core dimensions of each input and output are. With `keepdims`, outputs have those of the inputs."""
    if axes is not None and axis is not None:
        raise ValueError("pass either axis or axes, not both")
    if keepdims and (any(outputs) or len(set(map(len, inputs))) > 1):
        raise ValueError("keepdims needs inputs with equally many core dimensions, and outputs with none")
    counts = [*map(len, inputs), *(len(inputs[0] if keepdims else core) for core in outputs)]
    if axis is not None:
        if len({name for core in (*inputs, *outputs) for name in core}) != 1 or max(counts) > 1:
            raise ValueError("axis needs a signature with one core dimension that is shared: pass axes instead")
        return [(axis,) * count for count in counts]
    if axes is None:
        return [range(-count, 0) for count in counts]
    positions = [tuple(np.atleast_1d(own).tolist()) for own in axes]
    if len(positions) == len(inputs) and not any(outputs):
        positions += [positions[0] if keepdims else ()] * len(outputs)
    if list(map(len, positions)) != counts:
        raise ValueError(f"axes must list {counts} axes for the inputs and outputs, but it is {axes}")
    return positions


def _core_last(ndim: int, positions: Sequence[int]) -> list[int]:
    """The order of axes that puts the core dimensions at the end."""
    if len(positions) > ndim:
        raise ValueError(f"an array with {ndim} dimensions cannot have {len(positions)} core dimensions")
    core = normalize_axis_tuple(tuple(positions), ndim)
    return [*(axis for axis in range(ndim) if axis not in core), *core]


def _tried(
    function: Callable[..., Any], nodes: Sequence[Node], cores: Sequence[Core], whole: Collection[int], remedy: str
) -> Any:
    (shape, loops), inputs = _loops(nodes, cores), []
    largest_core = max(math.prod(x.shape[len(own) :]) for x, own in zip(nodes, loops))
    loop = sample_shape((*(length or SAMPLE_LENGTH for length in shape), largest_core), [len(shape)], whole)
    for x, labels in zip(nodes, loops):
        lengths = [1 if label is None else loop[label] for label in labels]
        inputs.append(((*lengths, *x.shape[len(labels) :]), x.dtype))
    return trial(function, inputs, remedy)


def _loops(nodes: Sequence[Node], cores: Sequence[Core]) -> tuple[Shape, list[tuple[int | None, ...]]]:
    """The shape of the loop, and the axes of it that each input's leading ones follow."""
    loops = [x.shape[: x.ndim - len(core)] for x, core in zip(nodes, cores)]
    shape = build.broadcast_shape(loops)
    return shape, [build.broadcast_axes(own, shape) for own in loops]


def _whole_loop_axes(nodes: Sequence[Node], cores: Sequence[Core], output_bytes: int, block_bytes: int) -> set[int]:
    """Those that were asked for as one chunk. Others that are one chunk follow, last first, while a block has room.

    `output_bytes` are those of the results at one index of the loop.
    """
    shape, labels = _loops(nodes, cores)
    whole = declared_whole(nodes, labels)

    def needed(axes: set[int]) -> int:
        shares = [math.prod(shape[axis] for axis in own if axis is not None and axis not in axes) for own in labels]
        given = sum(x.nbytes // max(1, share) for x, share in zip(nodes, shares))
        return given + output_bytes * math.prod(shape[axis] for axis in axes)

    for axis in sorted(uncut(nodes, labels), reverse=True):
        if needed(whole | {axis}) <= block_bytes:
            whole.add(axis)
    return whole


def _labelled(core: Core, sizes: Mapping[str, int]) -> dict[Any, int]:
    """A label and a length for each axis. A name alone would not do, since it may come twice, as in (n,n)."""
    return {(name, at - len(core)): sizes[name] for at, name in enumerate(core)}


def record_gufunc(
    function: Callable[..., Any],
    nodes: Sequence[Node],
    inputs: Sequence[Core],
    outputs: Sequence[Core],
    dtypes: Sequence[np.dtype],
    sizes: Mapping[Any, int],
    whole_loops: Iterable[int] = (),
) -> list[Node]:
    """Core dimensions come last, in the inputs and in the results."""
    shape, loops = _loops(nodes, inputs)
    loop = tuple(range(len(shape)))
    labels = [(*own, *_labelled(core, sizes)) for own, core in zip(loops, inputs)]
    cores = [_labelled(core, sizes) for core in outputs]
    whole = frozenset(
        [*whole_loops, *(label for own in (*labels, *cores) for label in own if isinstance(label, tuple))]
    )
    ops = [Blockwise(function, tuple(labels), (*loop, *core), whole, workspace=USER_WORKSPACE) for core in cores]
    types = [ResultType.of(build.blockwise(op, nodes, dtype, core)) for op, dtype, core in zip(ops, dtypes, cores)]
    return blockwise(ops[0], nodes, types, loop)


def _output_dtypes(given: Any, count: int) -> list[np.dtype] | None:
    if given is None:
        return None
    dtypes = [as_dtype(each) for each in (given if isinstance(given, tuple | list) else [given])]
    if len(dtypes) != count:
        raise ValueError(f"the signature has {count} outputs, but {len(dtypes)} output dtypes were given")
    return dtypes


def apply_gufunc(
    func: Callable[..., Any],
    signature: str,
    *args: ArrayLike,
    output_dtypes: Any = None,
    output_sizes: Mapping[str, int] | None = None,
    vectorize: bool = False,
    axes: Any = None,
    axis: int | None = None,
    keepdims: bool = False,
    **kwargs: Any,
) -> Any:
    """Calls `func` on the devices as a generalised ufunc with a signature such as "(i,j),(j)->(i)".

    Core dimensions come last and whole. `func` must broadcast over the leading ones, unless `vectorize` is set.
    Output dtypes, and the lengths of dimensions that only outputs have, come from a call on small samples if they
    are not given. Several outputs come from one call, as a tuple. An argument that is no array, such as None, is
    passed as it is.
    """
    options = {"output_dtypes": output_dtypes, "output_sizes": output_sizes, "axes": axes, "axis": axis}
    return call_gufunc(func, signature, args, kwargs, vectorize=vectorize, keepdims=keepdims, **options)


def _is_constant(x: Any, core: Core, scalars_too: bool) -> bool:
    """Whether every call gets it as it is. Arrays of objects cannot be cut, but may have core dimensions."""
    if isinstance(x, np.ndarray):
        return x.dtype.hasobject and x.ndim == len(core)
    if isinstance(x, numbers.Number | str | bytes | np.generic):
        return scalars_too and not core
    return not (core or isinstance(x, Sequence) or hasattr(x, "shape") or hasattr(x, "__array__"))


def call_gufunc(
    func: Callable[..., Any],
    signature: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    output_dtypes: Any = None,
    output_sizes: Mapping[str, int] | None = None,
    vectorize: bool = False,
    axes: Any = None,
    axis: int | None = None,
    keepdims: bool = False,
    for_xarray: bool = False,
    block_bytes: int = 0,
) -> Any:
    """`apply_gufunc`. An axis that is one chunk without having been asked for stays whole within `block_bytes`.

    `for_xarray` is for functions that were written for xarray with Dask: they get scalars as they are, and may return
    whole numbers as floats.
    """
    inputs, outputs = _parse(signature)
    if len(args) != len(inputs):
        raise ValueError(f"signature {signature!r} has {len(inputs)} inputs, but {len(args)} arrays were given")
    positions = _core_positions(inputs, outputs, axes, axis, keepdims)
    constants = {at: x for at, (x, core) in enumerate(zip(args, inputs)) if _is_constant(x, core, for_xarray)}
    if len(constants) == len(args):
        raise TypeError(f"there is no array among the arguments for {getattr(func, '__name__', func)}")
    known = {name: n for at, x in constants.items() for name, n in zip(inputs[at], getattr(x, "shape", ()))}
    given = {at: as_node(x) for at, x in enumerate(args) if at not in constants}
    nodes = [build.transpose(x, _core_last(x.ndim, positions[at])) for at, x in given.items()]
    inputs = [inputs[at] for at in given]
    sizes = _core_sizes(nodes, inputs, {**known, **(output_sizes or {})})
    sizes |= {name: int(name) for core in outputs for name in core if name.isdigit()}
    dtypes = _output_dtypes(output_dtypes, len(outputs))
    function: Any = bound(func, constants, kwargs)
    if vectorize:
        own = "->".join(",".join(f"({','.join(core)})" for core in side) for side in (inputs, outputs))
        function = np.vectorize(function, otypes=dtypes, signature=own if any(inputs + outputs) else None)
    sees_blocks = not vectorize and may_mix_elements(func) and any(x.chunks for x in nodes)
    function = Shipped(function)
    if dtypes is None or any(name not in sizes for core in outputs for name in core):
        whole = _whole_loop_axes(nodes, inputs, 0, 0) if sees_blocks else set()
        results = _tried(function, nodes, inputs, whole, "output_dtypes= and, for new dimensions, output_sizes=")
        results = list(map(np.asarray, results if isinstance(results, tuple) else [results]))
        if len(results) != len(outputs) or any(x.ndim < len(core) for x, core in zip(results, outputs)):
            shapes = [x.shape for x in results]
            raise ValueError(f"{function.__name__} returned shapes {shapes}, which do not fit {signature!r}")
        dtypes = dtypes or [as_dtype(x.dtype) for x in results]
        sizes = {name: n for x, core in zip(results, outputs) for name, n in zip(core[::-1], x.shape[::-1])} | sizes
    output_bytes = sum(dtype.itemsize * math.prod(map(sizes.__getitem__, core)) for dtype, core in zip(dtypes, outputs))
    whole = _whole_loop_axes(nodes, inputs, output_bytes, block_bytes) if sees_blocks else set()
    function = Narrowing(function, tuple(dtypes)) if for_xarray else function
    arrays = []
    for result, own in zip(
        record_gufunc(function, nodes, inputs, outputs, dtypes, sizes, whole), positions[len(args) :]
    ):
        result = build.reshape(result, (*result.shape, *[1] * len(own))) if keepdims else result
        arrays.append(wrap(build.transpose(result, np.argsort(_core_last(result.ndim, own)).tolist())))
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def apply_along_axis(
    func1d: Callable[..., Any],
    axis: int,
    arr: ArrayLike,
    *args: Any,
    dtype: DTypeLike = None,
    shape: Any = None,
    **kwargs: Any,
) -> Array:
    """Calls `func1d` on the devices on each fiber along an axis, and puts its results in that axis's place.

    Unless the `dtype` and `shape` of one result are given, it is first called on a sample fiber.
    """
    x = as_node(arr)
    axis = normalize_axis_index(axis, x.ndim)
    if 0 in x.shape[:axis] + x.shape[axis + 1 :]:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    function = Shipped(bound(func1d, dict(enumerate(args, 1)), kwargs))
    if dtype is None or shape is None:
        result = np.asarray(trial(function, [((x.shape[axis],), x.dtype)], "dtype= and shape="))
        dtype, shape = result.dtype if dtype is None else dtype, result.shape if shape is None else shape
    sizes = {f"n{at}": length for at, length in enumerate(as_shape(shape))}
    fibers, fiber = build.transpose(x, _core_last(x.ndim, [axis])), {"fiber": x.shape[axis]}
    (node,) = record_gufunc(
        AlongFibers(function), [fibers], [tuple(fiber)], [tuple(sizes)], [as_dtype(dtype)], sizes | fiber
    )
    order = np.argsort(_core_last(node.ndim, range(axis, axis + len(sizes))))
    return wrap(build.transpose(node, order.tolist()), is_value=False)


def apply_over_axes(func: Callable[[Array, int], Array], a: ArrayLike, axes: Any) -> Array:
    """Calls `func(x, axis)`, a function of sharded arrays, for each axis in turn. A removed axis is put back."""
    x = as_array(a)
    for axis in np.atleast_1d(axes).tolist():
        axis = normalize_axis_index(axis, x.ndim)
        result = as_node(func(x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError(f"func must keep or remove the axis, but turned shape {x.shape} into {result.shape}")
        x = wrap(result if result.ndim == x.ndim else build.expand_dims(result, [axis]))
    return x


def vectorize(
    pyfunc: Callable[..., Any] | None = None,
    otypes: Any = None,
    doc: str | None = None,
    excluded: Iterable[int | str] | None = None,
    cache: bool = False,
    signature: str | None = None,
) -> Callable[..., Any]:
    """Turns a function of scalars, or of the cores in `signature`, into one that loops over arrays on the devices.

    Without `otypes`, it is first called on samples. Arguments in `excluded` are passed as they are.
    """
    if pyfunc is None:
        return functools.partial(vectorize, otypes=otypes, doc=doc, excluded=excluded, signature=signature)
    fixed, dtypes = set(excluded or ()), None if otypes is None else list(otypes)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        names = tuple(name for name in kwargs if name not in fixed)
        arrays = [*(x for at, x in enumerate(args) if at not in fixed), *(kwargs.pop(name) for name in names)]
        function = bound(pyfunc, {at: x for at, x in enumerate(args) if at in fixed}, kwargs, names)
        own, types = signature, dtypes
        if own is None:
            if types is None:
                looping = Shipped(np.vectorize(function))
                results = trial(looping, [((), as_node(x).dtype) for x in arrays], "otypes=")
                types = [x.dtype for x in (results if isinstance(results, tuple) else [results])]
            own = "->".join(",".join(["()"] * len(side)) for side in (arrays, types))
        return apply_gufunc(function, own, *arrays, output_dtypes=types, vectorize=True)

    vectorized.__doc__ = doc or pyfunc.__doc__
    return vectorized
