"""Checks the arguments of a save and starts a draft in the format that the path asks for."""

from __future__ import annotations

import functools
import math
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sharded.sharding.box import Shape, fit_block
from sharded.storage.draft import Draft, Save, check_not_mounted, check_replaceable, saving_to
from sharded.storage.npy import NpyDraft
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place, is_http, is_store
from sharded.storage.resuming.manifest import Manifest
from sharded.storage.sniff import is_url, resolve
from sharded.storage.stored import native
from sharded.storage.workspace import Workspace
from sharded.storage.zarr.icechunk import SessionDraft
from sharded.storage.zarr.options import ZarrOptions
from sharded.storage.zarr.store_draft import StoreDraft
from sharded.storage.zarr.write import ZarrDraft, check_destination, destination_in, format_for

READ_ONLY_SUFFIXES = {".npz", ".zip", ".h5", ".hdf", ".hdf5", ".he5", ".nc", ".nc3", ".nc4", ".cdf", ".netcdf"}
OTHER_SUFFIXES = frozenset(
    """
    .arrow .asdf .avro .bin .bmp .bz2 .csv .dat .dcm .feather .fit .fits .gif .grb .grb2 .grib .grib2 .gz .h4 .h5ad
    .h5mu .hdf4 .joblib .jp2 .jpeg .jpg .json .jsonl .loom .lz4 .mat .mha .mp4 .mrc .mtx .nii .nrrd .nwb .nxs .onnx .orc
    .parquet .pdf .pickle .pkl .png .pq .pt .pth .raw .rds .safetensors .sqlite .tar .tgz .tif .tiff .tsv .txt .vtk .wav
    .webp .xls .xlsx .xml .xz .yaml .yml .zst
    """.split()  # noqa: SIM905
)
"""Those of other formats. A save to such a path writes Zarr, as to any other, but says so."""
DEFAULT_CHUNK_BYTES = 8 << 20
MAX_PADDED_BYTES = 2 << 30
"""A chunk that reaches beyond the array leaves room to append, but above this size it is cut to the array."""


def target_of(path: Any, storage_options: Mapping[str, Any] | None = None) -> str | Place:
    """An absolute path, or else a place. A store that is just a folder gives its path, where a swap is possible."""
    if is_store(path):
        place = Place.of(path, storage_options)
        if place.store().read_only:
            raise PermissionError(f"cannot save {place.label}: the store is read-only")
        return resolve(root) if (root := objects.local_root(path)) else place
    if is_url(target := resolve(path)):
        place = Place.of(target, storage_options)
        if is_http(target):
            raise ValueError(f"cannot save {place.label}: plain HTTP is only read; use the bucket's own URL, as s3://")
        return place
    if storage_options:
        raise TypeError(f"storage_options go with a URL, not with the path {target}")
    return target


def begin_save(
    path: Any,
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    chunks: int | Sequence[int | None] | None = None,
    memory: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    is_idle: Callable[[], bool] = lambda: True,
    manifest: Manifest | None = None,
    **options: Any,
) -> Save:
    """Starts a .npy file if the path ends so, and else a Zarr array. The caller commits or discards it.

    Default chunks are small enough to be written and read again in this much `memory`. `is_idle` tells whether the
    devices have stopped writing. With a `manifest`, the draft is resumable.
    """
    target, shape, dtype = target_of(path, storage_options), tuple(map(int, shape)), native(np.dtype(dtype))
    label = target.label if isinstance(target, Place) else target
    suffix = suffix_of(path, target)
    if suffix in READ_ONLY_SUFFIXES:
        raise ValueError(f"cannot save {label}: {suffix} files are not written; use .npy or .zarr")
    if dtype.hasobject:
        raise ValueError(f"cannot save {label}: the items of dtype {dtype} have no fixed size")
    if suffix == ".npy":
        if isinstance(target, Place):
            raise ValueError(f"cannot save {label}: the devices cannot write parts of one object; use .zarr")
        if given := [*options, *(() if chunks is None else ("chunks",))]:
            raise ValueError(f"cannot save {target}: a .npy file takes no {' or '.join(given)}; use .zarr")
        check_replaceable(target)
        check_not_mounted(target)
        manifest = manifest and manifest.with_chunks(".npy")
        return _in_workspace(target, target, manifest, None, lambda workspace: NpyDraft.create(workspace, shape, dtype))
    parsed = ZarrOptions.parse(shape, dtype, *grid_for(shape, dtype, chunks, options.get("shards"), memory), options)
    warn_of_suffix(label, suffix, stacklevel=4)
    if isinstance(target, Place):
        check_store(target, manifest)
        if objects.is_icechunk(target.store()):
            return SessionDraft(target, parsed, memory)
        return StoreDraft(target, parsed, memory, is_idle, manifest)
    check_destination(target, parsed.name)
    with saving_to(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)  # as zarr does, and NumPy does not
    destination = destination_in(target, parsed.name)
    manifest = manifest and manifest.with_chunks(parsed.encoding(target, format_for(target, parsed)))
    create = functools.partial(ZarrDraft.create, options=parsed, memory=memory)
    return _in_workspace(target, destination, manifest, parsed.name, create)


def suffix_of(path: Any, target: str | Place) -> str:
    spelt = "" if is_store(path) else target.label if isinstance(target, Place) else os.fsdecode(path)
    return os.path.splitext(spelt.rstrip("/"))[1].lower()


def warn_of_suffix(label: str, suffix: str, stacklevel: int) -> None:
    if suffix in OTHER_SUFFIXES:
        message = f"{label} will be a Zarr folder, not a {suffix} file: only .npy and Zarr are written"
        warnings.warn(message, UserWarning, stacklevel=stacklevel)


def check_store(place: Place, manifest: Manifest | None) -> None:
    with place.explaining():
        store = place.store()
    if not (store.supports_deletes and store.supports_listing):
        raise ValueError(f"cannot save {place.label}: a save is safe only in a store that can list and delete objects")
    if manifest and objects.is_icechunk(store):
        raise ValueError(
            f"cannot save {place.label} with resume=True: an Icechunk session forgets its chunks with its program"
        )


def _in_workspace(
    target: str, destination: str, manifest: Manifest | None, member: str | None, create: Callable[[Workspace], Draft]
) -> Draft:
    with saving_to(target):
        workspace = Workspace.create(target, destination, manifest, member)
        try:
            return create(workspace)
        except BaseException:
            workspace.leave()
            raise


def default_chunks(shape: Shape, dtype: np.dtype, memory: int | None) -> Shape:
    nbytes = DEFAULT_CHUNK_BYTES if memory is None else min(DEFAULT_CHUNK_BYTES, memory // 16)
    largest = fit_block(shape, nbytes // max(1, dtype.itemsize))
    counts = (max(1, -(-extent // length)) for extent, length in zip(shape, largest))
    return tuple(max(1, -(-extent // count)) for extent, count in zip(shape, counts))  # even, so unpadded


def grid_for(shape: Shape, dtype: np.dtype, chunks: Any, shards: Any, memory: int | None) -> tuple[Shape, Shape | None]:
    """The chunks, and the shards, which hold whole chunks."""
    inner = None if chunks is None else _lengths("chunks", chunks, shape, dtype, (1,) * len(shape))
    if shards is None or not shape:
        return default_chunks(shape, dtype, memory) if inner is None else inner, None
    outer = _lengths("shards", shards, shape, dtype, inner or (1,) * len(shape))
    if inner is None:
        most = default_chunks(outer, dtype, memory)
        inner = tuple(next(n for n in range(own, 0, -1) if length % n == 0) for length, own in zip(outer, most))
    if any(length % own for length, own in zip(outer, inner)):
        raise ValueError(f"shards={shards!r} must be a multiple of the chunks {inner} along each axis")
    return inner, outer


def _lengths(option: str, chunks: Any, shape: Shape, dtype: np.dtype, units: Shape) -> Shape:
    """A whole axis is rounded up to its unit."""
    problem = ValueError(
        f"{option}={chunks!r} does not suit the shape {shape}: "
        "give each axis a positive integer, or -1 or None for the whole axis"
    )
    try:
        given = chunks if np.iterable(chunks) else [chunks] * len(shape)
        lengths = [-1 if length is None else operator.index(length) for length in given]
    except TypeError:
        raise problem from None
    if len(lengths) != len(shape) or any(length < 1 and length != -1 for length in lengths):
        raise problem
    extents = tuple(-(-max(1, extent) // unit) * unit for extent, unit in zip(shape, units))
    lengths = [extent if length == -1 else length for length, extent in zip(lengths, extents)]
    return without_absurd_padding(tuple(lengths), extents, dtype)


def without_absurd_padding(chunks: Shape, shape: Shape, dtype: np.dtype) -> Shape:
    if math.prod(chunks) * dtype.itemsize > MAX_PADDED_BYTES:
        return tuple(max(1, min(pair)) for pair in zip(chunks, shape))
    return chunks
