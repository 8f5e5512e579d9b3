"""Rarely used options and attributes, against NumPy's."""

import itertools

import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, normal

pytestmark = pytest.mark.usefixtures("put")


def check(call):
    """`call(xp)` gives NumPy's result, or raises its kind of error."""
    try:
        expected = call(np)
    except (TypeError, ValueError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else ValueError):
            call(sh)
    else:
        assert_same(call(sh), expected)


@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe"])
def test_casting_of_python_scalars(casting):
    for own, scalar, dtype in itertools.product(["?", "u1", "i8", "f4", "f8"], [True, 3, 2.0], [None, "f4"]):
        check(lambda xp: xp.add(xp.ones(3, own), scalar, casting=casting, dtype=dtype))  # noqa: B023


def test_the_square_of_booleans():
    check(lambda xp: xp.asarray([True, False]) ** 2)
    check(lambda xp: xp.asarray([True, False]) ** 3)
    check(lambda xp: xp.asarray([True, False])[0] ** 2)


def test_a_scalar_takes_assignment_only_through_a_mask():
    total = sh.ones(3).sum()
    total[total > 5] = 1
    total[total > 2] = 7
    assert float(total) == 7
    with pytest.raises(TypeError):
        total[...] = 0


def test_flags():
    names = ["fnc", "forc", "behaved", "carray", "contiguous", "fortran", "num"]
    keys = ["FNC", "FORC", "B", "BEHAVED", "CA", "CARRAY", "FA", "FARRAY", "X", "CONTIGUOUS", "FORTRAN"]
    for view in lambda a: a, lambda a: a.T, lambda a: a[0], lambda a: a[:, ::2]:
        ours, theirs = view(sh.ones((4, 6))).flags, view(np.ones((4, 6))).flags
        assert [getattr(ours, name) for name in names] == [getattr(theirs, name) for name in names]
        assert [ours[key] for key in keys] == [theirs[key] for key in keys]
        assert ours.farray == theirs["FARRAY"]
    assert sh.ones(3).flags == sh.zeros(4).flags != sh.ones((2, 3)).flags


def test_axes_of_products(put):
    x = normal(3, 3, 3, dtype="c16")
    for axes, keepdims in itertools.product([[0, 1], [(1,), (0,), ()], [0, 1, 1], [0], [0, 5]], [False, True]):
        check(lambda xp: np.vecdot(xp.asarray(x), x, axes=axes, keepdims=keepdims))  # noqa: B023
    check(lambda xp: np.vecdot(xp.asarray(x), x, axis=1, keepdims=True))
    check(lambda xp: np.matmul(xp.asarray(x), x, axes=[(1, 0), (2, 0), (2, 0)]))
    assert_same(sh.matvec(put(x), x[0], axes=[(1, 0), 0, 0]), np.einsum("kib,kb->ib", x, x[0]))
    assert_same(sh.vecmat(put(x[0]), x, axes=[0, (1, 0), 0]), np.einsum("kb,jkb->jb", x[0].conj(), x))


@pytest.mark.parametrize("kind", "SU")
def test_text_decides_the_unit_of_dates(put, kind):
    for text in ["2020", "2021-03", "NaT", "2020-01-01T06:30", ""], [["2020-01"], ["1999"]], "2020-01-01", ["NaT"], []:
        x = np.array(text, kind)
        assert_same(put(x).astype("datetime64"), x.astype("datetime64"))
        assert_same(sh.asarray(put(x), "M8"), x.astype("M8"))


def test_units_of_a_range_of_dates():
    for unit, step, dtype in itertools.product("YMD", "YMWD", [None, "M8[D]"]):
        ends, stride = (np.datetime64("2021", unit), np.datetime64("2023", unit)), np.timedelta64(5, step)
        check(lambda xp: xp.arange(*ends, stride, dtype))  # noqa: B023
        check(lambda xp: xp.arange(ends[0], stride * 2, stride, dtype))  # noqa: B023


@pytest.mark.parametrize("boundary", ["none", "periodic"])
def test_map_overlap_drops_and_adds_axes(put, boundary):
    x = normal(7, 9)
    before = np.roll(x, 1, 1)
    if boundary == "none":
        before[:, 0] = x[:, 0]

    def shifted(block):
        return np.concatenate([block[:, :1], block[:, :-1]], 1)

    def run(function, depth=(0, 1), **options):
        return sh.map_overlap(function, put(x), depth=depth, boundary=boundary, **options)

    assert_same(run(lambda block: shifted(block).sum(0), drop_axis=0), before.sum(0))
    assert_same(run(lambda block: shifted(block).max(0), depth=1, drop_axis=0), before.max(0))
    assert_same(run(lambda block: shifted(block)[:, None], new_axis=1), before[:, None])
    pairs = run(lambda block: np.stack([block, shifted(block)]), new_axis=0, chunks=(2, 7, 9))
    assert_same(pairs, np.stack([x, before]))
    assert_same(run(lambda block, chunks: block * chunks, chunks=3), x * 3)
