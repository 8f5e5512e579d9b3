import datetime

import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, normal, use

RANGES = [
    ((0.1, 7.3, 0.3), None), ((0.1, 7.3, 0.3), "f4"), ((0.1, 7.3, 0.3), "f2"), ((-3, 3, 0.5), int),
    ((250, 270), "u1"), ((2**63 - 9, 2**63 - 1, 3), None), ((2**63, 2**63 + 5), "u8"), ((2,), bool),
    ((np.int8(1), np.int8(9)), None), ((np.float32(0.1), 3, np.float32(0.7)), None), ((0, 1, np.inf), None),
    ((0, 5 + 5j, 1 + 1j), None), ((5,), complex), ((5,), "m8[s]"),
    ((np.timedelta64(1, "h"), np.timedelta64(1, "D")), None),
    ((np.datetime64("2001-03"), 4), None), ((np.datetime64("2001"), np.datetime64("2000-12-01"), -9), None),
    ((datetime.date(2020, 1, 1), datetime.date(2020, 1, 9), datetime.timedelta(days=3)), None),
    (("2000-01-01", "2000-01-03", np.timedelta64(12, "h")), "M8"),
]  # fmt: skip


@pytest.mark.parametrize(("args", "dtype"), RANGES, ids=str)
def test_arange_has_the_bits_of_numpy(put, args, dtype):
    np.testing.assert_array_equal(np.asarray(sh.arange(*args, dtype=dtype)), np.arange(*args, dtype=dtype), strict=True)


@pytest.mark.parametrize(
    "args", [(0.1, 0.7, 23), (3, 3, 4), (1, 2, 0), (np.float32(1), 9, 7), (0, 1j, 5), (0, 5e-324, 4)]
)
def test_linspace_has_the_bits_of_numpy(put, args):
    np.testing.assert_array_equal(np.asarray(sh.linspace(*args)), np.linspace(*args), strict=True)


def test_petabytes_cost_nothing_until_used():
    use(3)
    n = 2**47
    assert_same(sh.ones(n)[-2:], np.ones(2))
    assert_same(sh.arange(n)[-2:], np.array([n - 2, n - 1]))
    assert_same(sh.linspace(0, 1, n + 1)[n // 2 :: n // 2], np.array([0.5, 1]))
    assert_same(sh.eye(2**24)[-2:, -2:], np.eye(2))
    assert_same(sh.pad(sh.tile(sh.arange(4), n // 4), 2, "reflect")[-4:], np.array([2, 3, 2, 1]))


MAKERS = {
    "array": lambda **options: sh.array(np.ones((6, 6)), **options),
    "full": lambda **options: sh.full((6, 6), np.arange(6.0), **options),
    "zeros": lambda **options: sh.zeros((6, 6), **options),
    "eye": lambda **options: sh.eye(6, **options),
    "tri": lambda **options: sh.tri(6, **options),
    "linspace": lambda **options: sh.linspace(0, np.ones(6), 6, **options),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_placement(put, make):
    columns = sh.NamedSharding(sh.make_mesh((3,), ("a",)), sh.P(None, "a"))
    assert make(device=columns).sharding == columns
    assert make(device=columns).committed
    assert not make().committed
    assert [shard.data.shape for shard in make().addressable_shards] == [(2, 6)] * 3
    assert counted(lambda: make(device=columns).block_until_ready()).bytes_moved <= 6 * 8 * 3


def test_like_keeps_the_sharding_and_reads_nothing(put):
    x = put(normal(6, 6)).T
    for made in (sh.zeros_like(x), sh.ones_like(x, int), sh.full_like(x, 2, shape=(3, 9))):
        assert made.sharding == x.sharding
        assert counted(made.block_until_ready).bytes_moved == 0


def test_copies_are_independent_and_asarray_is_not_one(put):
    x = put(np.arange(5))
    assert sh.asarray(x) is sh.asarray(x, int, copy=False) is x
    copies, view = [sh.array(x), sh.copy(x), sh.asarray(x, copy=True)], sh.array(x, copy=None, ndmin=2)
    x[0] = 9
    assert [int(copy[0]) for copy in copies] == [0, 0, 0]
    assert int(view[0, 0]) == 9


def test_new_0d_arrays_change_in_place(put):
    for x in (sh.zeros(()), sh.asarray(sh.zeros(3).sum()), sh.full_like(1.0, 0)):
        alias = x
        x += 1
        assert float(alias) == 1


@pytest.mark.parametrize("order", "CF")
def test_order_decides_between_view_and_copy(put, order):
    def program(xp):
        x = xp.zeros_like(xp.ones((3, 4), order=order))
        x.reshape(-1)[1] = 5
        return x

    assert_same(program(sh), program(np))


REFUSED = [
    lambda xp: xp.zeros(-1), lambda xp: xp.ones(2.5), lambda xp: xp.zeros(2, order="X"),
    lambda xp: xp.full(3, [1, 2]), lambda xp: xp.full(3, 300, "u1"), lambda xp: xp.asarray([1], copy=False),
    lambda xp: xp.asarray(xp.ones(2), int, copy=False), lambda xp: xp.arange(0, 1, 0), lambda xp: xp.arange(np.nan),
    lambda xp: xp.arange(3, dtype=bool), lambda xp: xp.arange(np.datetime64("2000")), lambda xp: xp.arange(np.inf),
    lambda xp: xp.linspace(0, 1, -1), lambda xp: xp.linspace(0, 1, 2.0), lambda xp: xp.geomspace(0, 1),
    lambda xp: xp.eye(-1), lambda xp: xp.meshgrid([1], indexing="z"), lambda xp: xp.ix_([[1]]),
    lambda xp: xp.diag(xp.ones((2, 2, 2))), lambda xp: xp.vander(xp.eye(2)),
]  # fmt: skip


@pytest.mark.parametrize("call", REFUSED)
def test_refuses_what_numpy_refuses(put, call):
    with pytest.raises((ValueError, TypeError, ArithmeticError)) as expected:
        call(np)
    with pytest.raises(expected.type):
        call(sh)
