"""What the transforms may ask of the runtime: to keep a call in one run, and to replay one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sharded.graph.handles import newer_handles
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
def tracing(tracer: str) -> Iterator[None]:
    """In this block no operation runs unless its value is asked for, and only its own arrays can be written to."""
    is_newer = newer_handles()

    def check_write(x: Any) -> None:
        if not is_newer(x):
            raise TypeError(
                f"a function that {tracer} traces cannot write to the array made at {x.created_at}, which "
                "it closes over: pass that in, and return its new value"
            )

    tokens = DRY_RUN.set(DRY_RUN.get() or "tracing"), TRACING.set(check_write)
    try:
        yield
    finally:
        DRY_RUN.reset(tokens[0])
        TRACING.reset(tokens[1])


def replayed(graph: Subgraph, closed: Sequence[Node]) -> Replayed:
    from sharded.runtime.replayed import Replayed  # it imports the planner

    return Replayed(session.current(), graph, closed)
