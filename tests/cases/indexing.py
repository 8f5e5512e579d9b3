"""Reading and writing by index."""

import numpy as np

from tests.harness import case, integers, normal

ROWS = np.array([6, 0, -1, 3, 0, 2, -7, 5, 1, 3, 4])
MASK = integers(7, 4) > 8


def changed(action):
    def function(xp, a, *others):
        result = a.copy()
        action(xp, result, *others)
        return result

    return function


def assigned(key):
    """The key is a function of the inputs after the array and the value."""
    return changed(lambda xp, a, value, *others: a.__setitem__(key(*others), value))


def at(method, ufunc):
    def function(xp, a, value, index):
        if xp is not np:
            return getattr(a.at[index], method)(value)
        ufunc.at(a, index, value)
        return a

    return function


def sliced_at(xp, a, starts):
    return a[4:, 1:3] if xp is np else xp.dynamic_slice(a, starts, (3, 2))


def updated_at(xp, a, piece, starts):
    if xp is not np:
        return xp.dynamic_update_slice(a, piece, starts)
    a[2:5, 3:] = piece
    return a


CASES = [
    case("slices", lambda xp, a: (a[5:0:-2, None, ::3], a[..., -1], a[2, 1], a[9:]), normal(7, 4)),
    case("rows", lambda xp, a, i: (a[i], a[ROWS], a[[]]), normal(7, 3), ROWS),
    case("columns", lambda xp, a, i: a[1:, i], normal(4, 7), ROWS[:6].reshape(2, 3)),
    case("points", lambda xp, a, i: a[i[:, None], [0, -1]], normal(7, 3), ROWS),
    case("separated", lambda xp, a, i: (a[i, :, 1], a[:, 0, i], a[None, 0, ..., i]), normal(4, 2, 3), [2, 0]),
    case("unsigned", lambda xp, a, i: a[i], normal(7), np.array([6, 0, 2], "u8")),
    case("computed_integer", lambda xp, a, i: (a[i.argmax()], a[i[0], i[1]], a[: i[0]]), normal(7, 3), [2, 1, 5]),
    case("mask", lambda xp, a, m: (a[m], a[m[:, 0]], a[:, m[0]], a[MASK]), normal(7, 4), MASK),
    case("mask_inner", lambda xp, a, m: (a[:, m], a[1, m], a[[1], m]), normal(2, 7, 4), MASK),
    case("mask_scalar", lambda xp, a, m: (a[True], a[:, False], a[m[0]]), normal(5, 2), [True]),
    case("strings", lambda xp, a, i: (a[i], a[a > "b"]), list("abcdefg"), ROWS),
    case("set_slice", assigned(lambda: np.s_[5:0:-2, 1:]), normal(7, 4), normal(3, 1)),
    case("set_rows", assigned(lambda i: i), normal(7, 2), normal(11, 2), ROWS),
    case("set_columns", assigned(lambda i: np.s_[::2, i]), normal(4, 7), normal(2, 11), ROWS),
    case("set_few", assigned(lambda: np.s_[:, [3, 0, -1]]), normal(7, 4), normal(7, 3)),
    case("set_separated", assigned(lambda i: np.s_[i, :, 1]), normal(7, 2, 2), normal(11, 1), ROWS),
    case("set_computed_integer", assigned(lambda i: i.argmax()), normal(7, 2), normal(2), ROWS),
    case("set_mask_scalar", assigned(lambda m: m), normal(7, 4), normal(), MASK),
    case("set_mask_row", assigned(lambda m: m[:, 0]), normal(7, 4), normal(4), MASK),
    case("set_mask_values", assigned(lambda m: m), normal(7, 4), normal(MASK.sum()), MASK),
    case("set_casts", assigned(lambda: np.s_[::2]), integers(7), normal(4) * 9),
    case("take", lambda xp, a, i: (xp.take(a, i), a.take(i, 0), xp.take(a, 2, axis=1)), normal(7, 3), ROWS),
    case("take_modes", lambda xp, a, i: (a.take(i, 0, mode="wrap"), a.take(i, 1, mode="clip")), normal(4, 3), ROWS),
    case("take_along_axis", lambda xp, a, i: xp.take_along_axis(a, i, 0), normal(7, 3), integers(4, 3, high=7) - 3),
    case("take_along_rows", lambda xp, a, i: xp.take_along_axis(a, i, 1), normal(7, 3), integers(7, 2, high=3)),
    case("put", changed(lambda xp, a, i, v: xp.put(a, i * 3, v)), normal(7, 3), ROWS, normal(4)),
    case("put_wrap", changed(lambda xp, a, i: a.put(i * 9, 0.5, mode="wrap")), normal(7), ROWS),
    case(
        "put_along_axis",
        changed(lambda xp, a, i, v: xp.put_along_axis(a, i, v, 0)),
        *(normal(7, 3), integers(1, 3, high=7), normal(3)),
    ),
    case("putmask", changed(lambda xp, a, m, v: xp.putmask(a, m, v)), normal(7, 4), MASK, normal(5)),
    case("place", changed(lambda xp, a, m, v: xp.place(a, m, v)), normal(7, 4), MASK, normal(5)),
    case("copyto", changed(lambda xp, a, m, v: xp.copyto(a, v, where=m)), normal(7, 4), MASK, normal(4)),
    case("choose", lambda xp, i, a, b: xp.choose(i, [a, b, 2]), integers(7, 1, high=3), normal(7, 2), normal(2)),
    case("choose_many", lambda xp, i, a: xp.choose(i, a, mode="wrap"), integers(3, 2, high=99), integers(40, 2)),
    case("compress", lambda xp, a, m: (xp.compress(m[0], a, 0), a.compress(m[:, 1], axis=1)), normal(4, 7), MASK),
    case("extract", lambda xp, a, m: xp.extract(m, a), normal(7, 4), MASK),
    case("nonzero", lambda xp, a: (*xp.nonzero(a), xp.flatnonzero(a), xp.argwhere(a)), integers(5, 2, 3, high=2)),
    case("nonzero_none", lambda xp, a: (*a.nonzero(), xp.argwhere(a), xp.argwhere(a[0, 0])), np.zeros((5, 2), int)),
    case("unravel_index", lambda xp, i: xp.unravel_index(i, (2, 5, 2)) + xp.unravel_index(i, (4, 5), "F"), integers(7)),
    case("ravel_multi_index", lambda xp, i: xp.ravel_multi_index(i, (4, 5), ("wrap", "clip"), "F"), integers(2, 7)),
    case("diagonal", lambda xp, a: (xp.diagonal(a), a.diagonal(-1, 2, 0), a.diagonal(9)), normal(5, 2, 4)),
    case("trace", lambda xp, a: (xp.trace(a), a.trace(1, 0, 2)), normal(5, 4, 3)),
    case("fill_diagonal", changed(lambda xp, a, v: xp.fill_diagonal(a, v)), normal(7, 3), normal(2)),
    case("fill_diagonal_wrap", changed(lambda xp, a: xp.fill_diagonal(a, 5, wrap=True)), normal(7, 3)),
    case("flat", lambda xp, a, i: (a.flat[i], a.flat[3:20:4], a.T.flat[5], a.flat[MASK.ravel()]), normal(7, 4), ROWS),
    case("flat_compared", lambda xp, a: (a.T.flat > 9, a.flat == 3), integers(7, 2)),
    case("set_flat", changed(lambda xp, a, v: a.T.flat.__setitem__(np.s_[1::3], v)), normal(7, 4), normal(2)),
    case("dynamic_slice", sliced_at, normal(7, 5), np.array([5, -4])),
    case("dynamic_update_slice", updated_at, normal(7, 5), normal(3, 2), np.array([2, 9])),
    case("at_add", at("add", np.add), normal(7, 2), normal(11, 2), ROWS),
    case("at_subtract", at("subtract", np.subtract), normal(7), normal(11), ROWS),
    case("at_multiply", at("multiply", np.multiply), integers(7), integers(11), ROWS),
    case("at_min", at("min", np.minimum), integers(7, 2), integers(11, 1), ROWS),
    case("at_add_crowded", at("add", np.add), normal(2), normal(30), integers(30, high=2)),
    case("at_max_crowded", at("max", np.maximum), integers(2), integers(30, high=99), integers(30, high=2)),
]
