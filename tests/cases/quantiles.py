import numpy as np

from tests.harness import case, integers, normal

GAPPY = np.where(integers(8, 9) < 4, np.nan, normal(8, 9))
GAPPY[:, 2] = np.nan
SPANS = integers(7, 2).astype("m8[s]")

CASES = [
    case("median", lambda xp, a: (xp.median(a, 0), xp.median(a, 1), xp.median(a)), normal(7, 4)),
    case("median_axes", lambda xp, a: xp.median(a, (2, 0), keepdims=True), integers(4, 3, 2)),
    case("median_kinds", lambda xp, a, b: (xp.median(a, 0), xp.median(b)), SPANS, integers(6) > 9),
    case("median_empty", lambda xp, a: (xp.median(a, 0), xp.nanmedian(a, 1)), integers(0, 3)),
    case(
        "median_gaps",
        lambda xp, a: (xp.median(a, 0), xp.nanmedian(a, 0), xp.nanmedian(a)),
        GAPPY,
        differentiable=False,
    ),
    case("quantile", lambda xp, a: (xp.quantile(a, [0.1, 0.75], 0), xp.quantile(a, 0.3)), normal(7, 3)),
    case("quantile_dates", lambda xp, a: xp.quantile(a, [[0.4], [1]], 0), np.datetime64("2020-01-01") + SPANS),
    case("percentile", lambda xp, a: xp.percentile(a, [5, 60], method="hazen"), normal(11)),
    case(
        "nanquantile",
        lambda xp, a: (xp.nanquantile(a, 0.25, 0), xp.nanpercentile(a, [20, 90], method="nearest")),
        GAPPY.astype("f4"),
        differentiable=False,
    ),
    case(
        "weighted",
        lambda xp, a, w: xp.quantile(a, [0, 0.4, 1], 0, method="inverted_cdf", weights=w),
        normal(7, 2),
        integers(7, high=3),
    ),
]
