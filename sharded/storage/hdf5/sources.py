"""Finds the other files that hold an HDF5 dataset's data: by external links, virtual datasets and raw storage."""

from __future__ import annotations

import itertools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, NamedTuple

from sharded.storage import errors
from sharded.storage.stamp import Stamp

MAX_DEPTH = 16
"""HDF5's own limit on a chain of links."""
ALL_ROWS = range(2**64)

PrefixVariable = Literal["HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX"]


def decode_name(name: bytes) -> str:
    """Names are UTF-8 by convention only."""
    return name.decode(errors="surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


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
    rows: range = ALL_ROWS
    """Where along the dataset's first axis its data may lie, so that a read need not check thousands of sources."""

    def check(self) -> None:
        if (found := self.reference.find()) is None:
            raise self.reference.absent()
        if os.path.realpath(found) != self.stamp.file:
            raise errors.changed(found)
        self.stamp.check(self.stamp.file)


class Search:
    """A walk that goes where HDF5 goes to read a dataset, and notes each file on the way."""

    def __init__(self) -> None:
        self.sources: dict[Reference, Source] = {}
        self._visited: set[tuple[str, str]] = set()

    @contextmanager
    def follow(self, group: Any, name: str, depth: int = 0) -> Iterator[Any]:
        """The object at a path, or None."""
        import h5py

        if depth > MAX_DEPTH:
            raise ValueError("its links or sources form a loop")
        found = group.file if name.startswith("/") else group
        with ExitStack() as files:
            for part in (encode_name(part) for part in name.split("/") if part not in ("", ".")):
                if not isinstance(found, h5py.Group) or not (links := found.id.links).exists(part):
                    found = None
                elif (kind := links.get_info(part).type) == h5py.h5l.TYPE_EXTERNAL:
                    file, path = map(decode_name, links.get_val(part))
                    reference = Reference(found.file.filename, file, "HDF5_EXT_PREFIX")
                    found = files.enter_context(self._object_in(reference, path, depth))
                elif kind == h5py.h5l.TYPE_SOFT:
                    found = files.enter_context(self.follow(found, decode_name(links.get_val(part)), depth + 1))
                else:
                    found = found[part]
            yield found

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
        for file, name, rows in _virtual_sources(dataset):
            reference = Reference(holder, file, "HDF5_VDS_PREFIX")
            with self._object_in(reference, name, depth, ALL_ROWS if depth else rows) as source:
                self.add_storage(source, depth + 1)
        self._visited.add((holder, dataset.name))

    def _add(self, reference: Reference, rows: range = ALL_ROWS) -> str:
        if (path := reference.find()) is None:
            raise reference.absent()
        source = self.sources.get(reference) or Source(reference, Stamp.take(os.path.realpath(path)), rows)
        self.sources[reference] = source._replace(rows=_hull(rows, source.rows))
        return path

    @contextmanager
    def _object_in(self, reference: Reference, name: str, depth: int, rows: range = ALL_ROWS) -> Iterator[Any]:
        import h5py

        path = self._add(reference, rows)
        with errors.parsing(path, "HDF5"):
            file = h5py.File(path, "r")
        with file, self.follow(file, name, depth + 1) as found:
            if found is None:
                raise OSError(f"{reference.holder} has data in {name!r} of {path}, which has no such dataset")
            yield found


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _virtual_sources(dataset: Any) -> Iterator[tuple[str, str, range]]:
    """As (file, dataset, rows). Names with `%b` stand for a numbered series, which ends at its first gap."""
    import h5py

    properties, holder = dataset.id.get_create_plist(), dataset.file.filename
    patterns: dict[tuple[str, str], range] = {}
    for mapping in range(properties.get_virtual_count()):
        key, rows = (properties.get_virtual_filename(mapping), properties.get_virtual_dsetname(mapping)), ALL_ROWS
        with suppress(RuntimeError, TypeError, ValueError):  # the selection is unlimited, empty or of a scalar
            first, last = properties.get_virtual_vspace(mapping).get_select_bounds()
            rows = range(first[0], last[0] + 1)
        patterns[key] = _hull(rows, patterns.get(key, rows))
    for (file_pattern, name_pattern), rows in patterns.items():
        for number in itertools.count():
            file = holder if file_pattern == "." else _numbered(file_pattern, number)
            name = _numbered(name_pattern, number)
            if "%b" not in f"{file_pattern} {name_pattern}".replace("%%", ""):
                yield file, name, rows
                break
            if (path := Reference(holder, file, "HDF5_VDS_PREFIX").find()) is None:
                break
            with h5py.File(path, "r") as source:
                if name not in source:
                    break
            yield file, name, rows


def _numbered(pattern: str, number: int) -> str:
    return re.sub("%[%b]", lambda code: "%" if code[0] == "%%" else str(number), pattern)
