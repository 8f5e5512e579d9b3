"""What version 0.1.0 offered and stored is still there: its names, its arguments and its pickles."""

import ast
import gzip
import importlib
import json
import pickle
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import xarray as xr

import sharded as sh
from sharded.interop import pickled_names
from tests.released import samples
from tests.test_public_names import describe

HERE = Path(__file__).parent
STORED = json.loads(gzip.decompress((HERE / "0.1.0.json.gz").read_bytes()))
NAMESPACES = {"sharded", *(f"sharded.{name}" for name in sh._SUBMODULES)}


def stored(expression):
    return pickle.loads(bytes.fromhex(STORED["objects"][expression]))


def modules_named(data):
    return {module for module, _ in samples.named_in(data)}


def contents(value):
    """Plain data to compare by. Devices go by their numbers, since a pickle holds copies of them."""
    if isinstance(value, sh.Array):
        elements = (value.round(9) if value.dtype.kind in "fc" else value).tolist()
        return value.dtype, elements, value.committed, contents(value.sharding)
    if isinstance(value, sh.Device):
        return value.id
    if isinstance(value, sh.Sharding):
        return {device.id: index for device, index in value.devices_indices_map((4, 4)).items()}
    if isinstance(value, sh.Mesh):
        return value.shape, value.device_ids.tolist()
    if isinstance(value, sh.random.Generator):
        return value.random(3).tolist()
    if isinstance(value, xr.Dataset):
        return contents(value.u)
    if isinstance(value, xr.DataArray):
        return value.dims, contents(value.data), contents(value.mean("t").data)
    if isinstance(value, tuple):
        return [contents(each) for each in value]
    if isinstance(value, sh.sparse.COO | sh.sparse.CSR):
        return value.todense().tolist()
    return repr(value) if isinstance(value, Exception) else value


USES = {
    "x.device": lambda group: sorted(device.id for device in group.devices),
    "generator().normal": lambda normal: normal(size=3),
    "x.sum": lambda total: total(),
    "x.at[0]": lambda row: row.set(7),
    "x.flags": lambda flags: flags.c_contiguous,
    "sh.add.reduce": lambda reduce: reduce(samples.A),
    "sh.frompyfunc(sh.subtract, 2, 1)": lambda subtract: subtract(5, 3),
    "sh.custom_jvp(sh.sum)": lambda custom: custom.fun(samples.A),
    "sh.__array_namespace_info__()": lambda info: info.default_dtypes(),
    "sh.explain(x.sum(), cluster=sh.ClusterModel(1, 4))": lambda plan: "tree_reduce" in str(plan),
    "stale_error()": lambda error: "shut down" in str(error),
    "sh.linalg.eig(SQUARE)": lambda result: tuple(x.real for x in result),  # complex with NumPy 2.5
    "sh.stats()": lambda stats: stats["recoveries"],
}


@pytest.mark.parametrize("expression", samples.OBJECTS)
def test_a_stored_object_loads_and_a_new_one_names_only_public_modules(expression, stopped):
    samples.start()
    fresh = samples.build(expression)
    loaded = stored(expression)
    assert type(loaded) is type(fresh)
    assert modules_named(pickle.dumps(fresh)) <= NAMESPACES or expression in ("x.at[0]", "x.flags")
    use = USES.get(expression, lambda value: value)
    assert contents(use(loaded)) == contents(use(fresh))


def test_every_stored_function_and_class_is_the_one_of_that_name():
    assert len(STORED["names"]) > 600
    for name, data in STORED["names"].items():
        assert pickle.loads(bytes.fromhex(data)) is eval(name), name


@pytest.mark.parametrize("expression", samples.CLOSURES)
def test_the_helpers_of_a_stored_closure_are_found(expression):
    assert STORED["closures"][expression]
    for module, name in STORED["closures"][expression]:
        assert callable(getattr(importlib.import_module(module), name))


def test_new_pickles_of_functions_and_classes_name_their_namespace():
    for name in samples.public_names():
        value = eval(name)
        assert pickle.loads(pickle.dumps(value)) is value, name
        if value is not sh.Array and not isinstance(eval(name.rpartition(".")[0]), type):
            assert modules_named(pickle.dumps(value)) <= NAMESPACES, name


def test_a_pickle_is_the_first_thing_that_a_program_imports():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__)"
    data = bytes.fromhex(STORED["names"]["sh.einsum"])
    assert subprocess.check_output([sys.executable, "-c", script], input=data).strip() == b"einsum"


def test_no_old_name_hides_a_module():
    root = Path(sh.__file__).parent
    for package, modules in pickled_names.OLD_MODULES.items():
        for path in (root / package / module for module in modules.split()):
            if path.with_suffix(".py").exists() or (path / "__init__.py").exists():
                assert hasattr(sys.modules[".".join(path.relative_to(root.parent).parts)], "__file__"), path


def test_annotations_of_renamed_classes_resolve():
    assert typing.get_type_hints(sh.ClusterModel)["nodes"] is int
    assert all(typing.get_type_hints(kind) for kind in (sh.Plan, sh.Shard))


def calls(lines):
    """For each name, its positional parameters in order, its keywords, and those that have no default."""
    found = {}
    for line in lines:
        name, bracket, parameters = line.partition("(")
        found[name] = None
        if bracket:
            args = ast.parse(f"def f({re.sub('<.*?>', '...', parameters)}: ...").body[0].args
            positional = [None] * len(args.posonlyargs) + [each.arg for each in args.args]
            required = len(positional) - len(args.defaults)
            required_keywords = {each.arg for each, default in zip(args.kwonlyargs, args.kw_defaults) if not default}
            found[name] = positional, {each.arg for each in args.args + args.kwonlyargs}, required, required_keywords
    return found


def test_every_released_name_remains_and_takes_its_arguments():
    now = calls(describe("sh", sh))
    for name, old in calls((HERE / "public_names.txt").read_text().splitlines()).items():
        assert name in now
        if old and now[name]:
            positional, keywords, required, required_keywords = now[name]
            assert len(positional) >= len(old[0]) and all(a in (None, b) for a, b in zip(old[0], positional)), name
            assert keywords >= old[1] and required <= old[2] and required_keywords <= old[3], name
