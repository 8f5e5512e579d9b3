"""Fetches what a loop's next subblocks need, from other hosts and from files, while the present one is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sharded.graph.primitives import File
from sharded.runtime.device.context import Execution
from sharded.sharding.box import Box
from sharded.stages.course import Course
from sharded.stages.loop import Loop, Read
from sharded.stages.needs import boxes_needed, extents_needed
from sharded.storage import ChunkCache, StoredArray
from sharded.storage.ahead.window import Reads, Window

Fetches = dict[tuple[Read, Box], Future[np.ndarray]]


class Prefetcher:
    """Runs one loop's fetches on a thread of its own, one subblock ahead."""

    def __init__(self, course: Course, execution: Execution) -> None:
        self._loop, self._execution = course.loop, execution
        self._subblocks = (subblock for _, subblock in course.subblocks())
        self._thread = ThreadPoolExecutor(1, "sharded-prefetch")  # it ends when this object dies
        self._next_subblock = next(self._subblocks, None)
        self._next: Fetches = {}
        self._fixed = course.loop.fixed_boxes(execution.device)

    def reach(self, subblock: Box) -> Fetches:
        """What has been asked for on behalf of this subblock. Subblocks come in order, but some may be left out."""
        fetches = self._next if subblock == self._next_subblock else {}
        while self._next_subblock not in (subblock, None):
            self._next_subblock = next(self._subblocks, None)
        self._next_subblock = next(self._subblocks, None)
        self._next = {} if self._next_subblock is None else self._start(self._next_subblock)
        return fetches

    def _start(self, subblock: Box) -> Fetches:
        execution, fetches = self._execution, {}
        for index, box in boxes_needed(self._loop.steps, self._loop.operands, subblock, self._loop.reads):
            source = self._loop.reads[index]
            if (index, box) not in self._fixed and source.layout.count_elsewhere(box, execution.device):
                fetches[source, box] = self._thread.submit(execution.read, source, self._loop.steps[index].dtype, box)
        return fetches


def _reads_a_part(loop: Loop) -> bool:
    """Whether it takes little of a file with chunks, as a step of a loop over batches does. A pass needs none again."""
    files = [index for index, step in enumerate(loop.steps) if isinstance(step.op, File) and step.op.stored.chunks]
    if not files:
        return False
    extents = extents_needed(loop.steps, loop.operands, loop.layout.shape)[0]
    return any(2 * math.prod(extents[index]) <= math.prod(loop.steps[index].shape) for index in files)


def _turns(course: Course, reads_of: Callable[[Box], Reads]) -> Iterator[Reads | None]:
    for number, subblock in course.subblocks():
        while number >= course.horizon:
            yield None
        yield reads_of(subblock)


class FileReader:
    """Reads the files of one loop, with a cache of chunks. With `reads_of` a subblock, it has a window too."""

    def __init__(self, course: Course, execution: Execution, reads_of: Callable[[Box], Reads] | None) -> None:
        loop = course.loop
        self._cache = ChunkCache(loop.chunk_cache, execution.store.chunks if _reads_a_part(loop) else None)
        self._threads_for = execution.limits.threads_to_read
        self._window: Window | None = None
        if reads_of is not None:
            threads_for = self._threads_for  # or the turns would hold this object in a cycle
            threads = max(threads_for(step.op.stored) for step in loop.steps if isinstance(step.op, File))
            turns = _turns(course, lambda own: [read for read in reads_of(own) if threads_for(read[0])])
            self._window = Window(loop.window_bytes, threads, self._cache, turns, execution.empty, execution.check)
            self._turns = enumerate(subblock for _, subblock in course.subblocks())

    def reach(self, subblock: Box) -> None:
        """Subblocks come in order, but some may be left out."""
        if self._window:
            self._window.reach(next((turn for turn, own in self._turns if own == subblock), None))

    def close(self) -> None:
        if self._window:
            self._window.close()

    def read(self, stored: StoredArray, box: Box, out: np.ndarray) -> int:
        if self._window and self._threads_for(stored):
            return self._window.read(stored, box, out)
        return stored.read(box, out, self._cache)

    def take(
        self, stored: StoredArray, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box, out: np.ndarray
    ) -> int:
        if self._window and self._threads_for(stored):
            return self._window.take(stored, axes, indices, rest, out)
        return stored.take(axes, indices, rest, out, self._cache)
