"""Pretends that a graph's inputs are already on the devices, to plan for arrays that cannot exist here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.planner.fusion.analysis import OWN_STAGE
from sharded.planner.lowering.collectives import standard_block
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.sharding.placement import layout_of
from sharded.stages.ir import Limits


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
        copies[node] = copy = Node(node.op, inputs, node.shape, node.dtype, node.placement, node.value)
        copy.held, copy.site, copy.streamed = node.held, node.site, node.streamed
        if node.held is None and (node.is_known or (_generates(node.op) and from_nothing.issuperset(node.inputs))):
            if node.placement.committed and node.handles is not None and not node.is_known:
                layout = layout_of(node.placement, node.shape)
                copy.held = _Assumed(layout, standard_block(layout, limits.elements(node.dtype.itemsize)))
            else:
                from_nothing.add(node)
    for node in order:
        copies[node].references = node.references
    return [copies[root] for root in roots]


def _generates(op: p.Primitive) -> bool:
    """Whether it can be a step in filling a new array, rather than work that the user wants estimated."""
    contracts = isinstance(op, p.Blockwise) and bool(op.reduced)
    return not contracts and not isinstance(op, (p.File, p.Placeholder, p.Reduce, *OWN_STAGE))
