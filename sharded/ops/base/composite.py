"""Operations with several algorithms, among which the planner's rewrite pass chooses once it knows the limits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Composite, Label
from sharded.graph.results import ResultType, record
from sharded.running import DRY_RUN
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


@dataclass(frozen=True)
class Shortcut(Operation):
    """One kernel in place of a function that composes others. `shortcut` records it."""

    op: Blockwise
    dtype: np.dtype
    new_sizes: tuple[tuple[Label, int], ...]
    block_bytes: int
    function: Callable[..., Array]
    arguments: tuple[Hashable, ...]
    stacks: tuple[bool, ...]

    def definition(self, *inputs: Array) -> Array:
        return self.function(*inputs, *self.arguments)

    def fast_form(self, limits: Limits, *inputs: Array) -> Array | None:
        if self.block_bytes > limits.block_bytes:
            return None
        return wrap(build.blockwise(self.op, list(map(node_of, inputs)), self.dtype, dict(self.new_sizes)))

    def batched(self, mapped: tuple[bool, ...]) -> Shortcut | None:
        return replace(self, op=self.op.stacked(mapped)) if mapped == self.stacks else None


def shortcut(
    fast: Node, block_bytes: int, function: Callable[..., Array], *arguments: Hashable, stacks: tuple[bool, ...] = ()
) -> Array:
    """`function(*fast.inputs, *arguments)`, by the Blockwise node `fast` where a block may have `block_bytes`.

    `stacks` says which inputs may gain leading axes together, in the kernel and the function alike.
    """
    op = fast.op
    assert isinstance(op, Blockwise)
    given = {label for labels in op.inputs for label in labels}
    sizes = tuple((label, length) for label, length in zip(op.output, fast.shape) if label not in given)
    operation = Shortcut(op, fast.dtype, sizes, block_bytes, function, arguments, stacks)
    return wrap(Node(Composite(operation), fast.inputs, *ResultType.of(fast)))


def _nodes(results: Arrays) -> list[Node]:
    return [node_of(results)] if isinstance(results, Array) else list(map(node_of, results))
