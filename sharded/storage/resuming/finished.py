"""The part of an array that a save has written."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from sharded.sharding.box import Box, Shape


@dataclass(frozen=True, eq=False)
class Finished:
    """A union of unstrided boxes, as the cells between all their edges. Other devices may ask about other boxes."""

    cuts: tuple[list[int], ...]
    cells: np.ndarray

    @classmethod
    def of(cls, shape: Shape, boxes: Collection[Box]) -> Finished:
        cuts = tuple(
            sorted({0, length, *(box[axis].start for box in boxes), *(box[axis].stop for box in boxes)})
            for axis, length in enumerate(shape)
        )
        finished = cls(cuts, np.zeros([len(own) - 1 for own in cuts], bool))
        for box in boxes:
            finished.cells[finished._touched(box)] = True
        return finished

    @property
    def is_whole(self) -> bool:
        return bool(self.cells.all())

    @property
    def size(self) -> int:
        """In elements."""
        return int(functools.reduce(lambda cells, own: cells @ np.diff(own), self.cuts[::-1], self.cells))

    def covers(self, box: Box) -> bool:
        return bool(self.cells[self._touched(box)].all())

    def _touched(self, box: Box) -> tuple[slice, ...]:
        return tuple(
            slice(bisect.bisect_right(own, span.start) - 1, bisect.bisect_left(own, span.stop))
            for span, own in zip(box, self.cuts)
        )
