"""`xarray.map_blocks`: a user's function of xarray's objects, called on the devices once for each declared chunk."""

from __future__ import annotations

import functools
import itertools
import math
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import parallel

from sharded.array import Array
from sharded.interop.xarray.chunks import common_chunks, with_chunks
from sharded.kernels.user_functions import sample
from sharded.ops.user_functions.cells import CellResult, map_cells
from sharded.ops.user_functions.whole_axes import BLOCKS_IN_SCRATCH
from sharded.running import current_limits
from sharded.sharding.chunking import Chunked, Lengths, Standing

Labelled = xr.DataArray | xr.Dataset
Grid = Mapping[Hashable, Lengths]
_DATA = "<data of a DataArray>"


def _as_dataset(obj: Labelled) -> xr.Dataset:
    return obj.to_dataset(name=_DATA) if isinstance(obj, xr.DataArray) else obj


def _sharded(obj: Any) -> dict[Hashable, xr.Variable]:
    variables = _as_dataset(obj).variables if isinstance(obj, Labelled) else {}
    return {name: own for name, own in variables.items() if isinstance(own._data, Array)}


def _slices(grid: Grid, numbers: Mapping[Hashable, int]) -> dict[Hashable, slice]:
    starts = {dim: sum(grid[dim][:number]) for dim, number in numbers.items() if dim in grid}
    return {dim: slice(start, start + grid[dim][numbers[dim]]) for dim, start in starts.items()}


@dataclass(frozen=True)
class _Frame:
    """An object without the data of some variables."""

    rest: xr.Dataset
    missing: dict[Hashable, tuple[tuple[Hashable, ...], dict[Any, Any], dict[Any, Any]]]
    """The dimensions, attributes and encoding of each."""
    order: tuple[Hashable, ...]
    coords: frozenset[Hashable]
    name: Hashable

    @classmethod
    def of(cls, obj: Labelled, names: Sequence[Hashable]) -> _Frame:
        data = _as_dataset(obj)
        missing = {name: ((own := data.variables[name]).dims, own.attrs, own.encoding) for name in names}
        name = obj.name if isinstance(obj, xr.DataArray) else None
        return cls(data.drop_vars(names), missing, tuple(data.data_vars), frozenset(data.coords), name)

    def filled(self, arrays: Sequence[Any], slices: Mapping[Hashable, slice]) -> Labelled:
        pairs = zip(self.missing.items(), arrays)
        own = {name: xr.Variable(dims, x, attrs, encoding) for (name, (dims, attrs, encoding)), x in pairs}
        data = self.rest.isel(slices, missing_dims="ignore")
        data = data.assign_coords({name: own.pop(name) for name in list(own) if name in self.coords}).assign(own)
        if _DATA in self.order:
            return data[_DATA].rename(self.name)
        return data.drop_vars(self.order).assign({name: data.variables[name] for name in self.order})


@dataclass(frozen=True)
class _Call:
    """The user's function, as one of the data of its arguments' sharded variables."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    """With a `_Frame` for each of xarray's objects."""
    kwargs: Mapping[str, Any]

    def __call__(self, arrays: Sequence[np.ndarray], slices: Mapping[Hashable, slice]) -> Labelled:
        remaining = iter(arrays)
        args = [
            own.filled(list(itertools.islice(remaining, len(own.missing))), slices) if isinstance(own, _Frame) else own
            for own in self.args
        ]
        if not isinstance(result := self.func(*args, **self.kwargs), Labelled):
            raise TypeError(f"Function must return an xarray DataArray or Dataset. Instead it returned {type(result)}")
        return result


@dataclass(frozen=True)
class _OnChunk:
    """Calls the function on one chunk, and checks its result against the template."""

    call: _Call
    grid: Grid
    template: _Frame
    result_grid: Grid

    @property
    def __name__(self) -> str:
        return getattr(self.call.func, "__name__", type(self.call.func).__name__)

    def __call__(self, numbers: Mapping[Hashable, int], *cells: np.ndarray) -> list[np.ndarray]:
        result = self.call([cell.copy() for cell in cells], _slices(self.grid, numbers))  # it may write to them
        template = self.template
        if isinstance(result, xr.DataArray) and len(template.order) == 1:
            result = result.to_dataset(name=template.order[0])
        result, expected = _as_dataset(result), {*template.order, *template.coords}
        if (found := set(result.variables)) != expected:
            raise ValueError(
                f"{self.__name__} returned other variables than its template has: it lacks {list(expected - found)} "
                f"and adds {list(found - expected)}"
            )
        labels = template.rest.isel(_slices(self.result_grid, numbers), missing_dims="ignore").xindexes
        for name, index in result.xindexes.items():
            if name in labels and not index.equals(labels[name]):
                raise ValueError(
                    f"{self.__name__} returned {index!r} for {name!r}, where {labels[name]!r} was expected: if it "
                    "changes the labels or their number, pass a template that has the new ones"
                )
        return [result.variables[name].transpose(*dims).values for name, (dims, *_) in template.missing.items()]


class _NotByChunksError(Exception):
    """Why a function cannot be called once for each chunk, and what would help."""


def _inferred(call: _Call, given: Sequence[xr.Variable], grid: Grid) -> tuple[Any, set[Hashable]]:
    """What the function returns for stand-ins, and the dimensions along which those were shorter than the arguments.

    They are empty along the dimensions that are cut, or else like the first chunk, or else empty along all.
    """
    first = {dim: own[0] for dim, own in grid.items()}
    for lengths in ({dim: 0 if own[1:] else own[0] for dim, own in grid.items()}, first, dict.fromkeys(grid, 0)):
        arrays = [sample(tuple(lengths[dim] for dim in own.dims), own.dtype) for own in given]
        shorter = {dim for dim, length in lengths.items() if length < sum(grid[dim])}
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                result = call(arrays, {dim: slice(length) for dim, length in lengths.items()})
            if changed := [dim for dim, n in result.sizes.items() if (n != lengths[dim] if dim in shorter else not n)]:
                raise ValueError(f"the length of {changed} depends on the chunk")
        except Exception as error:
            failure = error
        else:
            return result, shorter
    raise _NotByChunksError(f"cannot infer its result from samples, which gave {failure!r}: pass a template")


def _template(call: _Call, objects: Sequence[xr.Dataset], given: Sequence[xr.Variable], grid: Grid) -> Labelled:
    """Along the dimensions that the stand-ins shorten, the result has the labels of the arguments."""
    probed, shorter = _inferred(call, given, grid)
    data = _as_dataset(probed)
    sizes = {dim: sum(grid[dim]) if dim in shorter else length for dim, length in data.sizes.items()}
    along = [name for name, own in data.variables.items() if not shorter.isdisjoint(own.dims)]
    rest = data.drop_vars(along)
    for obj in objects:
        labels = [name for name in obj.coords if name in along and (name in obj.xindexes or obj[name].dtype.hasobject)]
        rest = rest.assign_coords(obj.drop_vars(set(obj.variables) - set(labels)).coords)
    frame = _Frame.of(probed, [name for name in along if name not in rest.variables])
    blanks = [
        np.broadcast_to(np.zeros((), data[name].dtype), [sizes[dim] for dim in data[name].dims])
        for name in frame.missing
    ]
    return _Frame(rest, frame.missing, frame.order, frame.coords, frame.name).filled(blanks, {})


def _result_grid(template: xr.Dataset, grid: Grid, own: Grid) -> Grid:
    """`own` are the template's chunks. Only along the dimensions that the arguments cut do the results have several."""
    if lost := [dim for dim, lengths in grid.items() if lengths[1:] and dim not in template.dims]:
        raise _NotByChunksError(f"returns nothing along {lost}, which has several chunks: ask for one with -1")
    result: dict[Hashable, Lengths] = {}
    for dim, length in template.sizes.items():
        lengths = grid.get(dim, (length,))
        if len(lengths) == 1:
            lengths = (length,)
        elif len(own.get(dim, ())) > 1 or sum(lengths) != length:
            lengths = own.get(dim, (length,))
        if len(lengths) != len(grid.get(dim, (length,))):
            raise ValueError(
                "map_blocks requires that one block of the input maps to one block of output, but along "
                f"{dim!r} the input has {len(grid[dim])} chunks and the template {len(lengths)}: rechunk the template"
            )
        result[dim] = lengths
    return result


def map_blocks(
    original: Callable[..., Any], func: Any, obj: Any, args: Any = (), kwargs: Any = None, template: Any = None
) -> Any:
    """xarray would call the function once, here, on the lazy object."""
    is_valid = (
        isinstance(args, Sequence) and isinstance(kwargs, Mapping | None) and isinstance(template, Labelled | None)
    )
    if not (is_valid and _sharded(obj) and all(obj.sizes.values())):
        return original(func, obj, args, kwargs, template)
    try:
        return _by_chunks(func, obj, args, kwargs or {}, template)
    except _NotByChunksError as error:
        reason = str(error)
    warnings.warn(
        f"map_blocks {reason}. Its function is called here instead, once, on the lazy object, and gathers what it "
        "makes a NumPy array of",
        stacklevel=3,
    )
    return original(func, obj, args, kwargs, template)


def _by_chunks(func: Any, obj: Labelled, args: Sequence[Any], kwargs: Mapping[str, Any], template: Any) -> Labelled:
    if lazy := [name for name, own in kwargs.items() if isinstance(own, Array) or _sharded(own)]:
        raise _NotByChunksError(f"would send kwargs {lazy} to every device whole: pass them in args, or compute them")
    labelled = xr.align(*(own for own in (obj, *args) if isinstance(own, Labelled)), join="exact", copy=False)
    common = common_chunks((each.data, each.dims) for own in labelled for each in _sharded(own).values())
    sizes = {dim: length for own in labelled for dim, length in own.sizes.items()}
    grid = {dim: common[dim].lengths(length) if dim in common else (length,) for dim, length in sizes.items()}
    everything = [own.chunk(chunked_array_type="sharded") if isinstance(own, Labelled) else own for own in (obj, *args)]
    given = [variable for own in everything for variable in _sharded(own).values()]
    is_one_chunk = math.prod(map(len, grid.values())) == 1
    if is_one_chunk and 2 * sum(own.nbytes for own in given) > current_limits().scratch // BLOCKS_IN_SCRATCH:
        raise _NotByChunksError("was given one chunk that is too large for a device: ask for smaller ones")
    frames = [_Frame.of(own, list(_sharded(own))) if isinstance(own, Labelled) else own for own in everything]
    call = _Call(func, tuple(frames), kwargs)
    if template is None:
        template = _template(call, list(map(_as_dataset, labelled)), given, grid)
    expected = _as_dataset(template)
    result_grid = _result_grid(expected, grid, template.chunksizes)
    if objects := [name for name, own in expected.data_vars.items() if own.dtype.hasobject]:
        raise TypeError(f"map_blocks cannot return Python objects, as in {objects}: give strings a fixed length")
    made = {
        name: own
        for name, own in expected.variables.items()
        if name not in expected.xindexes and not own.dtype.hasobject
    }
    frame = _Frame.of(template, list(made))
    results = [CellResult(own.dims, [result_grid[dim] for dim in own.dims], own.dtype) for own in made.values()]
    on_chunk = _OnChunk(call, grid, frame, result_grid)
    arrays = (
        map_cells(on_chunk, [own.data for own in given], [own.dims for own in given], grid, results) if made else []
    )
    standings = {dim: own.standing or Standing.FOUND for dim, own in common.items()}
    chunks = {dim: Chunked.of_lengths(own, standings.get(dim, Standing.FOUND)) for dim, own in result_grid.items()}
    return frame.filled([with_chunks(x, [chunks[dim] for dim in own.labels]) for x, own in zip(arrays, results)], {})


def _forward(func: Any, obj: Any, args: Any = (), kwargs: Any = None, template: Any = None) -> Any:
    return globals()["map_blocks"](func, obj, args, kwargs, template)


def forward_earlier_references() -> None:
    """Makes xarray's function call whatever its module has under that name, for a program that has already taken it.

    In `xr.map_blocks(f, xr.open_zarr(...))` it is looked up before there is a sharded array to install the adapters.
    """
    taken = parallel.map_blocks
    copy = types.FunctionType(taken.__code__, taken.__globals__, argdefs=taken.__defaults__)
    xr.map_blocks = parallel.map_blocks = functools.update_wrapper(copy, taken)
    taken.__code__ = _forward.__code__
