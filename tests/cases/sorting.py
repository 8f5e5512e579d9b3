import numpy as np

from tests.harness import case, integers, normal

GAPS = np.array([np.nan, 2, -np.inf, 1, np.nan, 2, 5, np.inf, 0])
WORDS = np.array(["pear", "fig", "", "apple", "fig", "Z", "figs"])
DAYS = np.array(["2001-03-04", "NaT", "1960-01-01", "2001-03-04", "NaT", "1999-12-31"], "M8[D]")
RECORDS = np.array([(2, 0.5), (1, 0.5), (3, -1.0), (1, 7.0), (0, 0.5)], [("id", "i4"), ("score", "f8")])
KNOTS = np.array([-1.5, -0.7, 0.1, 0.4, 1.1])


def exact(name, function, *inputs):
    return case(name, function, *inputs, differentiable=False)


CASES = [
    case("sort", lambda xp, a: (xp.sort(a, 0), xp.sort(a), xp.sort(a, None)), normal(7, 3)),
    exact("sort_kinds", lambda xp, *arrays: tuple(map(xp.sort, arrays)), GAPS, WORDS, DAYS, GAPS > 1),
    exact("sort_records", lambda xp, a: (xp.sort(a, order="score"), xp.argsort(a)), RECORDS),
    exact("sort_complex", lambda xp, a: (xp.sort_complex(a), xp.sort_complex(a + 1j * a[::-1])), integers(9, high=3)),
    case("argsort_ties", lambda xp, a: xp.argsort(a, 0, stable=True), integers(13, 2, high=3)),
    case("sort_empty", lambda xp, a: (xp.sort(a, 0), xp.argsort(a)), integers(0, 3)),
    case("lexsort", lambda xp, a: (xp.lexsort(a), xp.lexsort((a, -a % 2), 0)), integers(3, 8, high=3)),
    case("partition", lambda xp, a: xp.partition(a, 2, axis=0)[2], normal(7, 2)),
    case("argpartition", lambda xp, a: xp.argpartition(a, [1, -2])[1], normal(7)),
    case("search_few", lambda xp, a: xp.searchsorted(a, 4, "right"), np.sort(integers(15, high=7))),
    case("search_small_table", lambda xp, v: xp.searchsorted([3, 9], v), integers(7, 3)),
    case(
        "search_many",
        lambda xp, a, v: (xp.searchsorted(a, v), xp.searchsorted(a, v, "right")),
        np.sort(integers(15, high=7)),
        integers(7, 2, high=9) - 1,
    ),
    exact("search_sorter", lambda xp, a: xp.searchsorted(a, a, sorter=xp.argsort(a)), GAPS),
    case("digitize", lambda xp, a: (xp.digitize(a, [2, 5, 9]), xp.digitize(a, [9, 5, 2], True)), integers(12, high=11)),
    case("interp", lambda xp, x, k, f: xp.interp(x, k, f, left=-3), normal(4, 2), KNOTS, normal(5)),
    case("interp_period", lambda xp, x, f: xp.interp(x, KNOTS, f, period=3), normal(6), normal(5, dtype="c16")),
    exact("interp_gaps", lambda xp, x: xp.interp(x, [0, 1, 3, 4], [1, np.inf, np.inf, 2]), GAPS),
    case("unique", lambda xp, a: xp.unique(a, True, True, True), integers(7, 2, high=6)),
    exact("unique_nan", lambda xp, a: (xp.unique(a, return_counts=True), xp.unique(a, equal_nan=False)), GAPS),
    case("unique_kinds", lambda xp, a, b: (xp.unique(a), xp.unique(b)), WORDS, DAYS),
    case("unique_rows", lambda xp, a: xp.unique(a, True, True, True, axis=0), integers(9, 2, high=2) - 1),
    case("unique_columns", lambda xp, a: xp.unique(a, axis=1), integers(2, 7, high=2)),
    case("unique_empty", lambda xp, a: xp.unique(a, True, True, True), integers(0, 2)),
    exact("unique_all", lambda xp, a: xp.unique_all(a), GAPS),
    case(
        "unique_forms",
        lambda xp, a: (xp.unique_counts(a), xp.unique_inverse(a), xp.sort(xp.unique_values(a))),
        integers(8, high=4),
    ),
    case("isin_small", lambda xp, a: (xp.isin(a, [3, 4]), xp.isin([3, 40], a, invert=True)), integers(7, 3)),
    case("isin_large", lambda xp, a, b: xp.isin(a, b), integers(7, 2), integers(13)),
    case(
        "intersect1d",
        lambda xp, a, b: xp.intersect1d(a, b, return_indices=True),
        integers(9, high=8),
        integers(7, high=8),
    ),
    case(
        "set_algebra",
        lambda xp, a, b: (xp.union1d(a, b), xp.setdiff1d(a, b), xp.setxor1d(a, b)),
        integers(9, high=12),
        integers(3, 2, high=12),
    ),
]
