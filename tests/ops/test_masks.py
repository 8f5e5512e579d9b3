"""Work on selected rows that is done under their mask, and the runs and plans that this saves."""

import gc
import weakref

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.runtime import session
from tests.harness import assert_same, normal, use

A, B = normal(40, 6), normal(40, 6, seed=1)


@pytest.fixture(autouse=True)
def devices():
    use(2, split_above=0)


@pytest.fixture
def runs(monkeypatch):
    """The schedule of each run."""
    found, dispatcher = [], session.current().dispatcher
    record = dispatcher.record_run
    monkeypatch.setattr(dispatcher, "record_run", lambda *given: found.append(given[1]) or record(*given))
    return found


def elementwise(xp, x, y):
    keep = x > 0
    x[keep] = xp.exp(x[keep]) * y[keep] + 1
    return x


def spelled_twice(xp, x, y):
    x[y > 0] = x[y > 0] % 0.25
    return x


def augmented_rows(xp, x, y):
    keep = y[:, 0] > 0
    x[keep] -= y[keep] * y[0] + y[:, :1][keep]
    return x


def other_mask(xp, x, y):
    keep = y > 0
    x[keep] = x[keep[::-1]] * 2
    return x


def not_elementwise(xp, x, y):
    keep = y > 0
    x[keep] = xp.cumsum(x[keep]) - x[keep].mean()
    return x


def centred(xp, x, y):
    x.T[y.T > 0] -= x.T[y.T > 0].mean()
    return x


def only_valid_powers(xp, x, y):
    k = (y * 3).astype(int)
    keep = k >= 0
    k[keep] = 2 ** k[keep]
    return k


def within_a_selection(xp, x, y):
    x, y = x[y > -1], y[y > -1]
    keep = x > y
    x[keep] = x[keep] - y[keep]
    return x[x < 1]


def shrinking(xp, x, y):
    steps, where, x, y = xp.zeros(x.size, int), xp.arange(x.size), abs(x).ravel(), abs(y).ravel()
    for step in range(9):
        x = x * 1.2 + y * 0.1
        done = x > 2
        steps[where[done]] = step + 1
        xp.logical_not(done, done)
        x, y, where = x[done], y[done], where[done]
    return xp.concatenate([steps, x])


PROGRAMS = [
    elementwise, spelled_twice, augmented_rows, other_mask, not_elementwise, centred, only_valid_powers,
    within_a_selection, shrinking,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_values(program):
    assert_same(program(sh, sh.asarray(A), sh.asarray(B)), program(np, A.copy(), B))


@pytest.mark.parametrize("program", [elementwise, spelled_twice, augmented_rows])
def test_a_write_of_what_the_same_mask_selected_moves_nothing(program):
    plan = sh.explain(program(sh, sh.asarray(A), sh.asarray(B)))
    assert "select" not in str(plan) and "scatter" not in str(plan)


def test_a_mask_and_its_negation_are_counted_once(runs):
    x, y = sh.asarray(A), sh.asarray(B)
    keep = x > 0
    assert len(x[keep]) == len(y[keep]) == len(sh.nonzero(keep)[0]) == A.size - len(x[~keep]) == (A > 0).sum()
    assert len(runs) == 1
    keep[...] = y > 0
    assert len(x[keep]) == (B > 0).sum()


def test_counts_do_not_show_in_the_plans_of_reductions(runs):
    x = sh.asarray(A)
    for bound in np.linspace(0.1, 0.9, 6):
        assert float(x[x > bound].mean()) == pytest.approx(A[bound < A].mean())
    assert len({schedule.number for schedule in runs}) <= 2


def test_selections_of_selections_take_one_run_each_and_few_plans(runs):
    x, where, marks = sh.asarray(np.arange(200.0)), sh.asarray(np.arange(200)), sh.zeros(200)
    for step in range(30):
        x = x + 1
        done = x > 200 - step
        marks[where[done]] = step
        x, where = x[~done], where[~done]
    assert len(runs) <= 33 and len({schedule.number for schedule in runs}) <= 15
    assert where.tolist() == list(range(142)) and float(marks[142]) == 29


def test_indices_are_checked_after_their_mask():
    x, where = sh.zeros(4), sh.asarray([-1, 9, 2, 1])
    x[where[where < 3]] = 1
    with pytest.raises(IndexError, match="9"):
        x[where[where > 1]] = 2
    assert x.tolist() == [0, 1, 1, 1]


def test_rows_left_out_do_not_reach_a_gradient():
    def f(x):
        keep = x > 0
        x[keep] = sh.sqrt(x[keep])
        return x.sum()

    assert sh.grad(f)(sh.asarray([4.0, -1, 0, 1])).tolist() == [0.25, 1, 1, 0.5]


def test_bypassed_arrays_are_still_inputs_and_sources_are_let_go():
    x = sh.asarray(A)
    chosen = x[x > 0]
    chosen.sum().delete_inputs()
    assert chosen.is_deleted() and x.is_deleted()
    x = sh.asarray(A)
    source, doubled = weakref.ref(node_of(x)), x[x > -1] * 2
    assert len(doubled[doubled > 0]) == (A > 0).sum()
    doubled.block_until_ready()
    del x
    gc.collect()
    assert source() is None


def test_a_loop_of_scatters_is_one_and_keeps_their_order():
    x, expected = sh.asarray(np.zeros(200)), np.zeros(200)
    for step, index in enumerate(np.random.default_rng(0).integers(20, size=(7, 9))):
        x[index] = expected[index] = np.arange(9.0) + 10 * step
        if step == 2:
            between, expected_between = x + 1, expected + 1
    assert str(sh.explain(x, between)).count("scatter over") == 2
    assert_same(between, expected_between)
    assert_same(x, expected)
