import subprocess
import sys

import numpy as np
import pytest

import sharded as sh
from tests.harness import normal

pytestmark = pytest.mark.usefixtures("stopped")


def test_importing_starts_and_loads_nothing_heavy():
    heavy = "{'ray', 'numba', 'llvmlite', 'zarr', 'scipy', 'xarray'}"
    code = f"import sys, sharded; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_the_first_array_starts_local_devices_from_the_environment(monkeypatch):
    monkeypatch.setenv("SHARDED_DEVICES", "3")
    monkeypatch.setenv("SHARDED_SPLIT_ABOVE", "0")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert [shard.data.shape for shard in sh.ones(4).addressable_shards] == [(2,), (1,), (1,)]
    with pytest.raises(RuntimeError, match="already running"):
        sh.init(backend="local")


def test_an_array_does_not_outlive_its_runtime():
    with sh.init(devices=2, backend="local", split_above=0):
        x = sh.asarray(np.arange(4))
    with sh.init(devices=2, backend="local"):
        for use in (lambda: np.asarray(x), lambda: x + sh.ones(4)):
            with pytest.raises(RuntimeError, match="shut down"):
                use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices must be a whole number"),
        ({"backend": "gpu"}, "'ray' or 'local'"),
        ({"memory_limit": "lots"}, "memory_limit must be a number of bytes"),
        ({"memory_limit": 100}, "too small for one block"),
        ({"backend": "local", "address": "auto"}, "cannot use"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sh.init(**options)


@pytest.mark.parametrize(
    ("call", "error", "remedy"),
    [
        (lambda: sh.make_mesh(2, "x"), TypeError, "tuple of integers"),
        (lambda: sh.make_mesh((2.0,), ("x",)), TypeError, "tuple of integers"),
        (lambda: sh.make_mesh((3,), ("x",)), ValueError, r"sh.init\(devices=3\)"),
        (lambda: sh.make_mesh((2,), ("x",), devices=sh.devices()[:1]), ValueError, "pass more"),
        (lambda: sh.explain(sh.sum, sh.ones(3)), TypeError, "not a function"),
    ],
)
def test_a_wrong_call_gets_its_remedy(call, error, remedy):
    sh.init(devices=2, backend="local")
    with pytest.raises(error, match=remedy):
        call()


def test_data_goes_in_and_out_by_copy():
    sh.init(devices=2, backend="local", split_above=1000)
    for value in (normal(5), normal(50_000)):
        original, x = value.copy(), sh.asarray(value)
        value[:] = 0
        np.asarray(x)[:] = 1
        np.testing.assert_array_equal(sh.device_get({"x": [x, None, 3]})["x"][0], original)


def test_a_large_array_is_gathered_only_on_request():
    sh.init(devices=2, backend="local", gather_limit="1KiB")
    with pytest.raises(MemoryError, match=r"sh\.save"):
        np.asarray(sh.ones(200))
    assert sh.device_get(sh.ones(200)).sum() == 200


def test_an_error_on_one_device_names_the_line_and_leaves_the_runtime_usable():
    def fail_once(block):
        if (block == 0).any():
            raise ZeroDivisionError("a zero")
        return block

    sh.init(devices=3, backend="local", split_above=0)
    x = sh.arange(9).block_until_ready()
    line, y = sys._getframe().f_lineno, sh.map_blocks(fail_once, x, dtype=int)
    with pytest.raises(ZeroDivisionError, match=rf"a zero.*test_control.py:{line}"):
        int((y[::-1] + y).sum())
    assert sh.stats().bytes_held == x.nbytes
    assert int(x.sum()) == 36
