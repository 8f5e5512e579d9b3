"""Finds the roles that the axes of a function's arguments play, as "batch" or "heads" do in a transformer.

Axes that run together in any operation are one *dimension*. Dimensions that stand at the same places in arguments of
the same shapes, as the heads of each layer do, have one *role*, unless an operation has both.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sharded.advice.signatures import signature_of
from sharded.graph import primitives as p
from sharded.graph.control import Repeat
from sharded.graph.results import ResultType
from sharded.graph.subgraph import Equation, Subgraph
from sharded.kernels.contraction import Contraction
from sharded.sharding.box import Shape

Role = int
_FREE = (p.View, p.Reshape, p.Pin, p.Mark)


class Axis(NamedTuple):
    """One axis of an operation's loop."""

    role: Role | None
    length: int
    is_reduced: bool = False
    moved: float = 0.0


class Operation(NamedTuple):
    """What a rough estimate needs to know of an operation."""

    axes: tuple[Axis, ...]
    itemsize: int
    is_free: bool
    factors: tuple[tuple[int, ...], ...] = ()
    """If it is a product: for each operand, its places in `axes`."""

    @property
    def is_product(self) -> bool:
        return bool(self.factors)


class Argument(NamedTuple):
    """An array among the arguments. Equal ones get the same sharding."""

    shape: Shape
    itemsize: int
    roles: tuple[Role | None, ...]
    summed: tuple[int, ...]
    """The axes that the first product or lookup of it sums over, or of an argument with the same dimensions."""
    is_multiplied: bool
    """Whether a product or a lookup reads it, as one reads a weight and none reads an optimiser's moments."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class Roles:
    """A function, as far as it matters to the choice of shardings."""

    arguments: tuple[Argument, ...]
    operations: Counter[Operation]
    successors: tuple[int | None, ...]
    """For each result, the argument whose next value it seems to be."""
    conflicts: dict[Role, set[Role]]
    """For each role, those that meet it in an operation, and so cannot share a mesh axis with it."""


class _Value(NamedTuple):
    dimensions: tuple[int, ...]
    arguments: frozenset[int] = frozenset()
    """Those that it is a light function of, element for element."""


class _Walk:
    """Joins the axes of a subgraph into dimensions, by union-find."""

    def __init__(self) -> None:
        self._parents: list[int] = []
        self.operations: list[tuple[Operation, int]] = []
        """With dimensions in place of roles, and how often each runs."""
        self.summed: dict[int, set[int]] = {}
        """By argument."""

    def fresh(self, count: int) -> tuple[int, ...]:
        new = range(len(self._parents), len(self._parents) + count)
        self._parents += new
        return tuple(new)

    def find(self, dimension: int) -> int:
        parents = self._parents
        while parents[dimension] != dimension:
            parents[dimension] = dimension = parents[parents[dimension]]
        return dimension

    def join(self, firsts: Iterable[int], seconds: Iterable[int]) -> None:
        for first, second in zip(firsts, seconds):
            low, high = sorted((self.find(first), self.find(second)))
            self._parents[high] = low

    def through(self, graph: Subgraph, parameters: Sequence[_Value], times: int = 1) -> list[_Value]:
        values = list(parameters)
        for each in graph.equations:
            inputs = [values[own] for own in each.inputs]
            if isinstance(each.op, p.Control):
                values += self._control(each.op, inputs, times)
            else:
                values += self._primitive(each, inputs, [graph.types[own].shape for own in each.inputs], times)
        return [values[own] for own in graph.outputs]

    def _control(self, op: p.Control, inputs: list[_Value], times: int) -> list[_Value]:
        if not isinstance(op, Repeat):
            first, *others = [self.through(body, inputs[1:], times) for body in op.bodies]
            for own, other in itertools.chain.from_iterable(zip(first, results) for results in others):
                self.join(own.dimensions, other.dimensions)
            return first
        carries, stacks, constants = op.split(inputs)
        rows = [x._replace(dimensions=x.dimensions[1:]) for x in stacks]
        results = self.through(op.body, [*carries, *rows, *constants], times * (op.length or 1))
        for before, after in zip(carries, results):
            self.join(before.dimensions, after.dimensions)
        steps = stacks[0].dimensions[:1] if stacks else self.fresh(1)
        for stack in stacks:
            self.join(steps, stack.dimensions)
        for row in op.body.parameters[op.carries : op.carries + op.stacks]:  # each step needs its row everywhere
            axes = Axis(steps[0], op.length or 1, moved=op.length or 1), Axis(None, math.prod(row.shape))
            self.operations.append((Operation(axes, row.dtype.itemsize, True), times))
        return results[: op.carries] + [_Value(steps + x.dimensions) for x in results[op.carries :]]

    def _primitive(self, equation: Equation, inputs: list[_Value], shapes: list[Shape], times: int) -> list[_Value]:
        op, types, signature = equation.op, equation.types, signature_of(equation, shapes)
        results = [self.fresh(len(own.shape)) for own in types]
        loop: dict[Hashable, tuple[int, int]] = {}
        for dimensions, shape, labels in itertools.chain(
            zip(results, (own.shape for own in types), signature.results),
            zip((x.dimensions for x in inputs), shapes, signature.inputs),
        ):
            for dimension, length, label in zip(dimensions, shape, labels):
                if label is not None and length > 1:
                    self.join([loop.setdefault(label, (dimension, length))[0]], [dimension])
        kept = {label for labels in signature.results for label in labels} | signature.moved.keys()
        is_lookup = isinstance(op, p.Gather | p.Scatter)
        axes = tuple(
            Axis(dimension, length, label not in kept, signature.moved.get(label, 0.0))
            for label, (dimension, length) in loop.items()
        )
        is_product = isinstance(getattr(op, "kernel", None), Contraction)
        factors = [tuple(at for at, label in enumerate(loop) if label in own) for own in signature.inputs if is_product]
        is_free = is_lookup or isinstance(op, _FREE)
        self.operations.append((Operation(axes, types[0].dtype.itemsize, is_free, tuple(factors)), times))
        if is_product or isinstance(op, p.Gather):
            for number in itertools.chain.from_iterable(x.arguments for x in inputs):
                self.summed.setdefault(
                    number, {axis.role for axis in axes if axis.is_reduced and axis.role is not None}
                )
            return list(map(_Value, results))
        size = math.prod(types[0].shape)
        alike = [x.arguments for x, shape in zip(inputs, shapes) if x.arguments and math.prod(shape) == size]
        return [_Value(own, frozenset().union(*alike)) for own in results]


def roles_of(graph: Subgraph, count: int) -> Roles:
    """For a function whose first `count` parameters are its arguments. It has closed over the others."""
    walk = _Walk()
    parameters = [
        _Value(walk.fresh(len(own.shape)), frozenset([number] * (number < count)))
        for number, own in enumerate(graph.parameters)
    ]
    results = walk.through(graph, parameters)
    types, find = graph.parameters[:count], walk.find
    given, made = ([tuple(map(find, x.dimensions)) for x in values] for values in (parameters[:count], results))
    meetings = {
        frozenset(find(axis.role) for axis in operation.axes if axis.role is not None)
        for operation, _ in walk.operations
    }
    neighbours: dict[int, set[int]] = defaultdict(set)
    for meeting in meetings.union(map(frozenset, given)):
        for dimension in meeting:
            neighbours[dimension] |= meeting - {dimension}
    role = _shared_roles(types, given, neighbours)

    conflicts: dict[Role, set[Role]] = {own: set() for own in role.values()}
    for dimension, own in role.items():
        conflicts[own].update(role[other] for other in neighbours[dimension] if other in role)
    operations: Counter[Operation] = Counter()
    for operation, times in walk.operations:
        axes = [axis._replace(role=None if axis.role is None else role.get(find(axis.role))) for axis in operation.axes]
        operations[operation._replace(axes=tuple(axes))] += times
    summed = {given[number]: set(map(find, own)) for number, own in reversed(walk.summed.items())}
    arguments = [
        Argument(
            own.shape,
            own.dtype.itemsize,
            tuple(map(role.get, dimensions)),
            tuple(axis for axis, dimension in enumerate(dimensions) if dimension in summed.get(dimensions, ())),
            number in walk.summed,
        )
        for number, (own, dimensions) in enumerate(zip(types, given))
    ]
    successors = _successors(
        [(own.shape, dimensions) for own, dimensions in zip(types, given)],
        [(graph.types[own].shape, dimensions) for own, dimensions in zip(graph.outputs, made)],
    )
    return Roles(tuple(arguments), operations, successors, conflicts)


def _shared_roles(
    types: Sequence[ResultType], given: Sequence[tuple[int, ...]], neighbours: dict[int, set[int]]
) -> dict[int, Role]:
    """By dimension. In a chain of square matrices, every second dimension gets the same role."""
    places: dict[int, set[tuple[Shape, int]]] = defaultdict(set)
    for own, dimensions in zip(types, given):
        for axis, dimension in enumerate(dimensions):
            if own.shape[axis] > 1:
                places[dimension].add((own.shape, axis))
    numbers: dict[Hashable, Role] = {}
    role: dict[int, Role] = {}
    waiting = sorted(places, reverse=True)
    while waiting:  # from neighbour to neighbour, since a chain that is begun at two places may not alternate
        if (dimension := waiting.pop()) not in role:
            taken = {role.get(other) for other in neighbours[dimension]}
            options = (numbers.setdefault((frozenset(places[dimension]), n), len(numbers)) for n in itertools.count())
            role[dimension] = next(own for own in options if own not in taken)
            waiting += sorted(neighbours[dimension].intersection(places).difference(role), reverse=True)
    return role


def _successors(arguments: Sequence[Hashable], results: Sequence[Hashable]) -> tuple[int | None, ...]:
    """Where as many results as arguments are of a kind, they pair up in order."""
    numbers, counts = defaultdict(list), Counter(results)
    for number, kind in enumerate(arguments):
        numbers[kind].append(number)
    paired = {kind: iter(own) for kind, own in numbers.items() if len(own) == counts[kind]}
    return tuple(next(paired[kind]) if kind in paired else None for kind in results)
