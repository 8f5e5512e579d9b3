"""Writes a Zarr array, alone or as a member of a group."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, as_slices, blocks, index_within
from sharded.storage import errors, page_cache
from sharded.storage.draft import Draft, check_replaceable, check_writable
from sharded.storage.sniff import ZARR_METADATA, zarr_kind
from sharded.storage.stored import PAGE_BYTES
from sharded.storage.workspace import Workspace
from sharded.storage.zarr.chunks import ChunkFiles
from sharded.storage.zarr.codecs import RegisteredCodecs

OPTIONS = ("compressors", "zarr_format", "name", "dims")


@dataclass(frozen=True)
class ZarrOptions:
    """The options of a save to Zarr, checked against the target."""

    chunks: Shape
    compressors: Any
    zarr_format: Any
    name: str | None
    dims: Sequence[str] | None
    destination: str

    @classmethod
    def parse(cls, target: str, shape: Shape, chunks: Shape, options: dict[str, Any]) -> ZarrOptions:
        if unknown := sorted(set(options) - set(OPTIONS)):
            raise TypeError(f"save got the unknown option {unknown[0]!r}; Zarr takes chunks, {', '.join(OPTIONS)}")
        name, dims, zarr_format = options.get("name"), options.get("dims"), options.get("zarr_format")
        if name is not None and not _is_member_name(name):
            raise ValueError(f"name={name!r} cannot name a Zarr array: give a word without '/' or a leading '.'")
        if zarr_format not in (None, 2, 3):
            raise ValueError(f"zarr_format={zarr_format!r} is neither 2 nor 3")
        if dims is not None:
            dims = [dims] if isinstance(dims, str) else list(dims)
            if len(dims) != len(shape) or not all(isinstance(dim, str) for dim in dims):
                raise ValueError(f"dims={dims!r} must have one string for each axis of the shape {shape}")
        elif name is not None:  # xarray needs them, and they must not clash with another member's
            dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
        destination = _destination(target, name)
        check_replaceable(destination)
        if destination != target:
            check_writable(target)
            group_format = 3 if os.path.exists(os.path.join(target, "zarr.json")) else 2
            if zarr_format not in (None, group_format):
                raise ValueError(f"{target} is a Zarr v{group_format} group; leave out zarr_format={zarr_format}")
            zarr_format = group_format
        zarr_format, compressors = zarr_format or 3, options.get("compressors", "auto")
        if isinstance(compressors, str) and compressors == "auto":
            compressors = default_compressors(zarr_format)
        return cls(chunks, compressors, zarr_format, name, dims, destination)


def default_compressors(zarr_format: int) -> tuple[Any, ...]:
    """zarr's own default, Zstandard, but with its checksum, so that a damaged chunk is an error to every reader."""
    from numcodecs import Zstd
    from zarr.codecs import ZstdCodec

    return ((Zstd if zarr_format == 2 else ZstdCodec)(level=0, checksum=True),)


def _is_member_name(name: Any) -> bool:
    return isinstance(name, str) and name[:1] not in "." and not {"/", "\\"} & set(name) and name not in ZARR_METADATA


def _destination(target: str, name: str | None) -> str:
    """A group that exists keeps its other members: only the named one is replaced."""
    if name is not None and zarr_kind(target) == "group":
        return os.path.realpath(os.path.join(target, name))
    return target


@dataclass(frozen=True, kw_only=True)
class ZarrDraft(Draft):
    """A Zarr array that is being saved."""

    name: str | None
    folder: str
    """The array's own, inside the workspace."""
    stored_chunks: Shape
    files: ChunkFiles | None
    registered: RegisteredCodecs
    window: Shape
    """How much of a chunk is encoded at a time."""
    outgrows_memory: bool

    @classmethod
    def create(
        cls, workspace: Workspace, shape: Shape, dtype: np.dtype, options: ZarrOptions, memory: int | None
    ) -> ZarrDraft:
        import zarr

        folder = workspace.new
        if options.name is not None:
            zarr.create_group(Path(folder), zarr_format=options.zarr_format)
            folder = os.path.join(folder, options.name)
        extras: dict[str, Any] = {"dimension_names": options.dims}
        if options.zarr_format == 2:  # where xarray would take a fill value of 0 for a missing value
            attributes = None if options.dims is None else {"_ARRAY_DIMENSIONS": options.dims}
            extras = {"fill_value": None, "attributes": attributes}
        try:
            array = zarr.create_array(
                Path(folder),
                shape=shape,
                dtype=dtype,
                chunks=options.chunks,
                compressors=options.compressors,
                zarr_format=options.zarr_format,
                **extras,
            )
        except (TypeError, ValueError, KeyError) as error:
            raise ValueError(f"cannot save {workspace.target} as Zarr: {errors.cause_of(error)}") from None
        if not array.compressors:
            workspace.check_room(array.nbytes)
        if math.prod(options.chunks) * dtype.itemsize < PAGE_BYTES:  # larger ones may be sparse, and mostly absent
            workspace.check_room_for_chunks(math.prod(-(-n // length) for n, length in zip(shape, options.chunks)))
        if options.name is not None:
            _consolidate(workspace.new)
        files = ChunkFiles.of(array, folder)
        return cls(
            workspace=workspace,
            shape=shape,
            dtype=dtype,
            chunks=tuple(max(1, min(pair)) for pair in zip(options.chunks, shape)),
            name=options.name,
            folder=folder,
            stored_chunks=options.chunks,
            files=files,
            registered=RegisteredCodecs.of(array),
            window=files.window(memory) if files else options.chunks,
            outgrows_memory=memory is not None and array.nbytes > memory,
        )

    @property
    def scratch_bytes(self) -> int:
        # A dense window, its encoding, which may be a little longer, and a trimmed copy of that. zarr makes one more.
        nbytes = math.prod(self.window) * self.dtype.itemsize
        return (3 if self.files else 4) * nbytes + nbytes // 64

    @property
    def destination(self) -> str:
        return _destination(self.path, self.name)

    def commit(self) -> None:
        folder = os.path.dirname(self.destination)
        super().commit()
        while zarr_kind(folder) == "group" and folder != os.path.dirname(folder):
            _refresh_consolidated(folder)
            folder = os.path.dirname(folder)

    def _replacement(self) -> str:
        return self.workspace.new if self.destination == self.path else self.folder

    def _write(self, box: Box, data: np.ndarray) -> None:
        for span, length, extent in zip(box, self.stored_chunks, self.shape):
            if span.start % length or (span.stop % length and span.stop != extent):
                raise ValueError(f"the box {box} is not made of whole chunks of shape {self.stored_chunks}")
        if self.files is None:
            self._write_through_zarr(box, data)
            return
        for part in blocks(box, self.stored_chunks):
            chunk, path = data[index_within(part, box)], self.files.file_of(part)
            if self.files.is_all_fill(chunk):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            else:
                self._make_folder(os.path.dirname(path))
                # Not emptied first: a device that was given up for lost may still be writing the same bytes.
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    self.files.encode(chunk, self.window, file)
                    if file.truncate() >= page_cache.SMALLEST_FILE and self.outgrows_memory:
                        page_cache.has_written(path)

    def _make_folder(self, folder: str) -> None:
        """Never the array's own, so that a late writer cannot bring a discarded draft back."""
        if folder != self.folder and not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(folder)

    def _write_through_zarr(self, box: Box, data: np.ndarray) -> None:
        import zarr

        self.registered.register()
        array = zarr.open_array(Path(self.folder), mode="r+")
        for part in blocks(box, self.stored_chunks):
            array[as_slices(part)] = data[index_within(part, box)]


def _consolidate(group: str) -> None:
    import zarr

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that v3 does not specify it
        zarr.consolidate_metadata(Path(group))


def _refresh_consolidated(group: str) -> None:
    """Other readers trust a group's copy of its members' metadata."""
    import zarr

    try:
        if zarr.open_group(Path(group), mode="r").metadata.consolidated_metadata is not None:
            _consolidate(group)
    except (ValueError, TypeError, KeyError) as error:  # zarr cannot parse another member
        message = f"the array is saved, but the consolidated metadata of {group} is stale: {errors.cause_of(error)}"
        warnings.warn(message, UserWarning, stacklevel=4)
