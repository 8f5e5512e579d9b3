"""Pickles a source for the devices, and finds the files that it names."""

from __future__ import annotations

import io
import os
import pathlib
import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sharded.kernels.user_functions import CodePickler
from sharded.storage.foreign.libraries import UnsendableError, folder_of, innermost_store, is_instance
from sharded.storage.stamp import Stamp
from sharded.storage.zarr.codecs import register_floats

_LONGEST_PATH = 4096


class Packed(NamedTuple):
    """A source as it is sent."""

    pickled: bytes
    paths: dict[str, tuple[Stamp, ...]]
    """The binary files and the Zarr folders that it names, each with what would show a change."""


def pack(x: Any, most_bytes: int, stand_ins: Mapping[int, Any], moved: Mapping[str, str]) -> Packed:
    """`stand_ins` replace some of its objects, by their `id`, and the paths in `moved` are replaced by others."""
    packer = _Packer(file := _Bounded(most_bytes), stand_ins, moved)
    try:
        packer.dump(x)
    except UnsendableError:
        raise
    except Exception as error:  # a class may refuse in any way
        raise UnsendableError(f"it cannot be pickled: {error}") from None
    paths = sorted([*filter(os.path.isdir, packer.folders), *filter(_is_data_file, packer.texts)])
    if hasattr(x, "__array__") or hasattr(x, "__len__"):  # what NumPy converts is expected to be a copy
        for text in packer.texts.difference(paths):
            is_watched = text.endswith(".py") or any(own.startswith(text) for own in packer.folders)
            if text.strip("." + os.sep) and not is_watched and os.path.exists(text):
                raise UnsendableError(f"a change in {text} would not show")
    return Packed(file.getvalue(), {path: _stamps_of(path) for path in paths})


def unpack(pickled: bytes) -> Any:
    return _Unpacker(io.BytesIO(pickled)).load()


def _stamps_of(path: str) -> tuple[Stamp, ...]:
    """zarr renames each chunk into place, which changes the time of its folder."""
    return tuple(map(Stamp.take, [folder for folder, _, _ in os.walk(path)] or [path]))


def _is_data_file(text: str) -> bool:
    """Not a text file, which is more likely code, or a log that the source itself writes to."""
    with suppress(OSError):
        if os.path.isfile(text):
            with open(text, "rb") as file:
                return not {"\0", "\ufffd"}.isdisjoint(file.read(1024).decode(errors="replace")[:-1])
    return False


class _Bounded(io.BytesIO):
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes

    def require(self, nbytes: int) -> None:
        if self.tell() + nbytes > self._most_bytes:
            raise UnsendableError("it holds its data in memory")

    def write(self, data: Any) -> int:
        self.require(memoryview(data).nbytes)
        return super().write(data)


class _Packer(CodePickler):
    def __init__(self, file: _Bounded, stand_ins: Mapping[int, Any], moved: Mapping[str, str]) -> None:
        self._file, self._stand_ins, self._moved = file, stand_ins, moved
        self.texts: set[str] = set()
        self.folders: set[str] = set()
        super().__init__(file, protocol=5)

    def persistent_id(self, obj: Any) -> bytes | None:
        """Unlike `reducer_override`, it is shown strings too."""
        if type(obj) is not str or len(obj) > _LONGEST_PATH or not ("." in obj or os.sep in obj):
            return None
        self.texts.add(self._moved.get(obj, obj))
        return os.fsencode(self._moved[obj]) if obj in self._moved else None

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._stand_ins:
            return pickle.loads, (pickle.dumps(self._stand_ins[id(obj)]),)
        if isinstance(obj, pathlib.Path):
            return pathlib.Path, (str(obj),)
        if isinstance(obj, np.ndarray):
            self._file.require(obj.nbytes)  # before NumPy copies it
        elif is_instance(obj, "zarr", "Array") and (root := _root_of(innermost_store(obj))):
            folder = os.path.normpath(os.path.join(root, obj.path))
            if folder in self._moved and folder_of(obj.store):  # the user's own store may do more than read it
                self.folders.add(self._moved[folder])
                return _zarr_array, (self._moved[folder],)
            self.folders.add(folder)
        elif is_instance(obj, "sharded", "Array"):
            raise UnsendableError("it is computed from a sharded array")
        elif str(getattr(obj if callable(obj) else type(obj), "__module__", "")).startswith("distributed."):
            raise UnsendableError("it needs a Dask cluster")
        return super().reducer_override(obj)


def _root_of(store: Any) -> Any:
    return folder_of(store) or getattr(store, "root", None)


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, pid: bytes) -> str:
        return os.fsdecode(pid)


def _zarr_array(folder: str) -> Any:
    import zarr

    register_floats()
    return zarr.open_array(folder, mode="r")
