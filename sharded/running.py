"""What the public functions may ask of the runtime: its limits, to compute, fetch or upload, to trace and to replay."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import build
from sharded.graph.handles import newer_handles
from sharded.graph.host_data import unsent
from sharded.graph.node import Node
from sharded.graph.primitives import KNOWN, UNASKED
from sharded.graph.sharding_rules import StaleArrayError
from sharded.graph.subgraph import Subgraph
from sharded.runtime import session
from sharded.runtime.eager import QUIET as QUIET
from sharded.runtime.eager import before_blas as before_blas
from sharded.runtime.eager import evaluate as evaluate
from sharded.runtime.eager import is_small as is_small
from sharded.runtime.pacing import is_in_one_piece as is_in_one_piece
from sharded.runtime.pacing import one_piece as one_piece
from sharded.runtime.settings import DRY_RUN as DRY_RUN
from sharded.runtime.settings import TRACING
from sharded.sharding.box import Box
from sharded.sharding.mesh import Fleet
from sharded.sharding.placement import Placement
from sharded.stages.limits import Limits

if TYPE_CHECKING:
    from sharded.runtime.memory.spill import SpillFolder
    from sharded.runtime.replayed import Replayed


def current_fleet() -> Fleet:
    return session.current().fleet


def current_limits() -> Limits:
    return session.current().limits


def driver_folder() -> SpillFolder:
    return session.current().folder


def gather_limit(node: Node) -> int:
    return session.runtime_of(node).settings.gather_limit


def is_stale(placement: Placement) -> bool:
    """Whether its runtime has been shut down."""
    return not session.is_current(placement.fleet)


def _without_runs(nodes: list[Node]) -> None:
    for node in nodes:
        if node.value is None and node.held is None:
            evaluate(node)
        if node.op is UNASKED:
            node.op = KNOWN


def no_runs(node: Node) -> contextlib.AbstractContextManager[Any]:
    """Keeps other threads from starting a run, while pending nodes change how they are made."""
    return session.runtime_of(node).dispatcher.lock


def compute_nodes(nodes: list[Node]) -> None:
    if nodes:
        _without_runs(nodes)
        session.runtime_of(nodes[0]).compute(nodes)


def fetch_nodes(nodes: list[Node]) -> list[np.ndarray]:
    for node in nodes:
        for trace in node.traces:
            trace.note_fetch(node)
    _without_runs(nodes)
    return session.runtime_of(nodes[0]).fetch(nodes) if nodes else []


def fetch_box(node: Node, box: Box) -> np.ndarray:
    return session.runtime_of(node).fetch_box(node, box)


def put(value: np.ndarray, placement: Placement) -> Node:
    """A node with a copy of a host array."""
    (driver := placement.fleet.driver).recount()
    stays = value.nbytes <= max(driver.room, 0 if placement.is_split else LITERAL_BYTES) and not placement.committed
    if stays or not value.size:
        driver.count(value := value.copy())
        return build.literal(value, placement)
    if is_stale(placement):
        raise StaleArrayError
    if DRY_RUN.get() is True:
        return unsent(value, placement)
    return session.current().upload(value, placement)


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
