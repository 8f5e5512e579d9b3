"""The stubs are current, and what they declare is what a program really gets."""

import ast
import runpy
import types
import typing
from pathlib import Path

import numpy as np
import pytest

import sharded as sh
from tests.stubs import user_script

ROOT = Path(__file__).parents[2]


def test_the_stubs_are_current():
    script = runpy.run_path(str(ROOT / "tests/stubs/write_stubs.py"))
    for path, text in script["stubs"]().items():
        assert text == (ROOT / path).read_text(), "run python tests/stubs/write_stubs.py"


def test_every_member_of_an_array_is_declared():
    declared = set()
    for path in ("attached.pyi", "array.py"):
        for kind in ast.parse((ROOT / "sharded" / path).read_text()).body:
            if getattr(kind, "name", None) in ("Array", "AttachedMembers"):
                declared |= set(map(name_of, kind.body))
    assert {name for name in dir(sh.Array) if not name.startswith("_")} <= declared


def name_of(node):
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return (node.targets[0] if isinstance(node, ast.Assign) else node.target).id
    return getattr(node, "name", None)


def is_of_type(value, kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is None or origin is types.UnionType:
        return isinstance(value, kind)
    if not isinstance(value, origin):
        return False
    if origin is tuple and parts[-1] is not ...:
        return len(value) == len(parts) and all(map(is_of_type, value, parts))
    return all(is_of_type(each, parts[origin is dict]) for each in (value.values() if origin is dict else value))


@pytest.mark.parametrize("part", ["members", "operators", "functions", "out_sharding", "trees", "transforms"])
def test_results_have_the_declared_types(part, put, monkeypatch):
    results = []
    monkeypatch.setattr(user_script, "assert_type", lambda value, kind: results.append((value, kind)))
    host = np.arange(16.0).reshape(4, 4)
    getattr(user_script, part)(put(host), *([host] if part == "trees" else []))
    assert results
    assert [kind for value, kind in results if not is_of_type(value, kind)] == []
