from tests.harness import case, integers, normal

X, SAMPLES, LABELS = normal(9, 3), normal(23), integers(23, high=6)
WEIGHTS = 1 + normal(9) ** 2


def flattened(histogram):
    return histogram[0], *histogram[1]


CASES = [
    case("average", lambda xp, a, w: (*xp.average(a, 0, w, returned=True), xp.average(a)), X, WEIGHTS),
    case("cov", lambda xp, a: (xp.cov(a, rowvar=False), xp.cov(a[:, 0]), xp.cov(a[:, 0], a[:, 1], bias=True)), X),
    case("cov_weighted", lambda xp, a, f, w: xp.cov(a.T, fweights=f, aweights=w), X, integers(9), WEIGHTS),
    case("corrcoef", lambda xp, a: xp.corrcoef(a, rowvar=False)[0, 1:], X),
    case("corrcoef_complex", lambda xp, a: xp.corrcoef(a), normal(3, 7, dtype="c16"), differentiable=False),
    case("bincount", lambda xp, i: (xp.bincount(i), xp.bincount(i, minlength=40), xp.bincount(i % 2)), LABELS),
    case("bincount_weights", lambda xp, i, w: xp.bincount(i, w), LABELS, SAMPLES),
    case("histogram", lambda xp, a: (*xp.histogram(a, 3), *xp.histogram(a, density=True)), X, differentiable=False),
    case("histogram_weights", lambda xp, a, w: xp.histogram(a, 4, (1, 5), weights=w), LABELS, SAMPLES),
    case("histogram_edges", lambda xp, a: xp.histogram(a, [0, 1, 1, 4, 5]), LABELS),
    case("histogram_auto", lambda xp, a: xp.histogram_bin_edges(a, "auto"), SAMPLES, differentiable=False),
    case("histogram2d", lambda xp, a, b: xp.histogram2d(a, b, (3, [0, 2, 5])), SAMPLES, LABELS, differentiable=False),
    case("histogramdd", lambda xp, a: flattened(xp.histogramdd(a, 2, density=True)), integers(9, 3)),
]
