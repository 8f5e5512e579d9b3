"""Sources: objects with a shape, a dtype and slicing. The devices read them lazily, or else get a copy in parts."""

from __future__ import annotations

import logging
import math
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Callback, File
from sharded.machine import usable_memory
from sharded.running import DRY_RUN, compute_nodes, current_fleet, current_limits, driver_folder
from sharded.sharding.box import Box, Shape, shape_of
from sharded.sharding.placement import default_placement
from sharded.sizes import format_bytes
from sharded.stages.limits import BLOCK_BYTES
from sharded.storage import StoredArray, on_disk
from sharded.storage.foreign import dask_arrays
from sharded.storage.foreign.kept import Keeper, KeptArray, is_worth_keeping
from sharded.storage.foreign.libraries import UnsendableError, is_instance, is_reopened, reopened
from sharded.storage.foreign.sliceable import SliceableArray, from_sliceable, own_chunks
from sharded.storage.stored import native

_OF_CONTAINERS = ("__array_ufunc__", "__array_interface__", "__dlpack__", "nnz")
"""A class with one of these has its data in memory, or slices by labels. NumPy's conversion suits it."""

_log = logging.getLogger("sharded")


def is_source(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic) or not hasattr(kind := type(x), "__getitem__") or kind is list:
        return False
    if is_dask(x):
        is_sliced = isinstance(x._meta, np.ndarray)
    else:
        is_sliced = not any(getattr(kind, name, None) for name in _OF_CONTAINERS)
    if not is_sliced or not isinstance(shape := getattr(x, "shape", None), tuple | list):
        return False
    with suppress(AttributeError, TypeError):
        dtype = np.dtype(x.dtype)
        is_plain = x.dtype is not None and dtype.itemsize > 0 and not dtype.hasobject and not dtype.shape
        return is_plain and all(isinstance(length, int | np.integer) and length >= 0 for length in shape)
    return False


def is_dask(x: Any) -> bool:
    return is_instance(x, "dask.array", "Array")


def source_node(x: Any, upload: Callable[[Any], Node]) -> Node:
    """For an object that `is_source`. `upload` copies anything that NumPy can convert."""
    shape = tuple(map(int, x.shape))
    if not math.prod(shape):
        return upload(np.empty(shape, x.dtype))
    if not shape and not is_dask(x):
        return upload(np.asarray(x if hasattr(x, "__array__") else x[()]))
    if (dtype := _sliced_dtype(x)) is None:
        return upload(np.asarray(x))
    try:
        node = _read_lazily(x, dtype)
    except UnsendableError as reason:
        _log.info("the %s of shape %s is copied through the driver, since %s", type(x).__name__, shape, reason)
        node = None
    node = node or _copied_in_parts(x, shape, dtype, upload)
    node.chunks = own_chunks(x)
    return node


def _sliced_dtype(x: Any) -> np.dtype | None:
    """None for an object that NumPy can convert, but that does not slice as an array does. Some scale their values."""
    if is_dask(x) or is_reopened(x) or not hasattr(x, "__array__"):
        return native(np.dtype(x.dtype))
    with suppress(Exception):
        nothing = np.asarray(x[(slice(0, 0),) * len(x.shape)])
        if nothing.ndim == len(x.shape) and not nothing.size and not nothing.dtype.hasobject:
            return native(np.promote_types(nothing.dtype, x.dtype) if nothing.dtype.kind in "SU" else nothing.dtype)
    return None


def _read_lazily(x: Any, dtype: np.dtype) -> Node:
    # Copying files of up to twice its size is still less work than copying the source. Dask's users expect neither.
    room = 0 if is_dask(x) else 2 * math.prod(map(int, x.shape)) * dtype.itemsize
    free = driver_folder().space()[1]
    limits, keeper = current_limits(), Keeper(driver_folder().path, room if free is None else min(room, free // 2))
    most_pickled = min(limits.memory // 16, BLOCK_BYTES)
    if is_dask(x):
        stored: StoredArray = dask_arrays.from_dask(x, keeper, most_pickled)
    else:
        stored = reopened(x, keeper) if is_reopened(x) else from_sliceable(x, dtype, keeper, most_pickled)
    is_exposed = isinstance(stored, KeptArray) and (stored.kept is None or not keeper.has_all)
    if is_exposed and not is_dask(x) and is_worth_keeping(stored):
        raise UnsendableError("its files cannot be kept as they are")
    if stored.chunks and stored.scratch_for(stored.chunks) + stored.carried_bytes > limits.scratch // 2:
        raise UnsendableError("its chunks are too large for the memory_limit")
    _require_reach(stored.original if isinstance(stored, KeptArray) else stored)
    placement = default_placement(current_fleet().mesh, stored.shape, stored.dtype.itemsize)
    node = build.source(File(stored), stored.shape, stored.dtype, placement)
    weakref.finalize(node, id, keeper)  # so kept files go with the array, and not with the last plan that names them
    return node


@dataclass(frozen=True)
class _Probe:
    """A callback that raises on a device that cannot read a source."""

    stored: StoredArray

    def __call__(self, _: object) -> np.ndarray:
        parts = [self.stored]
        if isinstance(self.stored, SliceableArray):
            self.stored.load()
            parts += self.stored.inner
        for part in parts:
            if part.stamp is not None:
                part.stamp.check(part.path)
        return np.ones(1, bool)


def _require_reach(stored: StoredArray) -> None:
    """Another process may lack the module of a class, and another host the file."""
    fleet, host, pid = current_fleet(), socket.gethostname(), os.getpid()
    is_pickled = isinstance(stored, SliceableArray)
    is_near = all(own.node == host and (own.pid == pid or not is_pickled) for own in fleet.devices)
    if is_near or DRY_RUN.get() is True:
        return
    shape = (len(fleet.devices),)
    one_each = default_placement(fleet.mesh, shape, fleet.split_above + 1)
    try:
        compute_nodes([build.source(Callback(_Probe(stored)), shape, np.dtype(bool), one_each)])
    except Exception as error:
        raise UnsendableError(f"a device cannot read it: {error}") from None


def _copied_in_parts(x: Any, shape: Shape, dtype: np.dtype, upload: Callable[[Any], Node]) -> Node:
    """So that this process never holds all of it."""
    nbytes, (folder, free) = math.prod(shape) * dtype.itemsize, driver_folder().space()
    if free is not None and nbytes > free + usable_memory():
        raise MemoryError(
            f"this {type(x).__name__} can only be copied, but its {format_bytes(nbytes)} exceed the memory and the "
            f"room in {folder}: sh.load reads a file lazily"
        )
    part, parts = on_disk.part_shape(x, dtype), {}
    if part == shape and hasattr(x, "__array__"):
        return upload(np.asarray(x))

    def receive(box: Box, data: Any) -> None:
        if (data := np.asarray(data)).shape != shape_of(box):
            raise ValueError(f"{type(x).__name__} returned shape {data.shape}, where {shape_of(box)} was expected")
        parts[tuple(span.start for span in box)] = upload(data)

    def joined(corner: Shape) -> Node:
        if (axis := len(corner)) == len(shape):
            return build.cast(parts[corner], common)
        row = [joined((*corner, start)) for start in range(0, shape[axis], part[axis])]
        return build.concatenate(row, axis) if len(row) > 1 else row[0]

    (dask_arrays if is_dask(x) else on_disk).send_parts(x, part, receive)
    common = np.result_type(*{own.dtype for own in parts.values()})
    node = build.pin(joined(()), default_placement(current_fleet().mesh, shape, common.itemsize))
    parts.clear()
    if not DRY_RUN.get():
        compute_nodes([node])  # or every later plan would have all the parts
    return node
