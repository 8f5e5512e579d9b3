"""Saves a Zarr array in a folder, alone or as a member of a group."""

from __future__ import annotations

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sharded.sharding.box import Box, whole
from sharded.storage import errors
from sharded.storage.draft import Draft, Receipts, check_replaceable, check_writable
from sharded.storage.remote.uploads import Uploads
from sharded.storage.sniff import zarr_kind
from sharded.storage.stored import PAGE_BYTES
from sharded.storage.workspace import Workspace
from sharded.storage.zarr.options import ZarrOptions, groups_above
from sharded.storage.zarr.writers import FolderWriter


def _first_missing(target: str, name: str | None) -> str:
    """The path in the target of what a save replaces. Groups that exist stay, with their other members."""
    return next((path for path in groups_above(name) if zarr_kind(os.path.join(target, path)) != "group"), name or "")


def destination_in(target: str, name: str | None) -> str:
    return os.path.realpath(os.path.join(target, _first_missing(target, name)))


def check_destination(target: str, name: str | None) -> None:
    path, destination = _first_missing(target, name), destination_in(target, name)
    if path not in ("", name) and zarr_kind(destination) == "array":
        raise FileExistsError(f"{destination} is a Zarr array, and so cannot hold {name!r}")
    check_replaceable(destination)
    if path:
        check_writable(os.path.normpath(os.path.join(target, os.path.dirname(path))))


def format_for(target: str, options: ZarrOptions) -> int:
    if not _first_missing(target, options.name):
        return options.format_in(target, None)
    return options.format_in(target, 3 if os.path.exists(os.path.join(target, "zarr.json")) else 2)


@dataclass(frozen=True, kw_only=True)
class ZarrDraft(Draft):
    """A Zarr array that is being saved."""

    name: str | None
    group_attributes: dict[str, dict[str, Any]]
    writer: FolderWriter

    @classmethod
    def create(cls, workspace: Workspace, options: ZarrOptions, memory: int | None) -> ZarrDraft:
        import zarr

        target, shape, dtype = workspace.target, options.shape, options.dtype
        zarr_format: Any = format_for(target, options)
        for path in groups_above(options.name):
            zarr.create_group(Path(workspace.new, path), zarr_format=zarr_format)
        folder = Path(workspace.new, options.name or "")
        array = options.create_array(folder, target, zarr_format)
        if not array.compressors:
            workspace.check_room(array.nbytes)
        file_shape = options.shards or options.chunks
        if math.prod(file_shape) * dtype.itemsize < PAGE_BYTES:  # larger ones may be sparse, and mostly absent
            workspace.check_room_for_chunks(math.prod(-(-n // length) for n, length in zip(shape, file_shape)))
        if options.name is not None:
            _consolidate(workspace.new)
        outgrows_memory = memory is not None and array.nbytes > memory
        writer = FolderWriter.of(
            array, str(folder), whole(shape), dtype, memory, has_readers=False, outgrows_memory=outgrows_memory
        )
        return cls(
            workspace=workspace,
            shape=shape,
            dtype=dtype,
            chunks=writer.chunks,
            name=options.name,
            group_attributes=options.group_attributes,
            writer=writer,
        )

    @property
    def scratch_bytes(self) -> int:
        return self.writer.scratch_bytes

    @property
    def destination(self) -> str:
        return destination_in(self.path, self.name)

    def checksum(self, box: Box, is_thorough: bool) -> int:
        return self.writer.checksum(box, is_thorough)

    def commit(self, receipts: Receipts = ()) -> None:
        import zarr

        super().commit()
        for path, attributes in self.group_attributes.items():
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                zarr.open_group(Path(self.path, path), mode="r+").update_attributes(attributes)
        refresh_groups_above(os.path.realpath(os.path.join(self.path, self.name or "")))

    def _check_destination(self) -> None:
        check_destination(self.path, self.name)

    def _replacement(self) -> str:
        return os.path.normpath(os.path.join(self.workspace.new, _first_missing(self.path, self.name)))

    def _write(self, box: Box, data: np.ndarray) -> None:
        for span, length, extent in zip(box, self.writer.file_shape, self.shape):
            if span.start % length or (span.stop % length and span.stop != extent):
                raise ValueError(f"the box {box} is not made of whole chunks of shape {self.writer.file_shape}")
        self.writer.write(box, data, Uploads())


def _consolidate(group: str) -> None:
    import zarr

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that v3 does not specify it
        zarr.consolidate_metadata(Path(group))


def refresh_groups_above(member: str) -> None:
    folder = os.path.dirname(member)
    while zarr_kind(folder) == "group" and folder != os.path.dirname(folder):
        _refresh_consolidated(folder)
        folder = os.path.dirname(folder)


def _refresh_consolidated(group: str) -> None:
    """Other readers trust a group's copy of its members' metadata."""
    import zarr

    try:
        if zarr.open_group(Path(group), mode="r").metadata.consolidated_metadata is not None:
            _consolidate(group)
    except (ValueError, TypeError, KeyError) as error:  # zarr cannot parse another member
        message = f"the array is saved, but the consolidated metadata of {group} is stale: {errors.cause_of(error)}"
        warnings.warn(message, UserWarning, stacklevel=5)
