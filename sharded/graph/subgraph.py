"""A piece of a graph as a function of its parameters, which can be recorded again on other nodes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.results import Call, ResultType, record, types_of
from sharded.graph.sites import Rerecording, Site


class Equation(NamedTuple):
    """A primitive on numbered values. Its results have the numbers from `first`."""

    op: p.Primitive
    inputs: tuple[int, ...]
    types: tuple[ResultType, ...]
    shared: tuple[int, ...]
    first: int
    site: Site | None

    @property
    def results(self) -> range:
        return range(self.first, self.first + len(self.types))


Maker = Callable[[Equation, list[Node]], Sequence[Node]]
"""Records the results of an equation on these inputs."""


def as_recorded(equation: Equation, inputs: list[Node]) -> Sequence[Node]:
    return record(equation.op, inputs, equation.types, equation.shared)


class Subgraph:
    """Its values are numbered: the parameters, then the results of each equation. It holds no array.

    Two are equal if they compute the same, whatever their marks tell the transforms.
    """

    def __init__(self, parameters: Sequence[ResultType], equations: Sequence[Equation], outputs: Sequence[int]) -> None:
        self.parameters, self.equations, self.outputs = tuple(parameters), tuple(equations), tuple(outputs)

    @classmethod
    def between(
        cls, parameters: Sequence[Node], outputs: Sequence[Node], is_inside: Callable[[Node], bool]
    ) -> tuple[Subgraph, list[Node]]:
        """The nodes that are inside, and those outside that they use, which become further parameters."""
        given = set(parameters)
        order = topological(outputs, lambda x: x in given or not x.size or not is_inside(x))
        closed = [x for x in order if x not in given and x.size and not is_inside(x)]
        numbers = {x: number for number, x in enumerate([*parameters, *closed])}
        equations, count = [], len(numbers)
        for x in order:
            if not x.size:  # any source will do, so nothing depends on an empty parameter
                equation = Equation(p.Iota(), (), (ResultType.of(x),), (), count, x.site)
            elif x in numbers:
                continue
            elif x.op is p.WEAK or isinstance(x.op, p.Result):
                numbers[x] = numbers[x.inputs[0]] + getattr(x.op, "index", 0)
                continue
            else:
                inputs, shared = tuple([numbers[own] for own in x.inputs]), x.shared if isinstance(x, Call) else ()
                equation = Equation(x.op, inputs, tuple(types_of(x)), shared, count, x.site)
            equations.append(equation)
            numbers[x], count = count, count + len(equation.types)
        return cls(list(map(ResultType.of, [*parameters, *closed])), equations, [numbers[x] for x in outputs]), closed

    @cached_property
    def _key(self) -> tuple:
        equations = tuple([(None if isinstance(each.op, p.Mark) else each.op, *each[1:4]) for each in self.equations])
        key = self.parameters, equations, self.outputs
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Subgraph) and self._key == other._key)

    @cached_property
    def types(self) -> list[ResultType]:
        """Of each value."""
        return [*self.parameters, *(own for each in self.equations for own in each.types)]

    @cached_property
    def carried_bytes(self) -> int:
        return sum(op.carried_bytes for op in {each.op for each in self.equations if each.op.carried_bytes})

    def below(self, wanted: Iterable[int], given: Container[int] = ()) -> set[int]:
        """These values and all that they are made from, down to the `given` ones."""
        found = set(wanted)
        for each in reversed(self.equations):
            if any(own in found and own not in given for own in each.results):
                found.update(each.inputs)
        return found

    def above(self, sources: Iterable[int], passes: Callable[[Equation], bool] = lambda _: True) -> set[int]:
        """These values and all that is made from them, by equations that `passes` accepts."""
        found = set(sources)
        for each in self.equations:
            if not found.isdisjoint(each.inputs) and passes(each):
                found.update(each.results)
        return found

    def values(self, given: Mapping[int, Node], wanted: Sequence[int], make: Maker = as_recorded) -> list[Node]:
        """Records what it takes to have the wanted values."""
        needed, made = self.below(wanted, given), dict(given)
        with Rerecording() as sites:
            for each in self.equations:
                if any(own in needed and own not in made for own in each.results):
                    sites.at(each.site)
                    for number, x in zip(each.results, make(each, [made[own] for own in each.inputs])):
                        made.setdefault(number, x)
        return [made[number] for number in wanted]

    def apply(self, arguments: Sequence[Node], make: Maker = as_recorded) -> list[Node]:
        return self.values(dict(enumerate(arguments)), self.outputs, make)
