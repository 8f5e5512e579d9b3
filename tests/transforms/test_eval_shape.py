import numpy as np
import pytest

import sharded as sh
from sharded import P, ShapeDtypeStruct


def test_results_are_described_and_nothing_runs(mesh):
    rows = sh.NamedSharding(mesh, P("i"))
    x, w = ShapeDtypeStruct((1 << 30, 64), "float32", sharding=rows), np.ones((64, 3), "float32")
    before = sh.stats().driver_calls
    found = sh.eval_shape(lambda x, w, scale: {"y": x @ w * scale, "n": (w.argmax(), 2.0)}, x, w, scale=2)
    assert (found["y"].shape, found["y"].dtype, found["y"].sharding.spec[0]) == ((1 << 30, 3), "float32", "i")
    assert found["n"] == (ShapeDtypeStruct((), int), ShapeDtypeStruct((), float))
    assert sh.eval_shape(sh.grad(lambda w, x: (x @ w).sum()), w, x).shape == w.shape
    assert sh.stats().driver_calls == before


def test_generators_stay_where_they_are(mesh):
    given, closed = sh.random.default_rng(0), sh.random.default_rng(0)
    found = sh.eval_shape(lambda rng: rng.normal(size=3) + closed.spawn(1)[0].random(3) + closed.random(3), given)
    assert (found.ndim, found.size, len(found)) == (1, 3, 3)
    assert given.random(3).tolist() == closed.random(3).tolist() == sh.random.default_rng(0).random(3).tolist()
    assert closed.spawn(1)[0].random(3).tolist() == given.spawn(1)[0].random(3).tolist()


def test_errors(mesh):
    with pytest.raises(TypeError, match="no contents"):
        sh.eval_shape(lambda x: x[x > 0], sh.ones(3))
    with pytest.raises(TypeError, match="result is a str"):
        sh.eval_shape(lambda: "text")
    with pytest.raises(ValueError, match="negative"):
        ShapeDtypeStruct((-1,), float)
    with pytest.raises(TypeError, match="sharding must be"):
        ShapeDtypeStruct((1,), float, sharding="i")
