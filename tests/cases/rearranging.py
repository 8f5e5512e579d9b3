import numpy as np

from tests.harness import case, integers, normal

M, V = normal(7, 4), normal(9)


def windows(xp, *args):
    return (np.lib.stride_tricks if xp is np else xp).sliding_window_view(*args)


def padded(mode, x=M, width=((2, 3), (1, 0)), name="", **options):
    return case(f"pad_{mode}{name}", lambda xp, a: xp.pad(a, width, mode, **options), x)


CASES = [
    case("concatenate", lambda xp, a, b: (xp.concatenate([a, b]), xp.stack([a, a], 1)), M, integers(2, 4)),
    case("stacks", lambda xp, a: (xp.vstack([a, a[0]]), xp.hstack([a, a]), xp.hstack([a[0], 1]), xp.dstack([a, a])), M),
    case("column_stack", lambda xp, a: (xp.column_stack([a, a[:, 0]]), xp.append(a, 1), xp.append(a, a, 0)), M),
    case("block", lambda xp, a: xp.block([[a, a[:, :1]], [a[0], 5]]), M),
    case("split", lambda xp, a: (*xp.array_split(a, 3), *xp.vsplit(a, [2, 9]), *xp.hsplit(a, 2)), M),
    case("unstack", lambda xp, a: (*xp.unstack(a), *xp.dsplit(a, [1])), normal(3, 2, 4)),
    case("tile", lambda xp, a: (xp.tile(a, (2, 1, 2)), xp.tile(a, (2, 1)), xp.tile(a, 0), xp.resize(a, (5, 7))), M),
    case("repeat", lambda xp, a: (xp.repeat(a, 2, 0), xp.repeat(a, 2), xp.repeat(a, [0, 2, 1, 0], 1)), M),
    case("repeat_by_sharded_counts", lambda xp, a, n: xp.repeat(a, n, 0), M, integers(7, high=4)),
    case("roll", lambda xp, a: (xp.roll(a, 3), xp.roll(a, (-9, 1), (0, 1)), xp.roll(a, 7, 0)), M),
    case("delete", lambda xp, a: (xp.delete(a, -2, 0), xp.delete(a, [5, 0, 5]), xp.delete(a, slice(1, 4), 0)), M),
    case("delete_by_array", lambda xp, a, i: (xp.delete(a, i, 0), xp.delete(a, i > 2, 0)), M, integers(7, high=7)),
    case(
        "insert", lambda xp, a: (xp.insert(a, 2, 0.5, 0), xp.insert(a, -1, a[:, 0], 1), xp.insert(a, [9, 2, 9], 1)), M
    ),
    case("insert_many", lambda xp, a, i, new: xp.insert(a, i, new), V, integers(35, high=10), normal(35)),
    case(
        "trim_zeros", lambda xp, a: (xp.trim_zeros(a), xp.trim_zeros(a, "b"), xp.trim_zeros(a * 0)), [0, 0, 3, 0, 1, 0]
    ),
    padded("constant", constant_values=((1, 2), (3, 4))),
    padded("edge"),
    padded("linear_ramp", end_values=(1, -2)),
    padded("maximum", stat_length=3),
    padded("minimum"),
    padded("mean", stat_length=((2, 3), (1, 1))),
    padded("median", stat_length=5),
    padded("wrap"),
    padded("reflect"),
    padded("symmetric", reflect_type="odd"),
    padded("reflect", normal(4), (11, 8), "_wide", reflect_type="odd"),
    padded("symmetric", normal(4), (3, 13), "_wide"),
    case("windows", lambda xp, a: (windows(xp, a, (3, 2)), windows(xp, a, (2, 3), (0, 0))), M),
    case("rolling", lambda xp, a: (windows(xp, a, 3, 0).mean(-1), windows(xp, a, 6, 0).max(-1)), M),
    case("convolve", lambda xp, a, v: tuple(xp.convolve(a, v, m) for m in ("full", "same", "valid")), V, normal(4)),
    case("correlate", lambda xp, a, v: (xp.correlate(a, v), xp.correlate(v, a, "same")), V, normal(4, dtype="c16")),
]
