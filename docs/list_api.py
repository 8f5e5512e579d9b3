"""Prints docs/api.md from the docstrings: python docs/list_api.py > docs/api.md"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

import sharded as sh
from sharded.planner.explain.report import Collective, PlanStage
from sharded.runtime.stats import Stats

INTRODUCTION = """\
# API reference

What `sharded` has beyond NumPy. The functions that it shares with NumPy are in [functions.md](functions.md).
Every name is in `sh`, after `import sharded as sh`. `sh.P` is `sh.PartitionSpec`, and `sh.ndarray` is `sh.Array`.

`python docs/list_api.py > docs/api.md` writes this page.
"""
TOPICS = {
    "Running": ("control", "runtime"),
    "Files": ("files", "restoring"),
    "Arrays": ("array", "lifetime", "ops", "linalg.fitting"),
    "Sharding": ("sharding", "ops.placement"),
    "Plans and pictures": ("planner", "display", "advice"),
    "Transforms": ("transforms",),
}
MADE_BY_USERS = (
    sh.ClusterModel,
    sh.Mesh,
    sh.NamedSharding,
    sh.PartitionSpec,
    sh.SingleDeviceSharding,
    sh.custom_jvp,
    sh.scope,
)
RETURNED = {"stats": (Stats,), "Plan": (PlanStage, Collective)}
"""Classes that have no public name, by the entry that gives them."""
OWN_STREAMS = ("Generator", "RandomState", "default_rng")
"""NumPy has these names too, with other numbers."""
NUMPY_CLASSES = {
    sh.Array: np.ndarray,
    sh.random.Generator: np.random.Generator,
    sh.random.RandomState: np.random.RandomState,
}
"""The members that a class shares with NumPy's are only named."""


def signature(function: Any, is_method: bool = False) -> str:
    """Without annotations, which the docstring says more briefly."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()][is_method:]
    written = str(found.replace(parameters=bare, return_annotation=found.empty))
    written = re.sub(r"\d+0{6}\.0", lambda number: f"{float(number[0]):g}", written)
    return re.sub(r"<class '(\w+)'>", r"\1", re.sub(r" at 0x\w+", "", written))


def text(member: object) -> str:
    """The docstring, with its list of arguments as Markdown."""
    body, _, arguments = (inspect.cleandoc(member.__doc__ or "")).partition("Args:\n")
    return (body + re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments).replace("\n        ", "\n  ")).strip()


@functools.cache
def definition(kind: type) -> tuple[str, str]:
    """The module and the source of a class, whose `__module__` is only its public namespace."""
    for path, module in list(sys.modules.items()):
        if path.startswith("sharded.") and vars(module).get(kind.__name__) is kind:
            source = inspect.getsource(module)
            for node in ast.parse(source).body:
                if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                    return path, f"{ast.get_source_segment(source, node)}\n"
    raise LookupError(f"no module defines {kind}")


def attributes(kind: type) -> dict[str, str]:
    """What the class and its bases declare or assign to `self`, each with the text under its declaration."""
    source = "".join(definition(base)[1] for base in kind.__mro__ if base.__module__.startswith("sharded"))
    declared = re.findall(r'(?m)^    (\w+): .*\n(?:    """((?s:.*?))""")?', source)
    return dict.fromkeys(re.findall(r"self\.(\w+)(?=[\w., ]*(?::.*)? = )", source), "") | dict(declared)


def members(kind: type) -> Iterator[str]:
    """A table of those that have a description, and then the names of the others."""
    described, fields, plain = [], attributes(kind), []
    base, inherited = kind.__mro__[1], ()
    if base is tuple or base.__name__ in sh.__all__:
        yield f"A `{base.__name__}`."
        inherited = dir(base)
    for name in sorted({*dir(kind), *fields}.difference(inherited)):
        if name.startswith("_"):
            continue
        member = inspect.getattr_static(kind, name, None)
        is_method = inspect.isfunction(member)
        words = member.__doc__ if is_method or isinstance(member, property) else fields.get(name)
        is_numpys = hasattr(NUMPY_CLASSES.get(kind), name) and name != "ptp"  # NumPy 2.2 has a stub that raises
        if words and not is_numpys:
            summary = " ".join(words.split()).replace("|", r"\|")
            described.append(f"| `{name}{signature(member, is_method) if is_method else ''}` | {summary} |")
        elif f"`{name}`" not in text(kind):
            plain.append(f"`{name}`")
    if described:
        yield "\n".join(["| member | meaning |", "|---|---|", *described])
    if plain:
        yield f"{'Also' if described else 'Members'}: {', '.join(plain)}"


def entry(name: str, member: Any) -> Iterator[str]:
    is_class = inspect.isclass(member)
    yield f"### `{name}{signature(member) if not is_class or member in MADE_BY_USERS else ''}`"
    yield text(member)
    if is_class and not issubclass(member, BaseException):
        yield from members(member)


def topic_of(member: Any) -> str | None:
    if not getattr(member, "__module__", "").startswith("sharded"):
        return None
    home = definition(member)[0] if inspect.isclass(member) else inspect.unwrap(member).__globals__["__name__"]
    module = home.removeprefix("sharded.")
    matches = [(len(start), topic) for topic, starts in TOPICS.items() for start in starts if module.startswith(start)]
    return max(matches)[1] if matches else None


def page() -> str:
    sections: dict[str, list[str]] = defaultdict(list, {topic: [] for topic in TOPICS})
    for name in sh.__all__:
        member = getattr(sh, name)
        if isinstance(member, ModuleType):
            for own in sorted(member.__all__):
                if own in OWN_STREAMS or not hasattr(getattr(np, name, None), own):
                    sections[f"`sh.{name}`"] += entry(f"{name}.{own}", getattr(member, own))
        elif (name in ("load", "save") or not hasattr(np, name)) and name != "P" and (topic := topic_of(member)):
            sections[topic] += entry(name, member)
            for kind in RETURNED.get(name, ()):
                sections[topic] += entry(kind.__name__, kind)
    parts = [part for topic, entries in sections.items() for part in (f"## {topic}", *entries) if part and entries]
    anchors = {topic: re.sub(r"[`.]", "", topic).lower().replace(" ", "-") for topic in sections if sections[topic]}
    contents = ", ".join(f"[{topic}](#{anchor})" for topic, anchor in anchors.items())
    return "\n\n".join([INTRODUCTION.strip(), f"Contents: {contents}", *parts]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
