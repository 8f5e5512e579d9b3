"""Checks the arguments of a save and starts a draft in the format that the path asks for."""

from __future__ import annotations

import math
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sharded.sharding.box import Shape, fit_block
from sharded.storage.draft import Draft, check_not_mounted, check_replaceable, saving_to
from sharded.storage.npy import NpyDraft
from sharded.storage.sniff import is_url, resolve
from sharded.storage.stored import native
from sharded.storage.workspace import Workspace
from sharded.storage.zarr.write import ZarrDraft, ZarrOptions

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


def begin_save(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    chunks: int | Sequence[int | None] | None = None,
    memory: int | None = None,
    **options: Any,
) -> Draft:
    """Starts a .npy file if the path ends so, and else a Zarr array. The caller commits or discards it.

    Default chunks are small enough to be written and read again in this much `memory`.
    """
    target, shape, dtype = resolve(path), tuple(map(int, shape)), native(np.dtype(dtype))
    suffix = os.path.splitext(os.fsdecode(path).rstrip("/"))[1].lower()
    if is_url(target):
        raise ValueError(f"cannot save to the URL {target}, where no swap is safe; save to a path and upload it")
    if suffix in READ_ONLY_SUFFIXES:
        raise ValueError(f"cannot save {target}: {suffix} files are not written; use .npy or .zarr")
    if dtype.hasobject:
        raise ValueError(f"cannot save {target}: the items of dtype {dtype} have no fixed size")
    if suffix == ".npy":
        if given := [*options, *(() if chunks is None else ("chunks",))]:
            raise ValueError(f"cannot save {target}: a .npy file takes no {' or '.join(given)}; use .zarr")
        check_replaceable(target)
        check_not_mounted(target)
        zarr_options = None
    else:
        zarr_options = ZarrOptions.parse(target, shape, _chunks_for(shape, dtype, chunks, memory), options)
    if suffix in OTHER_SUFFIXES:
        message = f"{target} will be a Zarr folder, not a {suffix} file: only .npy and Zarr are written"
        warnings.warn(message, UserWarning, stacklevel=3)
    with saving_to(target):
        if zarr_options is not None:  # as zarr does, and NumPy does not
            os.makedirs(os.path.dirname(target), exist_ok=True)
        workspace = Workspace.create(target, zarr_options.destination if zarr_options else target)
        try:
            if zarr_options is None:
                return NpyDraft.create(workspace, shape, dtype)
            return ZarrDraft.create(workspace, shape, dtype, zarr_options, memory)
        except BaseException:
            workspace.remove()
            raise


def default_chunks(shape: Shape, dtype: np.dtype, memory: int | None) -> Shape:
    nbytes = DEFAULT_CHUNK_BYTES if memory is None else min(DEFAULT_CHUNK_BYTES, memory // 16)
    largest = fit_block(shape, nbytes // max(1, dtype.itemsize))
    counts = (max(1, -(-extent // length)) for extent, length in zip(shape, largest))
    return tuple(max(1, -(-extent // count)) for extent, count in zip(shape, counts))  # even, so unpadded


def _chunks_for(shape: Shape, dtype: np.dtype, chunks: Any, memory: int | None) -> Shape:
    if chunks is None:
        return default_chunks(shape, dtype, memory)
    problem = ValueError(
        f"chunks={chunks!r} does not suit the shape {shape}: "
        "give each axis a positive integer, or -1 or None for the whole axis"
    )
    try:
        given = chunks if np.iterable(chunks) else [chunks] * len(shape)
        lengths = [-1 if length is None else operator.index(length) for length in given]
    except TypeError:
        raise problem from None
    if len(lengths) != len(shape) or any(length < 1 and length != -1 for length in lengths):
        raise problem
    lengths = [max(1, extent) if length == -1 else length for length, extent in zip(lengths, shape)]
    return without_absurd_padding(tuple(lengths), shape, dtype)


def without_absurd_padding(chunks: Shape, shape: Shape, dtype: np.dtype) -> Shape:
    if math.prod(chunks) * dtype.itemsize > MAX_PADDED_BYTES:
        return tuple(max(1, min(pair)) for pair in zip(chunks, shape))
    return chunks
