"""A traced function that runs at a cost which depends only on the number of its arguments and results."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import build, direct
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.results import ResultType
from sharded.graph.sites import user_site
from sharded.graph.subgraph import Subgraph
from sharded.planner.snapshot import Snapshot
from sharded.runtime.driver.dispatcher import RIDES_ON_REPLY
from sharded.runtime.eager import QUIET, before_blas, evaluate
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.stages.loop import Argument
from sharded.stages.schedule import Schedule

if TYPE_CHECKING:
    from sharded.runtime.scheduler import Runtime

MOST_PLANS = 8
"""Of one function, whose arguments may be cut into blocks in several ways."""
_UNREAD = np.empty(0)
"""Stands for the value of a node."""


class _Blocks:
    """What a plan needs of a held input."""

    def __init__(self, number: int, layout: Layout, block: Shape) -> None:
        self.number, self.layout, self.block = number, layout, block


class _Template(Snapshot):
    """A snapshot whose first arguments are these nodes, which merge with no others, whatever values they will have."""

    def __init__(self, roots: Sequence[Node], varying: Sequence[Node]) -> None:
        self._varying = {node: Argument(number) for number, node in enumerate(varying)}
        super().__init__(roots, first_argument=len(varying), sends=False)

    def _source(self, node: Node) -> p.Primitive:
        return self._varying.get(node) or super()._source(node)


class _Plan(NamedTuple):
    """A schedule, and which inputs and results a run binds to it."""

    schedule: Schedule
    snapshot: Snapshot
    held: list[int]
    arguments: list[int]
    entries: list[int]
    """For each of the computed results."""


class Replayed:
    """A subgraph on one runtime. Its parameters are nodes, then scalars, then the nodes that it has closed over."""

    def __init__(self, runtime: Runtime, graph: Subgraph, closed: Sequence[Node]) -> None:
        self._runtime, self._graph = runtime, graph
        self._count = count = len(graph.parameters) - len(closed)
        self._constants = {number: x for number, x in enumerate(closed, count) if _is_constant(x)}
        self._closed = {number: x for number, x in enumerate(closed, count) if number not in self._constants}
        self._computed = [number for number in dict.fromkeys(graph.outputs) if number >= len(graph.parameters)]
        self._types = [graph.types[number] for number in self._computed]
        self._plans: dict[tuple, _Plan] = {}
        self._results_fit = all(runtime.limits.fits(_shard_bytes(own)) for own in self._types)
        self._largest = max(map(_nbytes, graph.types), default=0)
        self._flattened = self._flatten()
        homes = (
            min(RIDES_ON_REPLY, runtime.fleet.driver.room) if self._flattened else 0
        )  # so that the next call needs no run
        self._comes_home = [not own.shape or 0 < _nbytes(own) <= homes for own in self._types]

    def __call__(self, nodes: Sequence[Node], scalars: Sequence[np.ndarray], lazily: bool) -> list[Node]:
        """The results, computed unless they are wanted `lazily` or they or a lazy input would not stay in memory."""
        inputs: dict[int, Node] = dict(enumerate(nodes)) | self._closed
        values = dict(enumerate(scalars, len(nodes)))
        if (made := self._evaluate(inputs, values)) is None:
            pending = [x for x in inputs.values() if not x.is_known]
            if lazily or not self._results_fit or not all(self._runtime.limits.fits(x.shard_bytes) for x in pending):
                return self._graph.values(self._nodes(values) | inputs | self._constants, self._graph.outputs)
            made = self._run(inputs, values, pending) if self._computed else []
        found = inputs | self._constants | dict(zip(self._computed, made))
        return [found.get(number) or self._nodes(values)[number] for number in self._graph.outputs]

    def _nodes(self, values: dict[int, np.ndarray]) -> dict[int, Node]:
        types = self._graph.parameters
        return {number: build.literal(value, types[number].placement) for number, value in values.items()}

    def _flatten(self) -> tuple[direct.Flattened, list[np.ndarray]] | None:
        """The function of NumPy arrays and its constants, if every value of it could be with the driver."""
        graph = self._graph
        if self._largest > self._runtime.fleet.driver.small_bytes or any(x.placement.committed for x in graph.types):
            return None
        parameters = [Node(p.KNOWN, (), *own) for own in graph.parameters]
        given = dict(enumerate(parameters)) | self._constants
        taken = [x for number, x in enumerate(parameters) if number not in self._constants]
        found = direct.flatten(taken, graph.values(given, self._computed), self._runtime.limits)
        if found is None or any(x.value is None for x in found[1]):
            return None
        return found[0], [x.value for x in found[1]]  # type: ignore[misc]

    def _evaluate(self, inputs: dict[int, Node], values: dict[int, np.ndarray]) -> list[Node] | None:
        """On the driver, if that has the inputs and the room. An error is left for the devices, which name its line."""
        driver = self._runtime.fleet.driver
        if self._flattened is None or self._largest > driver.room:
            return None
        if not all(x.value is not None or evaluate(x) for x in inputs.values()):
            return None
        function, constants = self._flattened
        given: list[Any] = [
            inputs[number].value if number in inputs else values[number] for number in range(self._count)
        ]
        given += [x.value for x in self._closed.values()] + constants
        before_blas()
        try:
            results = QUIET.copy().run(function, *given)
        except Exception:
            return None
        for value in results:
            driver.count(value)
        return [build.literal(value, own.placement) for value, own in zip(results, self._types)]

    def _run(self, inputs: dict[int, Node], values: dict[int, np.ndarray], pending: list[Node]) -> list[Node]:
        runtime, began = self._runtime, time.time_ns()
        with runtime.dispatcher.lock:
            runtime.compute(pending)
            for x in inputs.values():
                if x.held is None and x.nbytes > LITERAL_BYTES:
                    runtime.send(x)
            key = tuple([(held.layout, held.block) if (held := x.held) else None for x in inputs.values()])
            if (plan := self._plans.get(key)) is None:
                if len(self._plans) >= MOST_PLANS:
                    del self._plans[next(iter(self._plans))]
                plan = self._plans[key] = self._plan(inputs)
            bound = copy.copy(plan.snapshot)
            bound.held = [inputs[number].held for number in plan.held]
            given = [inputs[number].value if number in inputs else values[number] for number in plan.arguments]
            bound.arguments = given + bound.arguments  # type: ignore[assignment]
            homes = zip(plan.entries, self._types, self._comes_home)
            fetched = {entry: np.empty(own.shape, own.dtype) for entry, own, comes_home in homes if comes_home}
            held = runtime.execute(plan.schedule, bound, (), fetched, began).held
        for value in fetched.values():
            runtime.fleet.driver.count(value)
        made, site = [], user_site()
        for entry, own in zip(plan.entries, self._types):
            made.append(node := Node(p.KNOWN, (), *own, _UNREAD))  # with no value it would look for the site itself
            node.held, node.value, node.site = held[entry], fetched.get(entry), site
        return made

    def _plan(self, inputs: dict[int, Node]) -> _Plan:
        """On nodes of its own, which keep no array alive."""
        given = dict(self._constants)
        for number, own in enumerate(self._graph.parameters):
            if number not in given:
                held = inputs[number].held if number in inputs else None
                given[number] = node = Node(p.KNOWN, (), *own, None if held else _UNREAD)
                node.held = held and _Blocks(number, held.layout, held.block)
        roots = self._graph.values(given, self._computed)
        used = set(topological(roots, lambda x: x.is_known))
        arguments = [number for number, x in given.items() if x.value is _UNREAD and x in used]
        snapshot = _Template(roots, [given[number] for number in arguments])
        entries = {node: entry for entry, nodes in enumerate(snapshot.nodes) for node in nodes}
        schedule = self._runtime.schedule_to_replay(snapshot)
        return _Plan(schedule, snapshot, [own.number for own in snapshot.held], arguments, [entries[x] for x in roots])


def _is_constant(x: Node) -> bool:
    return x.held is None and x.value is not None and x.nbytes <= LITERAL_BYTES


def _nbytes(own: ResultType) -> int:
    return math.prod(own.shape) * own.dtype.itemsize


def _shard_bytes(own: ResultType) -> int:
    return _nbytes(own) // math.prod(own.placement.grid)
