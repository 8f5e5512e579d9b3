"""Everyday programs, in which many operations meet."""

import datetime

import numpy as np

from tests.harness import case, integers, normal

WORDS = np.array(["pear", "fig", "apple", "fig", "", "pear", "fig"])
DAYS = np.datetime64("2024-01-25") + integers(9, high=60)
GAPS = np.where(integers(7, 3, high=4) == 0, np.nan, normal(7, 3))


def cleaning(xp, table):
    table = table.copy()
    rows, columns = xp.where(xp.isnan(table))
    table[rows, columns] = xp.take(xp.nanmedian(table, axis=0), columns)
    low, high = xp.percentile(table, [10, 90], axis=0)
    xp.clip(table, low, high, out=table)
    table -= table.mean(0)
    return table[(abs(table) < 1.2).all(axis=1)]


def group_by(xp, words, values):
    names, groups, counts = xp.unique(words, return_inverse=True, return_counts=True)
    best = xp.full(len(names), -xp.inf)
    xp.maximum.at(best, groups, values)
    order = xp.argsort(groups, kind="stable")
    totals = xp.add.reduceat(values[order], xp.r_[0, xp.cumsum(counts)[:-1]])
    return names[counts.argmax(keepdims=True)], best, totals / counts


def edges(xp, image):
    padded, result = xp.pad(image.astype(float), 1, mode="reflect"), xp.zeros(image.shape)
    for (i, j), weight in np.ndenumerate([[1, 0, -1], [2, 0, -2]]):
        result += weight * padded[i : i + image.shape[0], j : j + image.shape[1]]
    return (255 * abs(result) / abs(result).max()).round().astype(xp.uint8)


def leapfrog(xp, state):
    state = state.copy()
    position, velocity = state.T
    for _ in range(2):
        velocity -= 0.1 * position
        position += velocity
        velocity[abs(position) > 1] *= -1
    return state


def sorting_network(xp, x):
    x = x.copy()
    for step in range(3):
        left, right = x[step % 2 : -1 : 2], x[step % 2 + 1 :: 2]
        left[:], right[:] = xp.minimum(left, right), xp.maximum(left, right)
    x[0], x[-1] = x[-1], x[0]
    return x


def elimination(xp, a):
    a = a.copy()
    for k in range(2):
        pivot = k + xp.argmax(abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        a[k] /= a[k, k]
        a[k + 1 :] -= xp.outer(a[k + 1 :, k], a[k])
    return a


def calendar(xp, days):
    months = days.astype("M8[M]")
    late = days[days >= datetime.date(2024, 2, 10)]
    return months, (days - months).astype(int), xp.diff(xp.sort(late)) / np.timedelta64(1, "W")


def shrinking_view(xp, x):
    rest = x = x.copy()
    while len(rest) > 1:
        rest = rest[1:].T[::-1].T
        rest[0, 0] += 100
    return x


def memory_order(xp, x):
    doubled = x.T * 2
    doubled.reshape(-1)[0] = -1
    doubled.T.reshape(-1)[1] = -2
    return doubled, doubled.ravel("K"), x.T.astype("f4").ravel("K"), (x.T + x.T.copy()).ravel("K")


CASES = [
    *(
        case(program.__name__, program, *inputs, differentiable=False)
        for program, *inputs in [
            (cleaning, GAPS),
            (group_by, WORDS, normal(7)),
            (edges, integers(5, 4, high=256, dtype="u1")),
            (leapfrog, normal(7, 2)),
            (sorting_network, integers(7)),
            (elimination, normal(4, 4)),
            (calendar, DAYS),
            (shrinking_view, integers(5, 3)),
            (memory_order, integers(4, 3)),
        ]
    ),
    case("flat_operand", lambda xp, x: (xp.sum(x.flat), x.ravel() + x.T.flat, np.negative(x.flat)), integers(4, 3)),
    case("packbits", lambda xp, x: (xp.packbits(x), xp.packbits(x, 0, bitorder="little")), integers(11, 2, high=3)),
    case(
        "unpackbits",
        lambda xp, x: (xp.unpackbits(x), xp.unpackbits(x, 0, count=-3), xp.unpackbits(x, 1, 19, "little")),
        integers(3, 2, high=256, dtype="u1"),
    ),
    case("tapers", lambda xp: (xp.hanning(7), xp.hamming(4), xp.bartlett(6), xp.blackman(5), xp.kaiser(7, 3))),
    case("short_tapers", lambda xp: (xp.hanning(0), xp.hamming(1), xp.bartlett(-2))),
    case("i0", lambda xp, x: xp.i0(x), normal(7), differentiable=False),
    case("apply_over_axes", lambda xp, x: xp.apply_over_axes(xp.sum, x, [0, -1]), normal(4, 2, 3)),
    case(
        "matmul_axes", lambda xp, a, b: xp.matmul(a, b, axes=[(1, 0), (0, 2), (2, 0)]), normal(4, 3, 2), normal(4, 2, 5)
    ),
    case("r_and_c_", lambda xp, x: (xp.r_[0, x, 1:3], xp.r_[x, 2], xp.c_[x, x[::-1]]), normal(5, dtype="f4")),
    case("grids", lambda xp: (xp.mgrid[:4, 0:1:3j], *xp.ogrid[1:8:2, :3], xp.mgrid[-1:1:0.5])),
]
