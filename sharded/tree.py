"""Trees, as in `jax.tree`: nested tuples, lists, dicts, dataclasses and registered classes. None has no leaves."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from sharded.trees import branches
from sharded.trees.structures import IsLeaf, Path, PyTreeDef, form_of, paths_of

__all__ = [
    "flatten",
    "flatten_with_path",
    "keystr",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "reduce",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "structure",
    "unflatten",
]

Class = TypeVar("Class", bound=type)
_NO_INITIALIZER: Any = object()


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves and the structure. A dict's leaves are sorted by key, and `is_leaf` can keep a subtree whole."""
    form = form_of(tree, found := list[Any](), is_leaf)
    return found, PyTreeDef(form, len(found))


def unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    if not isinstance(treedef, PyTreeDef):
        raise TypeError(f"unflatten takes the structure first, as from sh.tree.flatten, not a {type(treedef).__name__}")
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, in the order of `flatten`."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> PyTreeDef:
    """The tree without its leaves. It can be compared, and has `num_leaves`, `unflatten` and `flatten_up_to`."""
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree of `f(leaf, *others)`, where the others are what each tree of `rest` has in that leaf's place."""
    found, treedef = flatten(tree, is_leaf)
    return treedef.unflatten([f(*row) for row in zip(found, *[treedef.flatten_up_to(each) for each in rest])])


def reduce(
    function: Callable[[Any, Any], Any], tree: Any, initializer: Any = _NO_INITIALIZER, is_leaf: IsLeaf = None
) -> Any:
    """`functools.reduce` over the leaves."""
    first = [] if initializer is _NO_INITIALIZER else [initializer]
    return functools.reduce(function, first + leaves(tree, is_leaf))


def flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[tuple[Path, Any]], PyTreeDef]:
    """As `flatten`, with pairs of a path and a leaf. Each step of a path has a `key`, an `idx` or a `name`."""
    found, treedef = flatten(tree, is_leaf)
    return list(zip(paths_of(treedef._form), found)), treedef


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[Path, Any]]:
    """Pairs of a path and a leaf, as from `flatten_with_path`."""
    return flatten_with_path(tree, is_leaf)[0]


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """As `map`, with `f(path, leaf, *others)`."""
    pairs, treedef = flatten_with_path(tree, is_leaf)
    columns = [treedef.flatten_up_to(each) for each in rest]
    return treedef.unflatten([f(*pair, *others) for pair, *others in zip(pairs, *columns)])


def keystr(keys: Path, *, simple: bool = False, separator: str = "") -> str:
    """A path as text, such as `['layers'][0].w`; with `simple=True, separator="/"`, `layers/0/w`."""
    return separator.join(str(key.value if simple else key) for key in keys)


def register_pytree_node(
    nodetype: type,
    flatten_func: Callable[[Any], tuple[Iterable[Any], Hashable]],
    unflatten_func: Callable[[Any, Any], Any],
) -> None:
    """Makes a class a tree, by `flatten_func(x) -> (children, static)` and `unflatten_func(static, children) -> x`.

    The static data must be hashable. The children may be anything, so `unflatten_func` should not check them.
    """
    if not callable(flatten_func) or not callable(unflatten_func):
        raise TypeError("register_pytree_node takes a class, a function that flattens it and one that unflattens it")
    branches.register(nodetype, lambda cls: branches.Custom(cls, flatten_func, unflatten_func))


def register_pytree_node_class(cls: Class) -> Class:
    """A decorator for a class with the method `tree_flatten` and the class method `tree_unflatten`."""
    register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_dataclass(
    nodetype: Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> Class:
    """Says which attributes of a class are children, which are static, and which go back to their defaults.

    A dataclass is a tree without this. Without the lists, its static fields are those with `metadata={"static": True}`.
    """
    if (data_fields is None) != (meta_fields is None):
        raise TypeError("register_dataclass takes both data_fields and meta_fields, or neither")
    if not dataclasses.is_dataclass(nodetype):
        if data_fields is None or meta_fields is None:
            raise TypeError(f"{nodetype!r} is not a dataclass, so it needs data_fields and meta_fields")
        branches.register(nodetype, functools.partial(branches.Constructed, data=data_fields, static=meta_fields))
        return nodetype
    fields = [field for field in dataclasses.fields(nodetype) if field.name not in drop_fields]
    if data_fields is None or meta_fields is None:
        meta_fields = [field.name for field in fields if field.metadata.get("static")]
        data_fields = [field.name for field in fields if field.name not in meta_fields]
    named, needed = [*data_fields, *meta_fields], [field.name for field in fields if field.init]
    if len(set(named)) < len(named) or not set(needed) <= set(named) <= {field.name for field in fields}:
        raise ValueError(f"data_fields and meta_fields must name each of {needed} once, but have {named}")
    if drop_fields:
        branches.register(nodetype, lambda cls: branches.Constructed(cls, data_fields, meta_fields))
    else:
        branches.register(nodetype, lambda cls: branches.Dataclass(cls, meta_fields))
    return nodetype
