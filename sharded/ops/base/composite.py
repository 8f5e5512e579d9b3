"""Operations with several algorithms, among which the planner's rewrite pass chooses once it knows the limits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sharded.array import DRY_RUN, Array, node_of, wrap
from sharded.graph.node import Node
from sharded.graph.primitives import Composite
from sharded.graph.results import ResultType, record
from sharded.stages.limits import Limits

Arrays = Array | Sequence[Array]


class Operation(ABC):
    """Subclasses are frozen dataclasses, since plans are cached by them. Their methods may compute no value."""

    @abstractmethod
    def definition(self, *inputs: Array) -> Arrays:
        """The results, from functions that have derivatives and that work within any limits."""

    @abstractmethod
    def fast_form(self, limits: Limits, *inputs: Array) -> Arrays | None:
        """The same results by a faster way, if these limits allow one."""

    def batched(self, mapped: tuple[bool, ...]) -> Operation | None:
        """The same over a new first axis of the inputs that are `mapped`. None makes `vmap` use the definition."""
        return None

    def __call__(self, inputs: Sequence[Array], *types: ResultType) -> list[Array]:
        """Records it, with results of these types."""
        return list(map(wrap, record(Composite(self), list(map(node_of, inputs)), types)))

    def define(self, *inputs: Node) -> list[Node]:
        return _nodes(self.definition(*map(wrap, inputs)))

    def lower(self, limits: Limits, *inputs: Node) -> list[Node]:
        token = DRY_RUN.set(True)  # these nodes only stand for the user's, so a long chain of them must not run
        try:
            fast = self.fast_form(limits, *map(wrap, inputs))
            return self.define(*inputs) if fast is None else _nodes(fast)
        finally:
            DRY_RUN.reset(token)


def _nodes(results: Arrays) -> list[Node]:
    return [node_of(results)] if isinstance(results, Array) else list(map(node_of, results))
