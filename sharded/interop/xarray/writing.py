"""Fills the arrays that xarray has made in a file: Zarr from the devices, and anything else through the driver."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from sharded.array import Array, node_of
from sharded.files import batches, warn_of_detour
from sharded.graph import build
from sharded.graph.node import Node
from sharded.interop.xarray import backends
from sharded.running import compute_nodes, current_limits
from sharded.runtime import session
from sharded.sharding.box import Box, Shape
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.zarr.icechunk import Fork
from sharded.storage.zarr.writers import FolderWriter, StoreWriter, ZarrWriter


class _Job(NamedTuple):
    """An array to write, and where to."""

    node: Node
    target: Any
    origin: Shape
    """Where in the target the array's first element goes."""


def _shifted(box: Box, origin: Shape) -> Any:
    return tuple(slice(start + span.start, start + span.stop) for span, start in zip(box, origin)) or ...


class _Stores:
    """How the devices reach the stores of one call."""

    def __init__(self) -> None:
        self.forks: list[tuple[Fork, Any]] = []
        self._places: dict[int, Place | None] = {}

    def writer_for(self, target: Any) -> Callable[..., ZarrWriter] | None:
        """What makes a writer of a part, a dtype and a memory limit. None if only the driver can write there."""
        if not backends.is_zarr(target):
            return None
        if target.store.read_only:
            raise ValueError("store was opened in read-only mode and does not support writing")
        if root := objects.local_root(target.store):
            outgrows_memory = target.nbytes > current_limits().memory
            folder = os.path.normpath(os.path.join(root, target.path))
            return partial(FolderWriter.of, target, folder, has_readers=True, outgrows_memory=outgrows_memory)
        if id(target.store) not in self._places:
            backends.local_folder(target)  # for a subclass of zarr's, whose path must be absolute
            self._places[id(target.store)] = self._place_of(target.store)
        if (place := self._places[id(target.store)]) is None:
            return None
        witness = objects.key_of(target.path, "zarr.json" if target.metadata.zarr_format == 3 else ".zarray")
        return partial(StoreWriter.of, target, target.path, place=place, witness=witness)

    def _place_of(self, store: Any) -> Place | None:
        if not objects.is_icechunk(store):
            return Place.behind(store) if objects.devices_reach(store) else None
        if not objects.devices_reach((fork := Fork(store)).place.store()):
            return None
        self.forks.append((fork, store))
        return fork.place


def _parts(job: _Job, writer_of: Callable[..., ZarrWriter]) -> Iterator[tuple[Node, ZarrWriter]]:
    """An array that starts inside a chunk is cut at that chunk's end, so that the rest starts on the grid."""
    spans = []
    for start, length, period in zip(job.origin, job.node.shape, job.target.shards or job.target.chunks):
        head = min(length, -start % period)
        spans.append([span for span in (range(head), range(head, length)) if span])
    for box in itertools.product(*spans):
        there = tuple(range(start + span.start, start + span.stop) for start, span in zip(job.origin, box))
        yield build.take_box(job.node, box), writer_of(there, job.node.dtype, current_limits().memory)


def _write_from_driver(jobs: Sequence[_Job]) -> None:
    compute_nodes([job.node for job in jobs])  # at once, or each batch would repeat the work that they share
    for node, target, origin in jobs:
        if backends.is_zarr(target):
            warn_of_detour(node, str(_path_of(target)))
        for box, data in batches(node, target.chunks if backends.is_zarr(target) else backends.file_chunks(target)):
            target[_shifted(box, origin)] = data


def _path_of(target: Any) -> str | None:
    if not backends.is_zarr(target):
        return backends.location(target)[1]
    return objects.key_of(objects.local_root(target.store) or Place.of(target.store).label, target.path)


def _origin(x: Array, target: Any, region: Sequence[slice] | None) -> Shape:
    if not region:
        return (0,) * x.ndim
    spans = [range(length)[part] for length, part in zip(target.shape, region)]
    if tuple(map(len, spans)) != x.shape or any(span.step != 1 for span in spans):
        raise ValueError(f"an array of shape {x.shape} does not fill the region {region} of shape {target.shape}")
    return tuple(span.start for span in spans)


def store(sources: Sequence[Array], targets: Sequence[Any], regions: Sequence[Sequence[slice] | None]) -> None:
    jobs = [
        _Job(node_of(x), target, _origin(x, target, region))
        for x, target, region in zip(sources, targets, regions)
        if x.size
    ]
    if jobs:
        session.current().before_overwriting(filter(None, [_path_of(job.target) for job in jobs]))
    stores = _Stores()
    writers = [stores.writer_for(job.target) for job in jobs]
    if parts := [part for job, writer_of in zip(jobs, writers) if writer_of for part in _parts(job, writer_of)]:
        receipts = session.current().write([node for node, _ in parts], [writer for _, writer in parts])
        for fork, forked in stores.forks:
            fork.merge_into(forked, receipts)
    _write_from_driver([job for job, writer_of in zip(jobs, writers) if not writer_of])


def store_variables(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Adapts `ZarrStore.store`. The writer that `to_icechunk` passes would gather any array that is not Dask's."""
    writer = next((each for each in args if type(each).__module__ == "icechunk.xarray"), None)
    if writer is None:
        return original(*args, **options)
    ours: list[tuple[Array, Any, Any]] = []

    def add(source: Any, target: Any, region: Any = None) -> None:
        if isinstance(source, Array):
            ours.append((source, target, region))
        else:
            writer.add(source, target, region)

    original(*(SimpleNamespace(add=add) if each is writer else each for each in args), **options)
    return store(*zip(*ours)) if ours else None
