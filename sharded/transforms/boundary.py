"""Between the trees of arrays that users' functions take and give, and the lists of nodes that passes work on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sharded import trees
from sharded.array import Array, node_of, wrap
from sharded.graph.node import Node
from sharded.ops.base.operands import as_node
from sharded.trees.branches import Branch, Parts
from sharded.trees.hidden import holds_arrays
from sharded.trees.structures import filled, form_of


def nodes_of(tree: Any) -> list[Node]:
    return [as_node(leaf) for leaf in trees.leaves(tree)]


def outline(tree: Any) -> Any:
    """The structure alone, which keeps no array alive."""
    return trees.map_leaves(lambda _: 0, tree)


def arrays_like(tree: Any, nodes: Iterable[Node]) -> Any:
    return trees.with_leaves(tree, map(wrap, nodes))


def fresh_handles(tree: Any, enter: Callable[[Node], Node] = lambda x: x) -> Any:
    """So that writes to an argument never reach the caller, unless it is an object that is there to be changed."""
    form = form_of(tree, leaves := list[Any](), split=_split_if_fresh)
    if not any(isinstance(leaf, Array) for leaf in leaves):
        return tree
    return filled(form, (wrap(enter(node_of(x)), is_value=False) if isinstance(x, Array) else x for x in leaves))


def _split_if_fresh(branch: Branch, node: Any) -> Parts | None:
    return branch.split(node) if node.__dataclass_params__.frozen and holds_arrays(node) else None


def check_callable(function: Any, transform: str) -> None:
    if not callable(function):
        raise TypeError(f"{transform} transforms a function, not a {type(function).__name__}: call {transform}(f)(x)")


def argument_numbers(argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    if not all(-count <= number < count for number in numbers):
        raise TypeError(f"argument numbers {argnums} are beyond the {count} positional arguments of this call")
    return [number % count for number in numbers]


def replaced(args: Sequence[Any], numbers: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(numbers, values))
    return [new.get(number, arg) for number, arg in enumerate(args)]
