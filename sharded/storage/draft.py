"""An array that is being saved: the devices write it beside its target, and the driver swaps it in."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sharded.sharding.box import Box, Shape, shape_of
from sharded.storage import errors
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming.journal import Journal
from sharded.storage.sniff import file_kind, zarr_kind
from sharded.storage.workspace import Workspace, is_empty_folder, is_mount_point

Receipts = Sequence[tuple[Hashable, Any]]
"""The items of the devices' `Uploads.receipts`."""


class Destination(Protocol):
    """What the devices need of a place that they write to. `Draft` says what each member means."""

    @property
    def chunks(self) -> Shape | None: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def upload_bytes(self) -> int: ...

    def write(self, box: Box, data: np.ndarray, uploads: Uploads) -> None: ...


class Target(Protocol):
    """What the driver needs to have an array written."""

    @property
    def for_devices(self) -> Destination: ...

    @property
    def devices_reach(self) -> bool:
        """If not, the driver must do the writing."""

    @property
    def destination(self) -> str:
        """What a commit replaces."""

    @property
    def journal(self) -> Journal | None:
        """None if there is no telling which chunks are finished."""


class Save(Target, Protocol):
    """What the driver holds of an array that is being saved."""

    def commit(self, receipts: Receipts = ()) -> None:
        """Makes the new array the one that readers find."""

    def finish(self, refreshed: set[str]) -> None:
        """Follows the commits of all the arrays of a call, which share a set of the groups that are up to date."""

    def discard(self) -> None:
        """Comes last, in any case."""


@dataclass(frozen=True, kw_only=True)
class Draft(ABC):
    """An array that is being saved in a file system: a `Save` and its `Destination`. It holds no handle."""

    workspace: Workspace
    shape: Shape
    dtype: np.dtype
    chunks: Shape | None = None
    """Each box written is made of whole chunks, clipped at the array's edge. None allows any box."""
    upload_bytes = 0
    """The most that it could use for requests in flight."""
    devices_reach = True

    @property
    def for_devices(self) -> Destination:
        return self

    @property
    def path(self) -> str:
        return self.workspace.target

    @property
    def destination(self) -> str:
        """What a commit replaces: the target, or one member of it."""
        return self.path

    @property
    def journal(self) -> Journal:
        return self.workspace.journal

    @property
    def scratch_bytes(self) -> int:
        """The most that a write allocates. Without chunks it is 0, and a write takes under `data`'s size."""
        return 0

    def write(self, box: Box, data: np.ndarray, uploads: Uploads | None = None) -> None:
        """Stores an unstrided box. Any process may call it, and may repeat it."""
        data = np.broadcast_to(data, shape_of(box))
        if not data.nbytes:
            return
        if not os.path.isdir(self.workspace.folder):
            raise errors.not_visible(self.workspace.folder)
        with saving_to(self.path):
            self._write(box, data)

    def commit(self, receipts: Receipts = ()) -> None:
        """Replaces the target. Only the process that began the save may call it."""
        try:
            self._check_destination()  # again, since a save can take hours
            with saving_to(self.path):
                self.workspace.swap(self._replacement(), self.destination)
        finally:
            self.discard()

    def finish(self, refreshed: set[str]) -> None:  # noqa: B027
        """A commit leaves nothing to do."""

    def discard(self) -> None:
        """Deletes what was written, unless that is to be resumed. It does nothing after a commit."""
        self.workspace.leave()

    @abstractmethod
    def checksum(self, box: Box, is_thorough: bool) -> int:
        """Of what is stored for a box that was written: all its bytes, or else what shows that its end was lost."""

    @abstractmethod
    def _write(self, box: Box, data: np.ndarray) -> None: ...

    def _check_destination(self) -> None:
        check_replaceable(self.destination)

    def _replacement(self) -> str:
        """What a commit moves to the destination."""
        return self.workspace.new


@contextmanager
def saving_to(path: str) -> Iterator[None]:
    """Names the target, rather than a file of the draft, in the system's errors."""
    try:
        yield
    except OSError as error:
        message = f"cannot save {path}, which is left as it was: {errors.cause_of(error)}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from None


def check_replaceable(path: str) -> None:
    if not os.path.lexists(path):
        return
    if zarr_kind(path) == "group":
        raise FileExistsError(f"{path} is a Zarr group, which is never replaced; pass name= to save an array in it")
    is_store = file_kind(path) == "npy" or zarr_kind(path) == "array"
    if not is_store and not is_empty_folder(path):
        raise FileExistsError(f"{path} exists and is not a .npy file or a Zarr array; remove it or save elsewhere")
    check_writable(path)
    if is_store:
        check_not_mounted(path)


def check_writable(path: str) -> None:
    """A rename would pass over the protection, since it needs only the right to write to the folder above."""
    if not os.access(path, os.W_OK, effective_ids=True) or not os.stat(path).st_mode & 0o222:
        raise PermissionError(errno.EACCES, f"cannot save {path}: it is read-only; make it writable or save elsewhere")


def check_not_mounted(path: str) -> None:
    if is_mount_point(path):
        raise OSError(
            errno.EBUSY,
            f"cannot save {path}: it is a mount point, which cannot be swapped for new data; "
            "mount the folder above it instead, or save to a path inside an empty mounted folder",
        )
