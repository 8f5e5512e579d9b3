"""Trees as the library's own functions use them. `sharded.tree` has the same trees under JAX's names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sharded.trees.branches import BRANCHES
from sharded.trees.hidden import refuse_hidden as refuse_hidden
from sharded.trees.structures import filled, form_of, matched, text_of


def is_branch(value: Any) -> bool:
    return BRANCHES[type(value)] is not None


def leaves(tree: Any) -> list[Any]:
    form_of(tree, found := list[Any]())
    return found


def text(tree: Any) -> str:
    """With a star for each leaf."""
    return text_of(form_of(tree, []))


def map_leaves(function: Callable[..., Any], tree: Any, *prefixes: Any) -> Any:
    """Calls `function(leaf, *others)` in a fixed order. A leaf of a prefix stands for the subtree in its place."""
    columns: list[list[Any]] = [[] for _ in range(1 + len(prefixes))]
    form = form_of(tree, columns[0])
    for prefix, column in zip(prefixes, columns[1:]):
        matched(form, prefix, column, is_prefix=True)
    return filled(form, iter([function(*row) for row in zip(*columns)]))


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    """The same structure with other leaves. A dataclass whose leaves all stay, as a configuration's do, stays too."""
    return _refilled(tree, iter(new), [], False)


def _refilled(node: Any, new: Iterator[Any], changes: list[None], is_inside: bool) -> Any:
    branch = BRANCHES[type(node)]
    if branch is None or (branch.is_implicit and not is_inside and form_of(node, []) is None):
        if (leaf := next(new)) is not node:
            changes.append(None)
        return leaf
    before, (children, keys, static, rest) = len(changes), branch.split(node)
    children = [_refilled(child, new, changes, is_inside or branch.is_implicit) for child in children]
    return node if branch.is_implicit and len(changes) == before else branch.build(children, keys, static, rest)


def spread_prefix(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` that stands for it."""
    matched(form_of(tree, []), prefix, found := list[Any](), is_prefix=True)
    for own in found:
        if own is not None and is_branch(own):
            raise ValueError(f"tree structures differ: a {type(own).__name__}, {text(own)}, where there is one array")
    return found


def leaves_like(model: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` in the order of `model`'s. Raises ValueError unless they have one structure."""
    matched(form_of(model, []), tree, found := list[Any](), is_prefix=False)
    if any(map(is_branch, found)):
        raise ValueError(f"tree structures differ: {text(tree)} where there is {text(model)}")
    return found
