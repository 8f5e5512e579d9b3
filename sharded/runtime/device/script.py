"""Scripts, the flat lists of calls that a device prepares for its blocks, and the memos that keep them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from sharded.kernels.fused.interpreter import picker

Register = int
"""The number of a value in a script: first those that a run gives it, then the result of each call."""

EXECUTION, SOURCES, NOTHING = range(3)
"""The first three that are given: the `Execution`, the `Sources` of the loop, and None."""
CALL_BYTES = 768
"""About what a call takes, with its boxes and indices."""
MOST_BYTES = 64 << 20
_picker = functools.lru_cache(maxsize=4096)(picker)  # scripts share them, and so take less of the caches


class Script:
    """Calls whose box arithmetic is done. They name arrays by their slots and hold no data, so any run can use them."""

    __slots__ = ("_calls", "_given", "_origins", "_results", "block", "nbytes", "origin")

    def __init__(self, given: int = NOTHING + 1) -> None:
        self._given = given
        self._calls: list[Any] = []
        self._origins: list[int | None] = []
        self._results: Sequence[Register] = ()
        self.origin: int | None = None
        """The entry that the calls now being added come from, if that is not the stage's."""
        self.nbytes = self.block = 0
        """`block` numbers the block of a fused loop that it is for."""

    def add(self, function: Callable[..., Any], *arguments: Register) -> Register:
        self._calls.append((function, arguments))
        self._origins.append(self.origin)
        self.nbytes += CALL_BYTES
        return self._given + len(self._calls) - 1

    def finish(self, results: Sequence[Register] = ()) -> Script:
        """Works out after which call each value dies."""
        calls, needed = self._calls, {*range(self._given), *results}
        for number in reversed(range(len(calls))):
            function, arguments = calls[number]
            calls[number] = function, _picker(arguments), [each for each in arguments if each not in needed]
            needed.update(arguments)
        self._results = results
        return self

    def run(self, *given: Any) -> list[Any]:
        values = list(given)
        try:
            for function, pick, dead in self._calls:
                values.append(function(*pick(values)))
                for register in dead:
                    values[register] = None
        except Exception:
            if given[EXECUTION].origin is None:
                given[EXECUTION].origin = self._origins[len(values) - self._given]
            raise
        return [values[register] for register in self._results]


class Memo:
    """What a device has prepared for one schedule. Without `memos` to give it room, it keeps nothing."""

    def __init__(self, memos: Memos | None = None) -> None:
        self._memos = memos
        self._owners: list[object] = []
        self.kept: dict[Hashable, Any] = {}
        self.nbytes = 0

    def could_hold(self, nbytes: int) -> bool:
        """Whether so many bytes in all are within the limit."""
        return self._memos is not None and nbytes <= self._memos.limit

    def keep(self, key: Hashable, owner: object, prepared: object, nbytes: int) -> None:
        """The key has the `id` of the owner, a stage or a loop, since to hash one takes longer than to run it."""
        if self._memos is not None and self._memos.make_room(self, nbytes):
            self._owners.append(owner)
            self.kept[key] = prepared
            self.nbytes += nbytes
            self._memos.nbytes += nbytes

    def keeping(self, stage: object, scripts: Iterable[Script]) -> Iterator[Script]:
        """Passes on the scripts of a stage, and keeps them if there is room for all."""
        kept: list[Script] | None = []
        nbytes = CALL_BYTES
        for script in scripts:
            nbytes += script.nbytes
            if kept is not None and self.could_hold(self.nbytes + nbytes):
                kept.append(script)
            else:
                kept = None
            yield script
        if kept is not None:
            self.keep(id(stage), stage, kept, nbytes)

    def clear(self) -> None:
        if self._memos is not None:
            self._memos.nbytes -= self.nbytes
        self.kept, self._owners, self.nbytes = {}, [], 0


class Memos:
    """A device's memos, by the number of their schedule. Together they take a part of the slack in its memory limit."""

    def __init__(self, memory: int) -> None:
        self.limit, self.nbytes = min(memory // 64, MOST_BYTES), 0
        self._memos: OrderedDict[int, Memo] = OrderedDict()

    def of(self, number: int) -> Memo:
        if number not in self._memos:
            self._memos[number] = Memo(self)
        self._memos.move_to_end(number)
        return self._memos[number]

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in self._memos.keys() - numbers:
            self._memos.pop(number).clear()

    def make_room(self, memo: Memo, nbytes: int) -> bool:
        """At the cost of the others that were used longest ago."""
        if memo.nbytes + nbytes > self.limit:
            return False
        for other in self._memos.values():
            if self.nbytes + nbytes <= self.limit:
                break
            if other is not memo:
                other.clear()
        return True
