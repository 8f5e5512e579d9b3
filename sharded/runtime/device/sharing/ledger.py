"""Who does which of a device's blocks of a shared stage, and what it tells the peers that look for work."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.libraries import resources
from sharded.kernels.monoids import subtree_size
from sharded.machine import cpu_type
from sharded.runtime.device.state import DeviceState
from sharded.runtime.protocol import Bid, Handover, Lead, Name, Portion, Position, Progress
from sharded.sharding.box import Box
from sharded.stages.course import Course, Skips
from sharded.stages.kinds import ComputeStage

_SHORTEST_LOOK_S = 1e-3


def arithmetic_of(stage: ComputeStage) -> Hashable:
    """What two devices must have in common for a block to give the same bits on both."""
    return cpu_type(), any(call.folds for call in stage.calls) and can_compile()


class Ledger(Course):
    """A device claims its blocks from the front, one by one, and gives portions away from the back."""

    def __init__(self, stage: ComputeStage, state: DeviceState, position: Position, skips: Skips | None) -> None:
        super().__init__(stage.loop, state.device, skips=skips)
        assert stage.sharing is not None
        self.position, self.devices = position, sorted(stage.loop.layout.boxes)
        self._stage, self._sharing, self._tuning = stage, stage.sharing, state.limits.tuning
        self._notify, self._wait = state._notify, state._wait
        self._cores, self._run = resources.cores(), max(1, self.run_length(stage.sharing.axes))
        self._lock, self._watcher = threading.Lock(), threading.Lock()
        self._opened = self._claimed_at = time.monotonic()
        self._next, self._claims = min(1, self.count), 0
        self._latest: dict[int, tuple[int, Portion | None]] = {}
        """Each taker's last bid and its answer. A bid may be delivered again, even after the next."""
        self._quick: dict[int, tuple[float, float]] = {}
        """The takers that will come back for more: when each is expected to, and its pace."""
        self._behind_from: int | None = None
        """How many blocks it had claimed when it was found to be behind."""
        self._closed = threading.Event()
        self.pace = 0.0
        """The mean seconds of the blocks that it has finished."""
        self.given: list[tuple[int, range]] = []
        """The takers and their blocks, last blocks first."""
        self.is_collected = False

        self.span = 0
        """How many devices in a row, from this one on, are known to have no block left to give."""
        self.is_searching = False
        self.lead: int | None = None
        """The device that it has last found to be behind."""
        self.handovers: dict[tuple[int, int], Sequence[Handover]] = {}
        """What the portions that it has finished gave, by their owner and their first block."""
        self._close_if_empty()

    # On the compute thread.

    def claim(self, number: int) -> bool:
        """Whether this block, the next in order, is still its own. `count` stands for the end of the whole shard."""
        if self._quick and self._had_better_wait():
            self._wait(self.position[0], lambda: self.span > 0)
        with self._lock:
            if self.given and number >= self.stop:
                return False
            self._note_time()
            self._next, self._claims = number + 1, self._claims + 1
        self._close_if_empty()
        return True

    def _had_better_wait(self) -> bool:
        """Whether its takers would finish all the blocks that are left before it had finished the next."""
        with self._lock:
            if self._cut_before(self._first_free, self._sharing.segment) != self._next:
                return False
            left, now = self.stop - self._next, time.monotonic()
            end = now + (now - self._opened) / max(1, self._claims) * min(self._sharing.segment, self._run, left)
            return sum(max(0, end - max(now, free)) // pace for free, pace in self._quick.values()) > left

    def finish(self) -> None:
        """It does no more of its own blocks."""
        with self._lock:
            self._note_time()
            self._next = self.stop
        self._close_if_empty()

    def _note_time(self) -> None:
        self._claimed_at = time.monotonic()
        self.pace = (self._claimed_at - self._opened) / self._claims if self._claims else 0

    @property
    def horizon(self) -> int:
        """Once blocks are taken, it expects to keep the same share of the rest as it has lately."""
        if self._behind_from is None or not self.given:
            return self.stop
        own = 1 + self._claims - self._behind_from
        share = own / (own + self.count - self.stop)
        return min(self.stop, self._next + 1 + math.ceil(share * (self.stop - self._next)))

    # Beside it.

    def is_behind(self) -> bool:
        """Whether an idle device would otherwise wait long. Once it is, it stays so."""
        if self._behind_from is None:
            elapsed, tuning = time.monotonic() - self._opened, self._tuning
            if self._seconds_per_block() * (self.stop - self._next) >= max(tuning.lag_s, tuning.lag_share * elapsed):
                self._behind_from = self._claims
        return self._behind_from is not None

    def _seconds_per_block(self) -> float:
        return max(self.pace, time.monotonic() - self._claimed_at)

    def watch(self) -> None:
        """A device that is stuck in a block falls behind without doing anything, so a thread looks now and then."""

        def look() -> None:
            while not self.is_behind() and not self._closed.wait(max(_SHORTEST_LOOK_S, self._tuning.lag_s / 4)):
                pass
            self._notify()

        if not self.span and self._watcher.acquire(blocking=False):
            threading.Thread(target=look, name="sharded-lag", daemon=True).start()

    def give(self, bid: Bid) -> Portion | None:
        """None if there is nothing left, and no blocks if this taker can have none."""
        is_alike = bid.arithmetic == arithmetic_of(self._stage)
        with self._lock:
            serial, portion = self._latest.get(bid.taker, (-1, None))
            if bid.serial > serial:
                portion = self._portion_for(bid, is_alike)
                self._latest[bid.taker] = bid.serial, portion
        self._close_if_empty()
        return portion

    def _portion_for(self, bid: Bid, is_alike: bool) -> Portion | None:
        if not self._has_any():
            return None
        if not is_alike or (start := self._start_for(bid)) is None:
            return Portion(range(0), self._cores)
        portion, self.stop = Portion(range(start, self.stop), self._cores), start
        self.given.append((bid.taker, portion.blocks))
        if bid.pace and not bid.is_slow:
            self._quick[bid.taker] = time.monotonic() + len(portion.blocks) * bid.pace, bid.pace
        return portion

    def _start_for(self, bid: Bid) -> int | None:
        """Portions shrink with what is left, so that all who take part finish at about the same time."""
        left, segment, batch = self.stop - self._first_free, self._sharing.segment, self._sharing.batch
        least = max(bid.least, batch if min(self._run, left // 4) >= batch else 1)
        size = max(left // (len(self.devices) + 1), min(least, -(-left // 2)))
        # Nobody can take a portion from its taker, which may be slower still. One block shows an unknown pace.
        in_time = int(self._seconds_per_block() * (left + 1) / (2 * bid.pace)) if bid.pace else 1
        if bid.is_slow and not in_time:  # any other must get some, since `claim` may be waiting for it
            return None
        size = max(1, min(size, in_time))
        # Whole subtrees of a reduction come back as one state each.
        unit = self._run if size >= self._run else segment * subtree_size(max(1, size // segment))
        starts = (self._cut_before(self.stop - size, unit), self._cut_before(self.stop - 1, segment))
        return next(start for start in starts if start >= self._first_free)

    def _cut_before(self, number: int, unit: int) -> int:
        return number - number % self._run % unit

    @property
    def _first_free(self) -> int:
        """What it has begun to fetch from its peers stays its own."""
        return self._next + self.loop.looks_ahead

    def _has_any(self) -> bool:
        return self._cut_before(self.stop - 1, self._sharing.segment) >= self._first_free

    def _close_if_empty(self) -> None:
        with self._lock:
            if self.span or self._has_any():
                return
            self.span = 1
        self._closed.set()
        self._notify()

    def answer(self, device: int, span: int, tried: Collection[int]) -> Lead | None:
        """For a peer that would like to hear of this many devices. None if that is to wait."""
        if not self.span:
            return Lead(0, device) if device not in tried and self.is_behind() else None
        if (lead := self.lead) is not None and lead not in tried:
            return Lead(0, lead)
        return Lead(self.span) if self.span >= span or not self.is_searching else None


class SharingState(DeviceState):
    """A device's answers to its peers about the shared stage at a position."""

    _ledger: Ledger | None = None

    @contextlib.contextmanager
    def sharing(self, ledger: Ledger) -> Iterator[None]:
        self._ledger = ledger
        try:
            self._notify()
            yield
        finally:
            if self._ledger is ledger:  # or this thread was given up
                self._ledger = None
            ledger.finish()

    def progress(self) -> Progress:
        progress, ledger = super().progress(), self._ledger
        return progress._replace(blocks=progress.blocks + ledger.count - ledger.stop) if ledger else progress

    def find_blocks(self, position: Position, span: int, tried: Collection[int]) -> Lead | None:
        while ledger := self._ledger_when(position, lambda ledger: True):
            if lead := ledger.answer(self.device, span, tried):
                return lead
            ledger.watch()
            self._ledger_when(position, lambda ledger: ledger.answer(self.device, span, tried))
        return None

    def take_blocks(self, position: Position, bid: Bid) -> Portion | None:
        self.check(position[0])
        ledger = self._ledger
        return ledger.give(bid) if ledger and ledger.position == position else None

    def handovers(self, position: Position, owner: int, start: int) -> Sequence[Handover]:
        ledger = self._ledger_when(position, lambda ledger: (owner, start) in ledger.handovers)
        return ledger.handovers[owner, start] if ledger else ()  # with any, it would have waited

    def wait_until_collected(self, position: Position) -> None:
        self._ledger_when(position, lambda ledger: ledger.is_collected)

    def block_boxes(self, run: int, name: Name) -> list[Box]:
        return list(self._shard(run, name).blocks)

    def _ledger_when(self, position: Position, ready: Callable[[Ledger], object]) -> Ledger | None:
        """Waits for the stage to be `ready`, or else to be over."""

        def found() -> Ledger | None:
            ledger = self._ledger
            return ledger if ledger and ledger.position == position and ready(ledger) else None

        while not (ledger := found()) and self._passed < position:
            self._wait(position[0], lambda: self._passed >= position or found() is not None)
        return ledger
