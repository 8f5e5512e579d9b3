"""Deleting arrays: one by one, by ancestry and by scope."""

import gc
import threading
import weakref

import numpy as np
import pytest

import sharded as sh
from sharded.graph.ancestors import Ancestor
from tests.harness import assert_same, normal, use

A = normal(7, 4)


def deleted(*arrays):
    return [x.is_deleted() for x in arrays]


def test_arrays_made_from_a_deleted_one_stay_valid_and_then_free_it(put):
    before = sh.stats().bytes_held
    x = put(A)
    total = x.sum()
    x.delete()
    x.delete()
    with pytest.raises(RuntimeError, match=r"made at .*harness.py.* has been deleted"):
        x + 1
    assert_same(total, A.sum())
    del total
    assert sh.stats().bytes_held <= before


def test_delete_ends_views_but_not_the_base_or_its_other_views(put):
    x = put(A)
    rows, twin = x[1:], x[1:]
    corner = rows[:, :2]
    rows.delete()
    assert deleted(x, twin, rows, corner) == [False, False, True, True]
    x[1] = 0
    with x:
        assert not twin[0].any()
    assert deleted(x, twin) == [True, True]


@pytest.mark.parametrize("computed", [False, True])
def test_delete_inputs_spares_keep_and_its_ancestors(put, computed):
    a, other = put(A), sh.ones((7, 4))
    b = a + 1
    c = (b * 2 - 1) + other[::-1]
    sibling = c * 3
    d = c + 1
    if computed:
        for x in (b, c, d):
            x.block_until_ready()
    assert d.delete_inputs(keep=[b]) is d
    assert deleted(a, b, other, c, sibling, d) == [False, False, True, True, False, False]
    assert not sh.explain(d).stages
    assert_same(d, (A + 1) * 2 + 1)


def test_delete_inputs_spares_a_copy_of_an_input_and_a_view_that_asks(put):
    a = put(A)
    copy, view = a.copy(), a.T
    view.delete_inputs()
    assert deleted(a, copy, view) == [True, False, False]
    view[0] = 5
    assert_same(view[1:], A.T[1:])
    assert_same(copy, A)


def test_a_long_loop_remembers_its_first_input_in_constant_memory():
    use(2)
    first = sh.ones(4)
    x = first + 0
    counts = []
    for _ in range(2):
        for _ in range(1500):
            x = x + first
        gc.collect()
        counts.append(sum(type(each) is Ancestor for each in gc.get_objects()))
    assert counts[1] <= counts[0] + 130
    assert x.delete_inputs().tolist() == [3001] * 4
    assert first.is_deleted()


def test_a_scope_deletes_what_was_made_in_it(put):
    outside = put(A)
    with sh.scope() as outer:
        with sh.scope() as inner:
            dropped, view = outside + 1, outside[1:]
            kept, free = inner.keep((dropped * 2).T), inner.detach(outside - 1)
            assert (dropped.scope, kept.scope, free.scope, outside.scope) == (inner, outer, None, None)
        assert deleted(dropped, view, kept, outside) == [True, True, False, False]
        assert_same(kept, (A + 1).T * 2)
    assert deleted(kept, free) == [True, False]


def test_kept_views_of_a_deleted_base_still_share_writes(put):
    with sh.scope() as s:
        base = put(A)
        rows, columns = s.keep([base[:2], base.T])
    rows[0] = 3
    assert base.is_deleted()
    assert columns[:, 0].tolist() == [3] * 4


def test_attach_takes_for_good_and_borrow_gives_back(put):
    with sh.scope() as owner:
        taken, lent = put(A), put(A)
        with pytest.raises(KeyError), sh.scope() as s:
            s.attach(taken)
            assert s.borrow(lent).scope is s
            raise KeyError
        assert deleted(taken, lent) == [True, False]
        assert lent.scope is owner
        with pytest.raises(RuntimeError, match="has ended"):
            s.attach(lent)
        with pytest.raises(TypeError, match="ndarray"):
            owner.keep(A)


def test_a_scope_holds_neither_dead_arrays_nor_those_of_other_threads(put):
    made = []
    with sh.scope():
        reference = weakref.ref(put(A))
        assert reference() is None
        thread = threading.Thread(target=lambda: made.append(sh.ones(3)))
        thread.start()
        thread.join()
    assert made[0].tolist() == [1, 1, 1]


def test_live_arrays_say_where_they_were_made(put):
    known = set(map(id, before := sh.live_arrays()))
    x, gone = sh.asarray([1, 2]), sh.zeros(3)
    y = x.copy()
    gone.delete()
    new = [each for each in sh.live_arrays() if id(each) not in known]
    assert list(map(id, new)) == [id(x), id(y)]
    (file, first), (_, second) = (each.created_at.rsplit(":", 1) for each in new)
    assert (file, int(second) - int(first)) == (__file__, 1)
    del before


def test_size_on_devices_counts_replicas(put):
    assert put(A).on_device_size_in_bytes() == A.nbytes
    assert put(np.float64(1)).on_device_size_in_bytes() == 3 * 8


def test_shutdown_ends_every_array(put):
    x = put(A)
    sh.shutdown()
    assert x.is_deleted()
    assert sh.live_arrays() == []
