"""What the transforms may ask of the runtime: to keep a call in one run, and to replay one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sharded.graph.node import Node
from sharded.graph.subgraph import Subgraph
from sharded.runtime import session
from sharded.runtime.pacing import is_in_one_piece, one_piece
from sharded.runtime.settings import DRY_RUN, TRACING

if TYPE_CHECKING:
    from sharded.runtime.replayed import Replayed

__all__ = ["is_in_one_piece", "is_only_recording", "one_piece", "replayed", "tracing"]

is_only_recording = DRY_RUN.get


@contextlib.contextmanager
def tracing(check_write: Callable[[Any], None]) -> Iterator[None]:
    """In this block no operation runs unless its value is asked for, and each array is checked before a write to it."""
    tokens = DRY_RUN.set(DRY_RUN.get() or "tracing"), TRACING.set(check_write)
    try:
        yield
    finally:
        DRY_RUN.reset(tokens[0])
        TRACING.reset(tokens[1])


def replayed(graph: Subgraph, closed: Sequence[Node]) -> Replayed:
    from sharded.runtime.replayed import Replayed  # it imports the planner

    return Replayed(session.current(), graph, closed)
