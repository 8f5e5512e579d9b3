"""Prints docs/api.md from the docstrings: python docs/list_api.py > docs/api.md"""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType

import numpy as np

import sharded as sh

INTRODUCTION = """\
# API reference

What `sharded` has beyond NumPy. The functions that it shares with NumPy are in [functions.md](functions.md).

`python docs/list_api.py > docs/api.md` writes this page.
"""
TOPICS = {
    "Running": ("control", "runtime"),
    "Files": ("files",),
    "Arrays": ("array", "lifetime", "ops", "linalg.fitting"),
    "Sharding": ("sharding", "ops.placement"),
    "Plans and pictures": ("planner", "display"),
    "Transforms": ("transforms",),
}


def signature(function: object) -> str:
    """Without annotations, which the docstring says more briefly."""
    try:
        found = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=bare, return_annotation=found.empty)))


def text(member: object) -> str:
    """The docstring, with its list of arguments as Markdown."""
    body, _, arguments = (inspect.cleandoc(member.__doc__ or "")).partition("Args:\n")
    return (body + re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments).replace("\n        ", "\n  ")).strip()


def entry(name: str, member: object) -> Iterator[str]:
    is_class = inspect.isclass(member)
    yield f"### `{name}{'' if is_class else signature(member)}`"
    yield text(member)
    if is_class and not issubclass(member, BaseException):
        names = {*dir(member), *getattr(member, "__dataclass_fields__", ())} - {*dir(tuple)}
        yield "Members: " + ", ".join(f"`{each}`" for each in sorted(names) if not each.startswith("_"))


def topic_of(member: object) -> str | None:
    module = getattr(member, "__module__", "").removeprefix("sharded.")
    matches = [(len(start), topic) for topic, starts in TOPICS.items() for start in starts if module.startswith(start)]
    return max(matches)[1] if matches else None


def page() -> str:
    sections: dict[str, list[str]] = defaultdict(list, {topic: [] for topic in TOPICS})
    for name in sh.__all__:
        member = getattr(sh, name)
        if isinstance(member, ModuleType):
            shared = getattr(np, name, None) if name != "random" else None
            for own in sorted(member.__all__):
                if not hasattr(shared, own):
                    sections[f"`sh.{name}`"] += entry(f"{name}.{own}", getattr(member, own))
        elif (name in ("load", "save") or not hasattr(np, name)) and name != "P" and (topic := topic_of(member)):
            sections[topic] += entry(name, member)
    parts = [part for topic, entries in sections.items() for part in (f"## {topic}", *entries) if part and entries]
    return "\n\n".join([INTRODUCTION.strip(), *parts]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
