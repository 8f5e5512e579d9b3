"""Pretends that a graph's inputs are already on the devices, to plan for arrays that cannot exist here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph.node import Node, topological
from sharded.graph.results import Call, again
from sharded.planner.values import rules_of
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.sharding.placement import layout_of
from sharded.stages.limits import Limits


@dataclass(frozen=True, eq=False)
class _Assumed:
    """Stands where the runtime's claim on an array's blocks would."""

    layout: Layout
    block: Shape


def with_resident_inputs(roots: Sequence[Node], limits: Limits) -> list[Node]:
    """A copy of the graph in which the arrays that the user made out of nothing and placed are held."""
    order = topological(roots, attrgetter("is_known"))
    copies: dict[Node, Node] = {}
    from_nothing: set[Node] = set()
    for node in order:
        inputs = () if node.is_known else tuple(copies[x] for x in node.inputs)
        if isinstance(node, Call):
            copies[node] = again(node, inputs)[0].inputs[0]
        else:
            copies[node] = Node(node.op, inputs, node.shape, node.dtype, node.placement, node.value)
        copy = copies[node]
        copy.held, copy.site, copy.streamed = node.held, node.site, node.streamed
        if node.held is None and (
            node.is_known or (rules_of(node.op).fills(node.op) and from_nothing.issuperset(node.inputs))
        ):
            is_placed = node.placement.committed and node.handles is not None
            if node.nbytes > LITERAL_BYTES if node.is_known else is_placed:
                layout = layout_of(node.placement, node.shape)
                copy.held = _Assumed(layout, layout.standard_block(limits.elements(node.dtype.itemsize)))
            else:
                from_nothing.add(node)
    for node in order:
        copies[node].references = node.references
    return [copies[root] for root in roots]
