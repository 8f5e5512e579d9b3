"""What a plan has to fit in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sharded.sharding.box import Shape, fit_block
from sharded.stages import tuning
from sharded.stages.cost import Work
from sharded.stages.tuning import Tuning
from sharded.storage import StoredArray

BLOCK_BYTES = 8 << 20
"""The largest block, unless the user says otherwise."""
BORROWED_FROM = 128 << 10
"""The bytes from which a device copies a box from the memory of another on its host."""


@dataclass(frozen=True)
class Limits:
    """The devices that a plan is for: the memory of each, its largest block, and the machine that it is on."""

    memory: int
    block_bytes: int
    hosts: tuple[str, ...] = field(hash=False)
    """The host of each device."""
    compile_above: int = 1 << 21
    """The operations per device above which a fused loop is worth compiling."""
    tuning: Tuning = field(default_factory=lambda: tuning.TUNING)
    runs: int = 1
    """How many times the plan is expected to run."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_bytes", max(1, min(self.block_bytes, self.memory // 16)))

    @property
    def scratch(self) -> int:
        """The most that one stage may use."""
        return self.memory * 3 // 4

    @cached_property
    def spans_hosts(self) -> bool:
        return len(set(self.hosts)) > 1

    @cached_property
    def host_numbers(self) -> np.ndarray:
        """For each device, a number for its host."""
        return np.unique(self.hosts, return_inverse=True)[1]

    @cached_property
    def ranks(self) -> list[int]:
        """For each device, how many come before it on its host."""
        counters = {host: itertools.count() for host in self.hosts}
        return [next(counters[host]) for host in self.hosts]

    @cached_property
    def turns(self) -> np.ndarray:
        """For each device, a number that differs among those of a host, and among the first of all hosts."""
        return self.host_numbers + self.ranks

    @cached_property
    def devices_per_host(self) -> int:
        """Those whose cores a device has for a kernel that they all wait for."""
        return self.hosts.count(self.hosts[0])

    @property
    def transfer_bytes(self) -> int:
        """The most that one message carries."""
        return max(self.block_bytes, min(self.memory // 32, self.tuning.message_bytes))

    def small_piece_bytes(self, is_near: bool) -> int:
        """Pieces below this size are asked for several at a time. On a host, larger ones are copied from the owner."""
        return min(BORROWED_FROM if is_near else self.memory, self.transfer_bytes // self.tuning.fetches)

    @property
    def fiber_bytes(self) -> int:
        """The most that a block may have to take whole for the sake of fusion."""
        return min(self.block_bytes, self.scratch // 32)

    def threads_to_read(self, stored: StoredArray) -> int:
        """How many fetch the pieces of a file ahead of a loop."""
        first = stored.members[0]
        return self.tuning.requests if first.is_remote else self.tuning.file_threads * first.reads_in_parallel

    def cost(self, work: Work) -> float:
        """In nanoseconds."""
        return work.cost(self.tuning.prices)

    def sender(self, owners: Sequence[int], receiver: int) -> int:
        """The owner of a shard that a device reads from: itself, else one on its host. Readers spread over them."""
        if len(owners) == 1:
            return owners[0]
        if receiver in owners:
            return receiver
        host = self.hosts[receiver]
        near = [owner for owner in owners if self.hosts[owner] == host] if self.spans_hosts else owners
        return near[receiver % len(near)] if near else owners[self.turns[receiver] % len(owners)]

    def room(self, scratch: int) -> int:
        """What stored blocks may take during a stage. An eighth stays free for serving peers and for slack."""
        return self.memory * 7 // 8 - scratch

    def elements(self, itemsize: int) -> int:
        """The elements in a block. Narrow types share the grid of 8-byte ones, so that their blocks line up."""
        return max(1, self.block_bytes // max(8, itemsize))

    def fits(self, nbytes: int) -> bool:
        """Whether this much can be expected to stay in a device's memory beside other data."""
        return nbytes <= self.memory // 4

    def share_spilled(self, nbytes: float) -> float:
        """How much of a shard of this size can be expected to be on disk."""
        return max(0, 1 - self.memory // 4 / max(1, nbytes))

    def storing(self, nbytes: float) -> Work:
        """The work of storing a shard and reading it back once, apart from that for each block."""
        return Work(memory_bytes=2 * nbytes, spilled_bytes=2 * nbytes * self.share_spilled(nbytes))

    def disk_grain(self, shape: Shape, dtype: np.dtype, order: tuple[int, ...] | None = None) -> Shape:
        """The smallest box that is worth a read or write of its own, in data stored without chunks."""
        nbytes = min(self.tuning.disk_read_bytes, self.block_bytes // 256)
        return fit_block(shape, nbytes // max(1, dtype.itemsize), order=order)
