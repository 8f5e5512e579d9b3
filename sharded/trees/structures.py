"""The structure of a tree: what is left of it without its leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from sharded.trees.branches import BRANCHES, Branch, Key, Parts

Form = tuple[Branch, tuple[Any, ...], Sequence[Any], Any, Any] | None
"""A branch, its children's forms and the rest of its `Parts`; or None for a leaf. Plain tuples are quick to compare."""
Path = tuple[Key, ...]
IsLeaf = Callable[[Any], bool] | None
Splitter = Callable[[Any, Any], Parts | None] | None
"""Takes an implicit branch and a node, and gives its parts, or None to keep it as a leaf."""

MOST_NESTED = 64
"""Dataclasses that nobody has registered and that nest deeper, as they do in a cycle, are one leaf."""


class _EndlessError(Exception):
    pass


def form_of(tree: Any, found: list[Any], is_leaf: IsLeaf = None, split: Splitter = None) -> Form:
    """Appends the leaves to `found`."""
    return _forms((tree,), found, is_leaf, split, 0)[0]


def _forms(nodes: Iterable[Any], found: list[Any], is_leaf: IsLeaf, split: Splitter, depth: int) -> tuple[Form, ...]:
    """Each call of a replayed function comes here, so a leaf costs no call."""
    forms: list[Form] = []
    for node in nodes:
        if (branch := BRANCHES[type(node)]) is None or (is_leaf is not None and is_leaf(node)):
            form = None
        elif branch.is_implicit:
            form = _implicit_form(branch, node, found, is_leaf, split, depth)
        else:
            children, keys, static, rest = branch.split(node)
            form = branch, _forms(children, found, is_leaf, split, depth), keys, static, rest
        if form is None:
            found.append(node)
        forms.append(form)
    return tuple(forms)


def _implicit_form(branch: Branch, node: Any, found: list[Any], is_leaf: IsLeaf, split: Splitter, depth: int) -> Form:
    if depth == MOST_NESTED:
        raise _EndlessError
    if (parts := split(branch, node) if split else branch.split(node)) is None:
        return None
    count = len(found)
    try:
        return branch, _forms(parts[0], found, is_leaf, split, depth + 1), *parts[1:]
    except _EndlessError:
        if depth:
            raise
        del found[count:]
        return None


def filled(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    branch, forms, keys, static, rest = form
    return branch.build([next(leaves) if own is None else filled(own, leaves) for own in forms], keys, static, rest)


def paths_of(form: Form, path: Path = ()) -> Iterator[Path]:
    if form is None:
        yield path
    else:
        for own, key in zip(form[1], form[2]):
            yield from paths_of(own, (*path, form[0].step(key)))


def count_of(form: Form) -> int:
    return 1 if form is None else sum(map(count_of, form[1]))


def text_of(form: Form) -> str:
    return "*" if form is None else form[0].text(list(map(text_of, form[1])), form[2], form[3])


def path_text(path: Iterable[Key]) -> str:
    return "".join(map(str, path))


def matched(form: Form, other: Any, found: list[Any], is_prefix: bool, path: tuple[Any, ...] = ()) -> None:
    """Appends what `other` has in the place of each leaf.

    In a prefix, a leaf stands for the subtree in its place, and any branch with the same keys stands for a branch.
    """
    if form is None:
        found.append(other)
        return
    branch, forms, keys, static, _ = form
    theirs = BRANCHES[type(other)]
    if is_prefix and (theirs is None or other is None or branch.cls is type(None)):
        found += [other] * count_of(form)
        return
    if theirs is None or not (is_prefix or theirs.family is branch.family):
        raise _mismatch(form, other, path)
    children, own_keys, own_static, _ = theirs.split(other)
    if own_keys != keys:
        by_key = dict(zip(own_keys, children))
        if is_prefix and theirs is branch and branch.is_implicit:  # what it has in a static field does not matter
            by_key = {key: value for key, value in (by_key | dict(own_static)).items() if key not in dict(static)}
        if by_key.keys() != set(keys):
            raise _mismatch(form, other, path)
        children = [by_key[key] for key in keys]
    if not is_prefix and own_static != static:
        raise _mismatch(form, other, path)
    for own, key, child in zip(forms, keys, children):
        matched(own, child, found, is_prefix, (*path, (branch, key)))


def _mismatch(form: Form, other: Any, path: Iterable[tuple[Branch, Any]]) -> ValueError:
    where = path_text(branch.step(key) for branch, key in path)
    own = form_of(other, [], lambda each: each is not other)
    return ValueError(
        f"tree structures differ{where and ' at '}{where}: {_summary(own)} where there is {_summary(form)}"
    )


def _summary(form: Form) -> str:
    if form is None:
        return "a leaf"
    branch, forms, keys, static, _ = form
    if branch.family is dict:
        return f"a dict with keys {list(keys)}"
    if branch.family in (list, tuple):
        return f"a {branch.cls.__name__} of {len(forms)}"
    return branch.text(["*"] * len(forms), keys, static)


def _essence(form: Form) -> Hashable:
    return form and (form[0].cls, tuple(map(_essence, form[1])), form[2], form[3])


class PyTreeDef:
    """The structure of a tree. Two are equal if their classes, keys and static data are."""

    __slots__ = ("_form", "num_leaves")

    def __init__(self, form: Form, num_leaves: int) -> None:
        self._form, self.num_leaves = form, num_leaves

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The tree that has these leaves."""
        if len(given := list(leaves)) != self.num_leaves:
            raise ValueError(f"the structure has {self.num_leaves} leaves, but {len(given)} are given")
        return filled(self._form, iter(given))

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """The subtrees that `tree` has in the places of the leaves."""
        found: list[Any] = []
        matched(self._form, tree, found, is_prefix=False)
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PyTreeDef) and _essence(self._form) == _essence(other._form)

    def __hash__(self) -> int:
        return hash(_essence(self._form))

    def __repr__(self) -> str:
        return f"PyTreeDef({text_of(self._form)})"
