"""Reads HDF5 datasets through h5py."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sharded.sharding.box import Box, fit_block
from sharded.storage import errors
from sharded.storage.conventions import coordinate_names, decoding_for, quantity_of
from sharded.storage.hdf5.chunks import Reader, register_plugins
from sharded.storage.hdf5.sources import ALL_ROWS, Reference, Search, Source, decode_name, encode_name
from sharded.storage.netcdf import NetcdfArray, list_netcdf
from sharded.storage.stamp import Stamp
from sharded.storage.stored import WINDOW_BYTES, Fetch, StoredArray, native
from sharded.storage.variables import or_unreadable

NETCDF_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
NETCDF_RENAMED = "_nc4_non_coord_"
"""Comes before the name of a variable that is called after a dimension, but is not its coordinate."""


@dataclass(frozen=True, kw_only=True)
class Hdf5Array(StoredArray):
    """A dataset. Where its items are arrays, their axes come last."""

    opened_as: str
    """The path with its symbolic links, if there are sources: HDF5 looks for them beside the link."""
    sources: tuple[Source, ...] = field(repr=False, hash=False)
    has_plugins: bool
    """Whether the program had imported hdf5plugin, which each process must do for itself."""

    fetches_in_place = True

    def twin(self, path: str, stamp: Stamp) -> Hdf5Array:
        return replace(self, path=path, stamp=stamp, opened_as=path)

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        with errors.parsing(self.path, self.format):
            file = _open_file(self.opened_as)
        with file:
            reader = Reader(file[encode_name(str(self.name))], self.label)
            if self.has_plugins and reader.may_need_plugins:
                register_plugins()
            yield reader.fetch

    def _check_unchanged(self, box: Box) -> None:
        super()._check_unchanged(box)
        rows = box[0] if box else ALL_ROWS
        for source in self.sources:
            if source.rows.start < rows.stop and rows.start < source.rows.stop:
                source.check()


def _open_file(path: str) -> Any:
    return errors.import_extra("h5py", "hdf5", path).File(path, "r")


def data_ranges(path: str) -> list[range] | None:
    """Where a file has the elements of its datasets, in order. None if it refers to other files, or cannot tell."""
    import h5py

    def add(key: bytes, info: Any) -> bool | None:
        if info.type != h5py.h5o.TYPE_DATASET:
            return None
        dataset = file[key]
        if dataset.chunks:
            dataset.id.chunk_iter(lambda chunk: spans.append(range(chunk.byte_offset, chunk.byte_offset + chunk.size)))
        elif (start := dataset.id.get_offset()) is not None:
            spans.append(range(start, start + dataset.id.get_storage_size()))
        return bool(dataset.is_virtual or dataset.external) or None  # which ends the visit

    spans: list[range] = []
    with suppress(Exception), _open_file(path) as file:
        has_links = file.id.links.visit(lambda _, info: info.type == h5py.h5l.TYPE_EXTERNAL or None, info=True)
        if not (has_links or file.userblock_size or h5py.h5o.visit(file.id, add, info=True)):
            return sorted(spans, key=lambda span: span.start)
    return None


def list_hdf5(stamp: Stamp, name: str | None, opened_as: str) -> list[StoredArray]:
    """The dataset called `name` if there is one, since a listing skips soft links; otherwise all."""
    with errors.parsing(stamp.file, "HDF5"), _open_file(opened_as) as file:
        listing = Listing(stamp, file)
        if name:
            listing.add(name)
        if not listing.arrays:
            listing.add_group(file)
        is_netcdf = "_NCProperties" in file.attrs or listing.has_netcdf_dimensions
    arrays = listing.arrays
    secondary = listing.coordinates
    if arrays.keys() - secondary - listing.linked:  # a file's own data goes before what it links to
        secondary |= listing.linked
    for key in secondary & arrays.keys():
        arrays[key] = replace(arrays[key], is_coordinate=True)
    return _as_netcdf(stamp, listing) if is_netcdf else list(arrays.values())


def _as_netcdf(stamp: Stamp, listing: Listing) -> list[StoredArray]:
    """netCDF4 knows the dimensions, but h5py reads what it can: it has more types, and chunks can be checked."""
    variables: list[StoredArray] = []
    with suppress(OSError):  # netCDF4 refuses a whole file for one dataset that it has no type for
        variables = list_netcdf(stamp)
    arrays = []
    for variable in variables:
        name = str(variable.name)
        array = listing.arrays.pop(name, variable)
        if isinstance(variable, NetcdfArray) and isinstance(array, Hdf5Array):
            differs = variable.shape != array.shape or variable.needs_plugin or name in listing.with_named_type
            if differs and name in listing.with_dimensions:
                array = variable
            else:
                array = replace(array, quantity=variable.quantity, is_coordinate=variable.is_coordinate)
        arrays.append(array)
    return [replace(array, format="NetCDF-4") for array in (*arrays, *listing.arrays.values())]


class Listing:
    """The datasets of a file by name, and the names of those of some kinds."""

    def __init__(self, stamp: Stamp, file: Any, search: type[Search] = Search) -> None:
        self._stamp, self._file, self._search = stamp, file, search
        self.arrays: dict[str, StoredArray] = {}
        self.coordinates: set[str] = set()
        self.linked: set[str] = set()
        self.with_dimensions: set[str] = set()
        self.with_named_type: set[str] = set()
        self.has_netcdf_dimensions = False

    def add_group(self, group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> None:
        import h5py

        # Through the low-level interface, since the other one fails for a name that is not UTF-8.
        def add_dataset(key: bytes, info: Any) -> None:
            if info.type == h5py.h5o.TYPE_DATASET:
                self.add(prefix + decode_name(key))

        def note_link(key: bytes, info: Any) -> None:
            if info.type == h5py.h5l.TYPE_EXTERNAL:
                links.append(prefix + decode_name(key))

        links: list[str] = []
        h5py.h5o.visit(group.id, add_dataset, info=True)
        group.id.links.visit(note_link, info=True)
        own = set(self.arrays)
        for name in links:
            self.add(name)
            target = None if name in self.arrays else self._file[encode_name(name)]
            if isinstance(target, h5py.Group) and target not in (group, *above):
                self.add_group(target, name + "/", (group, *above))
        self.linked |= self.arrays.keys() - own

    def add(self, name: str) -> None:
        if array := or_unreadable(lambda: self._describe(name), self._stamp.file, name, "HDF5"):
            self.arrays[name] = array

    def _describe(self, name: str) -> Hdf5Array | None:
        import h5py

        search = self._search()
        with search.follow(self._file, name) as dataset:
            if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                return None
            attributes = dataset.attrs
            self.has_netcdf_dimensions |= "_Netcdf4Dimid" in attributes
            if (dataset.is_scale and NETCDF_DIMENSION in str(attributes.get("NAME"))) or NETCDF_RENAMED in name:
                return None
            if dataset.is_scale:
                self.coordinates.add(name)
            if dataset.is_scale or "DIMENSION_LIST" in attributes:
                self.with_dimensions.add(name)
            if dataset.id.get_type().committed():
                self.with_named_type.add(name)
            self.coordinates |= coordinate_names([(name, (), attributes)])
            return describe_dataset(self._stamp, self._file.filename, name, dataset, search)


def describe_dataset(stamp: Stamp, opened_as: str, name: str, dataset: Any, search: Search) -> Hdf5Array:
    """`search` has the links that led to the dataset."""
    search.add_storage(dataset)
    sources = tuple(search.sources.values())
    if sources and opened_as != stamp.file:
        sources += (Source(Reference(opened_as, opened_as, "HDF5_EXTFILE_PREFIX"), stamp),)
    items = np.empty(0, dataset.dtype)
    dtype, item_shape, chunks = native(items.dtype), items.shape[1:], dataset.chunks
    if item_shape:  # an item is read whole
        chunks = (chunks or fit_block(dataset.shape, max(1, WINDOW_BYTES // dataset.dtype.itemsize))) + item_shape
    return Hdf5Array(
        path=stamp.file,
        name=name,
        format="HDF5",
        shape=dataset.shape + item_shape,
        stored_dtype=dtype,
        stamp=stamp,
        stored_chunks=chunks,
        decoding=decoding_for(dtype, dataset.attrs),
        quantity=quantity_of(np.ravel(dataset.attrs.get("DIMENSION_LABELS", ())), dataset.attrs),
        opened_as=opened_as if sources else stamp.file,
        sources=sources,
        has_plugins="hdf5plugin" in sys.modules,
    )
