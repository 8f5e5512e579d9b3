"""Records a user's function on stand-ins for its arguments, once for its roles and then for each candidate."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sharded import running, tree, trees
from sharded.advice.candidates import Candidate
from sharded.advice.reasons import spec_rows
from sharded.advice.report import Suggestion
from sharded.advice.roles import Argument, Roles, roles_of
from sharded.array import Array, node_of, wrap
from sharded.control import dry_run, explain, make_mesh
from sharded.garbage import collector_paused
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Placeholder
from sharded.graph.subgraph import Subgraph
from sharded.ops.base.operands import as_dtype, as_shape, new_placement
from sharded.ops.creation.arrays import zeros
from sharded.ops.placement import device_put, set_mesh
from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.report import Plan
from sharded.random.streams import rewinding
from sharded.sharding.box import Shape
from sharded.sharding.mesh import Mesh
from sharded.sharding.shardings import NamedSharding, PartitionSpec
from sharded.transforms.shapes import is_typed

DATA, MODEL, REPLICA = "data", "model", "replica"


class Trials:
    """A function and the types of its arguments."""

    def __init__(self, fun: Callable[..., Any], args: tuple[Any, ...], model: ClusterModel) -> None:
        self._fun, self._args, self._model = fun, args, model
        self._typed = [leaf for leaf in trees.leaves(args) if is_typed(leaf)]
        if not self._typed:
            raise TypeError(
                "suggest_shardings needs arguments to shard: arrays or sh.ShapeDtypeStructs, or trees of them"
            )
        self.roles = self._roles()
        self.names: dict[Argument, list[str]] = defaultdict(list)
        for x, name in zip(self.roles.arguments, _names(fun, args)):
            self.names[x].append(name)

    def _with_arrays(self, new: Sequence[Any], others: Callable[[Any], Any] = lambda leaf: leaf) -> tuple[Any, ...]:
        remaining = iter(new)
        leaves = [next(remaining) if is_typed(leaf) else others(leaf) for leaf in trees.leaves(self._args)]
        return trees.with_leaves(self._args, leaves)

    def _roles(self) -> Roles:
        with _trial(make_mesh((1, 1), (DATA, MODEL))):
            parameters = [_parameter(as_shape(x.shape), as_dtype(x.dtype)) for x in self._typed]
            results = self._fun(*self._with_arrays([wrap(x, is_value=False) for x in parameters]))
            self._results = trees.map_leaves(lambda x: isinstance(x, Array), results)
            if not (outputs := [node_of(x) for x in trees.leaves(results) if isinstance(x, Array)]):
                raise TypeError(f"the function must return arrays, or trees of them, not a {type(results).__name__}")
            return roles_of(Subgraph.between(parameters, outputs, lambda x: not x.is_known)[0], len(parameters))

    def axis_names(self, candidate: Candidate) -> tuple[str, ...]:
        """`DATA` goes to what is most like a batch: the first axis of arguments that get no next value."""
        updated = {self.roles.arguments[number] for number in self.roles.successors if number is not None}

        def unlikeness(position: int) -> tuple[bool, bool]:
            split = {x: axis for x in self.names if (axis := candidate.axes[position].split_axis(x)) is not None}
            return any(split.values()), not updated.isdisjoint(split)

        first, last = candidate.axes[0], candidate.axes[-1]
        if len(candidate.axes) == 1:
            return (MODEL,) if unlikeness(0)[0] else (DATA,)
        if first.roles == last.roles:
            name = MODEL if unlikeness(0)[0] else DATA
            return (name, REPLICA) if first.others else (REPLICA, name)
        return (DATA, MODEL) if unlikeness(0) <= unlikeness(1) else (MODEL, DATA)

    def _shardings(self, candidate: Candidate) -> tuple[Mesh, dict[Argument, NamedSharding]]:
        """The mesh always has both usual names, for the constraints that the function may have."""
        names = self.axis_names(candidate)
        sizes = dict(zip(names, (each.size for each in candidate.axes)))
        sizes = ({} if DATA in sizes else {DATA: 1}) | sizes | ({} if MODEL in sizes else {MODEL: 1})
        mesh = make_mesh(list(sizes.values()), list(sizes))
        specs = {x: PartitionSpec(*([names[at] for at in own] for own in spec)) for x, spec in candidate.specs.items()}
        return mesh, {x: NamedSharding(mesh, spec) for x, spec in specs.items()}

    def _out_shardings(self, shardings: dict[Argument, NamedSharding]) -> list[NamedSharding | None]:
        """For each array among the results."""
        return [None if own is None else shardings[self.roles.arguments[own]] for own in self.roles.successors]

    def plan(self, candidate: Candidate) -> Plan:
        mesh, shardings = self._shardings(candidate)
        with _trial(mesh):
            arrays = [
                zeros(x.shape, x.dtype, device=shardings[own]) for x, own in zip(self._typed, self.roles.arguments)
            ]
            results = [x for x in trees.leaves(self._fun(*self._with_arrays(arrays))) if isinstance(x, Array)]
            results = [x if to is None else device_put(x, to) for x, to in zip(results, self._out_shardings(shardings))]
            return explain(results, cluster=self._model)

    def suggestion(self, candidate: Candidate, plan: Plan | None, reasons: Sequence[str]) -> Suggestion:
        mesh, shardings = self._shardings(candidate)
        inputs = self._with_arrays([shardings[x] for x in self.roles.arguments], lambda _: None)
        remaining = iter(self._out_shardings(shardings))
        outputs = trees.map_leaves(lambda is_array: next(remaining) if is_array else None, self._results)
        return Suggestion(mesh, inputs, outputs, plan, tuple(reasons), spec_rows(self.names, shardings))


@contextlib.contextmanager
def _trial(mesh: Mesh) -> Iterator[None]:
    """The function's calls in this block leave the arrays and the generators that it closes over as they are."""
    with dry_run(), running.tracing("suggest_shardings"), rewinding(), collector_paused(), set_mesh(mesh):
        yield


def _parameter(shape: Shape, dtype: np.dtype) -> Node:
    op = Placeholder("an argument inside suggest_shardings has a shape and a dtype but no contents")
    return build.source(op, shape, dtype, new_placement(shape, dtype, None))


def _names(fun: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    """Of the arrays, as the function's own code would spell them."""
    try:
        bound = inspect.signature(fun).bind_partial(*args).arguments
    except (TypeError, ValueError):  # a builtin, or a wrapper that takes other arguments than what it wraps
        bound = {"args": args}
    return [
        name + tree.keystr(path)
        for name, value in bound.items()
        for path, leaf in tree.leaves_with_path(value)
        if is_typed(leaf)
    ]
