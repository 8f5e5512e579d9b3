"""Which objects are the branches of a tree, and how each kind is taken apart and put together."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum
from typing import Any, ClassVar

import numpy as np

from sharded.array import Array
from sharded.sharding.shardings import PartitionSpec
from sharded.trees.hidden import holds_arrays, is_ours

Parts = tuple[Sequence[Any], Sequence[Any], Any, Any]
"""A branch's children; their keys; its static data; and what else rebuilds it, which is no part of a structure."""

MOST_CLASSES = 1024


@dataclasses.dataclass(frozen=True)
class Key:
    """One step of the path to a leaf."""

    value: Any

    def __str__(self) -> str:
        return f"[{self.value!r}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class DictKey(Key):
    key = property(lambda self: self.value)


class SequenceKey(Key):
    idx = property(lambda self: self.value)


class GetAttrKey(Key):
    name = property(lambda self: self.value)

    def __str__(self) -> str:
        return f".{self.value}"


class Branch:
    """A kind of branch: a list or a tuple, unless a subclass says otherwise."""

    is_implicit: ClassVar[bool] = False
    """Whether it is a dataclass that nobody has registered, and so may not be meant as a tree."""

    has_fields: ClassVar[bool] = False
    """Whether its keys are the names of attributes, and its static data is pairs of a name and a value."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.family: type = next((each for each in (dict, list, tuple) if issubclass(cls, each)), cls)
        """Branches of one family can match."""

    def split(self, node: Any) -> Parts:
        return node, range(len(node)), None, None

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        return self.cls(children)

    def step(self, key: Any) -> Key:
        return SequenceKey(key)

    def text(self, children: Sequence[str], keys: Sequence[Any], static: Any) -> str:
        if self.family is list:
            return f"[{', '.join(children)}]"
        return f"({', '.join(children)}{',' * (len(children) == 1)})"

    def __reduce__(self) -> Any:
        return branch_of, (self.cls,)


class _Nothing(Branch):
    def split(self, node: None) -> Parts:
        return (), (), None, None

    def build(self, *_: Any) -> None:
        return None

    def text(self, *_: Any) -> str:
        return "None"


class _NamedTuple(Branch):
    def build(self, children: Sequence[Any], *_: Any) -> Any:
        return self.cls(*children)

    def step(self, key: Any) -> Key:
        return GetAttrKey(self.cls._fields[key])  # type: ignore[attr-defined]

    def text(self, children: Sequence[str], keys: Sequence[Any], static: Any) -> str:
        return f"{self.cls.__name__}({', '.join(map('{}={}'.format, self.cls._fields, children))})"  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256, typed=True)
def _sorted_keys(*keys: Any) -> tuple[Any, ...]:
    try:
        return tuple(sorted(keys))
    except TypeError:
        return tuple(sorted(keys, key=lambda key: (type(key).__name__, repr(key))))


class _Dict(Branch):
    """Its leaves come in the order of the sorted keys, as in JAX, but it keeps its own order."""

    def split(self, node: Any) -> Parts:
        keys = _sorted_keys(*(order := tuple(node)))
        return [node[key] for key in keys], keys, None, order

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        built = dict.fromkeys(rest)
        for key, child in zip(keys, children):
            built[key] = child
        return built

    def step(self, key: Any) -> Key:
        return DictKey(key)

    def text(self, children: Sequence[str], keys: Sequence[Any], static: Any) -> str:
        return "{" + ", ".join(map("{!r}: {}".format, keys, children)) + "}"


@dataclasses.dataclass(frozen=True)
class _Emptied:
    """A dict of a subclass without its items, whose copies have what else it has, such as a default."""

    order: tuple[Any, ...]
    blank: Any = dataclasses.field(compare=False)


class _DictSubclass(_Dict):
    def split(self, node: Any) -> Parts:
        children, keys, _, order = super().split(node)
        if isinstance(node, OrderedDict):
            children, keys = list(node.values()), order
        blank = self._copy(node)
        blank.clear()
        return children, keys, None, _Emptied(order, blank)

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        built = self._copy(rest.blank)
        for key, child in super().build(children, keys, static, rest.order).items():
            built[key] = child
        return built

    def _copy(self, node: Any) -> Any:
        """`dict.copy` forgets the class, which is mended where that has no constructor of its own."""
        if type(copy := node.copy()) is dict and self.cls.__init__ is dict.__init__:  # type: ignore[misc]
            copy = self.cls(copy)
            getattr(copy, "__dict__", {}).update(getattr(node, "__dict__", ()))
        return copy


class _Object(Branch):
    """A class whose children are attributes."""

    has_fields = True

    def step(self, key: Any) -> Key:
        return GetAttrKey(key)

    def text(self, children: Sequence[str], keys: Sequence[Any], static: Any) -> str:
        fields = [*map("{}={}".format, keys, children), *(f"{name}={value!r}" for name, value in static)]
        return f"{self.cls.__name__}({', '.join(fields)})"


class Constructed(_Object):
    """A class whose constructor takes the named attributes."""

    def __init__(self, cls: type, data: Iterable[str], static: Iterable[str]) -> None:
        super().__init__(cls)
        self._data, self._static = tuple(data), tuple(static)

    def split(self, node: Any) -> Parts:
        static = tuple([(name, getattr(node, name)) for name in self._static])
        return [getattr(node, name) for name in self._data], self._data, static, None

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        return self.cls(**dict(zip(keys, children)), **dict(static))


_UNSET = object()


class Dataclass(_Object):
    """It is rebuilt as a copy is, without `__init__` or `__post_init__`, which might refuse or change the leaves."""

    def __init__(self, cls: type, static: Collection[str] | None = None) -> None:
        """Without `static`, the fields say which they are."""
        super().__init__(cls)
        self._fields, self._is_told = {field.name: field for field in dataclasses.fields(cls)}, static is not None
        marked = [name for name, field in self._fields.items() if field.metadata.get("static")]
        self.marked = frozenset(marked if static is None else static)

    def split(self, node: Any, is_static: Callable[[Any], bool] | None = None) -> Parts:
        """`is_static` can make further fields so, by their values."""
        children, keys, static, rest = [], [], [], []
        for name, field in self._fields.items():
            if (value := getattr(node, name, _UNSET)) is _UNSET:
                continue
            if name in self.marked or (type(value) is not Array and self._stays(field, value, is_static)):
                static.append((name, value))
            else:
                children.append(value)
                keys.append(name)
        for name, value in getattr(node, "__dict__", {}).items():
            if name in self._fields or isinstance(getattr(self.cls, name, None), functools.cached_property):
                continue
            if holds_arrays(value, Array | np.ndarray):
                children.append(value)
                keys.append(name)
            else:
                rest.append((name, value))
        return children, tuple(keys), tuple(static), tuple(rest)

    def _stays(self, field: dataclasses.Field[Any], value: Any, is_static: Callable[[Any], bool] | None) -> bool:
        return bool(is_static and is_static(value)) or (not self._is_told and _is_setting(field, value))

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        built: Any = object.__new__(self.cls)
        for name, value in (*zip(keys, children), *static, *rest):
            object.__setattr__(built, name, value)
        return built


class ImplicitDataclass(Dataclass):
    is_implicit = True


def _is_setting(field: dataclasses.Field[Any], value: Any) -> bool:
    """What no array could stand for. Text and dtypes must be declared, since a map may put them in any field."""
    if isinstance(value, Enum):
        return True
    if isinstance(value, str | bytes):
        return bool(re.search(r"\b(str|bytes|Literal)\b", str(field.type))) or "dtype" in field.name
    if isinstance(value, np.dtype):
        return "dtype" in f"{field.name} {field.type}".lower()
    return callable(value) and branch_of(type(value)) is None and not holds_arrays(value)


class Custom(Branch):
    """A class that the user's functions take apart and put together."""

    def __init__(self, cls: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]) -> None:
        super().__init__(cls)
        self.family, self._flatten, self._unflatten = cls, flatten, unflatten

    def split(self, node: Any) -> Parts:
        parts = self._flatten(node)
        if not isinstance(parts, tuple | list) or len(parts) != 2 or isinstance(parts[0], Array | np.ndarray):
            raise TypeError(f"the function that flattens a {self.cls.__name__} must return ([children], static data)")
        children = tuple(parts[0])
        return children, range(len(children)), parts[1], None

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        return self._unflatten(static, tuple(children))

    def text(self, children: Sequence[str], keys: Sequence[Any], static: Any) -> str:
        return f"{self.cls.__name__}[{static!r}]({', '.join(children)})"


class _OfJax(Custom):
    """A class that is registered with JAX. Its static data is JAX's structure of this one level."""

    def __init__(self, cls: type) -> None:
        Branch.__init__(self, cls)

    def split(self, node: Any) -> Parts:
        pairs, level = sys.modules["jax"].tree_util.tree_flatten_with_path(node, lambda each: each is not node)
        steps = [path[0] for path, _ in pairs]
        keys = tuple(getattr(step, "name", getattr(step, "key", number)) for number, step in enumerate(steps))
        return [child for _, child in pairs], keys, level, None

    def build(self, children: Sequence[Any], keys: Sequence[Any], static: Any, rest: Any) -> Any:
        return static.unflatten(children)

    def step(self, key: Any) -> Key:
        return GetAttrKey(key) if isinstance(key, str) else SequenceKey(key)


_REGISTERED: dict[type, Branch] = {
    type(None): _Nothing(type(None)),
    list: Branch(list),
    tuple: Branch(tuple),
    dict: _Dict(dict),
}


class _Branches(dict[type, Branch | None]):
    """By class, and None for that of a leaf."""

    def __missing__(self, cls: type) -> Branch | None:
        if len(self) > MOST_CLASSES:  # a program may go on making them
            self.clear()
        return self.setdefault(cls, _REGISTERED.get(cls) or _inferred(cls))


def _inferred(cls: type) -> Branch | None:
    if issubclass(cls, dict):
        return _DictSubclass(cls)
    if issubclass(cls, list | tuple) and not issubclass(cls, PartitionSpec):
        return _NamedTuple(cls) if hasattr(cls, "_fields") else Branch(cls)
    names = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
    if is_ours(cls) or {"__array__", "__array_interface__"} & names or {"shape", "dtype", "__getitem__"} <= names:
        return None
    if (is_node := getattr(sys.modules.get("jax.tree_util"), "is_tree_node", None)) and is_node(cls):
        return _OfJax(cls)
    return ImplicitDataclass(cls) if dataclasses.is_dataclass(cls) else None


BRANCHES = _Branches()


def branch_of(cls: type) -> Branch | None:
    return BRANCHES[cls]


def register(cls: Any, make: Callable[[type], Branch]) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"only a class can be registered as a tree, not this {type(cls).__name__}")
    if cls in _REGISTERED or cls is Array:
        raise ValueError(f"{cls.__name__} is already {'a leaf' if cls is Array else 'registered as a tree'}")
    _REGISTERED[cls] = BRANCHES[cls] = make(cls)
