import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, integers, normal, use

LENGTH = 200_000


def spread(x):
    """On four devices with blocks far smaller than a shard, and with no earlier peak on record."""
    sh.shutdown()
    use(4, block_bytes=1 << 15)
    return sh.asarray(x).block_until_ready()


def test_descending_keeps_ties_in_order(put):
    a = integers(11, 2, high=3)
    assert_same(sh.argsort(put(a), 0, descending=True), np.argsort(-a, 0, stable=True))
    zeros = np.asarray(sh.sort(put([0.0, 1.0, -0.0, np.nan]), descending=True))
    assert zeros.tobytes() == np.array([np.nan, 1.0, 0.0, -0.0]).tobytes()


@pytest.mark.parametrize(
    "keys",
    [np.zeros(LENGTH), np.arange(LENGTH, 0.0, -1), np.where(integers(LENGTH) > 0, 1.0, normal(LENGTH))],
    ids=["constant", "reversed", "skewed"],
)
@pytest.mark.parametrize("name", ["sort", "argsort"])
def test_any_keys_sort_in_balance_and_stay_off_the_driver(keys, name):
    def peak(values):
        x = spread(values)
        assert counted(lambda: getattr(sh, name)(x).block_until_ready()).bytes_to_driver == 0
        return sh.stats().peak_bytes_per_device, x

    even, _ = peak(normal(LENGTH))
    uneven, x = peak(keys)
    assert uneven <= 1.5 * even
    assert_same(getattr(sh, name)(x), getattr(np, name)(keys, stable=True))


@pytest.mark.parametrize("step", [1, 99])
def test_unique_tells_the_driver_only_lengths(step):
    keys = integers(LENGTH, high=LENGTH) * step
    x = spread(keys)
    assert counted(lambda: sh.block_until_ready(tuple(sh.unique_all(x)))).bytes_to_driver <= 8
    assert_same(sh.unique_all(x), np.unique_all(keys))


def test_a_large_table_stays_where_it_is_for_few_needles():
    table, needles = np.sort(normal(LENGTH)), normal(100)
    x = spread(table)
    for result in (sh.searchsorted(x, needles), sh.isin(needles, x)):
        assert counted(result.block_until_ready).bytes_moved <= 8 * needles.nbytes
    assert_same(sh.searchsorted(x, needles), np.searchsorted(table, needles))


def test_many_needles_stay_where_they_are_for_a_small_table():
    x, table = spread(normal(LENGTH)), sh.asarray(np.sort(normal(1000))).block_until_ready()
    assert counted(lambda: sh.searchsorted(table, x).block_until_ready()).bytes_moved <= 3 * table.nbytes


def test_many_needles_in_a_large_table_move_in_proportion_to_both():
    table, needles = np.sort(normal(LENGTH)), normal(LENGTH, seed=1)
    x, v = spread(table), sh.asarray(needles).block_until_ready()
    found = sh.searchsorted(x, v)
    assert counted(found.block_until_ready).bytes_moved <= 6 * (x.nbytes + v.nbytes)
    assert_same(found, np.searchsorted(table, needles))


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, a: xp.searchsorted(a[:0], a),
        lambda xp, a: xp.searchsorted(xp.sort(a), a[:0]),
        lambda xp, a: xp.searchsorted(xp.sort(a).astype("i1"), 1000),
        lambda xp, a: xp.digitize(a, []),
        lambda xp, a: xp.digitize(a, xp.sort(a)[::-1]),
        lambda xp, a: xp.interp(a, [3], [2.0], -1, 1),
        lambda xp, a: xp.interp(2.5, xp.sort(a), a),
        lambda xp, a: xp.interp(a, [0, 2, 2, 4, 4], [0, 1, 5, 6, 9]),
        lambda xp, a: xp.isin(a, []),
        lambda xp, a: xp.isin(a[0], a),
        lambda xp, a: xp.unique(a[0], True, True, True),
        lambda xp, a: xp.unique(a[:, None][:, :0], return_counts=True, axis=0),
        lambda xp, a: xp.intersect1d(a[:0], a, return_indices=True),
        lambda xp, a: xp.setxor1d(a[:0], a[:0]),
        lambda xp, a: xp.argsort(a[0]),
        lambda xp, a: xp.lexsort((a[:0], a[:0])),
    ],
)
def test_edges(put, call):
    a = integers(9, high=6)
    assert_same(call(sh, put(a)), call(np, a))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (np.exceptions.AxisError, lambda xp, a: xp.sort(a, 2)),
        (ValueError, lambda xp, a: xp.sort(a, kind="bogus")),
        (ValueError, lambda xp, a: xp.argsort(a, order="x")),
        (ValueError, lambda xp, a: xp.partition(a, 3)),
        (TypeError, lambda xp, a: xp.partition(a, 1.0)),
        (TypeError, lambda xp, a: xp.lexsort(())),
        (ValueError, lambda xp, a: xp.lexsort((a, a.T))),
        (ValueError, lambda xp, a: xp.searchsorted(a, 1)),
        (ValueError, lambda xp, a: xp.searchsorted(a[0], 1, "middle")),
        (ValueError, lambda xp, a: xp.searchsorted(a[0], 1, sorter=[0])),
        (ValueError, lambda xp, a: xp.digitize(a, [1, 3, 2])),
        (TypeError, lambda xp, a: xp.digitize(a * 1j, [1, 2])),
        (ValueError, lambda xp, a: xp.interp(a, [1, 2], [1])),
        (ValueError, lambda xp, a: xp.interp(a, [1, 2], [1, 2], period=0)),
        (ValueError, lambda xp, a: xp.isin(a, [1], kind="bogus")),
        (ValueError, lambda xp, a: int(xp.searchsorted(a[0], 99, sorter=[0, 1, 3]))),
        (ValueError, lambda xp, a: int(xp.searchsorted(a[0], 99, sorter=[0, 1, -1]))),
        (TypeError, lambda xp, a: xp.interp(a, [0, 1], [2, 3], left=a[0])),
    ],
)
def test_errors_are_numpys(put, error, call):
    for xp, a in ((np, normal(4, 3)), (sh, put(normal(4, 3)))):
        with pytest.raises(error):
            call(xp, a)


@pytest.mark.parametrize(
    ("function", "sorts"),
    [
        (lambda x: sh.lexsort([x, x // 2]), 2),
        (lambda x: sh.random.default_rng(0).permutation(x), 1),
        (lambda x: sh.sparse.COO(x, x % 5, x % 7, (5, 7)).asformat("csr").data, 1),
    ],
)
def test_what_follows_the_keys_is_carried_and_not_gathered(function, sorts):
    use(2)
    operations = [name for stage in sh.explain(function(sh.arange(90))).stages for name in stage.operations]
    assert operations.count("sort") == sorts and "gather" not in operations


def test_unique_sorts_once_for_its_values_and_its_indices():
    use(2)
    parts = sh.unique_all(sh.arange(90.0) % 7)
    assert not any("sort" in stage.operations for stage in sh.explain(*parts).stages)
    assert_same(parts, np.unique_all(np.arange(90.0) % 7))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i8", "u8"])
def test_unique_of_integers_at_the_ends_of_their_range(dtype):
    use(2)
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for choices in [low, low + 1], [high - 1, high], [low, high], [high // 2, high // 2 + 1]:
        keys = np.array(choices, dtype)[integers(300, high=2)]
        assert_same(sh.unique_all(sh.asarray(keys)), np.unique_all(keys))


def test_a_split_payload_stays_split_under_replicated_keys():
    use(2, split_above=100)
    keys, payload = sh.asarray(np.arange(90, dtype="i1")[::-1]), sh.arange(90.0)
    order = sh.lexsort([keys, payload])
    assert keys.is_fully_replicated and order.sharding == payload.sharding
    assert_same(order, np.arange(90))
