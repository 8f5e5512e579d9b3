"""A digest of any Python object, by its value. Unlike a pickle, it shows no address, line number or order of a set."""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import itertools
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
_IN_THE_MANIFEST = sys.stdlib_module_names | {"sharded", "numpy"}
"""The packages whose releases tell their code."""
_OF_CODE = (
    "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_code", "co_consts", "co_names",
    "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable",
)  # fmt: skip


class UnstableError(ValueError):
    """Something has no identity that another process could check. The message is a clause that names it."""


class Digester:
    """Takes objects apart as pickle would, but users' functions and classes by their code, wherever they are defined.

    Those of libraries go by name and source files. `stand_in` gives what counts of an object, or the object.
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
        return _name_in(x.__name__, "") or _members_of(x)
    if kind is types.MethodType:
        return kind, x.__func__, x.__self__
    if kind in (staticmethod, classmethod):
        return kind, x.__func__
    if kind is property:
        return kind, x.fget, x.fset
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
        return kind, _name_in(module, reduced) or (reduced, _members_of(x))
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if type(state) is dict:
        cached = functools.cached_property
        state = {name: own for name, own in state.items() if not isinstance(getattr(kind, str(name), None), cached)}
    return make, arguments, state or None if type(state) is dict else state, list(items or ()), list(pairs or ())


def _name_in(module: str, name: str) -> tuple[str, ...] | None:
    """None unless the module is a library's or is compiled."""
    if module == "__main__" or module not in sys.modules:
        return None
    package = vars(sys.modules.get(top := module.partition(".")[0], sys.modules[module]))
    file = getattr(sys.modules[module], "__file__", None) or package.get("__file__")
    if is_library(file) if file else top in _IN_THE_MANIFEST:
        return module, name, str(package.get("__version__")), _sources_of(top)
    if file and file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return module, name, _read(file)
    return None


def _members_of(x: Any) -> list[tuple[str, Any]]:
    """Without what Python notes in a class or a module, such as its line, and what `copyreg` adds later."""
    return sorted(
        (name, own)
        for name, own in getattr(x, "__dict__", {}).items()
        if name != "_abc_impl" and (name[:2] != "__" or callable(own) or hasattr(type(own), "__get__"))
    )


def _parts_of_class(x: type) -> Any:
    if name := _name_in(x.__module__, x.__qualname__):
        methods = (own for own in vars(x).values() if isinstance(own, types.FunctionType))
        is_there = getattr(sys.modules[x.__module__], x.__qualname__, None) is x
        if is_there or all(is_library(own.__code__.co_filename) for own in methods):  # `exec` says "builtins"
            return name
    return x.__name__, type(x), x.__bases__, _members_of(x)


def _parts_of_function(x: types.FunctionType) -> Any:
    code = x.__code__
    name = _name_in(x.__globals__.get("__name__", ""), code.co_qualname) if is_library(code.co_filename) else None
    if name and "<" not in code.co_qualname and x.__module__ == name[0]:
        return name
    variables = [_contents(cell) for cell in x.__closure__ or ()]
    if name is None:
        variables += _named_by(x)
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


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """Its globals, and the packages that it imports itself, which this process may never have run.

    Of a user's module, only a member counts, where the code takes that at once. Otherwise all of it does.
    """
    variables = function.__globals__
    steps = [each for code in _codes_in(function.__code__) for each in dis.get_instructions(code)]
    steps = [each for each in steps if each.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield [_sources_of(own.partition(".")[0]) for own in (step.argval, variables.get("__package__") or "")]
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in variables:
            x = variables[step.argval]
            for after in itertools.islice(steps, at + 1, None):
                is_users = isinstance(x, types.ModuleType) and not _name_in(x.__name__, "")
                if not (is_users and after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in vars(x)):
                    break
                x = vars(x)[after.argval]
            yield step.argval, x
        elif step.opname == "LOAD_GLOBAL" and step.argval in ("globals", "eval", "exec"):
            yield {name: own for name, own in variables.items() if name[:2] != "__"}


def _sources_of(package: str) -> str:
    """A digest of its Python files. A version is not enough: users install their own packages again and again."""
    if package in ("", "__main__"):
        return ""
    if (module := sys.modules.get(package)) is not None:
        folders, file = vars(module).get("__path__"), vars(module).get("__file__")
    elif spec := importlib.util.find_spec(package):
        folders, file = spec.submodule_search_locations, spec.origin if spec.has_location else None
    else:
        return ""
    paths = {path: is_library(path + os.sep) for path in folders or filter(None, [file])}
    if package in _IN_THE_MANIFEST and all(paths.values()):  # a user's module may have the name of one of Python's
        return ""
    return "".join((_read_once if is_installed else _read)(path) for path, is_installed in paths.items())


def _read(path: str) -> str:
    """A digest of a file, or of the Python files in a folder."""
    digest = hashlib.sha256()
    for file in filter(os.path.isfile, [pathlib.Path(path), *sorted(pathlib.Path(path).rglob("*.py"))]):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


_read_once = functools.cache(_read)
