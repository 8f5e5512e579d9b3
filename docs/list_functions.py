"""Prints docs/functions.md from the code: python docs/list_functions.py > docs/functions.md"""

from __future__ import annotations

import inspect
from collections import defaultdict
from types import ModuleType

import numpy as np

import sharded as sh

INTRODUCTION = """\
# NumPy's functions

These have NumPy's names and arguments, and work along sharded axes. A NumPy function that is given a sharded array
calls the one listed here, so `np.sum(x)` is `sh.sum(x)`; one that is not listed raises `TypeError`. `sh.load` and
`sh.save` differ from NumPy's, and are in [files.md](files.md).

`python docs/list_functions.py > docs/functions.md` writes this page.
"""
NUMPY_HOMES = {
    "": (np, np.lib.stride_tricks),
    "linalg": (np.linalg,),
    "fft": (np.fft,),
    "random": (np.random,),
}


def shared_functions(ours: ModuleType, homes: tuple[ModuleType, ...]) -> list[str]:
    callables = [name for name in ours.__all__ if callable(getattr(ours, name))]
    return [
        name
        for name in sorted(set(callables) - {"load", "save"})
        if not inspect.isclass(getattr(ours, name)) and any(hasattr(home, name) for home in homes)
    ]


def summary(function: object) -> str:
    if function is vars(np).get(getattr(function, "__name__", "")):  # whose text changes with its version
        return "NumPy's own function."
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split()).replace("|", r"\|")


def section(title: str, ours: ModuleType, names: list[str]) -> list[str]:
    """A row for each function, with all its names."""
    spellings: dict[int, list[str]] = defaultdict(list)
    for name in names:
        spellings[id(getattr(ours, name))].append(name)
    rows = [f"| `{'`, `'.join(each)}` | {summary(getattr(ours, each[0]))} |" for each in spellings.values()]
    return [f"## {title}", "", "| function | what it gives |", "|---|---|", *rows, ""]


def page() -> str:
    lines = [INTRODUCTION]
    for submodule, homes in NUMPY_HOMES.items():
        if (ours := getattr(sh, submodule, None) if submodule else sh) is None:
            continue
        names = shared_functions(ours, homes)
        if ufuncs := [name for name in names if isinstance(getattr(ours, name), sh.ufunc)]:
            lines += ["## Universal functions", "", ", ".join(f"`{name}`" for name in ufuncs), ""]
        lines += section(f"`sh.{submodule}`" if submodule else "Functions", ours, [n for n in names if n not in ufuncs])
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
