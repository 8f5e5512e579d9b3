"""A digest of any Python object, by its value. Unlike a pickle, it shows no address, line number or order of a set."""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import io
import os
import pathlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sharded.graph.sites import is_library

_ATOMS = (type(None), bool, int, float, complex, range, type(...), type(NotImplemented))
_STATELESS = (
    type(threading.Lock()),
    type(threading.RLock()),
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
)
_OF_CODE = (
    "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_code", "co_consts", "co_names",
    "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable",
)  # fmt: skip


class UnstableError(ValueError):
    """Something has no identity that another process could check. The message is a clause that names it."""


class Digester:
    """Takes objects apart as pickle would, but users' functions and classes by their code, wherever they are defined.

    Those of installed libraries go by name and version. `stand_in` gives what counts of an object, or the object.
    """

    def __init__(self, stand_in: Callable[[Any], Any] = lambda x: x) -> None:
        self._stand_in = stand_in
        self._known: dict[int, tuple[Any, bytes]] = {}  # with the object, so that no other gets its id
        self._depth = 0

    def __call__(self, x: Any) -> bytes:
        kind = type(x)
        if kind in _ATOMS:
            return _hashed(kind.__name__, (hex(x) if kind is int else repr(x)).encode())
        if kind is str:
            return _hashed("str", x.encode(errors="surrogatepass"))
        if kind in (bytes, bytearray):
            return _hashed("bytes", x)
        if id(x) not in self._known:
            self._known[id(x)] = x, _hashed("cycle", b"%d" % self._depth)
            self._depth += 1
            self._known[id(x)] = x, self._of_object(x)
            self._depth -= 1
        return self._known[id(x)][1]

    def _of_object(self, x: Any) -> bytes:
        kind = type(x)
        if kind in (tuple, list):
            return _hashed(kind.__name__, b"".join(map(self, x)))
        if kind in (set, frozenset):
            return _hashed("set", b"".join(sorted(map(self, x))))
        if kind in (np.ndarray, np.memmap) and not x.dtype.hasobject:
            data = np.ascontiguousarray(x).reshape(-1).view(np.uint8) if x.nbytes else b""
            return _hashed("array", self((x.dtype, x.shape)), data)
        if (other := self._stand_in(x)) is not x:
            return _hashed(kind.__name__, self(other))
        return _hashed("function" if kind is types.FunctionType else "object", self(_parts_of(x)))


def _hashed(kind: str, *contents: Any) -> bytes:
    digest = hashlib.sha256(kind.encode() + b"\0")
    for content in contents:
        digest.update(content)
    return digest.digest()


def _parts_of(x: Any) -> Any:
    kind = type(x)
    if kind in (dict, types.MappingProxyType):
        return "dict", list(x.items())
    if isinstance(x, np.dtype):
        return "dtype", repr(x)
    if isinstance(x, type):
        return _parts_of_class(x)
    if kind is types.FunctionType:
        return _parts_of_function(x)
    if kind is types.CodeType:
        return [getattr(x, name) for name in _OF_CODE]
    if isinstance(x, types.ModuleType):
        return _name_in(x.__name__, "") or {name: own for name, own in vars(x).items() if name[:2] != "__"}
    if kind is types.MethodType:
        return kind, x.__func__, x.__self__
    if kind in (staticmethod, classmethod):
        return kind, x.__func__
    if kind is property:
        return kind, x.fget
    if kind is functools.cached_property:
        return kind, x.func
    if isinstance(x, _STATELESS):
        return kind
    if isinstance(x, io.TextIOBase) and x in (sys.stdout, sys.stderr):
        return "output"
    if dataclasses.is_dataclass(x) and kind.__module__.startswith("sharded."):
        return kind, [getattr(x, field.name) for field in dataclasses.fields(x) if field.compare]
    return _reduced(x)


def _reduced(x: Any) -> Any:
    kind = type(x)
    try:
        reduced: Any = reduce(x) if (reduce := copyreg.dispatch_table.get(kind)) else x.__reduce_ex__(4)
    except Exception:  # a class may refuse in any way
        raise UnstableError(f"a {kind.__name__}, which has no value that another process could compare") from None
    if isinstance(reduced, str):  # a global, such as a ufunc or a function with a cache
        module = getattr(x, "__module__", None) or kind.__module__
        return kind, _name_in(module, reduced) or (reduced, getattr(x, "__wrapped__", None))
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if type(state) is dict:
        cached = functools.cached_property
        state = {name: own for name, own in state.items() if not isinstance(getattr(kind, str(name), None), cached)}
    return make, arguments, state or None if type(state) is dict else state, list(items or ()), list(pairs or ())


def _name_in(module: str, name: str) -> tuple[str, ...] | None:
    """None unless the module is a library's."""
    found = sys.modules.get(module)
    file = getattr(found, "__file__", None)
    if found is None or module == "__main__" or not (is_library(file) if file else not hasattr(found, "__path__")):
        return None
    return module, name, str(vars(sys.modules.get(module.partition(".")[0], found)).get("__version__"))


def _parts_of_class(x: type) -> Any:
    """A user's is without what Python notes in it, such as its line, and what `copyreg` adds later."""
    if name := _name_in(x.__module__, x.__qualname__):
        methods = (own for own in vars(x).values() if isinstance(own, types.FunctionType))
        is_there = getattr(sys.modules[x.__module__], x.__qualname__, None) is x
        if is_there or all(is_library(own.__code__.co_filename) for own in methods):  # `exec` says "builtins"
            return name
    members = {
        key: own
        for key, own in vars(x).items()
        if key != "_abc_impl" and (key[:2] != "__" or isinstance(own, types.FunctionType | classmethod | staticmethod))
    }
    return x.__name__, x.__bases__, sorted(members.items())


def _parts_of_function(x: types.FunctionType) -> Any:
    code = x.__code__
    name = _name_in(x.__globals__.get("__name__", ""), code.co_qualname) if is_library(code.co_filename) else None
    if name and "<" not in code.co_qualname and x.__module__ == name[0]:
        return name
    codes = list(_codes_in(code))
    names = sorted({name for own in codes for name in own.co_names})
    variables = [_as_used(_contents(cell), names) for cell in x.__closure__ or ()]
    if name is None:
        instructions = [each for own in codes for each in dis.get_instructions(own)]
        used = sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        variables += [(own, _as_used(x.__globals__[own], names)) for own in used if own in x.__globals__]
        variables += [_imported(each.argval, x) for each in instructions if each.opname == "IMPORT_NAME"]
    return name, code, x.__defaults__, x.__kwdefaults__, variables, {} if name else vars(x)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _as_used(x: Any, names: list[str], above: tuple[Any, ...] = ()) -> Any:
    """Of a user's module, the members that a function names."""
    if not isinstance(x, types.ModuleType) or _name_in(x.__name__, ""):
        return x
    members = {} if x in above else vars(x)
    return {name: _as_used(members[name], names, (*above, x)) for name in names if name in members}


def _imported(module: str, function: types.FunctionType) -> Any:
    """The source of a user's package that a function imports itself, and which this process may never have run."""
    tops = {module.partition(".")[0], (function.__globals__.get("__package__") or "").partition(".")[0]}
    sources = []
    for top in sorted(tops - {"", "__main__"}):
        if spec := importlib.util.find_spec(top):
            folders = spec.submodule_search_locations or ()
            files = [
                file
                for folder in folders
                if not is_library(folder + os.sep)
                for file in pathlib.Path(folder).rglob("*.py")
            ]
            if not folders and spec.origin and spec.has_location and not is_library(spec.origin):
                files = [pathlib.Path(spec.origin)]
            sources += [file.read_bytes() for file in sorted(files)]
    return sources
