"""`jit(replay=True)`: traces a function once for each signature, and from then on only runs what it recorded."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded import running, trees
from sharded.array import READS, Array, node_of, wrap
from sharded.autodiff.axes import open_axes
from sharded.autodiff.bodies import STEP_NUMBERS, stand_in
from sharded.autodiff.tracing import Trace
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.ancestors import joined
from sharded.graph.node import SERIALS, Node
from sharded.graph.results import ResultType
from sharded.graph.sharding_rules import StaleArrayError
from sharded.graph.subgraph import Subgraph
from sharded.lifetime import live_arrays
from sharded.ops.base.operands import as_node, is_jax
from sharded.random.streams import Stream, TracedDraws
from sharded.running import current_fleet
from sharded.sharding.mesh import Fleet
from sharded.sharding.placement import default_placement
from sharded.sharding.shardings import current_mesh
from sharded.trees.branches import Dataclass, Parts
from sharded.trees.hidden import holds_arrays, remedy_for
from sharded.trees.structures import filled, form_of

MOST_SIGNATURES = 64
"""Of one function. The one that was traced first is forgotten first."""

_ARRAYS = (Array, np.ndarray, np.generic)
_NUMBERS = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}
_NOT_CONCRETE = (
    "this value has no contents: it depends on an argument or a random draw of a function that jit(replay=True) "
    "traces only once. Inside the function, use sh.where or sh.cond in place of `if` or a boolean mask, and "
    "sh.dynamic_slice for a slice that moves; name a number that sets a shape or a branch in static_argnums; "
    "or leave replay out. To have a value outside it, return it"
)

Function = Callable[..., Any]


class _Call:
    """The arguments of one call, sorted by how a replay takes them."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], static: Sequence[int | str]) -> None:
        self.given: dict[int | str, Any] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        self.static = {key: self.given.pop(key) for key in static if key in self.given}
        self.leaves: list[Any] = []
        self.nodes: list[Node] = []
        self.scalars: list[np.ndarray] = []
        self.streams: list[Stream] = []
        self.form = form_of(list(self.given.values()), self.leaves, None, _split_argument)
        signature: list[Any] = [self.form, *self.given, current_mesh()]
        for leaf in self.leaves:
            if type(leaf) is Array or _is_array(leaf):
                self.nodes.append(x := as_node(leaf))
                signature.append((x.shape, x.dtype, x.placement, x.chunks, x.op is p.WEAK))
            elif (kind := type(leaf)) in _NUMBERS:
                self.scalars.append(np.array(leaf, _NUMBERS[kind]))
                signature.append(kind)
            elif isinstance(leaf, Stream):
                self.streams.append(leaf)
                signature.append(kind)
            else:
                signature.append((kind, leaf))
        if self.static:
            leaves: list[Any] = []
            signature += [*self.static, form_of(list(self.static.values()), leaves, _is_whole)]
            signature += [(type(leaf), leaf) for leaf in leaves]
        self.signature = tuple(signature)

    def unhashable(self) -> TypeError:
        for key, tree in (self.static | self.given).items():
            leaves: list[Any] = []
            is_static = key in self.static
            form = form_of(tree, leaves, _is_whole) if is_static else form_of(tree, leaves, None, _split_argument)
            found = [type(x).__name__ for x in leaves if (is_static or not _is_array(x)) and not _is_hashable(x)]
            if found or not _is_hashable(form):
                return TypeError(
                    f"jit(replay=True) cannot tell whether argument {key!r} has changed, since it has an unhashable "
                    f"{found[0] if found else 'static field'}: pass arrays in trees that are not static, such as "
                    "dicts and dataclasses, and make anything else hashable"
                )
        raise AssertionError


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) or (type(leaf) not in _NUMBERS and is_jax(leaf))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_whole(static: Any) -> bool:
    """Whether a static branch is compared by its own rules."""
    return not isinstance(static, list | tuple | dict) and _is_hashable(static)


def _split_argument(branch: Dataclass, node: Any) -> Parts | None:
    """A dataclass that can be hashed is a configuration: only fields with sharded arrays may differ between calls."""
    if not _is_hashable(node):
        return branch.split(node)
    if not holds_arrays(node):
        return None
    parts = branch.split(node, lambda value: not holds_arrays(value))
    return parts if _is_hashable(parts[2:]) else None


class _Result(NamedTuple):
    """A leaf of what a function returns that is computed at each call."""

    chunks: Any
    is_value: bool
    is_number: bool
    """It was made from Python's numbers alone, and so is one."""


class _Traced:
    """What a function has recorded for one signature."""

    def __init__(self, function: Function, call: _Call, fleet: Fleet) -> None:
        trace, first = Trace(abstract=True, active=False), next(SERIALS)
        scalar_placement = default_placement(fleet.mesh, (), 0)
        arrays: list[Node] = []
        scalars: list[Node] = []
        nodes, self._streams = iter(call.nodes), list[Stream]()

        def scalar(dtype: np.dtype) -> Node:
            scalars.append(x := stand_in(ResultType((), dtype, scalar_placement), trace, _NOT_CONCRETE))
            return x

        def argument(leaf: Any) -> Any:
            if _is_array(leaf):
                arrays.append(x := stand_in(like := next(nodes), trace, _NOT_CONCRETE))
                x.chunks = like.chunks
                return wrap(build.weak(x) if build.is_weak(like) else x, is_value=False)
            if type(leaf) in _NUMBERS:
                x = scalar(_NUMBERS[type(leaf)])
                return wrap(x if type(leaf) is bool else build.weak(x))
            if isinstance(leaf, Stream):
                self._streams.append(leaf := copy.copy(leaf))
            return leaf

        outside = {id(x): x for x in live_arrays()}
        self._draws = TracedDraws(lambda dtype: wrap(scalar(dtype)))
        leaves: list[Any] = []
        with running.tracing("jit(replay=True)"), self._draws, _noting_reads() as read:
            values = filled(call.form, map(argument, call.leaves))
            given: dict[Any, Any] = dict(zip(call.given, values)) | call.static
            args = [given.pop(number) for number in range(sum(isinstance(key, int) for key in given))]
            self._form = form_of(function(*args, **given), leaves, None, _split_argument)
            outputs = [node_of(leaf) for leaf in leaves if isinstance(leaf, Array)]
        graph, closed = Subgraph.between([*arrays, *scalars], outputs, lambda x: x.serial > first and not x.is_known)
        self.is_followed = any(map(_is_followed, closed))
        """Whether it closes over a value that a transform follows, which a replay would hide from that."""
        self._leaves = list(map(_described, leaves))
        self._watched = [
            (weakref.ref(x), node_of(x)) for key, x in outside.items() if key in read and not x.is_deleted()
        ]
        """Not only those in the graph: the value of one may have chosen a branch, an index or a shape."""
        self._replayed = running.replayed(graph, closed)

    def is_current(self) -> bool:
        """Whether the arrays that it closes over are as they were."""
        for handle, node in self._watched:
            if (x := handle()) is not None and (x.is_deleted() or node_of(x) is not node):
                return False
        return True

    def __call__(self, call: _Call) -> Any:
        scalars = call.scalars + self._draws.advance(streams := dict(zip(self._streams, call.streams)))
        nodes = self._replayed(call.nodes, scalars, running.is_in_one_piece())
        remaining, leaves = iter(nodes), []
        with running.one_piece():
            for leaf in self._leaves:
                if type(leaf) is _Result:
                    x = wrap(build.declare(next(remaining), leaf.chunks), is_value=leaf.is_value)
                    leaves.append(x.item() if leaf.is_number else x)
                elif isinstance(leaf, Stream):
                    leaves.append(streams.get(leaf, leaf))
                else:
                    leaves.append(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
        origin = joined([x.ancestry() for x in (*call.nodes, *(node for _, node in self._watched))])
        for node in nodes:
            if not node.inputs:
                node.descend_from([origin])
        return filled(self._form, iter(leaves))


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Array):
        return _Result(node_of(leaf).chunks, leaf._is_value, build.is_weak(node_of(leaf)))
    members = getattr(leaf, "__dict__", {}).values()
    if any(isinstance(x, Array) and _is_followed(node_of(x)) for x in trees.leaves(list(members))):
        raise TypeError(f"jit(replay=True) cannot return the arrays inside a {type(leaf).__name__}: {remedy_for(leaf)}")
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _is_followed(x: Node) -> bool:
    return any(trace.active or trace.abstract for trace in x.traces)


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[int]]:
    READS[key := object()] = noted = set[int]()
    try:
        yield noted
    finally:
        del READS[key]


class Replays:
    """The traces of one function. A copy in another process starts with none."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, _Traced] = {}
        self._fleet: Fleet | None = None

    def __reduce__(self) -> Any:
        return Replays, ()

    def __call__(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], static: list[int | str]) -> Any:
        """Under a transform or a dry run it calls the function, since they need its operations one by one."""
        if running.DRY_RUN.get() or open_axes() or STEP_NUMBERS.get():
            return function(*args, **kwargs)
        if (fleet := current_fleet()) is not self._fleet:
            self._traces, self._fleet = {}, fleet
        call = _Call(args, kwargs, static)
        if any(x.traces and _is_followed(x) for x in call.nodes):
            return function(*args, **kwargs)
        try:
            traced = self._traces.get(call.signature)
        except TypeError:
            raise call.unhashable() from None
        if traced is None or not traced.is_current():
            if any(x.placement.fleet is not fleet for x in call.nodes):
                raise StaleArrayError
            traced = _Traced(function, call, fleet)
            if traced.is_followed:
                return function(*args, **kwargs)
            self._traces = {**dict(list(self._traces.items())[1 - MOST_SIGNATURES :]), call.signature: traced}
        return traced(call)
