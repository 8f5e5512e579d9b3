"""Starts a run that nobody has asked for, before the pending graph grows too large."""

from __future__ import annotations

from sharded.graph.node import Node
from sharded.runtime import session
from sharded.runtime.settings import DRY_RUN

MOST_PENDING = 200
"""The longest chain of operations that is recorded before it is run."""


def pace(node: Node) -> None:
    """Called when a handle has been bound to a node that is not known."""
    if DRY_RUN.get():
        node.depth = 0
        return
    is_due = node.depth > MOST_PENDING or (node.backlog and _keeps_too_much(node))
    if is_due and not any(trace.abstract for trace in node.traces):
        session.runtime_of(node).compute([node])


def _keeps_too_much(node: Node) -> bool:
    """Whether running it now would free uploads and closures that no longer fit. A transform would keep them."""
    if node.backlog is None or (node.traces and any(trace.active for trace in node.traces)):
        return False
    freed = node.backlog.assess()
    return freed > 0 and not session.runtime_of(node).limits.fits(freed)
