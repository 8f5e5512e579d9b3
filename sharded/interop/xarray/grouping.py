"""Computes all the groups of a `groupby` or `resample` together. xarray would read the data again for each group.

Results have the dimensions, dtypes and coordinates that xarray gives without flox, which is never offered an array.
"""

from __future__ import annotations

import copy
import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import duck_array_ops
from xarray.core.resample import Resample

from sharded.array import Array
from sharded.interop.xarray.group_statistics import KINDS, SCANS, Reduction, with_gaps
from sharded.interop.xarray.lazy_labels import with_own_codes
from sharded.kernels.dtypes import kind_of
from sharded.kernels.groups.monoids import missing
from sharded.ops.creation.arrays import asarray
from sharded.ops.ordering.groups import for_each_group

Original = Callable[..., Any]
Dims = Sequence[Hashable]
_ARRAY = object()
"""The name of a DataArray's own variable."""
_FLOX_HINTS = ("method", "engine", "reindex")
"""Options with which a program chooses among flox's algorithms. They change no result."""


def _variables(obj: Any) -> dict[Any, xr.Variable]:
    if isinstance(obj, xr.Dataset):
        return {name: obj.variables[name] for name in obj.data_vars}
    return {_ARRAY: obj.variable}


def _is_sharded(obj: Any) -> bool:
    return any(isinstance(variable._data, Array) for variable in _variables(obj).values())


def _is_plain(variable: xr.Variable) -> bool:
    """Whether the statistics take it."""
    is_ours = isinstance(variable._data, Array) or variable.chunks is None
    return is_ours and isinstance(variable.dtype, np.dtype) and kind_of(variable.dtype) in KINDS and variable.size > 0


def _like(obj: Any, variables: dict[Any, xr.Variable], coords: Any = None, attrs: Any = None) -> Any:
    if isinstance(obj, xr.Dataset):
        return xr.Dataset(variables, coords, attrs)
    return xr.DataArray(variables[_ARRAY], coords, name=obj.name, attrs=variables[_ARRAY].attrs)


def _example(obj: Any, variables: dict[Any, xr.Variable], dims: Dims, summarise: Original) -> Any:
    """What xarray makes of one element of each variable. It raises the errors, and shows dtypes and attributes."""
    ones = {name: xr.Variable(x.dims, np.ones((1,) * x.ndim, x.dtype), x.attrs) for name, x in variables.items()}
    return _summarised(_like(obj, ones, attrs=obj.attrs), dims, summarise)


def _summarised(obj: Any, dims: Dims, summarise: Original) -> Any:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return summarise(obj, [dim for dim in dims if dim in obj.dims])


def _changed(groups: Any, **fields: Any) -> Any:
    other = copy.copy(groups)
    for name, value in {"_dims": None, **fields}.items():
        setattr(other, name, value)
    return other


def _reduced_dims(groups: Any, dim: Any) -> list[Hashable]:
    """Those of the codes come first, in their order."""
    own, present = groups.encoded.codes.dims, groups._original_obj.dims
    given = present if dim is ... else [dim] if isinstance(dim, str) or dim is None else list(dim)
    stands_for_all = None in given or groups._group_dim in given
    chosen = [dim for dim in own if stands_for_all or dim in given or dim not in present]
    return chosen + [dim for dim in given if dim not in (None, groups._group_dim, *own)]


class _Labels:
    """The groups of all the groupers, numbered in row-major order."""

    def __init__(self, groups: Any) -> None:
        encoded = groups.encoded
        self.shape, self.size = tuple(map(len, groups.groupers)), len(encoded.full_index)
        present = xr.DataArray(np.ones(encoded.unique_coord.size), dims=encoded.unique_coord.dims)
        self.grid = groups._maybe_reindex(groups._maybe_unstack(present.assign_coords(encoded.coords)))
        """Has the dimensions and coordinates of the groups."""
        self.codes, self.is_filled = encoded.codes.variable, None
        if groups._by_chunked:
            return
        narrow = np.min_scalar_type(-1 - self.size)
        self.codes = self.codes.astype(narrow)
        self.is_filled = np.zeros(self.size + 1, bool)
        self.is_filled[self.codes.values] = True
        self.is_filled = self.is_filled[:-1]
        if self.codes.size > sum(own.codes.size for own in groups.groupers):
            # Labels along different dimensions are crossed on the devices, rather than sent there crossed.
            parts = [xr.Variable(own.codes.dims, asarray(own.codes.values, narrow)) for own in groups.groupers]
            flat = functools.reduce(lambda a, b: a * b[1] + b[0], zip(parts[1:], self.shape[1:]), parts[0])
            is_missing = functools.reduce(operator.or_, [part < 0 for part in parts])
            self.codes = flat.where(~is_missing, narrow.type(-1)).transpose(*self.codes.dims)

    @property
    def is_each_its_own(self) -> bool:
        return self.is_filled is not None and np.array_equal(self.codes.values, np.arange(self.size))

    def reduced(self, x: xr.Variable, dims: Dims, reduction: Reduction, example: xr.Variable) -> xr.Variable:
        x = x.set_dims({**{dim: n for dim, n in self.codes.sizes.items() if dim not in x.dims}, **x.sizes})
        axes = tuple(x.dims.index(dim) for dim in dims if dim in x.dims)
        codes, kept = self.codes.set_dims(x.dims).data, [dim for dim in x.dims if dim not in dims]
        # Which groups are empty is known only for codes in memory that are the same all along the kept dimensions.
        marks = self.is_filled is None or not set(kept).isdisjoint(self.codes.dims)
        data = reduction.reduced(codes, self.size, x.data, axes, example.dtype, marks)
        if data.ndim > 1 + len(kept):
            data, kept = (data, [*kept, "quantile"]) if "quantile" in example.dims else (data[..., 0], kept)
        return self._on_grid(data, kept, example, marks)

    def repeated(self, x: xr.Variable) -> xr.Variable:
        return self._on_grid(np.broadcast_to(x.data, (self.size, *x.shape)), x.dims, x, self.is_filled is None)

    def _on_grid(self, data: Any, dims: Dims, example: xr.Variable, is_marked: bool) -> xr.Variable:
        if not (is_marked or self.is_filled is None or self.is_filled.all()):
            dtype = with_gaps(data.dtype) if kind_of(data.dtype) in KINDS else np.dtype(object)
            filler = missing(dtype) if kind_of(dtype) in KINDS else np.nan
            data = np.where(self.is_filled.reshape(-1, *[1] * len(dims)), data.astype(dtype), filler)
        result = xr.Variable((*self.grid.dims, *dims), data.reshape(*self.shape, *data.shape[1:]), example.attrs)
        return result.transpose(*self.grid.dims, *example.dims, ..., missing_dims="ignore")


def _reduce(groups: Any, dim: Any, reduction: Reduction, summarise: Original, one_by_one: Original) -> Any:
    """`summarise` reduces an object over some dimensions, and `one_by_one` is xarray's way to reduce groups."""
    obj, dims, own = groups._original_obj, _reduced_dims(groups, dim), groups.encoded.codes.dims
    labels = _Labels(groups)
    variables = {name: x for name, x in _variables(obj).items() if name not in labels.grid.dims}
    grouped = {name: x for name, x in variables.items() if not set(x.dims).isdisjoint(own)}
    plain = {name: x for name, x in grouped.items() if _is_plain(x)}
    kept = set(obj.dims) - set(dims)
    if not plain or set(own).isdisjoint(dims) or not set(dims) <= {*obj.dims, *own}:
        return one_by_one(groups)
    if labels.grid.shape != labels.shape or not kept.isdisjoint(labels.grid.dims):
        return one_by_one(groups)
    if reduction.name.startswith("arg") and (groups._by_chunked or len(dims) > 1):
        return one_by_one(groups)
    example = _example(obj, plain, dims, summarise)
    results = {name: labels.reduced(plain[name], dims, reduction, x) for name, x in _variables(example).items()}
    if others := {name: x for name, x in variables.items() if name not in grouped}:
        same = _like(obj, others)
        same = same if reduction.name in ("first", "last") else _summarised(same, dims, summarise)
        results |= {name: labels.repeated(x) for name, x in _variables(same).items()}
    result = _arranged(groups, labels, _like(obj, results, attrs=example.attrs), example, dims)
    # Text and Python objects are left to xarray, unless the reduction drops them.
    rest = {name: x[(slice(1),) * x.ndim] for name, x in grouped.items() if name not in plain}
    if names := rest and list(_summarised(_like(obj, rest), dims, summarise)):
        done = variables.keys() - set(names)
        made = one_by_one(_changed(groups, _obj=groups._obj.drop_vars(done), _original_obj=obj.drop_vars(done)))
        result = result.assign({name: made.variables[name] for name in names})
    if isinstance(result, xr.DataArray):
        return result
    return xr.Dataset(
        {name: result.variables[name] for name in variables if name in result}, result.coords, result.attrs
    )


def _arranged(groups: Any, labels: _Labels, result: Any, example: Any, dims: Dims) -> Any:
    """With xarray's coordinates and order of dimensions."""
    coords, is_array = groups._original_obj.coords.to_dataset(), isinstance(result, xr.DataArray)
    if "quantile" in example.coords:
        coords = coords.drop_vars([name for name, x in coords.variables.items() if not x.ndim])
        coords = coords.assign_coords(quantile=example["quantile"].variable)
    elif is_array and labels.grid.sizes == labels.codes.sizes and labels.is_each_its_own:
        dims = [dim for dim in dims if dim not in labels.grid.dims]  # each index is a group, and keeps its coordinates
    result = result.assign_coords(coords.drop_dims(dims, errors="ignore").coords).assign_coords(labels.grid.coords)
    result = groups._restore_dim_order(result) if is_array else result
    if len(labels.shape) > 1:
        return result.transpose(..., *labels.grid.dims, **{"transpose_coords": False} if is_array else {})
    return result.rename({labels.grid.dims[0]: groups._dim}) if isinstance(groups, Resample) else result


def _scan(groups: Any, dim: Any, reduction: Reduction, summarise: Original, one_by_one: Original) -> Any:
    obj, along, own = groups._obj, groups._group_dim, groups.encoded.codes.dims
    variables = _variables(obj)
    if groups._by_chunked or _reduced_dims(groups, dim) != list(own) or not set(own) <= set(groups._original_obj.dims):
        return one_by_one(groups)
    if (codes := groups.group1d.values).min() < 0 or not all(map(_is_plain, variables.values())):
        return one_by_one(groups)
    results, example = {}, _example(obj, variables, [along], summarise)
    for name, model in _variables(example).items():
        if along in (x := variables[name]).dims:
            data = reduction.scanned(codes, x.data, x.dims.index(along), model.dtype)
            results[name] = xr.Variable(x.dims, data, model.attrs)
        else:
            results[name] = x.set_dims({along: len(codes), **x.sizes})
    return groups._maybe_unstack(_like(obj, results, obj.coords, example.attrs))


def _reduce_by(original: Original, groups: Any, func: Any, dim: Any = None, **options: Any) -> Any:
    if not _is_sharded(groups._original_obj):
        return original(groups, func, dim, **options)
    if any(func is own for own in vars(duck_array_ops).values()):
        options = {name: value for name, value in options.items() if name not in _FLOX_HINTS}

    def one_by_one(own: Any) -> Any:
        return original(own, func, dim, **options)

    passed = {name: value for name, value in options.items() if name not in ("shortcut", "axis")}
    if passed.get("keep_attrs") is None:
        passed.pop("keep_attrs", None)
    asked = {name: value for name, value in options.items() if name not in ("shortcut", "keep_attrs", "numeric_only")}
    if (reduction := Reduction.of(func, asked)) is None:
        return one_by_one(groups)
    compute = _scan if reduction.name in SCANS else _reduce
    return compute(groups, dim, reduction, lambda obj, dims: obj.reduce(func, dims, **passed), one_by_one)


def _scan_map(original: Original, groups: Any, *args: Any, **options: Any) -> Any:
    """After a scan by labels of several dimensions, xarray would assign the coordinates in their stacked form."""
    if groups._by_chunked or groups.encoded.codes.ndim == 1 or not _is_sharded(groups._original_obj):
        return original(groups, *args, **options)
    options |= {"numeric_only": True} if isinstance(groups._obj, xr.Dataset) else {}
    result = groups.reduce(getattr(duck_array_ops, original.__name__), *args, **options)
    return result.assign_coords(groups._original_obj.coords)


def _quantile(original: Original, groups: Any, q: Any, dim: Any = None, **options: Any) -> Any:
    def one_by_one(own: Any) -> Any:
        return original(own, q, dim, **options)

    if not _is_sharded(groups._original_obj) or not np.size(q):
        return one_by_one(groups)
    each = tuple(np.asarray(q, float).reshape(-1).tolist())
    reduction = Reduction("quantile", options.get("skipna"), q=each, method=options.get("method", "linear"))
    return _reduce(groups, dim or None, reduction, lambda obj, dims: obj.quantile(q, dims, **options), one_by_one)


def _first_or_last(original: Original, groups: Any, op: str, skipna: Any, keep_attrs: Any) -> Any:
    """xarray takes lazy labels for groups of one element each, and can pick only along one dimension."""

    def one_by_one(own: Any) -> Any:
        own._raise_if_by_is_chunked()
        return original(own, op, skipna, keep_attrs)

    def summarise(obj: Any, dims: Dims) -> Any:
        return obj.reduce(np.max, dims, keep_attrs=keep_attrs)  # which keeps the dtype too

    indices = groups.encoded.group_indices
    are_single = indices and all(isinstance(own, slice) and own.stop == own.start + 1 for own in indices)
    if are_single or not _is_sharded(groups._original_obj):
        return original(groups, op, skipna, keep_attrs)
    return _reduce(groups, None, Reduction(op, skipna), summarise, one_by_one)


def _map(original: Original, groups: Any, *args: Any, **options: Any) -> Any:
    """A user's function takes one group at a time, from a stored copy if that costs less than a read for each."""
    if groups._by_chunked or not _is_sharded(groups._obj):
        return original(groups, *args, **options)
    obj, along, codes = groups._obj.copy(deep=False), groups._group_dim, groups.group1d.values
    for x in _variables(obj).values():
        if isinstance(x._data, Array) and x.sizes.get(along) == len(codes):
            x.data = for_each_group(codes, x.data, x.dims.index(along))
    return original(_changed(groups, _obj=obj), *args, **options)


def _at_codes(table: xr.Variable, name: Hashable, codes: xr.Variable) -> xr.Variable:
    """The entry for the group of each element, or NaN."""
    shared = [dim for dim in table.dims if dim in codes.dims]
    table = table.transpose(name, *shared, ...)
    lines = (xr.Variable([dim], np.arange(codes.sizes[dim])).set_dims(codes.dims).data for dim in shared)
    data = asarray(table.data)[codes.data.clip(0), *lines]
    return xr.Variable((*codes.dims, *table.dims[1 + len(shared) :]), data, table.attrs).where(codes >= 0)


def _binary_op(original: Original, groups: Any, other: Any, f: Original, reflexive: bool = False) -> Any:
    """xarray would make a Dask array of an operand that is in memory, and cannot use lazy labels or a map with gaps."""
    obj, (grouper, *others) = groups._original_obj, groups.groupers
    if not _is_sharded(obj) or others or not isinstance(other, xr.Dataset | xr.DataArray):
        return original(groups, other, f, reflexive)
    codes, name = groups.encoded.codes.variable, grouper.name
    if name not in other.dims or not (groups._by_chunked or (codes.ndim > 1 and codes.values.min() < 0)):
        return original(groups, other if other.chunks else other.chunk(chunked_array_type="sharded"), f, reflexive)
    other = other.reindex({name: grouper.full_index})
    taken = {key: _at_codes(x, name, codes) if name in x.dims else x for key, x in _variables(other).items()}
    taken = _like(other, taken, attrs=other.attrs).assign_coords(other.coords.to_dataset().drop_dims(name).coords)
    return f(taken, obj) if reflexive else f(obj, taken)


def _as_binary_op(original: Original, groups: Any, *args: Any, **options: Any) -> Any:
    """For `fillna` and `where` with a value for each group."""
    (grouper, *others), codes = groups.groupers, groups.encoded.codes
    operand: Any = args[0] if len(args) == 1 and not options else None
    is_by_group = isinstance(operand, xr.DataArray | xr.Dataset) and grouper.name in operand.dims
    if others or not is_by_group or not _is_sharded(groups._original_obj) or (codes.chunks is None and codes.min() < 0):
        return original(groups, *args, **options)
    scalars = [name for name, x in operand.coords.items() if not x.ndim and name in groups._original_obj.coords]
    return groups._binary_op(operand.drop_vars(scalars), lambda obj, each: getattr(obj, original.__name__)(each))


def _group(original: Original, groups: Any, obj: Any, groupers: Any, *args: Any, **options: Any) -> None:
    """Data in memory goes to the devices if its labels are there."""
    for grouper in groupers:
        if _is_sharded(grouper.codes):
            obj = obj if obj.chunks else obj.chunk(chunked_array_type="sharded")
            grouper.encoded.codes = with_own_codes(grouper.grouper, grouper.group, grouper.codes)
    original(groups, obj, groupers, *args, **options)


ADAPTERS: dict[str, Original] = {
    "xarray.core.groupby.GroupBy.__init__": _group,
    "xarray.core.groupby.GroupBy._binary_op": _binary_op,
    "xarray.core.groupby.GroupBy._first_or_last": _first_or_last,
    "xarray.core.groupby.GroupBy.quantile": _quantile,
    "xarray.core.groupby.GroupBy.fillna": _as_binary_op,
    "xarray.core.groupby.GroupBy.where": _as_binary_op,
    "xarray.core.groupby.DataArrayGroupByBase.reduce": _reduce_by,
    "xarray.core.groupby.DatasetGroupByBase.reduce": _reduce_by,
    "xarray.core.groupby.DataArrayGroupByBase.map": _map,
    "xarray.core.groupby.DatasetGroupByBase.map": _map,
    **{
        f"xarray.core._aggregations.{kind}GroupByAggregations.{name}": _scan_map
        for kind in ("DataArray", "Dataset")
        for name in SCANS
    },
}
