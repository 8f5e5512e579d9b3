"""NumPy's dispatch, the Array API's entry points, DLPack and pickle."""

import pickle

import numpy as np
import pytest

import sharded as sh
from sharded.interop import pickling
from tests.harness import assert_same, counted, normal, use

A = normal(7, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.add(A, x),
        lambda x: np.float32(2) * x,
        lambda x: np.divmod(x, 2),
        lambda x: np.maximum.reduce(x, 0),
        lambda x: np.add.accumulate(x),
        lambda x: np.multiply.outer(x[0], x[:, 0]),
        lambda x: np.matmul(x.T, x),
        lambda x: np.vecdot(x, x),
        lambda x: np.mean(x, axis=0, keepdims=True),
        lambda x: np.concatenate([A, x]),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 0),
        lambda x: np.ones(3, like=x),
        lambda x: np.asarray([1, 2], like=x),
    ],
)
def test_numpy_calls_stay_sharded(put, call):
    x = put(A)
    assert counted(lambda: call(x)).bytes_to_driver == 0
    assert_same(call(x), call(A))


def test_numpy_arrays_can_be_written_to(put):
    x, target = put(A), np.ones_like(A)
    alias = target
    target += x
    assert target is alias
    np.testing.assert_array_equal(target, A + 1)
    row = np.empty(4)
    assert np.sum(x, axis=0, out=row) is row
    np.testing.assert_allclose(row, A.sum(0))
    np.copyto(target, x)
    np.add.at(target, put([0, 0]), 1)
    np.testing.assert_allclose(target[:2], A[:2] + [[2], [0]])


def test_missing_functions_are_refused_by_name(put, tmp_path):
    with pytest.raises(TypeError, match=r"numpy\.busday_count.*map_blocks"):
        np.busday_count(put(A), put(A))
    with pytest.raises(TypeError, match=r"scimath\.sqrt"):
        np.emath.sqrt(put(A))
    with pytest.raises(TypeError, match=r"sh\.save"):
        np.save(tmp_path / "x.npy", put(A))


def test_nothing_is_gathered_above_the_limit():
    use(2, gather_limit=100)
    x = sh.ones((7, 4)) + 1
    for gather in (pickle.dumps, np.from_dlpack, sh.Array.tolist, sh.Array.tobytes, np.zeros((7, 4)).__iadd__):
        with pytest.raises(MemoryError, match=r"sh\.save"):
            gather(x)


def test_dlpack_exports_a_copy(put):
    np.testing.assert_array_equal(np.from_dlpack(put(A)), A)
    np.testing.assert_array_equal(np.from_dlpack(put(A), device="cpu", copy=True), A)
    with pytest.raises(BufferError):
        np.from_dlpack(put(A), copy=False)


def test_array_api_entry_points(put):
    x = put(A.astype("f4"))
    assert x.__array_namespace__(api_version="2024.12") is sh
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.01")
    info = sh.__array_namespace_info__()
    assert info.default_device() == sh.ones(2).device
    assert [sh.ones(2, device=device).device for device in info.devices()] == info.devices()
    assert info.dtypes(kind="real floating") == {"float32": sh.float32, "float64": sh.float64}
    assert np.result_type(x, 1.0, sh.int8) == sh.finfo(x).dtype == sh.float32
    assert sh.can_cast(x, sh.float64)


def test_pickle_restores_the_sharding_where_the_devices_exist(put):
    x = put(A)
    x.name = "weights"
    data, alone = pickle.dumps(x), pickle.dumps(sh.device_put(A, sh.devices()[1]))
    restored = pickle.loads(data)
    assert (restored.sharding, restored.committed, restored.name) == (x.sharding, True, "weights")
    use(2)
    assert_same(pickle.loads(data), A, shards=True)
    assert not pickle.loads(data).committed
    assert pickle.loads(alone).device is sh.devices()[1]


def test_a_pickle_from_a_later_version_is_refused():
    with pytest.raises(ValueError, match="upgrade"):
        pickling.restore(pickling.FORMAT_VERSION + 1, {})
