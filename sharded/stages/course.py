"""The blocks of a device's shard by their numbers, and those of them that one pass of a loop is to do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator

from sharded.sharding.box import Box, clip, regular_cuts
from sharded.stages.loop import Loop, seam_cuts

Skips = Callable[[Box], bool]


class Course:
    """The blocks from `start` to `stop` of a device's shard, but for those that it `skips`.

    Whatever goes through a loop's blocks, or reads ahead for them, lists them here. `stop` may fall meanwhile.
    """

    def __init__(self, loop: Loop, device: int, numbers: range | None = None, skips: Skips | None = None) -> None:
        self.loop, self.skips = loop, skips
        self.shard = shard = loop.layout.boxes.get(device)
        self._cells = [range(span.start // n, -(-span.stop // n)) for span, n in zip(shard or (), loop.block)]
        self.count = math.prod(map(len, self._cells)) if shard is not None and all(shard) else 0
        """Of the whole shard."""
        self.start, self.stop = (0, self.count) if numbers is None else (numbers.start, numbers.stop)

    @property
    def horizon(self) -> int:
        """The first block that is not yet worth reading ahead for."""
        return self.stop

    def blocks(self) -> Iterator[tuple[int, Box]]:
        for number in itertools.count(self.start):
            if number >= self.stop:
                return
            block = self._block(number)
            if not (self.skips and self.skips(block)):
                yield number, block

    def subblocks(self) -> Iterator[tuple[int, Box]]:
        """Each with the number of its block."""
        return ((number, subblock) for number, block in self.blocks() for subblock in self.loop.subblocks(block))

    def _block(self, number: int) -> Box:
        spans = list(self.shard or ())
        for axis in reversed(self.loop.order):
            if len(cells := self._cells[axis]) > 1:
                number, at = divmod(number, len(cells))
                length = self.loop.block[axis]
                spans[axis] = clip(spans[axis], cells[at] * length, (cells[at] + 1) * length)
        return tuple(spans)

    def run_length(self, axes: Collection[int]) -> int:
        """How many blocks in a row differ only along these axes."""
        fastest = itertools.takewhile(lambda axis: axis in axes or len(self._cells[axis]) == 1, self.loop.order[::-1])
        return math.prod(len(self._cells[axis]) for axis in fastest)

    def blocks_before(self, block: Box, axes: Collection[int]) -> int:
        """How many earlier blocks of the shard differ from this one only along these axes."""
        count = 0
        for axis in filter(axes.__contains__, self.loop.order):
            count = count * len(cells := self._cells[axis]) + block[axis].start // self.loop.block[axis] - cells.start
        return count

    def subblocks_before(self, block: Box, axes: Collection[int]) -> int:
        """How many subblocks of those lie in line with any one of this block's."""
        assert self.shard is not None
        count, across = 0, 1
        for axis in filter(axes.__contains__, self.loop.order):
            before = range(self.shard[axis].start, block[axis].start)
            count = count and count * self._pieces(self.shard[axis], axis)
            count += across * self._pieces(before, axis)
            across *= self._pieces(block[axis], axis)
        return count

    def _pieces(self, span: range, axis: int) -> int:
        return len(seam_cuts(span, self.loop.seams, axis).union(regular_cuts(span, self.loop.block[axis]))) - 1
