"""Fills the arrays that xarray has made in a file: Zarr from the devices, and anything else through the driver."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sharded.array import Array, compute_nodes, fetch_nodes, gather_limit, node_of
from sharded.graph import build
from sharded.graph.node import Node
from sharded.interop.xarray import backends
from sharded.runtime import session
from sharded.sharding.box import Box, Shape, blocks, fit_block, index_within, shape_of, whole
from sharded.storage import errors

BATCH_BYTES = 16 << 20
"""The most that the driver holds of a variable, unless one of the file's chunks is larger."""


class _Job(NamedTuple):
    """An array to write, and where to."""

    node: Node
    target: Any
    origin: Shape
    """Where in the target the array's first element goes."""


def _shifted(box: Box, origin: Shape) -> Any:
    return tuple(slice(start + span.start, start + span.stop) for span, start in zip(box, origin)) or ...


@dataclass(frozen=True)
class ZarrRegion:
    """A part of a Zarr array that shares no chunk with another writer."""

    array: Any
    folder: str | None
    origin: Shape
    chunks: Shape
    scratch_bytes: int

    def write(self, box: Box, data: np.ndarray) -> None:
        if self.folder is not None and not os.path.isdir(self.folder):
            raise errors.not_visible(self.folder)
        data = np.broadcast_to(data, shape_of(box))
        for part in blocks(box, self.chunks):
            self.array[_shifted(part, self.origin)] = data[index_within(part, box)]


def _devices_reach(target: Any) -> bool:
    """A store in memory or in a zip file would be a separate copy in each process."""
    if not backends.is_zarr(target):
        return False
    protocols = np.atleast_1d(getattr(getattr(target.store, "fs", None), "protocol", "memory"))
    return backends.local_folder(target) is not None or "memory" not in protocols


def _zarr_regions(job: _Job) -> Iterator[tuple[Node, ZarrRegion]]:
    """An array that starts inside a chunk is cut at that chunk's end, so that the rest starts on the grid."""
    unit = job.target.shards or job.target.chunks
    spans = []
    for start, length, period in zip(job.origin, job.node.shape, unit):
        head = min(length, -start % period)
        spans.append([span for span in (range(head), range(head, length)) if span])
    scratch_bytes = 4 * math.prod(unit) * job.node.dtype.itemsize  # zarr's copies along its chain of codecs
    for box in itertools.product(*spans):
        origin = tuple(start + span.start for start, span in zip(job.origin, box))
        chunks = tuple(map(min, unit, shape_of(box)))
        region = ZarrRegion(job.target, backends.local_folder(job.target), origin, chunks, scratch_bytes)
        yield build.take_box(job.node, box), region


def _write_from_driver(jobs: Sequence[_Job]) -> None:
    compute_nodes([job.node for job in jobs])  # at once, or each batch would repeat the work that they share
    for node, target, origin in jobs:
        elements = min(BATCH_BYTES, gather_limit(node)) // max(1, node.dtype.itemsize)
        grain = target.chunks if backends.is_zarr(target) else backends.file_chunks(target)
        for box in blocks(whole(node.shape), fit_block(node.shape, elements, grain)):
            target[_shifted(box, origin)] = fetch_nodes([build.take_box(node, box)])[0]


def _path_of(target: Any) -> str | None:
    return backends.local_folder(target) if backends.is_zarr(target) else backends.location(target)[1]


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
    if parts := [part for job in jobs if _devices_reach(job.target) for part in _zarr_regions(job)]:
        session.current().write([node for node, _ in parts], [region for _, region in parts])
    _write_from_driver([job for job in jobs if not _devices_reach(job.target)])
