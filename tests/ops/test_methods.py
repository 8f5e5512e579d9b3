"""Operators, methods and attributes, where they are more than a call of the function."""

import copy
import datetime
import operator
import threading
import warnings

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from tests.harness import assert_same, counted, integers, normal

A, B = integers(5, 5, high=6) + 1, integers(5, 5, high=3, seed=1) + 1


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split())  # noqa: SIM905
def test_binary_operators(put, name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    for left, right in [(put(A), put(B)), (A, put(B)), (A.tolist(), put(B)), (put(A), B)]:
        assert_same(plain(left, right), plain(A, B))
    x = put(A)
    if name == "truediv":
        with pytest.raises(TypeError, match="same_kind"):
            in_place(x, B)
    else:
        view = x.T
        assert in_place(x, B) is x
        assert_same(view, plain(A, B).T)


def test_in_place_replaces_a_value_but_writes_to_a_0d_array(put):
    total = alias = put(A).sum()
    total += 0.5
    assert (float(total), int(alias)) == (A.sum() + 0.5, A.sum())
    cell = alias = sh.zeros(())
    cell += 1
    assert float(alias) == 1


def test_unlike_things_are_unequal_and_unordered(put):
    x = put(A)
    for other in (None, "text", object()):
        assert_same(x == other, np.zeros(A.shape, bool))
        assert_same(x != other, np.ones(A.shape, bool))
        with pytest.raises(TypeError):
            operator.lt(x, other)
    days = A.astype("M8[D]")
    assert_same(put(days) > datetime.date(1970, 1, 3), days > datetime.date(1970, 1, 3))


def test_records_compare_by_field(put):
    records = np.array([(1, [2, 3]), (1, [2, 4]), (0, [2, 3]), (1, [2, 3])], [("a", "i4"), ("b", "f8", 2)])
    assert_same(put(records) == records[0], records == records[0])
    assert_same(put(records) != put(records[::-1]), records != records[::-1])


def test_containers_and_types_that_opt_out_get_the_operator(put):
    class Unit:
        __array_ufunc__ = None

        def __rmul__(self, other):
            return "mine"

    assert put(A) * Unit() == "mine"
    for result in (put(A) + xr.DataArray(B), np.add(put(A), xr.DataArray(B))):
        assert isinstance(result, xr.DataArray)
        assert_same(result.data, A + B)


def test_iteration(put):
    x = put(np.arange(50))
    assert counted(lambda: list(map(int, x))).driver_calls <= 6
    assert [row.tolist() for row in put(A)] == A.tolist()
    seen = []
    for i, value in enumerate(y := x[:4].copy().block_until_ready()):
        y[i + 1 :] += 10
        seen.append(int(value))
    assert seen == [0, 11, 22, 33]
    assert (49 in x, 50 in x, None in x) == (True, False, False)
    with pytest.raises(TypeError, match="0-d"):
        iter(x.sum())


def test_python_values(put):
    x = put(A)
    assert [x.item(7), x.item(-1, 2), x.item((1, 2)), x[:1, :1].item()] == [A.item(7), A[-1, 2], A[1, 2], A[0, 0]]
    assert [x.T.tobytes(order) for order in "CFA"] == [A.T.tobytes(order) for order in "CFA"]
    assert round(x.mean()) == round(A.mean())
    assert_same(round(x / 7, 2), np.round(A / 7, 2))
    for index, error in [((), ValueError), ((25,), IndexError), ((0, 0, 0), ValueError)]:
        with pytest.raises(error):
            x.item(*index)


def test_copies_are_independent(put):
    x = put(A)
    copies = [x.copy(), copy.copy(x), copy.deepcopy({"x": x})["x"]]
    x.fill(0)
    assert_same(copies, [A] * 3)
    assert all(each.sharding == x.sharding for each in copies)


def test_sort_warns_only_if_its_result_is_dropped(put):
    x = put(A)
    with pytest.warns(UserWarning, match=r"x\[...\] = x.sort\(\)"):
        x.sort(axis=0)
    with warnings.catch_warnings(action="error"):
        x[...] = x.sort(0)
    assert_same(x, np.sort(A, 0))


def test_parts_can_be_assigned(put):
    z = put(normal(4, dtype="c16"))
    z.real, z.imag = 1, [1, 2, 3, 4]
    assert z.tolist() == [1 + 1j, 1 + 2j, 1 + 3j, 1 + 4j]
    z.flat = [5, 6]
    assert z.tolist() == [5, 6, 5, 6]


def test_flags(put):
    x = put(A)
    for derive in (lambda a: a, lambda a: a.T, lambda a: a[::2]):
        assert (repr(derive(x).flags), derive(x).strides) == (repr(derive(A).flags), derive(A).strides)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        x += 1
    with pytest.raises(ValueError, match="cannot make"):
        x.T.setflags(write=True)
    x.flags["WRITEABLE"] = True
    x += 1
    with pytest.raises(ValueError, match="cannot make"):
        sh.broadcast_to(x, (2, 5, 5)).flags.writeable = True


def test_shared_memory(put):
    x = put(A)
    assert x[1:].T.base is x
    assert np.may_share_memory(x[::2], x[1::2])
    assert not np.shares_memory(x[::2], x[1::2])
    assert np.shares_memory(x[::2], x.T[3])
    assert not np.may_share_memory(x, x.copy())
    assert not np.shares_memory(x, A)


def test_to_device(put):
    x, device = put(A), sh.devices()[1]
    assert x.to_device(x.device) is x.to_device(x.sharding) is x
    assert x.to_device(device).device is device
    with pytest.raises(ValueError, match="stream"):
        x.to_device(device, stream=1)


def test_copy_to_host_async_computes_in_the_background(put):
    y = put(A) * 2
    before = set(threading.enumerate())
    y.copy_to_host_async()
    for thread in set(threading.enumerate()) - before:
        if thread.name == "sharded prefetch":
            thread.join()
    assert not sh.explain(y).stages
    assert_same(y, A * 2)


def test_every_method_has_help():
    assert [name for name in dir(sh.Array) if not name.startswith("_") and not getattr(sh.Array, name).__doc__] == [
        "name"
    ]
