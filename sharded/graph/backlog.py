"""The data that pending operations keep alive, uploads and closures, by which a loop is run before they pile up."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from sharded.graph.ancestors import oldest

_MOST_SOURCES = 64
"""Above this many, the node where they meet stands for them all."""
_FEWEST_JOINS = 4
"""An expression of a few uploads stays lazy, however large they are."""


class Backlog:
    """The nodes below a pending one that have data, with its bytes on a device. Nodes that add none share it."""

    __slots__ = ("joins", "result_bytes", "sources")

    def __init__(self, sources: dict[weakref.ref, int], joins: int = 0, result_bytes: int | None = None) -> None:
        self.sources = sources
        self.joins = joins
        """How often it has grown."""
        self.result_bytes = result_bytes
        """Of the node at which it last grew. None once it has been assessed."""

    @classmethod
    def of(cls, node: Any, nbytes: int) -> Backlog:
        return cls({weakref.ref(node): nbytes})

    @classmethod
    def meeting_at(cls, node: Any, backlogs: Iterable[Backlog]) -> Backlog:
        largest, *others = sorted(backlogs, key=lambda each: -len(each.sources))
        sources = dict(largest.sources)
        for other in others:
            sources |= other.sources
        if len(sources) == len(largest.sources):
            return largest
        if len(sources) > _MOST_SOURCES:
            sources = {weakref.ref(node): sum(nbytes for source, nbytes in sources.items() if source())}
        return cls(sources, 1 + max(each.joins for each in (largest, *others)), node.shard_bytes)

    def assess(self) -> int:
        """The bytes that a run would free, if that is well above what it would store. It answers only once."""
        result_bytes, self.result_bytes = self.result_bytes, None
        if result_bytes is None or self.joins < _FEWEST_JOINS:
            return 0
        living = ((node, nbytes) for source, nbytes in self.sources.items() if (node := source()))
        freed = sum(nbytes for node, nbytes in living if not node.is_known or oldest(node.handles or []) is None)
        return freed if freed > 2 * result_bytes else 0
