"""Runtimes, layouts and comparisons that the tests share."""

import importlib
import os
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

import sharded as sh
from sharded.runtime import session
from sharded.stages import tuning
from sharded.stages.limits import Limits

_started = (None, None)


def use(devices, backend="local", **options):
    """Runs with these options from now on. A runtime that already has them is kept, since Ray is slow to start."""
    global _started
    options = {"devices": devices, "backend": backend, "split_above": 0, **options}
    if _started != (session._runtime, options):
        sh.shutdown()
        _started = (session.start(options), options)


def tune(monkeypatch, **numbers):
    """Changes the planner's constants, for runtimes that start from now on."""
    monkeypatch.setattr(tuning, "TUNING", replace(tuning.TUNING, **numbers))


def without_overheads(monkeypatch):
    """Makes the planner treat tiny blocks as it does large ones, whose data outweighs the work for each."""
    tune(monkeypatch, prices=tuning.TUNING.prices._replace(blocks=0, pieces=0, messages=0, misses=0))


class NoRoom(Limits):
    """The cases are smaller than any limit that a stage can run in, so the store is told that it has no room."""

    def room(self, scratch):
        return 0


@dataclass(frozen=True)
class Setting:
    """A runtime, a mesh on it, and how arrays are laid over that."""

    options: dict
    mesh_shape: tuple
    spec: Callable | None
    spills_everything: bool = False

    def start(self):
        """Returns the function that places an input."""
        use(**self.options)
        for worker in session.current().dispatcher.backend._workers if self.spills_everything else ():
            worker.store.limits = NoRoom(*(getattr(worker.limits, own.name) for own in fields(NoRoom)))
        if self.spec is None:
            return sh.asarray
        mesh = sh.make_mesh(self.mesh_shape, ("a", "b"))
        return lambda x: sh.device_put(
            np.asarray(x), sh.NamedSharding(mesh, sh.P(*self.spec(np.ndim(x))[: np.ndim(x)]))
        )


SETTINGS = {
    "uneven": Setting({"devices": 3, "block_bytes": 24}, (3, 1), lambda ndim: ["a"]),
    "empty_shards": Setting({"devices": 8}, (8, 1), lambda ndim: ["a"]),
    "unused_axis": Setting({"devices": 5, "block_bytes": 64}, (2, 2), lambda ndim: [None] * (ndim - 1) + ["b"]),
    "tiles_spilling": Setting(
        {"devices": 6, "block_bytes": 96, "memory_limit": 16384},
        (2, 3),
        lambda ndim: ["a", "b"],
        spills_everything=True,
    ),
    "compiled": Setting({"devices": 2, "compile_above": 0, "split_above": 1 << 20}, (2, 1), lambda ndim: ["a"]),
}
ON_DRIVER = Setting({"devices": 2, "split_above": 1 << 20}, (2, 1), None)
ON_RAY = Setting({"devices": 2, "backend": "ray", "block_bytes": 96}, (2, 1), lambda ndim: ["a"])


@dataclass(frozen=True)
class Case:
    """`function(xp, *arrays)` gives an array, or a tuple of them, and must do so for sharded as for NumPy."""

    name: str
    function: Callable
    inputs: tuple
    differentiable: bool = True
    """If it has floating-point inputs and outputs: whether it is smooth there, with a derivative that we give."""


def case(name, function, *inputs, differentiable=True):
    return Case(name, function, tuple(map(np.asarray, inputs)), differentiable)


def all_cases():
    """The rows of every table in tests/cases, by "table.name". SHARDED_TEST_TABLES=a,b picks some."""
    tables = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("cases"))])]
    if chosen := os.environ.get("SHARDED_TEST_TABLES"):
        tables = chosen.split(",")
    return {
        f"{table}.{row.name}": row for table in tables for row in importlib.import_module(f"tests.cases.{table}").CASES
    }


def normal(*shape, dtype="f8", seed=0):
    rng = np.random.default_rng([seed, *shape])
    value = rng.normal(size=shape)
    return np.asarray(value + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else value, dtype)


def integers(*shape, high=20, dtype="i8", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(0, high, shape), dtype)


def assert_same(actual, expected, shards=False):
    """Compares declared and computed shape, dtype and values; with `shards`, each shard's data as well."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, shards)
        return
    assert isinstance(actual, sh.Array), f"the result is a {type(actual).__name__}"
    expected, value = np.asarray(expected), np.asarray(actual)
    assert actual.shape == value.shape == expected.shape
    assert actual.dtype == value.dtype == expected.dtype.newbyteorder("=")
    if expected.dtype.kind in "fc":
        tolerance = max(1e-10, 64 * float(np.finfo(expected.dtype).eps))
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(value, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(value, expected)
    if shards:
        parts = actual.addressable_shards
        for shard, data in zip(parts, sh.device_get([shard.data for shard in parts])):
            np.testing.assert_array_equal(data, value[shard.index])


def check_case(row, setting, shards=False):
    put = setting.start()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = row.function(np, *(x.copy() for x in row.inputs))
        assert_same(row.function(sh, *map(put, row.inputs)), expected, shards)


def counted(action):
    """What the devices did during `action()`: the growth of each figure of `sh.stats()`."""
    before = sh.stats()
    result = action()
    after = sh.stats()
    del result
    return type(after)(**{name: after[name] - before[name] for name in vars(after)})
