"""Which arrays to checkpoint, and when. It only chooses: no result depends on it, so it may look at the clock."""

from __future__ import annotations

import itertools
import weakref

from sharded.runtime.driver.dispatcher import RIDES_ON_REPLY, Held
from sharded.runtime.recovery.lineage import Ledger, Retained, RunRecord

SHARE = 0.02
"""Of the time spent on work, the part that checkpoints may add."""
ROUND_SECONDS = 0.25
"""The least work between two rounds, and the shortest replay that is worth cutting."""
RECORD_LIMIT = 16 << 20
"""Lineages that take more of the driver's memory than this are cut whatever it costs."""
ORPHANED_LIMIT = 64 << 20
"""Once the driver keeps this much of dead uploads and closures, an eighth as much may be written to be rid of them."""

_CALL_SECONDS = 2e-3
_ARRAY_SECONDS = 5e-4
_BYTES_PER_SECOND = 200e6
_SCAN_SECONDS = 2e-6


def estimate(held: Held) -> float:
    """The seconds that one more array adds to a round. What a round really took is charged afterwards."""
    return _ARRAY_SECONDS + held.layout.shard_size * held.lineage.dtype.itemsize / _BYTES_PER_SECOND


class CheckpointPolicy:
    """Decides when a checkpoint is worth its cost: work earns credit, and rounds of checkpoints spend it."""

    def __init__(self, ledger: Ledger, moves_uploads: bool) -> None:
        self._ledger, self.moves_uploads = ledger, moves_uploads
        self._uncut: list[weakref.ref[Held]] = []
        self._credit, self._until_round = 0.0, ROUND_SECONDS
        self._record_limit, self._copied_limit = RECORD_LIMIT, ORPHANED_LIMIT

    def add_work(self, seconds: float, made: list[weakref.ref[Held]]) -> None:
        self._credit += SHARE * seconds
        self._until_round -= seconds
        self._uncut += made

    def is_due(self) -> bool:
        ledger = self._ledger
        is_full = ledger.record_bytes > self._record_limit or ledger.copied_bytes > self._copied_limit
        return self._until_round <= 0 or is_full

    def uncut(self) -> list[Held]:
        """The live arrays that a checkpoint would do something for."""
        return [held for reference in self._uncut if (held := reference()) and self._can_cut(held)]

    def choose(self) -> list[Held]:
        """Begins a round, which `charge` ends."""
        uncut = self.uncut()
        self._uncut = [held.lineage.held for held in uncut]
        self._until_round = max(ROUND_SECONDS, len(uncut) * _SCAN_SECONDS / SHARE)
        whole = [held for held in uncut if not held.missing]
        if self._ledger.record_bytes > self._record_limit:
            deepest = max((held.lineage.depth for held in whole), default=0)
            return [held for held in whole if held.lineage.depth > deepest // 16]
        orphaned = self._ledger.orphaned_bytes()
        freeing = self._cheapest(whole, orphaned / 8 / _BYTES_PER_SECOND) if orphaned > ORPHANED_LIMIT else []
        return freeing or self._affordable(whole)

    def charge(self, seconds: float) -> None:
        self._credit -= seconds
        if self._ledger.record_bytes > self._record_limit:  # what is left is in use, or cannot be cut
            self._record_limit = 2 * self._ledger.record_bytes
        self._copied_limit = self._ledger.copied_bytes * 9 // 8 + ORPHANED_LIMIT

    def _can_cut(self, held: Held) -> bool:
        source = held.lineage.source
        if isinstance(source, Retained):
            return self.moves_uploads and source.nbytes > RIDES_ON_REPLY
        return isinstance(source, RunRecord | str)

    def _cheapest(self, arrays: list[Held], seconds: float) -> list[Held]:
        """The computed arrays that can be written in this time, smallest first."""
        computed = sorted((held for held in arrays if isinstance(held.lineage.source, RunRecord)), key=estimate)
        return [
            held for held, total in zip(computed, itertools.accumulate(map(estimate, computed))) if total <= seconds
        ]

    def _affordable(self, arrays: list[Held]) -> list[Held]:
        """Those that the credit pays for, largest first. None until it pays for that one, which would else starve."""
        worthwhile = [
            held
            for held in arrays
            if held.lineage.seconds >= max(ROUND_SECONDS, estimate(held) / SHARE)
            or isinstance(held.lineage.source, str)
        ]
        worthwhile.sort(key=lambda held: (estimate(held), held.lineage.depth), reverse=True)
        if not worthwhile or _CALL_SECONDS + estimate(worthwhile[0]) > self._credit:
            return []
        uploads = [held for held in arrays if isinstance(held.lineage.source, Retained)]
        chosen, left = [], self._credit + estimate(worthwhile[0])
        for held in dict.fromkeys(worthwhile + uploads):
            if estimate(held) <= left:
                chosen.append(held)
                left -= estimate(held)
        return chosen
