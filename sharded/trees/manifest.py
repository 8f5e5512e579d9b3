"""A tree as JSON, in which each array is a number. Files have this form, so what it means must never change.

Strings, integers, booleans and None stand for themselves. All else is an object that has one of these keys:

    array                   the number of an array
    float, complex, bytes   the value as text
    scalar                  the bytes of a NumPy scalar in hexadecimal, little-endian, beside its `dtype`
    list, tuple             the children
    dict                    pairs of a key and a child
    fields                  pairs of a name and a child, beside the `class`, which is only shown, and `static` pairs
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.kernels.dtypes import is_ml_float
from sharded.trees.branches import BRANCHES, Dataclass, GetAttrKey
from sharded.trees.hidden import remedy_for
from sharded.trees.structures import Path, path_text

LONGEST_NAME = 80


class Manifest:
    """Describes a tree, and collects its arrays under names that any store allows."""

    def __init__(self, tree: Any, is_array: Callable[[Any], bool]) -> None:
        self._is_array = is_array
        self.arrays: dict[str, Any] = {}
        self.content = self._described(tree, (), "")

    def _described(self, node: Any, path: Path, name: str) -> Any:
        if (branch := BRANCHES[type(node)]) is None or node is None:
            return self._leaf(node, path, name)
        children, keys, static, _ = branch.split(node)
        steps, taken = [branch.step(key) for key in keys], set[str]()
        described = [
            self._described(child, (*path, step), f"{name}/{_member_name(step.value, taken)}")
            for child, step in zip(children, steps)
        ]
        if branch.family is dict:
            by_key = dict(zip(keys, described))
            try:
                return {"dict": [[_plain(key), by_key[key]] for key in node]}
            except TypeError as error:
                raise TypeError(f"cannot save the keys of {_where(path)}: {error}; use strings or integers") from None
        if not branch.has_fields and not (steps and isinstance(steps[0], GetAttrKey)):
            return {"tuple" if branch.family is tuple else "list": described}
        settings = []
        for key, value in static if branch.has_fields else ():
            with contextlib.suppress(TypeError):  # a function, say, which `like` brings
                settings.append([key, _plain(value.value if isinstance(value, Enum) else value)])
        fields = [[step.value, own] for step, own in zip(steps, described)]
        return {"fields": fields, "class": branch.cls.__name__, "static": settings}

    def _leaf(self, leaf: Any, path: Path, name: str) -> Any:
        with contextlib.suppress(TypeError):
            return _plain(leaf)
        if not self._is_array(leaf):
            raise TypeError(
                f"cannot save {_where(path)}, a {type(leaf).__name__}: a leaf must be an array, a number or a string. "
                f"Leave it out, mark its field as static, or {remedy_for(leaf)}"
            )
        self.arrays[name[1:]] = leaf
        return {"array": len(self.arrays) - 1}


def _where(path: Path) -> str:
    return f"tree{path_text(path)}"


def _member_name(key: Any, taken: set[str]) -> str:
    """As near to the key as is safe, also where a file system ignores case."""
    word = re.sub(r"[^\w.-]|\.$", "_", str(key)[:LONGEST_NAME], flags=re.ASCII)
    word = name = f"-{word}" if not word or word.startswith((".", "__")) or word.lower() == "zarr.json" else word
    if name.lower() in taken:
        name = f"{word}~{len(taken)}"
    taken.add(name.lower())
    return name


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in (float, complex):
        return {type(value).__name__: repr(value)}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) in (tuple, list):
        return {type(value).__name__: list(map(_plain, value))}
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        held = np.array(value)
        name = held.dtype.name if is_ml_float(held.dtype) else held.dtype.newbyteorder("<").str
        return {"scalar": _little_endian(held).tobytes().hex(), "dtype": name}
    raise TypeError(f"one is a {type(value).__name__}")


def _little_endian(x: np.ndarray) -> np.ndarray:
    """From the native order, or back to it."""
    return x if np.little_endian else x.byteswap()


class _Fields(dict[Any, Any]):
    """What an object had, with the names of those that were static."""

    static: frozenset[str] = frozenset()


def parsed(node: Any, arrays: Sequence[Array], for_like: bool = False) -> Any:
    """The tree in plain containers. An object comes back as a dict of its fields."""

    def inner(child: Any) -> Any:
        return parsed(child, arrays, for_like)

    match node:
        case None | int() | str():
            return node
        case {"array": int(number)}:
            return arrays[number]
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case {"bytes": str(text)}:
            return bytes.fromhex(text)
        case {"scalar": str(text), "dtype": str(name)}:
            return _little_endian(np.frombuffer(bytes.fromhex(text), name.removeprefix("<")))[0]
        case {"list": list(children)}:
            return list(map(inner, children))
        case {"tuple": list(children)}:
            return tuple(map(inner, children))
        case {"dict": list(pairs)}:
            return {inner(key): inner(child) for key, child in pairs}
        case {"fields": list(pairs), "static": list(static)}:
            fields = _Fields({key: inner(child) for key, child in pairs + static})
            fields.static = frozenset(key for key, _ in static)
            return fields if for_like else dict(fields)
    raise ValueError


def conformed(saved: Any, like: Any, leaf: Callable[[Any, Any, str], Any], path: Path = ()) -> Any:
    """`saved` with the classes and marked fields of `like`. `leaf` takes a saved leaf, `like`'s, and its place."""
    branch, is_container = BRANCHES[type(like)], isinstance(saved, dict | list | tuple)
    if like is None and saved is None:
        return None
    if branch is None and not is_container and saved is not None:
        return leaf(saved, like, _where(path))
    if branch is not None and branch.family in (list, tuple) and isinstance(saved, Array) and saved.ndim:
        saved, is_container = [row.copy() for row in saved], True  # arrays of one shape are saved stacked
    if branch is None or like is None or not is_container:
        raise ValueError(f"{_where(path)} was saved as {_noun(saved)}, but like has {_noun(like)}")
    children, keys, static, rest = branch.split(like)
    steps = [branch.step(key) for key in keys]
    by_key = saved if isinstance(saved, dict) else dict(enumerate(saved))
    wanted = [step.value for step in steps] if isinstance(saved, dict) else keys
    spared = {*wanted, *getattr(saved, "static", ()), *(dict(static) if branch.has_fields else ())}
    if missing := [key for key in wanted if key not in by_key]:
        raise ValueError(f"{_where(path)} was saved without {missing[0]!r}, which like has")
    if extra := [key for key in by_key if key not in spared]:
        raise ValueError(f"{_where(path)} was saved with {extra[0]!r}, which like lacks")
    made = [conformed(by_key[key], child, leaf, (*path, step)) for key, child, step in zip(wanted, children, steps)]
    if isinstance(branch, Dataclass):
        static = [(name, own if name in branch.marked else _setting(by_key, name, own)) for name, own in static]
    return branch.build(made, keys, static, rest)


def _setting(saved: dict[Any, Any], name: str, like: Any) -> Any:
    """Text or a member of an enum, which nobody has marked as static, may be state: the phase of a schedule, say."""
    if name not in saved or not isinstance(like, str | bytes | Enum):
        return like
    return type(like)(saved[name]) if isinstance(like, Enum) and saved[name] is not None else saved[name]


def _noun(value: Any) -> str:
    return "None" if value is None else f"a {'dict' if type(value) is _Fields else type(value).__name__}"
