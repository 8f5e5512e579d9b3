"""Starts the runs that nobody has asked for, so that the pending graph of a loop stays small.

Each thread logs the lines at which its handles get pending nodes. Once a chain is long, the log shows the loop's
period. The loop is then cut one step behind the recording, where it is already known which values the next step uses,
and every cut takes the same number of steps, so that all share a plan.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sharded.graph.ancestors import oldest
from sharded.graph.node import Node
from sharded.graph.periods import Lifetimes, repeating_end
from sharded.graph.sharding_rules import StaleArrayError
from sharded.graph.sites import Site
from sharded.runtime import session
from sharded.runtime.backend import DataLostError
from sharded.runtime.eager import is_small
from sharded.runtime.settings import DRY_RUN, SPLIT_ABOVE
from sharded.stages.cost import Work

if TYPE_CHECKING:
    from sharded.runtime.scheduler import Runtime

MOST_PENDING = 200
"""The longest chain of operations that is recorded before a loop is looked for in it."""
ORDINARY_CALL = 2000
"""The longest chain that a call in one piece may add and still not be cut."""
LOOKS = 3
"""How often a chain is searched, each time at twice the length, before it is run although it does not repeat."""
FEWEST_STEPS = 100
"""How long a loop is expected to be, at least. One that has gone on is expected to go on several times as long."""
_LOGGED = 4096
"""The entries from which a log is cleared of the nodes that have been computed or dropped."""
_PLANNING_NS = 500_000
"""For each operation of a cut. That covers its plans: the first cut, the later ones and the rest differ."""
_RUN = Work(messages=4)


_Key = tuple[Site | None, str, bool]
"""What recurs in each step of a loop: a line, a primitive, and whether one call joins it to the entry before.

Offsets, lengths and scalars may differ, as they may within one plan.
"""


@dataclass
class _Loop:
    """The loop that a thread is in."""

    keys: list[tuple[str, bool]]
    """Of a step, from where it is cut. They lack its lines, since the same steps may go on in another loop."""
    start: int
    """The moment at which its first step that is still to run starts. The first step may be a part of one."""
    end: int
    """Of that step."""
    depth: int
    """What a step adds to the chain."""
    cut_ns: float
    """What one more cut costs."""
    awaited_runs: int
    """The runtime's count, which changes when the loop ends in a value that is asked for."""
    steps: int = 0
    """In each cut."""
    done: int = 0

    def choose_steps(self, seen: int) -> None:
        """Longer cuts take longer to plan, and shorter ones store the state more often. Each change is a new plan."""
        expected = max(FEWEST_STEPS, 8 * seen)
        best = math.sqrt(expected * self.cut_ns / (_PLANNING_NS * len(self.keys)))
        most = max(1, MOST_PENDING // self.depth)
        if not self.steps or (best >= 3 * self.steps and most >= 2 * self.steps):
            self.steps = max(1, min(round(best), most))

    @property
    def cut(self) -> int:
        return self.end + (self.steps - 1) * len(self.keys)

    @property
    def due(self) -> int:
        """A step after the cut; and a moment more, since a variable keeps its old value until it has its new one."""
        return self.cut + len(self.keys) + 1


def _no_node() -> None:
    return None


class _Pacer:
    """One thread's log, and what has been made of it."""

    def __init__(self) -> None:
        self.keys: list[_Key] = []
        self.nodes: list[weakref.ref[Node]] = []
        self.due = _LOGGED
        """The length at which the log is next looked at."""
        self.calls, self.is_joined = 0, False
        self._call_depth = 0
        """Of the pending graph, when the outermost open call began."""
        self._deepest: Callable[[], Node | None] = _no_node
        self._loop: _Loop | None = None
        self._looks, self._patience = 0, MOST_PENDING
        self._searched: Callable[[], Node | None] = _no_node
        """A node of the chain in which no loop has been found so far."""
        self._came_home: object = None

    def begin_call(self) -> None:
        deepest = self._deepest()
        if deepest is not None and deepest.depth > MOST_PENDING and _runtime_of(deepest):
            self.consider(deepest)
        self._call_depth = deepest.depth if deepest else 0

    def consider(self, node: Node) -> None:
        try:
            self._consider(node)
        except BaseException:  # or the next operation on any array would start the same work again
            self._forget(len(self.nodes))
            self._leave_loop()
            self._deepest = _no_node
            raise

    def _consider(self, node: Node) -> None:
        runtime = session.runtime_of(node)
        if self._loop and self._loop.awaited_runs != runtime.awaited_runs:
            self._leave_loop()
        if self._loop:
            if len(self.keys) >= self.due:
                self._run_cuts(runtime, node)
            return
        if len(self.keys) >= self.due:
            self._trim()
        if node.depth <= MOST_PENDING:
            return
        if (deepest := self._deepest()) is None or deepest.depth <= node.depth:
            self._deepest = weakref.ref(node)
        if self._looks and not _is_pending(self._searched()):
            self._looks, self._patience = 0, MOST_PENDING
        if node.depth > self._patience and (not self.calls or node.depth > self._call_depth + ORDINARY_CALL):
            self._search(runtime, node)

    def _search(self, runtime: Runtime, node: Node) -> None:
        runtime.dispatcher.settle()
        del self.nodes[: len(self.nodes) - len(self.keys)]  # Ctrl-C may have come between the two
        self._forget(next((moment for moment, own in enumerate(self.nodes) if _is_pending(own())), 0))
        graph = self._lifetimes(runtime)
        _lower_depths(graph, 0)
        if node.depth <= self._patience:  # a part of the chain has been computed since
            return
        if (loop := self._find_loop(runtime, graph)) is None:
            self._looks, self._patience = self._looks + 1, 2 * node.depth
            self._searched = weakref.ref(_halfway_down(node))
            if self._looks >= LOOKS:
                del graph
                runtime.compute([node])
            return
        self._looks, self._patience, self._deepest = 0, MOST_PENDING, _no_node
        small = _small_state(graph, loop.start)
        del graph
        # A loop that comes home and still records is cut like any other.
        if small and self._came_home != (frozenset(loop.keys), runtime.awaited_runs):
            runtime.bring_home(small)
            self._came_home = frozenset(loop.keys), runtime.awaited_runs
            self._forget(len(self.keys))
            return
        self._loop, self.due = loop, loop.due
        if len(self.keys) >= self.due:
            self._run_cuts(runtime, node)

    def _find_loop(self, runtime: Runtime, graph: Lifetimes) -> _Loop | None:
        keys, count = self.keys, len(self.keys)
        if (found := repeating_end(keys)) is None:
            return None
        start, period = found
        start = next((moment for moment in graph.born.values() if moment >= start), count)
        depth = max(graph.depths(start).values(), default=0)
        if count - start < 2 * period or depth < MOST_PENDING // 2:  # as in one update of each of many weights
            return None
        moments = range(count - 2 * period + 1, count - period + 1)
        places = [moment for moment in moments if not keys[moment][2]] or (moments if self.calls else ())
        if not places:
            return None
        carried = graph.carried_bytes(start, count)
        place = min(places, key=lambda moment: (carried[moment], (moment - start) % period))
        limits = runtime.limits
        loop = _Loop(
            keys=[key[1:] for key in keys[place : place + period]],
            start=start,
            end=start + 1 + (place - start - 1) % period,
            depth=max(1, round(depth * period / (count - start))),
            cut_ns=limits.cost(limits.storing(carried[place]).plus(_RUN)),
            awaited_runs=runtime.awaited_runs,
        )
        loop.choose_steps((count - start) // period)
        return loop

    def _run_cuts(self, runtime: Runtime, node: Node) -> None:
        """Starts each cut that is due. The last is not waited for."""
        loop, dispatcher = self._loop, runtime.dispatcher
        assert loop is not None
        period = len(loop.keys)
        while len(self.keys) >= loop.due:
            if [key[1:] for key in self.keys[loop.end : loop.due - 1]] != loop.keys * loop.steps:
                return self._leave_loop()
            dispatcher.settle()
            roots = self._roots(runtime, loop)
            if dispatcher.has_failed or not _starts(runtime, roots):
                # If the error is in this chain, the run that waits for it raises it.
                dispatcher.has_failed = False
                self._leave_loop()
                return runtime.compute([node])
            self._forget(loop.cut)
            loop.start, loop.end, loop.done = 0, period, loop.done + loop.steps
            loop.choose_steps(loop.done)
        self.due = loop.due

    def _roots(self, runtime: Runtime, loop: _Loop) -> list[Node]:
        """The state of the loop at its next cut, and the results that it has collected."""
        graph, cut, period = self._lifetimes(runtime), loop.cut, len(loop.keys)
        carried = [x for x in graph.carried(loop.start, cut) if x.depth]  # or an earlier cut has left it pending
        deep = max([x.depth for x in carried], default=0) // 2

        def is_state(x: Node) -> bool:
            """One that does not fit is streamed again, if it has little work behind it or serves every step."""
            lifetime = graph.last_use.get(x, 0) - graph.born[x]
            return runtime.limits.fits(x.shard_bytes) or (x.depth >= deep and lifetime <= 2 * period)

        state = list(filter(is_state, carried)) or [x for x in carried if x.depth >= deep]
        largest = max([SPLIT_ABOVE, *(x.shard_bytes for x in state)])
        results = [x for x in graph.collected(loop.start, cut, period) if x.shard_bytes <= largest]
        _lower_depths(graph, cut)
        return list(dict.fromkeys(state + results))

    def _lifetimes(self, runtime: Runtime) -> Lifetimes:
        fleet = runtime.fleet
        return Lifetimes([x if (x := own()) is not None and x.placement.fleet is fleet else None for own in self.nodes])

    def _leave_loop(self) -> None:
        self._loop, self.due = None, len(self.keys) + _LOGGED

    def _forget(self, count: int) -> None:
        del self.keys[:count], self.nodes[:count]

    def _trim(self) -> None:
        """The older half goes if most of it is no longer pending. What is left of it stays lazy."""
        half = len(self.nodes) // 2
        if sum(_is_pending(own()) for own in self.nodes[:half]) <= half // 4:
            self._forget(half)
        self.due = max(_LOGGED, 2 * len(self.nodes))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pacer = _Pacer()


_thread = _Thread()


def pace(node: Node) -> None:
    """Called when a handle has been bound to a node that is not known."""
    if DRY_RUN.get():
        node.depth = 0
        return
    if node.traces and any(trace.abstract for trace in node.traces):
        return
    pacer = _thread.pacer
    pacer.nodes.append(weakref.ref(node))
    pacer.keys.append((node.site, node.op.name, pacer.is_joined))
    pacer.is_joined = pacer.calls > 0
    if node.backlog and _keeps_too_much(node):
        session.runtime_of(node).compute([node])
    elif node.depth > MOST_PENDING or len(pacer.keys) >= pacer.due:
        pacer.consider(node)


@contextlib.contextmanager
def one_piece() -> Iterator[None]:
    """What is recorded in this block is not cut into several runs, unless it is far longer than a model's step."""
    pacer = _thread.pacer
    if not pacer.calls and not DRY_RUN.get():
        pacer.begin_call()
    calls = pacer.calls
    try:
        pacer.calls = calls + 1
        yield
    finally:
        pacer.calls = calls
        pacer.is_joined = pacer.is_joined and calls > 0


def is_in_one_piece() -> bool:
    return _thread.pacer.calls > 0


def _keeps_too_much(node: Node) -> bool:
    """Whether running it now would free uploads and closures that no longer fit. A transform would keep them."""
    if node.backlog is None or (node.traces and any(trace.active for trace in node.traces)):
        return False
    freed = node.backlog.assess()
    return freed > 0 and not session.runtime_of(node).limits.fits(freed)


def _runtime_of(node: Node) -> Runtime | None:
    with contextlib.suppress(StaleArrayError):
        return session.runtime_of(node)
    return None


def _is_pending(node: Node | None) -> bool:
    return node is not None and not node.is_known


def _halfway_down(node: Node) -> Node:
    """Unlike the end of a chain, which may be a temporary, this lives until the chain is computed or dropped."""
    for _ in range(node.depth // 2):
        node = max(node.inputs, key=lambda x: x.depth, default=node)
    return node


def _lower_depths(graph: Lifetimes, start: int) -> None:
    """As if the nodes born before this moment were known."""
    depths = graph.depths(start)
    for node in graph.born:
        node.depth = min(node.depth, depths.get(node, 0))


def _starts(runtime: Runtime, roots: Sequence[Node]) -> bool:
    """Whether a run of the nodes could be started. The fault may lie with one that is never needed."""
    try:
        runtime.start(roots)
    except (MemoryError, OSError, TypeError, DataLostError):
        return False
    return True


def _small_state(graph: Lifetimes, start: int) -> list[Node]:
    """The values that a loop goes on with, if it has only arrays that can be with the driver."""
    steps = [node for node, moment in graph.born.items() if moment >= start]
    inputs = dict.fromkeys(x for node in steps for x in node.inputs)
    if not all(is_small(x) and not x.traces for x in (*steps, *inputs)):
        return []
    return [
        x for x in dict.fromkeys([*steps, *inputs]) if x.value is None and x.handles and oldest(x.handles) is not None
    ]
