"""Computes a small node on the driver, at the call, if the driver has all that it needs."""

from __future__ import annotations

import contextvars
import math
from typing import Any

import numpy as np

from sharded.driver_memory import trimmed
from sharded.graph import primitives as p
from sharded.graph.direct import function_of, is_direct
from sharded.graph.node import Node
from sharded.graph.results import Call
from sharded.runtime import session
from sharded.runtime.settings import DRY_RUN

QUIET = contextvars.Context()
"""A copy of it runs NumPy without floating-point warnings, as devices do, at a tenth of the cost of `errstate`."""
QUIET.run(np.seterr, all="ignore")


def before_blas() -> None:
    """Waits for local devices, which set BLAS's threads for the whole process, since that changes the last bits."""
    runtime = session.running()
    if runtime and runtime.dispatcher.unawaited is not None and runtime.settings.backend == "local":
        runtime.dispatcher.settle()


def is_small(node: Node) -> bool:
    """Whether it may stay with the driver."""
    placement, nbytes = node.placement, math.prod(node.shape) * node.dtype.itemsize
    if nbytes > (driver := placement.fleet.driver).small_bytes or placement.committed or node.chunks:
        return False
    if nbytes > driver.room:
        driver.recount()
    return nbytes <= driver.room


def is_fill(node: Node) -> bool:
    """Whether it only counts or repeats elements, which the devices do for nothing."""
    op, inputs = node.op, node.inputs
    return type(op) is p.Iota or (type(op) is p.View and bool(inputs) and inputs[0].size < node.size)


def evaluate(root: Node) -> bool:
    """Gives a pending node its value, if it and all on the way are small. An error is left for the devices to meet."""
    arrivals = root.placement.fleet.driver.arrivals
    if root.refused == arrivals or not is_small(root) or DRY_RUN.get():
        return False
    order, seen, stack = [], set(), [root]
    while stack:
        if (node := stack[-1]) in seen:
            order.append(stack.pop())
            continue
        seen.add(node)
        if node.refused == arrivals or not _may_run(node):
            for each in seen.intersection(stack):  # so that a growing chain is not searched again and again
                each.refused = arrivals
            return False
        stack += [x for x in node.inputs if x.value is None]
    order.reverse()
    del seen
    try:
        QUIET.copy().run(_evaluate_all, order)
    except Exception:
        root.refused = arrivals
    return root.value is not None


def _may_run(node: Node) -> bool:
    if node.held is not None or (node.traces and any(trace.abstract for trace in node.traces)):
        return False
    return (is_direct(node.op) or type(node.op) is p.Composite) and is_small(node)


def _evaluate_all(order: list[Node]) -> None:
    """From its end, so that each value goes after its last use."""
    several: dict[Node, Any] = {}
    while order:
        if (node := order.pop()).value is not None or node in several:
            continue
        if not is_small(node):
            raise MemoryError("the driver's budget is used up")
        if type(node) is Call:
            several[node] = _computed(node, several)
            order += node.live_results()
        else:
            value = trimmed(_computed(node, several))
            node.placement.fleet.driver.count(value)
            node.value = value
            if node.op is not p.WEAK:
                node.resolve(node.held, p.UNASKED)


def _computed(node: Node, several: dict[Node, Any]) -> Any:
    op, inputs = node.op, node.inputs
    if isinstance(op, p.Composite):
        results = op.operation.lower(session.runtime_of(node).limits, *inputs)
        if not all(x.value is not None or evaluate(x) for x in results):
            raise NotImplementedError("its form needs the devices")
        return [x.value for x in results] if type(node) is Call else results[0].value
    function, operands = function_of(op, node, inputs), [several.get(x, x.value) for x in inputs]
    if type(op) is p.Blockwise:
        before_blas()
    return function(*operands)
