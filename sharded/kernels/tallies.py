"""The states of one box of a reduction while a loop goes over its blocks, on one device or on several."""

from __future__ import annotations

from collections.abc import Callable

from sharded.kernels.monoids import FAN_IN, Accumulator, Monoid, State, subtree_size
from sharded.sharding.box import Shape


class Tally(Accumulator):
    """An accumulator whose next state may be a table, which kernels add to where it lies."""

    _table: State | None = None
    _segment = 0

    def table(self, shape: Shape, segment: int) -> State:
        """One for each segment of the blocks, which come in order."""
        if self._table is None or segment != self._segment:
            self.close_table()
            self._table, self._segment = self._monoid.empty(shape), segment  # type: ignore[attr-defined]
        return self._table

    def close_table(self) -> None:
        if (table := self._table) is not None:
            self._table = None
            self.add(table)

    def result(self) -> State:
        self.close_table()
        return super().result()


class TakenTally(Tally):
    """Takes the states of another's tally from the one with this `number` on.

    It makes only the merges that the other would have made. Each subtree that it can take no further goes to
    `hand_over` with its count, and to `add` those in order leaves the other just as the states themselves would have.
    """

    def __init__(self, monoid: Monoid, number: int, hand_over: Callable[[State, int], None]) -> None:
        super().__init__(monoid)
        self._number, self._hand_over = number, hand_over

    def add(self, state: State, count: int = 1) -> None:
        super().add(state, count)
        self._number += count
        if len(self._levels) == 1 and not self._monoid.exact:
            size = self._levels[0][1]
            if (self._number - size) % (FAN_IN * subtree_size(size)):  # it has siblings before it
                self._hand_over(*self._levels.pop())

    def hand_over_rest(self) -> None:
        self.close_table()
        while self._levels:
            self._hand_over(*self._levels.pop(0))
