"""The rewrite that reduces `f(a[keep])` as `f(a)` under a mask, so that the selection is never built."""

from __future__ import annotations

from typing import Any

from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.selections import Unselection, can_be_masked
from sharded.planner.rules.gather_tables import is_made_whole


def under_mask(node: Any) -> list[Node] | None:
    """For those that recording has left: what a transform has followed or made, and sparse selections from files."""
    monoid, axes = node.op.monoid, node.op.axes
    if not can_be_masked(monoid, len(node.inputs), axes) or not (whole := Unselection.of(node.inputs[0])):
        return None
    if not whole.is_dense and (whole.is_costly or files_of(whole.source) - files_of(whole.keep)):
        return None
    return [whole.reduced(monoid, axes)]


def files_of(x: Node) -> set[Node]:
    return {node for node in topological([x], is_made_whole) if isinstance(node.op, p.File)}
