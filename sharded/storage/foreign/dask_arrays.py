"""A Dask array as a source: each device runs, in its own thread, the tasks of the chunks that it needs."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from sharded.sharding.box import Box, Shape, shape_of
from sharded.storage import on_disk
from sharded.storage.cache import ChunkCache
from sharded.storage.foreign.kept import Keeper
from sharded.storage.foreign.libraries import UnsendableError, is_reopened, reopened
from sharded.storage.foreign.sliceable import as_chunks, chunk_fields, pickled_source
from sharded.storage.stored import StoredArray, native

_MOST_REPEATS = 4
"""How many times over a graph may be run, for its chunks being made one by one."""
_MOST_INPUTS = 64
"""The tasks that one chunk may need beyond one of each layer. More are a reduction, too much for one thread."""
_TASK_BYTES = 1024


class _Chunks:
    """Gives one whole chunk at a time. The graph travels in its compact form, and is unfolded where it is used."""

    def __init__(self, array: Any) -> None:
        self._array, self._ends = array, [list(itertools.accumulate(lengths)) for lengths in array.chunks]
        self._tasks: dict[Any, Any] | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        import dask

        self._tasks = self._tasks or _tasks_of(self._array)
        key = (self._array.name, *(bisect.bisect_right(ends, at.start) for ends, at in zip(self._ends, index)))
        return dask.get(_needed_for(key, self._tasks), key, callbacks=[])


def _tasks_of(x: Any) -> dict[Any, Any]:
    return dict(x.__dask_optimize__(x.__dask_graph__(), x.__dask_keys__()))


def _needed_for(key: Any, tasks: dict[Any, Any]) -> dict[Any, Any]:
    from dask.optimization import cull

    return cull(tasks, [key])[0]


@dataclass(frozen=True)
class _Reopened:
    """Stands for an array of zarr or h5py that Dask slices."""

    stored: StoredArray

    def __getitem__(self, index: Any) -> np.ndarray:
        keys = index if isinstance(index, tuple) else (index,)
        box, picks = list(map(range, self.stored.shape)), {}
        for axis, key in enumerate(keys):
            if isinstance(key, slice) and (key.step or 1) > 0:
                box[axis] = box[axis][key]
            else:
                at = np.asarray(box[axis][key] if isinstance(key, slice) else key, np.intp) % len(box[axis])
                box[axis] = range(at.min(), at.max() + 1) if at.size else range(0)
                picks[axis] = at - box[axis].start
        out = np.empty(shape_of(tuple(box)), self.stored.dtype)
        if out.size:
            self.stored.read(tuple(box), out, ChunkCache(0))
        for axis in reversed(picks):
            out = out.take(picks[axis], axis)
        return out


def from_dask(x: Any, keeper: Keeper, most_bytes: int) -> StoredArray:
    """Raises for a graph with a reduction or a rechunk, whose work only Dask would do once and in parallel."""
    if "distributed" in sys.modules and sys.modules["distributed"].futures_of(x):
        raise UnsendableError("its chunks are on a Dask cluster")
    tasks = _tasks_of(x)
    samples = ([int(share * (count - 1)) for count in x.numblocks] for share in (0, 0.5, 1))
    needed = max(len(_needed_for((x.name, *place), tasks)) for place in samples)
    if needed * math.prod(x.numblocks) > _MOST_REPEATS * len(tasks):
        raise UnsendableError("its chunks share their work")
    if needed > _MOST_INPUTS + len(x.dask.layers):
        raise UnsendableError("each of its chunks is made from many")
    wrapped = [y for name, layer in x.dask.layers.items() if name.startswith("original-") for y in layer.values()]
    stand_ins = {id(y): _stand_in(y, keeper) for y in wrapped if is_reopened(y)}
    inner = tuple(each.stored for each in stand_ins.values() if isinstance(each, _Reopened))
    return pickled_source(
        _Chunks(x),
        keeper,
        most_bytes,
        stand_ins,
        path=f"Dask's {x.name.rpartition('-')[0] or 'array'}",
        shape=x.shape,
        stored_dtype=native(x.dtype),
        loaded_bytes=_TASK_BYTES * len(tasks),
        inner=inner,
        **chunk_fields(as_chunks(x.chunks, x.shape), x.shape),
    )


def _stand_in(x: Any, keeper: Keeper) -> Any:
    try:
        return _Reopened(reopened(x, keeper))
    except UnsendableError:
        if x.nbytes > on_disk.PART_BYTES:
            raise
        return np.asarray(x)


@dataclass(frozen=True)
class _Target:
    receive: Callable[[Box, np.ndarray], None]

    def __setitem__(self, index: tuple[slice, ...], data: Any) -> None:
        self.receive(tuple(range(at.start, at.stop) for at in index), data)


def send_parts(x: Any, part: Shape, receive: Callable[[Box, np.ndarray], None]) -> None:
    """Has Dask compute an array in one pass, and hand over each part when that is done."""
    import dask
    import dask.array

    x = x.rechunk(part)
    if dask.base.get_scheduler(collections=[x]) in (dask.threaded.get, dask.get):
        dask.array.store(x, cast(Any, _Target(receive)), lock=True)
    else:  # other processes cannot call back, but a cluster can hold the chunks until they are fetched
        on_disk.send_parts(x.persist(), part, receive)
