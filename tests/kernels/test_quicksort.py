"""The sorts that Zen 4 gets, run here on any CPU with AVX2."""

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import sharded as sh
from sharded.kernels.compiled import quicksort
from tests.harness import use

pytestmark = pytest.mark.skipif(
    not __cpu_features__.get("AVX2") or not quicksort._address("QSort", np.dtype("f8")),
    reason="this NumPy shows no AVX2 sort that this CPU can run",
)
LAYOUTS = {
    "dense": lambda x: x,
    "one lane": lambda x: x.reshape(-1),
    "strided lane": lambda x: x.reshape(-1)[::-2],
    "across memory": lambda x: x.reshape(-1, 7, 6).T,
    "unaligned": lambda x: np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape),
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    made, call = [], quicksort._call_on_lanes
    monkeypatch.setattr(quicksort, "is_zen_4", lambda: True)
    monkeypatch.setattr(quicksort, "COMPILED_FROM", 1)
    monkeypatch.setattr(quicksort, "_call_on_lanes", lambda *args: (made.append(args[0]), call(*args)))
    return made


def keys(dtype, special=()):
    rng = np.random.default_rng(0)
    x = rng.integers(-300, 300, (42, 1031)).astype(dtype)
    for value in special if x.dtype.kind == "f" else ():
        x[::2][rng.random(x[::2].shape) < 0.01] = value
    return x


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u4", "u8"])
def test_every_layout_is_sorted(layout, dtype, calls):
    x = LAYOUTS[layout](keys(dtype, [np.nan, np.inf, -np.inf]))
    before, expected = x.copy(), np.sort(x)
    order = quicksort.argsort(x)
    np.testing.assert_array_equal(np.take_along_axis(before, order, -1), expected)
    assert (np.sort(order) == np.arange(x.shape[-1])).all() and x.tobytes() == before.tobytes()
    quicksort.sort(x)
    np.testing.assert_array_equal(x, expected)
    assert len(set(calls)) == 2


@pytest.mark.parametrize("rank", [0, 515, 1030])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u8"])
def test_a_partition_puts_its_rank_in_place(rank, dtype, calls):
    x = keys(dtype, [np.inf, -np.inf])
    expected = np.sort(x)
    quicksort.partition(x, rank)
    np.testing.assert_array_equal(x[:, rank], expected[:, rank])
    np.testing.assert_array_equal(np.sort(x[:, :rank]), expected[:, :rank])
    assert calls


@pytest.mark.parametrize("dtype", [">f8", "i2", "M8[s]", "c16"])
def test_other_types_are_left_to_numpy(dtype, calls):
    quicksort.sort(x := keys(dtype))
    assert np.array_equal(x, np.sort(keys(dtype))) and not calls


def test_a_numpy_without_the_symbols_is_called_as_usual(monkeypatch, calls):
    monkeypatch.setattr(quicksort, "_TARGETS", ("ABSENT",))
    monkeypatch.setattr(quicksort, "_address", quicksort._address.__wrapped__)
    quicksort.sort(x := keys("f8"))
    assert np.array_equal(x, np.sort(keys("f8"))) and not calls


def test_machine_code_is_never_given_what_numpy_would_refuse():
    with pytest.raises(ValueError, match="out of bounds"):
        quicksort.partition(keys("f8"), 1031)
    with pytest.raises(ValueError, match="read-only"):
        quicksort.sort(np.broadcast_to(keys("f8"), (42, 1031)))


def test_sorts_and_quantiles_keep_numpys_answers(calls):
    x = keys("f8", [np.nan, -0.0]).T
    use(2)
    for axis in 0, None:
        assert np.asarray(sh.sort(x, axis)).tobytes() == np.sort(x, axis, stable=True).tobytes()
        np.testing.assert_array_equal(sh.argsort(x, axis), np.argsort(x, axis, stable=True))
    np.testing.assert_array_equal(sh.median(x[:, 1::2], 0), np.median(x[:, 1::2], 0))
    np.testing.assert_array_equal(sh.nanquantile(x, [0.1, 0.7], 0), np.nanquantile(x, [0.1, 0.7], 0))
    assert len(set(calls)) == 4
