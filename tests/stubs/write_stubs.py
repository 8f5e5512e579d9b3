"""Writes the .pyi stubs from the running package: python tests/stubs/write_stubs.py

They declare what a type checker cannot read in the source: the members attached to `Array`, the ufuncs, the
`out_sharding` keyword, and results whose type depends on an argument.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import sharded as sh
from sharded.interop.dtypes import NUMPYS_OWN
from sharded.ops.base import ufuncs
from sharded.ops.operators import OPERATORS

ROOT = Path(__file__).parents[2]
HEADER = """\
# Written by `python tests/stubs/write_stubs.py`: do not edit.
# mypy: disable-error-code="overload-overlap, override"
"""


def when(result: str, **arguments: str | None) -> tuple[str, dict[str, str | None]]:
    """An overload: the result if these parameters have these types. A parameter that is None is left out."""
    return result, arguments


NO, YES = "Literal[False]", "Literal[True]"
PAIR, ARRAYS = "tuple[Array, Array]", "tuple[Array, ...]"
AS_IN_SOURCE = when("")
KEEP_TREES = "all_gather all_to_all pmax pmean pmin ppermute psum psum_scatter pvary scale_gradient stop_gradient"


def by_flag(flag: str, result: str) -> list[Any]:
    return [when("Array", **{flag: NO}), when(result, **{flag: YES}), AS_IN_SOURCE]


def placing(tree: str) -> list[Any]:
    """Every leaf becomes an array. No overload takes both leaves and branches, or NumPy's arrays would give Any."""
    kinds = {"Leaf": "Array", "Tree": "Tree", "Mapping[Key, Leaf]": "dict[Key, Array]", "list[AnyLeaf]": "list[Array]"}
    return [when(result, **{tree: kind}) for kind, result in {**kinds, "Branch": "Any"}.items()]


OVERLOADS: dict[str, list[Any]] = {
    **{f"atleast_{n}d": ["(ary: ArrayLike, /) -> Array", when(ARRAYS)] for n in (1, 2, 3)},
    **{name: [when("Tree", x="Tree"), AS_IN_SOURCE] for name in KEEP_TREES.split()},
    "average": by_flag("returned", PAIR),
    "block_until_ready": [when("T", tree="T")],
    "compute": [when("tuple[*Ts]", arrays="*Ts")],
    "device_get": [
        when("np.ndarray", tree="Array"),
        when("Any", tree="Record"),
        when("dict[Key, np.ndarray]", tree="Mapping[Key, Array]"),
        when("list[np.ndarray]", tree="list[Array]"),
        when("tuple[np.ndarray, ...]", tree=ARRAYS),
        AS_IN_SOURCE,
    ],
    "device_put": placing("x"),
    "common_type": [when("type[np.inexact]")],
    "fromfunction": [when("T", function="Callable[..., T]")],
    "grad": [when("Gradient", argnums="Literal[0]", has_aux=NO), AS_IN_SOURCE],
    "gradient": [when("Array", axis="int"), AS_IN_SOURCE],
    "indices": by_flag("sparse", ARRAYS),
    "intersect1d": by_flag("return_indices", "tuple[Array, Array, Array]"),
    "jit": [when("Function", fun="Function"), when("Callable[[Function], Function]", fun="None")],
    "jvp": [when("tuple[T, T]", fun="Callable[..., T]", has_aux=NO), AS_IN_SOURCE],
    "linspace": by_flag("retstep", PAIR),
    "polyfit": [when("Array", full=NO, cov=NO), when(ARRAYS)],
    "reshard": placing("xs"),
    "shard_map": [when("Callable[..., T]", f="Callable[..., T]"), AS_IN_SOURCE],
    "unique": [
        when("Array", return_index=NO, return_inverse=NO, return_counts=NO),
        *(when(ARRAYS, **{f"return_{flag}": YES}) for flag in ("index", "inverse", "counts")),
        AS_IN_SOURCE,
    ],
    "value_and_grad": [
        when("ValueAndGradient[Array]", argnums="Literal[0]", has_aux=NO),
        when("ValueAndGradient[tuple[Array, Any]]", argnums="Literal[0]", has_aux=YES),
        AS_IN_SOURCE,
    ],
    "vjp": [when("tuple[T, Callable[..., tuple[Any, ...]]]", fun="Callable[..., T]", has_aux=NO), AS_IN_SOURCE],
    "vmap": [when("Callable[..., T]", fun="Callable[..., T]")],
    "where": [when(ARRAYS, x=None, y=None), "(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array"],
    "with_sharding_constraint": placing("x"),
    "linalg.qr": [
        when("QRResult", mode="Literal['reduced', 'complete']"),
        when("Array", mode="Literal['r']"),
        when(PAIR, mode="Literal['raw']"),
        AS_IN_SOURCE,
    ],
    "linalg.svd": [when("SVDResult", compute_uv=YES), when("Array", compute_uv=NO), AS_IN_SOURCE],
    "special.logsumexp": by_flag("return_sign", PAIR),
    **{f"Array.{name}": ["(self, other: ArrayLike, /) -> Array"] for name in OPERATORS},
    **{f"Array.__{name}__": ["(self) -> Array"] for name in ("abs", "invert", "neg", "pos")},
    **{f"Array.__{name}__": [f"(self, other: ArrayLike, /) -> {PAIR}"] for name in ("divmod", "rdivmod")},
    "Array.__round__": ["(self, ndigits: int) -> Array", "(self, ndigits: None = None) -> Any"],
}  # fmt: skip
"""Each is the text of a signature, or made by `when` from the function's own."""
PROPERTIES = {"at": "At", "flags": "Flags", "grad": "Array | Any"}
"""Those whose getter is a class; and `grad`, which programs use after `backward()` without testing for None."""
HINTS = re.findall(r"(?m)^(?:class )?([A-Z]\w*)", (ROOT / "sharded/hints.pyi").read_text())
MODULES = {"builtins": "builtins", "np": "numpy"}
SHARED = {
    "Array": "sharded.array", "ArrayLike": "sharded.ops.base.operands", "Callable": "collections.abc",
    "Mapping": "collections.abc", "Any": "typing", "Literal": "typing", "overload": "typing",
    **MODULES, **dict.fromkeys(HINTS, "sharded.hints"),
}  # fmt: skip
"""Where the names in `OVERLOADS` come from."""


@functools.cache
def imports_of(module: str) -> dict[str, str]:
    """The module that each imported name comes from."""
    found = {}
    for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(module)))):
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                names = importlib.import_module(node.module).__all__ if alias.name == "*" else [alias.name]
                found |= dict.fromkeys(names, node.module)
        elif isinstance(node, ast.Import):
            found |= {alias.asname or alias.name: alias.name for alias in node.names}
    return found


def home_of(function: Any) -> str:
    """Its `__module__` may be only its public namespace."""
    return function.__module__ if inspect.isclass(function) else inspect.unwrap(function).__globals__["__name__"]


def docstring(text: str | None) -> str:
    text = inspect.cleandoc(text or "").replace("\\", "\\\\")
    return textwrap.indent(f'\n"""{text}{chr(10) if chr(10) in text else ""}"""', "    ") if text else " ..."


class Text(str):
    """Stands in a signature as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def narrowed(signature: inspect.Signature, result: str, arguments: dict[str, str | None]) -> inspect.Signature:
    """A parameter whose new type excludes its default is required: by keyword, if an optional one comes before it."""
    assert arguments.keys() <= signature.parameters.keys(), (signature, arguments)
    parameters: list[Parameter] = []
    by_keyword = False
    for each in signature.parameters.values():
        if (kind := arguments.get(each.name, each.annotation)) is None:
            continue
        if each.name in arguments and each.default is not each.empty and repr(each.default) not in kind:
            each = each.replace(default=each.empty)
            by_keyword |= any(earlier.default is not each.empty for earlier in parameters)
        if by_keyword and each.kind is each.POSITIONAL_OR_KEYWORD:
            each = each.replace(kind=each.KEYWORD_ONLY)
        parameters.append(each.replace(annotation=kind))
    return signature.replace(parameters=parameters, return_annotation=result or signature.return_annotation)


def written(signature: inspect.Signature, is_method: bool) -> str:
    parameters = []
    for each in signature.parameters.values():
        is_plain = each.default is each.empty or type(each.default) in (type(None), bool, int, float, str)
        annotation = Text("Any" if each.annotation is each.empty else each.annotation)
        parameters.append(each.replace(annotation=annotation, default=each.default if is_plain else Text("...")))
    if is_method:
        parameters[0] = parameters[0].replace(name="self", annotation=Parameter.empty)
    return str(signature.replace(parameters=parameters, return_annotation=Text(signature.return_annotation)))


def listed(items: list[str], brackets: str) -> str:
    """On as few lines as will hold them."""
    lines = [""]
    for item in items:
        lines += [""] if len(lines[-1]) + len(item) > 114 else []
        lines[-1] += f" {item},"
    return "\n   ".join([brackets[0], *lines]) + f"\n{brackets[1]}"


class Stub:
    """One file. It collects the imports that its annotations need."""

    def __init__(self, declared: Any, exported: ModuleType | None = None) -> None:
        self.declared, self.exported = set(declared), exported
        self.imports: dict[str, tuple[str, str]] = {}
        """For each name, its module and its clause in the import. A module itself comes from no module."""

    def name(self, name: str, home: str | None) -> str:
        """How the stub spells a name that the module `home` uses, where its own declarations may hide it."""
        scope = vars(importlib.import_module(home)) if home else {}
        if name not in scope and name not in SHARED:
            assert hasattr(builtins, name), f"{name} is not defined in {home}"
            return f"{self.name('builtins', None)}.{name}" if name in self.declared else name
        source = imports_of(home).get(name, home) if home and name in scope else SHARED[name]
        value = scope.get(name, getattr(sh, name, None))
        if name in self.declared and getattr(self.exported, name, self) is value:
            return name
        alias = f"_{name}" if name in self.declared else name
        is_module = name in MODULES or isinstance(value, ModuleType)
        module, name = ("", source) if is_module else (source, name)
        entry = module, name if alias == name else f"{name} as {alias}"
        assert self.imports.setdefault(alias, entry) == entry, f"{alias} has two meanings"
        return alias

    def spelled(self, text: str, home: str | None) -> str:
        """A type or a signature from the module `home`, in the stub's names."""
        return re.sub(r"(?<![\w.'\"])(?!self\b)[A-Za-z_]\w*(?![\w:])", lambda name: self.name(name[0], home), text)

    def function(self, key: str, function: Any, is_method: bool = False) -> Iterator[str]:
        overloads = OVERLOADS.get(key, [AS_IN_SOURCE])
        for number, each in enumerate(overloads):
            if isinstance(each, str):
                text = self.spelled(each, None)
            else:
                text = self.spelled(written(narrowed(inspect.signature(function), *each), is_method), home_of(function))
            decorator = f"@{self.name('overload', None)}\n" if len(overloads) > 1 else ""
            yield f"{decorator}def {key.rpartition('.')[2]}{text}:{docstring(None if number else function.__doc__)}"

    def property(self, name: str, member: Any) -> Iterator[str]:
        kind = PROPERTIES.get(name) or inspect.signature(member.fget).return_annotation
        result = self.spelled(kind, home_of(member.fget))
        yield f"@property\ndef {name}(self) -> {result}:{docstring(member.__doc__)}"
        if member.fset:
            signature = self.spelled(written(inspect.signature(member.fset), is_method=True), home_of(member.fset))
            yield f"@{name}.setter\ndef {name}{signature}: ..."

    def text(self, body: list[str]) -> str:
        imports = []
        for module, entries in itertools.groupby(sorted(self.imports.values()), key=lambda entry: entry[0]):
            clauses = [clause for _, clause in entries]
            line = f"from {module} import {', '.join(clauses)}" if module else f"import {', '.join(clauses)}"
            imports.append(line if len(line) <= 120 else f"from {module} import {listed(clauses, '()')}")
        return "\n".join([HEADER, *imports, "", *body, ""])


def attached_members() -> str:
    members = {name: getattr(sh.Array, name) for name in sorted(vars(sh.Array))}
    stub, body = Stub(members), []
    for name, member in members.items():
        function = member.fget if isinstance(member, property) else member
        is_code = inspect.isfunction(function) or name in PROPERTIES
        if is_code and home_of(function) != home_of(sh.Array.__len__):
            body += stub.function(f"Array.{name}", member, True) if member is function else stub.property(name, member)
    return stub.text(["class AttachedMembers:", *(textwrap.indent(each, "    ") for each in body)])


def all_names(module: ModuleType) -> str:
    return f"\n__all__ = {listed(list(map(repr, module.__all__)), '[]')}"


def ufunc_types() -> str:
    stub, body = Stub(ufuncs.__all__), []
    for name in sorted(ufuncs.__all__):
        each = getattr(ufuncs, name)
        kind = "PairUfunc" if each.nout == 2 else {1: "UnaryUfunc", 2: "BinaryUfunc"}[each.nin]
        body.append(f"{name}: {stub.name(kind, None)}")
    return stub.text([*body, all_names(ufuncs)])


def is_made(function: Any) -> bool:
    """Whether another function made it or gave it a signature, so that its source does not show one."""
    return hasattr(function, "__signature__") or "<locals>" in inspect.unwrap(function).__code__.co_qualname


def namespace(module: ModuleType) -> str:
    """Most names are only imported, so that editors find their source."""
    stub, sources, body = Stub(module.__all__, module), imports_of(module.__name__), []
    for name in sorted(module.__all__):
        value, key = getattr(module, name), f"{module.__name__}.{name}".removeprefix("sharded.")
        if key in OVERLOADS or (inspect.isfunction(value) and is_made(value)):
            body += stub.function(key, value)
        elif module is sh and name in NUMPYS_OWN:
            stub.imports[name] = "numpy", f"{name} as {name}"
        elif value is sh.bfloat16:
            stub.imports[name] = "ml_dtypes", f"{name} as {name}"
        elif name in sources:
            stub.imports[name] = sources[name], f"{name} as {name}"
        else:
            body.append(f"{name} = {value.__name__}")
    if module is sh:
        info = stub.name("NamespaceInfo", sh._array_api.__name__)
        stub.imports["lib"] = "sharded", "lib as lib"
        body += ["__version__: str", "__array_api_version__: str", f"__array_namespace_info__ = {info}"]
    return stub.text([*body, all_names(module)])


def stubs() -> dict[str, str]:
    """The text of each stub, by its path."""
    return {
        "sharded/__init__.pyi": namespace(sh),
        "sharded/attached.pyi": attached_members(),
        "sharded/linalg/__init__.pyi": namespace(sh.linalg),
        "sharded/ops/base/ufuncs.pyi": ufunc_types(),
        "sharded/random/__init__.pyi": namespace(sh.random),
        "sharded/special.pyi": namespace(sh.special),
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        (ROOT / path).write_text(text)
