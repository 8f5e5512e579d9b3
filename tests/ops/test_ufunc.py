import functools
import pickle

import numpy as np
import pytest

import sharded as sh
from sharded.ops.base.ufunc_class import from_numpy
from tests.harness import assert_same, counted, integers, normal, use

NAMES = sorted({each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature})


@pytest.fixture(autouse=True)
def devices():
    use(3)


def shift_in(a, b):
    return (a * 3 + b) % 1009


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_each_ufunc_promotes_and_refuses_as_numpys(name):
    ours, theirs = getattr(sh, name), getattr(np, name)
    assert (ours.nin, ours.nout, ours.nargs, ours.identity) == (theirs.nin, theirs.nout, theirs.nargs, theirs.identity)
    for dtype in ["?", "u1", "f4", "c8", "m8[s]"]:
        host = (integers(5, high=4) + 1).astype(dtype)
        for other in [host, 2, 0.5] if theirs.nin == 2 else [None]:
            try:
                expected = theirs(*[host, other][: theirs.nin])
            except TypeError:
                with pytest.raises(TypeError):
                    ours(*[sh.asarray(host), other][: theirs.nin])
            else:
                assert_same(ours(*[sh.asarray(host), other][: theirs.nin]), expected)


def test_the_methods_of_add():
    x = sh.asarray([1, 2, 3, 4, 5])
    assert_same(sh.add.reduce(x), 15)
    assert_same(sh.add.accumulate(x), np.array([1, 3, 6, 10, 15]))
    assert_same(sh.add.reduceat(x, [0, 2]), np.array([3, 12]))
    assert_same(sh.add.at(x, 0, 100, inplace=False), np.array([101, 2, 3, 4, 5]))
    assert sh.add.at(x, [1, 1], 10) is None
    assert_same(x, np.array([1, 22, 3, 4, 5]))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda x: sh.add(x, 0.5, out=x)),
        (TypeError, lambda x: sh.add(x)),
        (TypeError, lambda x: sh.divmod(x, 2, out=x)),
        (TypeError, lambda x: sh.add.at(np.ones(3), 0, 1)),
        (OverflowError, lambda x: sh.add(x.astype("u1"), 300)),
        (ValueError, lambda x: sh.negative.reduce(x)),
        (ValueError, lambda x: sh.subtract.reduce(x, (0, 1))),
        (ValueError, lambda x: sh.add.at(x, 0)),
        (IndexError, lambda x: sh.add.reduceat(x, [0, 7])),
        (ValueError, lambda x: sh.frompyfunc(shift_in, 2, 1).reduce(x[:0])),
        (TypeError, lambda x: sh.frompyfunc(lambda a: a if a > 0 else -a, 1, 1)(x)),
        (TypeError, lambda x: sh.frompyfunc(lambda a: sh.stack([a, a]), 1, 1)(x)),
    ],
)
def test_bad_calls_are_refused(error, call):
    with pytest.raises(error):
        call(sh.asarray(integers(7, 3)))


def test_a_users_function_has_every_method():
    ours, theirs = sh.frompyfunc(shift_in, 2, 1, identity=0), np.frompyfunc(shift_in, 2, 1, identity=0)
    host = integers(7, 3)
    x = sh.asarray(host)
    for call in [
        lambda f, a: f(a, a[0]),
        lambda f, a: f(a, 4),
        lambda f, a: f.outer(a, a[0]),
        lambda f, a: f.reduce(a),
        lambda f, a: f.reduce(a, 1, keepdims=True, initial=5, where=a > 6),
        lambda f, a: f.accumulate(a),
        lambda f, a: f.reduceat(a, [0, 4, 2]),
    ]:
        assert_same(call(ours, x), call(theirs, host).astype(int))
    for key in [[1, 5, 1, 1], slice(2, 5), host > 6]:
        theirs.at(host, key, 2)
        ours.at(x, key, 2)
        assert_same(x, host)


def test_a_users_function_may_have_two_outputs_and_a_derivative():
    host = normal(7)
    both = sh.frompyfunc(lambda a: (sh.where(a > 0, a * a, -a), 1), 1, 2)
    assert_same(both(host), (np.where(host > 0, host * host, -host), np.ones(7, int)))
    assert_same(sh.grad(lambda a: both(a)[0].sum())(sh.asarray(host)), np.where(host > 0, 2 * host, -1))


def test_a_fold_costs_the_driver_no_step_for_each_element():
    fold, calls = sh.frompyfunc(shift_in, 2, 1), []
    for length in (30, 3000):
        host = integers(length)
        result = fold.reduce(sh.asarray(host))
        calls.append(counted(result.block_until_ready).driver_calls)
        assert int(result) == functools.reduce(shift_in, host.tolist())
    assert calls[0] == calls[1]


def test_given_methods_replace_the_derived_ones():
    plus = sh.ufunc(shift_in, 2, 1, name="plus", call=sh.add, reduce=sh.add.reduce, accumulate=sh.add.accumulate)
    x = sh.arange(5)
    assert_same((plus(x, 1), plus.reduce(x), plus.accumulate(x)), (np.arange(1, 6), 10, np.arange(5).cumsum()))
    assert repr(plus) == "<sharded.ufunc 'plus'>"


def test_pickling_keeps_a_ufunc():
    assert pickle.loads(pickle.dumps(sh.add)) is sh.add
    assert_same(pickle.loads(pickle.dumps(sh.frompyfunc(shift_in, 2, 1)))(2, 1), 7)


def test_another_librarys_ufunc_runs_on_the_devices():
    special = pytest.importorskip("scipy.special")
    host = normal(7, dtype="f4")
    assert_same(from_numpy(special.erf)(sh.asarray(host)), special.erf(host))
    assert_same(special.xlogy(sh.asarray(host), 2), special.xlogy(host, 2))
