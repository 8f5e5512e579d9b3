"""Finds the other files that hold an HDF5 dataset's data: by external links, virtual datasets and raw storage."""

from __future__ import annotations

import itertools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from sharded.storage import errors
from sharded.storage.stamp import Stamp

MAX_DEPTH = 16
"""HDF5's own limit on a chain of links."""

PrefixVariable = Literal["HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX"]


class Reference(NamedTuple):
    """A file's name, as another file has it."""

    holder: str
    name: str
    variable: PrefixVariable
    """The environment variable that gives HDF5 folders to search for this kind of reference."""

    def find(self) -> str | None:
        """The file that HDF5 would open in this process. The library does not tell, nor that it found none."""
        folder, prefix = os.path.dirname(self.holder), os.environ.get(self.variable, "")
        prefixes = [each.replace("${ORIGIN}", folder) for each in prefix.split(os.pathsep) if each]
        if self.variable == "HDF5_EXTFILE_PREFIX":
            places = [os.path.join(*prefixes[:1], self.name)]
        else:
            first, name = ([self.name], os.path.basename(self.name)) if os.path.isabs(self.name) else ([], self.name)
            folders = [*prefixes, folder, "", os.path.dirname(os.path.realpath(self.holder))]
            places = first + [os.path.join(each, name) for each in folders]
        found = next((place for place in places if os.path.isfile(place) and os.access(place, os.R_OK)), None)
        return found if found is None or os.path.isabs(found) else os.path.join(os.getcwd(), found)

    def absent(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.holder} has data in {self.name}, which cannot be found or read on host {socket.gethostname()}"
        )


class Source(NamedTuple):
    """One version of the file that a reference led to."""

    reference: Reference
    stamp: Stamp

    def check(self) -> None:
        if (found := self.reference.find()) is None:
            raise self.reference.absent()
        if os.path.realpath(found) != self.stamp.file:
            raise errors.changed(found)
        self.stamp.check(self.stamp.file)


class Search:
    """Goes where HDF5 goes to read a dataset, and notes each file on the way."""

    def __init__(self) -> None:
        self.sources: dict[Reference, Source] = {}
        self._visited: set[tuple[str, str]] = set()

    @contextmanager
    def follow(self, group: Any, name: str, depth: int = 0) -> Iterator[Any]:
        """The node at a path, or None."""
        import h5py

        if depth > MAX_DEPTH:
            raise ValueError("its links or sources form a loop")
        node = group.file if name.startswith("/") else group
        with ExitStack() as files:
            for part in name.split("/"):
                if part in ("", "."):
                    continue
                link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
                if isinstance(link, h5py.ExternalLink):
                    reference = Reference(node.file.filename, link.filename, "HDF5_EXT_PREFIX")
                    node = files.enter_context(self._node_in(reference, link.path, depth))
                elif isinstance(link, h5py.SoftLink):
                    node = files.enter_context(self.follow(node, link.path, depth + 1))
                else:
                    node = None if link is None else node[part]
            yield node

    def add_storage(self, dataset: Any, depth: int = 0) -> None:
        """Notes the files of a virtual dataset's sources, at any depth, and those of raw storage."""
        holder = dataset.file.filename
        rest = dataset.size * dataset.id.get_type().get_size()
        for name, offset, size in dataset.external or ():
            if used := min(size, rest):
                path = self._add(Reference(holder, name, "HDF5_EXTFILE_PREFIX"))
                if offset + used > os.path.getsize(path):  # the library would pad it with zeros
                    raise OSError(f"{holder} has {used:,} bytes at offset {offset:,} in {path}, which is truncated")
            rest -= used
        if not dataset.is_virtual or (holder, dataset.name) in self._visited:
            return
        for file, name in _virtual_sources(dataset):
            with self._node_in(Reference(holder, file, "HDF5_VDS_PREFIX"), name, depth) as source:
                self.add_storage(source, depth + 1)
        self._visited.add((holder, dataset.name))

    def _add(self, reference: Reference) -> str:
        if (path := reference.find()) is None:
            raise reference.absent()
        if reference not in self.sources:
            self.sources[reference] = Source(reference, Stamp.take(os.path.realpath(path)))
        return path

    @contextmanager
    def _node_in(self, reference: Reference, name: str, depth: int) -> Iterator[Any]:
        import h5py

        path = self._add(reference)
        with errors.parsing(path, "HDF5"):
            file = h5py.File(path, "r")
        with file, self.follow(file, name, depth + 1) as node:
            if node is None:
                raise OSError(f"{reference.holder} has data in {name!r} of {path}, which has no such dataset")
            yield node


def _virtual_sources(dataset: Any) -> Iterator[tuple[str, str]]:
    """As (file, dataset). Names with `%b` stand for a numbered series, which ends at its first gap."""
    import h5py

    properties, holder = dataset.id.get_create_plist(), dataset.file.filename
    mappings = range(properties.get_virtual_count())
    patterns = zip(map(properties.get_virtual_filename, mappings), map(properties.get_virtual_dsetname, mappings))
    for file_pattern, name_pattern in dict.fromkeys(patterns):
        for number in itertools.count():
            file = holder if file_pattern == "." else _numbered(file_pattern, number)
            name = _numbered(name_pattern, number)
            if "%b" not in f"{file_pattern} {name_pattern}".replace("%%", ""):
                yield file, name
                break
            if (path := Reference(holder, file, "HDF5_VDS_PREFIX").find()) is None:
                break
            with h5py.File(path, "r") as source:
                if name not in source:
                    break
            yield file, name


def _numbered(pattern: str, number: int) -> str:
    return re.sub("%[%b]", lambda code: "%" if code[0] == "%%" else str(number), pattern)
