"""What users may have pickled. Run with a release on the path, it stores them: python samples.py 0.1.0.json.gz

Use the oldest packages that the release allows, since newer ones read the pickles of older ones.
"""

import base64
import gzip
import inspect
import io
import json
import pickle
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import xarray as xr

import sharded as sh

A = np.arange(12.0).reshape(4, 3)
SQUARE = np.array([[2.0, 1.0], [1.0, 3.0]])

OBJECTS = [
    "x", "x[1, 1]", "x > 4", "sh.asarray(['a', 'bc'])", "sh.device_put(A, sh.devices()[1])",
    "mesh", "x.sharding", "x.device", "sh.devices()[1]", "sh.P('a', None, ('b', 'c'))",
    "sh.SingleDeviceSharding(sh.devices()[1])", "generator()", "generator().normal", "x.sum", "x.at[0]", "x.flags",
    "sh.add.reduce", "sh.frompyfunc(sh.subtract, 2, 1)", "sh.custom_jvp(sh.sum)", "sh.__array_namespace_info__()",
    "sh.ClusterModel(2, 4, memory_limit='1GiB')", "sh.explain(x.sum(), cluster=sh.ClusterModel(1, 4))", "sh.stats()",
    "sh.DataLostError('gone')", "stale_error()", "sh.sparse.from_dense(x)", "sh.sparse.from_dense(x).asformat('coo')",
    "sh.linalg.svd(SQUARE)", "sh.linalg.qr(SQUARE)", "sh.linalg.eig(SQUARE)", "sh.linalg.eigh(SQUARE)",
    "sh.linalg.slogdet(SQUARE)", "sh.unique_all(x)", "sh.unique_counts(x)", "sh.unique_inverse(x)",
    "xr.DataArray(x, dims=('t', 'z'))", "xr.Dataset({'u': (('t', 'z'), x)})",
]  # fmt: skip

CLOSURES = [
    "sh.grad(sh.sum)", "sh.value_and_grad(sh.sum)", "sh.jacfwd(sh.sin)", "sh.jacrev(sh.sin)", "sh.hessian(sh.sum)",
    "sh.vmap(sh.sum)", "sh.jit(sh.sum)", "sh.jit(static_argnums=1)", "sh.shard_map(sh.sum, out_specs=sh.P())",
    "sh.linear_map(sh.flip, sh.flip)", "sh.vectorize(abs)", "sh.r_", "sh.c_", "sh.mgrid", "sh.ogrid",
    "sh.Array.__mul__", "sh.Array.__eq__",
]  # fmt: skip
"""Only cloudpickle takes these. It stores bytecode, which suits one Python, so the samples keep what it names."""


def named_in(data):
    """The module and the name of each thing of ours that a pickle refers to."""
    found = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return sorted(pair for pair in found if pair[0].startswith("sharded"))


def generator():
    rng = sh.random.default_rng(7)
    rng.random(2)
    return rng


def stale_error():
    x = sh.arange(9) + 1
    sh.shutdown()
    try:
        x.block_until_ready()
    except RuntimeError as error:
        return error


def public_names(module=sh, path="sh"):
    """Every function, ufunc and class, and the classes' methods."""
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from public_names(value, f"{path}.{name}")
        elif callable(value) and (value.__module__ or "").startswith("sharded"):
            yield f"{path}.{name}"
            methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
            yield from (f"{path}.{name}.{method}" for method, _ in methods if not method.startswith("_"))


def start():
    sh.shutdown()
    sh.init(4, backend="local", split_above=0)


def build(expression):
    """The value of one of `OBJECTS`, on devices that `start` has started."""
    mesh = sh.make_mesh((2, 2), ("a", "b"))
    x = sh.device_put(A, sh.NamedSharding(mesh, sh.P("a", None)))
    return eval(expression, {**globals(), "xr": xr, "mesh": mesh, "x": x})


if __name__ == "__main__":
    pickles = {"names": {name: pickle.dumps(eval(name)) for name in public_names()}, "objects": {}}
    pickles["closures"] = {each: named_in(cloudpickle.dumps(eval(each))) for each in CLOSURES}
    for expression in OBJECTS:
        start()
        value = build(expression)
        if isinstance(value, sh.Plan):  # without this machine's paths
            for part in (*value.stages, *value.collectives):
                vars(part)["line"] = "samples.py:1"
        pickles["objects"][expression] = pickle.dumps(value)
    text = json.dumps(pickles, default=lambda data: base64.b16encode(data).decode())
    Path(sys.argv[1]).write_bytes(gzip.compress(text.encode(), mtime=0))
