"""Pretends that a graph's inputs are already on the devices, to plan for arrays that cannot exist here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph.node import DONATED, Node, topological
from sharded.graph.primitives import Result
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
    """A copy of the graph in which the driver's arrays, and those made out of nothing and placed, are held."""
    from_nothing: set[Node] = set()

    def is_resident(node: Node) -> bool:
        if node.held is None and (
            node.is_known or (rules_of(node.op).fills(node.op) and from_nothing.issuperset(node.inputs))
        ):
            if _is_unsent(node) if node.is_known else node.placement.committed and node.handles is not None:
                return True
            from_nothing.add(node)
        return False

    copies = _copies(topological(roots, attrgetter("is_known")), is_resident, limits)
    DONATED.update([copy for node, copy in copies.items() if node in DONATED])
    return [copies[root] for root in roots]


def as_if_sent(roots: Sequence[Node], limits: Limits) -> list[Node]:
    """The roots of the graph as a run would find it once it had sent the driver's arrays, and then others to keep."""
    order = topological(roots, attrgetter("is_known"))
    if not any(map(_is_unsent, order)):
        return list(roots)
    calls = [node for node in order if isinstance(node, Call)]
    order = list(dict.fromkeys([*order, *(x for call in calls for x in call.live_results())]))
    copies = _copies(order, _is_unsent, limits)
    for node, copy in copies.items():
        copy.handles = node.handles
    return [*(copies[root] for root in roots), *copies.values()]


def _is_unsent(node: Node) -> bool:
    return node.held is None and node.value is not None and bool(node.shape) and node.nbytes > LITERAL_BYTES


def _copies(order: Sequence[Node], is_held: Callable[[Node], bool], limits: Limits) -> dict[Node, Node]:
    copies: dict[Node, Node] = {}
    results: dict[Node, list[Node]] = {}
    for node in order:
        inputs = () if node.is_known else tuple(copies[x] for x in node.inputs)
        if isinstance(node, Call):
            results[node] = again(node, inputs)
            copy = results[node][0].inputs[0]
        elif inputs and isinstance(node.op, Result):
            copy = results[node.inputs[0]][node.op.index]
        else:
            copy = Node(node.op, inputs, node.shape, node.dtype, node.placement, node.value)
        copies[node] = copy
        copy.held, copy.site, copy.streamed = node.held, node.site, node.streamed
        if is_held(node):
            layout = layout_of(node.placement, node.shape)
            copy.held = _Assumed(layout, layout.standard_block(limits.elements(node.dtype.itemsize)))
    results.clear()
    for node, copy in copies.items():
        copy.references = node.references
    return copies
