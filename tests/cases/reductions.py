import numpy as np

from tests.harness import case, integers, normal

X, CUBE, Z = normal(7, 4), normal(5, 3, 4), normal(7, 3, dtype="c16")
COUNTS = integers(7, 4)
HOLES = np.where(integers(7, 4, high=4) == 0, np.nan, X)
DAYS = integers(7, 3).astype("M8[D]")


def into(out, write):
    write(out)
    return out


CASES = [
    case("sum", lambda xp, a: (xp.sum(a), xp.sum(a, (0, 2), keepdims=True), xp.sum(a, ())), CUBE),
    case("sum_where_initial", lambda xp, a: xp.sum(a, 0, where=a > 0, initial=5), X),
    case("sum_widens", lambda xp, a: (xp.sum(a, 0), xp.sum(a > 3), xp.sum(a, dtype="i1")), COUNTS.astype("u1")),
    case("sum_out", lambda xp, a: into(xp.zeros(4, "f4"), lambda out: xp.sum(a, 0, out=out)), COUNTS),
    case("prod", lambda xp, a: (xp.prod(a, 0), xp.prod(a, 1, where=a > 0, initial=2)), X),
    case("empty", lambda xp, a: (xp.sum(a, 0), xp.prod(a), xp.max(a, 1), xp.min(a, 0, initial=3)), integers(0, 3)),
    case("empty_moments", lambda xp, a: (xp.mean(a, 0), xp.var(a, 0), xp.std(a, 1)), integers(0, 3)),
    case("mean", lambda xp, a: (xp.mean(a, 0), xp.mean(a, where=a > 0)), X),
    case("mean_half", lambda xp, a: xp.mean(a, 0), (COUNTS + 30000).astype("f2"), differentiable=False),
    case("var", lambda xp, a: (xp.var(a, (0, 1), ddof=1), xp.std(a, 0, correction=1, keepdims=True)), CUBE),
    case("var_where", lambda xp, a: xp.var(a, 0, where=a > -1), X),
    case("var_given_mean", lambda xp, a: xp.std(a, 0, mean=xp.mean(a, 0, keepdims=True)), X),
    case("var_integers", lambda xp, a: (xp.var(a, 0), xp.var(a, dtype="f4"), xp.var(a, 0, dtype=int)), COUNTS),
    case("complex", lambda xp, a: (xp.mean(a, 0), xp.var(a, 0), xp.max(a, 0), xp.argmin(a)), Z),
    case("extremes", lambda xp, a: (xp.min(a, 0), xp.amax(a, (0, 2)), xp.amin(a), xp.ptp(a, 0)), CUBE),
    case("extremes_where", lambda xp, a: xp.max(a, 0, where=a < 9, initial=2), COUNTS),
    case("arg", lambda xp, a: (xp.argmax(a), xp.argmin(a, 0, keepdims=True), xp.argmax(a, -1)), COUNTS // 4),
    case("dates", lambda xp, a: (xp.max(a, 0), xp.ptp(a), xp.argmin(a, 0), xp.mean(a - a[0], 0)), DAYS),
    case("truth", lambda xp, a: (xp.any(a > 17, 0), xp.all(a, 0, where=a < 9), xp.count_nonzero(a % 3, 0)), COUNTS),
    case("selection", lambda xp, a: tuple(f(a[a > 0]) for f in (xp.sum, xp.prod, xp.mean, xp.var, xp.min)), X),
    case("selected_rows", lambda xp, a: tuple(xp.max(a[a[:, 0] > 0], axis) for axis in (0, 1, None)), X),
    *(
        case(name, lambda xp, a, name=name: getattr(xp, name)(a, 0), HOLES, differentiable=False)
        for name in ["nansum", "nanprod", "nanmin", "nanmax", "nanmean", "nanstd", "nanargmin", "nanargmax"]
    ),
    case("nanvar_few", lambda xp, a: xp.nanvar(a, 1, ddof=3), HOLES, differentiable=False),
    case("cumsum", lambda xp, a: (xp.cumsum(a, 0), xp.cumsum(a)), X),
    case("cumprod", lambda xp, a: xp.cumprod(a, 0), X),
    case("cumulative_sum", lambda xp, a: xp.cumulative_sum(a, axis=0, include_initial=True), COUNTS > 5),
    case("cumulative_prod", lambda xp, a: xp.cumulative_prod(a, axis=1, dtype="i2", include_initial=True), COUNTS),
    case("nancum", lambda xp, a: (xp.nancumsum(a, 0), xp.nancumprod(a, 0)), HOLES, differentiable=False),
    case("diff", lambda xp, a: (xp.diff(a, 2, 0), xp.diff(a, axis=0, prepend=0, append=a[:2])), X),
    case("diff_dates", lambda xp, a: (xp.diff(a, axis=0), xp.gradient(a, axis=0)), DAYS),
    case("ediff1d", lambda xp, a: xp.ediff1d(a, to_begin=[1, 2], to_end=3), COUNTS),
    case(
        "gradient_even_coordinates",
        lambda xp, a: xp.gradient(a, np.arange(5) * 2),
        [1.0, 4.0, np.nan, 2.0, 8.0],
        differentiable=False,
    ),
    case("gradient", lambda xp, a: (*xp.gradient(a), *xp.gradient(a, 0.5, 2, edge_order=2)), X),
    case(
        "gradient_uneven",
        lambda xp, a, t: tuple(xp.gradient(a, t, axis=0, edge_order=order) for order in (1, 2)),
        X,
        np.arange(7.0) ** 1.5,
    ),
    case("trapezoid", lambda xp, a, t: (xp.trapezoid(a, t, axis=0), xp.trapezoid(a, dx=0.5)), X, normal(7)),
    case("unwrap", lambda xp, a, n: (xp.unwrap(4 * a, axis=0), xp.unwrap(n, axis=0, period=6)), X, COUNTS),
]
