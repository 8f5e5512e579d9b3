"""What the planner hands to the devices: the stages of a run, and what is freed after each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.sharding.layout import Layout
from sharded.stages.loop import Read
from sharded.stages.stage import Stage


class Halo(NamedTuple):
    """All that peers read of an array: the indices within these `depths` of the cuts between its shards."""

    slot: int
    layout: Layout
    depths: Shape

    @property
    def share(self) -> float:
        """A bound, as a part of the largest shard."""
        return sum(2 * depth / length for depth, length in zip(self.depths, self.layout.largest_shard) if depth)

    def slabs(self, device: int) -> list[Box]:
        shard, slabs = self.layout.boxes[device], []
        for axis, (span, depth, length) in enumerate(zip(shard, self.depths, self.layout.shape)):
            for slab, is_cut in (span[:depth], span.start), (span[max(0, len(span) - depth) :], span.stop < length):
                slabs += [(*shard[:axis], slab, *shard[axis + 1 :])] if is_cut else []
        return list(dict.fromkeys(filter(all, slabs)))


class Release(NamedTuple):
    """Slots to free after a stage. If peers may still be reading them, first wait for those `readers`."""

    slots: tuple[int, ...] = ()
    readers: tuple[int, ...] = ()
    halos: tuple[Halo, ...] = ()
    """Arrays that are freed now but for these, which go with a later release."""

    @property
    def freed(self) -> tuple[int, ...]:
        """The slots that take little or no memory after it. Some may have done so before."""
        return (*self.slots, *(halo.slot for halo in self.halos))


@dataclass(frozen=True, eq=False)
class Schedule:
    """The stages of a run, in order. It is the same for every device, and for every run of one structure."""

    number: int
    """Names it to the devices that already have it."""
    stages: tuple[Stage, ...]
    releases: tuple[Release, ...]
    constants: tuple[np.ndarray, ...]
    """Arguments that the planner has added, which come after those of the run."""
    devices: tuple[int, ...]
    kept: dict[int, Read]
    """Where the run leaves the entries that it keeps."""
    leftovers: tuple[int, ...]
    """Slots that peers may read until the run ends, which the driver must then free."""
    carried_bytes: int = 0
    """The data in its functions and constants, which each device has for as long as it remembers the schedule."""
    least_spill: dict[int, int] = field(default_factory=dict)
    """The bytes that each device is sure to have on disk at one time, if any."""
    shares: dict[int, float] = field(default_factory=dict)
    """For the entries that it makes only a part of: that part's share of their cost."""
    lengths: tuple[tuple[int, int], ...] = ()
    """Those of all its stages."""
