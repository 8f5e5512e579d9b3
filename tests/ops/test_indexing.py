import operator

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of, wrap
from sharded.ops.base.subscripts import updated
from tests.harness import assert_same, counted, integers, normal, use

REFUSED = [
    lambda xp, a: a[4],
    lambda xp, a: a[0, 0, 0],
    lambda xp, a: a[..., ...],
    lambda xp, a: a[1.0],
    lambda xp, a: a["name"],
    lambda xp, a: a[a[0]],
    lambda xp, a: a[::0],
    lambda xp, a: a[1.5:],
    lambda xp, a: a[[0, -5]],
    lambda xp, a: a[[0, 1], [0, 1, 2]],
    lambda xp, a: a[a[0] > 0],
    lambda xp, a: a[:0][xp.arange(2)],
    lambda xp, a: a.__setitem__(0, [1, 2]),
    lambda xp, a: a.__setitem__(0, 1j),
    lambda xp, a: a.__setitem__((0, 0), [1]),
    lambda xp, a: a.__setitem__(a > 0, a),
    lambda xp, a: a.__setitem__(a > -9, [1, 2]),
    lambda xp, a: a.__setitem__(xp.arange(5), 1),
    lambda xp, a: operator.setitem(a[0, 0], (), 1),
    lambda xp, a: a.diagonal().__setitem__(0, 1),
    lambda xp, a: a.take([12]),
    lambda xp, a: a.take(a),
    lambda xp, a: a.take([1], mode="nearest"),
    lambda xp, a: a[:0].take([0], axis=0, mode="clip"),
    lambda xp, a: xp.take_along_axis(a, xp.arange(2), 0),
    lambda xp, a: xp.put(a, xp.arange(13), 1),
    lambda xp, a: xp.putmask(a, [True], 1),
    lambda xp, a: xp.place(a, a > -9, []),
    lambda xp, a: xp.choose(xp.arange(3), [a, a]),
    lambda xp, a: xp.compress([1] * 5, a, 0),
    lambda xp, a: xp.copyto(a, a * 1j),
    lambda xp, a: xp.copyto([1], a),
    lambda xp, a: xp.nonzero(a[0, 0]),
    lambda xp, a: xp.unravel_index(xp.arange(7), (2, 3)),
    lambda xp, a: xp.ravel_multi_index(([-1], [0]), (2, 3)),
    lambda xp, a: xp.fill_diagonal(a[0], 1),
    lambda xp, a: a.flat[12],
]


@pytest.mark.parametrize("call", REFUSED)
def test_refuses_what_numpy_refuses_and_changes_nothing(put, call):
    x = put(normal(4, 3))
    with pytest.raises((IndexError, ValueError, TypeError)) as refusal:
        call(np, normal(4, 3))
    with pytest.raises(refusal.type):
        call(sh, x)
    assert_same(x, normal(4, 3))


def test_a_sharded_index_is_checked_on_the_devices(put):
    x, index = put(normal(7)), put([1, 2, 7, 3])
    assert counted(lambda: (x[index], x[index[2]])).driver_calls == 0
    with pytest.raises(IndexError, match="index 7 is out of bounds for axis 0 with size 7"):
        np.asarray(x[index])


def test_an_element_is_a_value_and_a_computed_row_is_a_view(put):
    x = put(np.arange(6).reshape(3, 2))
    element, row = x[2, 0], x[x[:, 0].argmax()]
    row[0] = 9
    x[2, 1] = 8
    assert_same((element, row, x[2]), (4, np.array([9, 8]), np.array([9, 8])))


def test_a_computed_row_outlives_the_scope_that_it_is_kept_from(put):
    x = put(np.arange(6).reshape(3, 2))
    with sh.scope() as scope:
        row = x[x[:, 0].argmax()]
        scope.keep(row)
    x[2] = 7
    assert_same(row, np.array([7, 7]))


def test_a_write_keeps_the_sharding(put):
    x = put(normal(7, 4))
    sharding = x.sharding
    x[:, put([0, 1] * 6)] = 1
    x[x > 0] = 2
    x.T[...] = put(normal(4, 7))
    assert x.sharding == x.at[:, put([1])].add(1).sharding == sharding


@pytest.mark.parametrize(
    ("ufunc", "dtype", "value"),
    [(np.multiply, "i8", 1.5), (np.maximum, "i1", np.int64(300)), (np.add, "M8[D]", np.timedelta64(2, "D"))],
)
def test_an_update_of_another_dtype_is_not_cast_before_it_applies(put, ufunc, dtype, value):
    expected = np.array([11, 20, 50]).astype(dtype)
    actual = wrap(updated(put(expected), [0, 2, 0], value, ufunc))
    ufunc.at(expected, [0, 2, 0], value)
    assert_same(actual, expected)


@pytest.mark.parametrize(("ufunc", "value"), [(np.add, 1.5), (np.maximum, np.int64(300))])
def test_many_updates_of_another_dtype_apply_one_by_one(ufunc, value):
    use(2)
    expected, index = np.array([-100, 20, 50], "i1"), np.arange(60) % 2
    actual = wrap(updated(sh.asarray(expected), index, value, ufunc))
    ufunc.at(expected, index, value)
    assert_same(actual, expected)


def test_an_update_of_another_dtype_refuses_a_derivative(put):
    with pytest.raises(NotImplementedError, match="an update of float64 by int64"):
        sh.grad(lambda x: sh.ldexp.at(x, [0, 0], np.array([1, 2]), inplace=False).sum())(put([1.0, 2.0]))


def test_at_leaves_the_array_alone(put):
    x, index = put([2.0, 3, 4, 5]), put([0, 0, -1])
    assert_same(x.at[index].set(put([7.0, 8, 9])), np.array([8.0, 3, 4, 9]))
    assert_same(x.at[index].divide(2), np.array([0.5, 3, 4, 2.5]))
    assert_same(x.at[index].power(2), np.array([16.0, 3, 4, 25]))
    assert_same(x.at[index].apply(lambda v: v + 1), np.array([4.0, 3, 4, 6]))
    assert_same(x.at[1:3].max(3.5), np.array([2, 3.5, 4, 5]))
    x.at[:2].get()[0] = 0
    assert_same(x, np.array([2.0, 3, 4, 5]))


def test_modes_forgive_indices_out_of_bounds(put):
    x, index = put([[1.0, 2], [3, 4], [5, 6]]), put([-1, 3, -9])
    assert_same(x.at[index, 0].get(mode="clip"), np.array([5.0, 5, 1]))
    assert_same(x.at[index].get(mode="fill", fill_value=0), np.array([[5.0, 6], [0, 0], [0, 0]]))
    assert_same(x.at[:, 2].get(mode="fill"), np.full(3, np.nan))
    assert_same(x.at[index, 1].get(mode="drop", wrap_negative_indices=False), np.full(3, np.nan))
    assert_same(x[:0].at[index, 0].get(mode="fill"), np.full(3, np.nan))
    assert_same(x.at[index, 1].add(10, mode="drop"), np.array([[1.0, 2], [3, 4], [5, 16]]))
    assert_same(x.at[7].set(0, mode="clip"), np.array([[1.0, 2], [3, 4], [0, 0]]))
    assert_same(x.take(index, mode="fill", fill_value=0), np.array([6.0, 4, 0]))
    with pytest.raises(IndexError, match="out of bounds"):
        x.at[index].set(0)
    with pytest.raises(ValueError, match="mode must be one of"):
        x.at[0].get(mode="wrap")


def test_a_size_cuts_or_pads_without_counting(put):
    x = put([[0, 3], [0, 0], [4, 5]])
    assert counted(lambda: x.nonzero(size=5)).driver_calls == 0
    assert_same(x.nonzero(size=2), (np.array([0, 2]), np.array([1, 0])))
    assert_same(x.nonzero(size=4, fill_value=(-1, -2)), (np.array([0, 2, 2, -1]), np.array([1, 0, 1, -2])))
    assert_same(sh.extract(x > 3, x, size=3, fill_value=9), np.array([4, 5, 9]))


def test_flat_iterates_in_batches(put):
    value = integers(7, 4)
    flat = put(value).T.flat
    assert len(flat) == 28
    assert counted(lambda: next(flat)).driver_calls > 0
    rest = []
    assert counted(lambda: rest.extend(flat)).driver_calls == 0
    assert rest == list(value.T.flat)[1:]


BLOCK = 1 << 14


@pytest.fixture
def large():
    """256 blocks over four devices."""
    use(4, block_bytes=BLOCK, split_above=4096)
    return sh.asarray(normal(8192, 64)).block_until_ready()


@pytest.mark.parametrize(
    ("key", "blocks"),
    [
        (5000, 1),
        ((5000, 3), 1),
        (np.s_[40:50, ::2], 1),
        ([7, 5000, -1], 3),
        (np.s_[[7, 5000], 3], 2),
        (np.arange(20), 1),
    ],
)
def test_a_write_costs_the_blocks_that_it_touches(large, key, blocks):
    before = large.copy()

    def write():
        large[key] += 1
        large.block_until_ready()

    cost = counted(write)
    assert cost.bytes_held <= (blocks + 1) * BLOCK
    assert cost.bytes_moved <= 4 * BLOCK
    assert int((large != before).sum()) == np.empty(large.shape)[key].size


@pytest.mark.parametrize(
    ("view", "key"),
    [(lambda x: x[100:].T, (3, 5)), (lambda x: x.T, ([3], [105])), (lambda x: x[1:].ravel(), slice(6659, 6660))],
)
def test_a_write_through_views_costs_the_blocks_that_it_touches(large, view, key):
    before = large.copy()

    def write():
        view(large)[key] += 1
        large.block_until_ready()

    assert counted(write).bytes_held <= BLOCK
    assert_same(sh.argwhere(large != before), np.array([[105, 3]]))


def test_an_update_of_a_slice_is_recorded_once(large):
    explicit = large.at[10:20].add(1)
    large[10:20] += 1
    assert node_of(large).depth == node_of(explicit).depth


@pytest.mark.parametrize("key", [np.s_[100:110], 4000, [5, 4000, 8000], np.arange(8192) == 77])
def test_reads_little_of_a_file(large, tmp_path, key):
    np.save(tmp_path / "x.npy", value := np.asarray(large))
    x = sh.load(tmp_path / "x.npy")
    assert counted(lambda: assert_same(x[key], value[key])).bytes_read <= 4 * BLOCK


def test_only_summaries_reach_the_driver(large):
    index = (sh.arange(8192) * 37) % 8192

    def work():
        large[index] = large[::-1]
        large[large > 1] *= 2
        return sh.block_until_ready((large[index], large[large > 0], large.nonzero(), large.diagonal()))

    assert counted(work).bytes_to_driver < 1000


def test_a_masked_fill_counts_nothing_and_moves_nothing(large):
    assert counted(lambda: large.__setitem__(large < 0, 0)).driver_calls == 0
    assert counted(large.block_until_ready).bytes_moved == 0


def test_many_updates_of_a_small_array_are_not_shuffled(large):
    groups, expected = (sh.arange(8192) % 4).block_until_ready(), np.asarray(large).reshape(-1, 4, 64).sum(0)
    cost = counted(lambda: assert_same(sh.zeros((4, 64)).at[groups].add(large), expected))
    assert cost.bytes_moved < large.nbytes / 100


def test_one_value_for_many_places_of_a_small_array_is_not_shuffled():
    use(4, split_above=4096)
    value, rows, columns = normal(100, 50), integers(1 << 18, high=99), integers(1 << 18, high=40, seed=1)
    x, *key = sh.block_until_ready(list(map(sh.asarray, (value, rows, columns))))
    x[*key] = value[rows, columns] = np.nan
    assert counted(x.block_until_ready).bytes_moved < rows.nbytes / 10
    assert_same(x, value)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4"])
def test_narrow_indices_are_checked_and_wrapped(put, dtype):
    value, index = normal(200), np.array([5, -100, 127, -128]).astype(dtype)
    assert_same(put(value)[put(index)], value[index])
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 3"):
        np.asarray(put(value[:3]).take(put(index)))
