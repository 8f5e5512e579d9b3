import pickle

import numpy as np
import pytest
from scipy import stats

import sharded as sh
from sharded.random import default_rng
from tests.harness import SETTINGS, counted, use

N = 40_000
UNLIKELY = 1e-4


@pytest.fixture(autouse=True)
def devices():
    use(2)


CONTINUOUS = [
    ("random", (), stats.uniform()), ("uniform", (-2, 5), stats.uniform(-2, 7)), ("normal", (3, 2), stats.norm(3, 2)),
    ("standard_normal", (), stats.norm()), ("standard_exponential", (), stats.expon()),
    ("exponential", (3,), stats.expon(0, 3)), ("lognormal", (1, 0.5), stats.lognorm(0.5, 0, np.e)),
    ("laplace", (1, 2), stats.laplace(1, 2)), ("logistic", (1, 2), stats.logistic(1, 2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)), ("rayleigh", (2,), stats.rayleigh(0, 2)),
    ("weibull", (1.5,), stats.weibull_min(1.5)), ("pareto", (3,), stats.lomax(3)), ("power", (3,), stats.powerlaw(3)),
    ("triangular", (0, 1, 4), stats.triang(0.25, 0, 4)), ("standard_cauchy", (), stats.cauchy()),
    ("wald", (2, 3), stats.invgauss(2 / 3, 0, 3)), ("standard_gamma", (0.1,), stats.gamma(0.1)),
    ("gamma", (1, 2), stats.gamma(1, 0, 2)), ("gamma", (1e6, 1), stats.gamma(1e6)),
    ("beta", (0.5, 3), stats.beta(0.5, 3)),
    ("chisquare", (3,), stats.chi2(3)), ("standard_t", (4,), stats.t(4)), ("f", (3, 7), stats.f(3, 7)),
    ("noncentral_chisquare", (0.5, 30), stats.ncx2(0.5, 30)), ("noncentral_f", (3, 7, 2), stats.ncf(3, 7, 2)),
    *(("vonmises", (0, kappa), stats.vonmises(kappa)) for kappa in (1e-9, 2, 1e7)),
]  # fmt: skip

DISCRETE = [
    ("integers", (-3, 9), stats.randint(-3, 9)), ("integers", (3 * 2**61,), stats.uniform(0, 3 * 2.0**61)),
    ("geometric", (0.2,), stats.geom(0.2)), ("negative_binomial", (2.5, 0.2), stats.nbinom(2.5, 0.2)),
    ("logseries", (0.9,), stats.logser(0.9)), ("zipf", (2.5,), stats.zipf(2.5)),
    *(("hypergeometric", (a, b, n), stats.hypergeom(a + b, a, n)) for a, b, n in ((2, 3, 1), (9, 4, 8), (500, 90, 70))),
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.3, 9.9, 10, 300, 1e9)),
    *(("binomial", (n, p), stats.binom(n, p)) for n, p in ((5, 0.3), (20, 0.5), (90, 0.8), (9**9, 1e-8), (9**9, 0.4))),
]  # fmt: skip


@pytest.mark.parametrize(("name", "parameters", "law"), CONTINUOUS, ids=[row[0] for row in CONTINUOUS])
def test_continuous_distributions(name, parameters, law):
    values = np.asarray(getattr(default_rng(1), name)(*parameters, size=N))
    assert values.dtype == float
    assert stats.kstest(values, law.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize(("name", "parameters", "law"), DISCRETE, ids=[f"{row[0]}{row[1]}" for row in DISCRETE])
def test_discrete_distributions(name, parameters, law):
    values = np.asarray(getattr(default_rng(2), name)(*parameters, size=N))
    assert values.dtype == np.int64
    edges = np.unique(law.ppf(np.linspace(0.002, 0.99, 30)))
    edges = edges[law.cdf(edges) < 1]
    counts = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    assert stats.chisquare(counts, N * np.diff([0, *law.cdf(edges), 1])).pvalue > UNLIKELY


def test_degenerate_parameters():
    rng = default_rng(0)
    draws = [rng.gamma(0), rng.poisson(0), rng.binomial(0, 0.5), rng.binomial(7, 0), rng.weibull(0), rng.normal(0, 0)]
    assert [float(x) for x in draws] == [0] * 6
    assert [int(rng.binomial(7, 1)), int(rng.geometric(1)), int(rng.integers(4, 5))] == [7, 1, 4]
    assert np.isfinite(np.asarray(rng.beta(1e-4, 1e-4, 100))).all()
    assert np.isnan(float(rng.gamma(np.nan)))


def test_calls_seeds_children_and_neighbours_are_independent():
    rng = default_rng(0)
    sources = [rng, rng, default_rng(1), *rng.spawn(2)]
    rows = [np.asarray(source.random(N + 1)) for source in sources]
    correlations = np.corrcoef([row[1:] for row in rows] + [rows[0][:-1]])
    assert abs(correlations - np.eye(6)).max() < 4.5 / np.sqrt(N)


def test_every_bit_is_fair_and_changes_between_neighbours():
    words = np.asarray(default_rng(3).integers(2**64, size=N, dtype="u8"))
    for each in (words, words[1:] ^ words[:-1], words[1024:] ^ words[:-1024]):
        bits = np.unpackbits(each.view("u1")).reshape(-1, 64)
        assert abs(bits.mean(0) - 0.5).max() < 2.5 / np.sqrt(N)


def sampled():
    rng, shape = default_rng(5), (7, 5)
    return sh.device_get([
        rng.random(shape, "f4"), rng.normal(size=shape), rng.integers(2**40, size=shape), rng.gamma(0.5, size=shape),
        rng.poisson(sh.arange(5) * 6, shape), rng.binomial(50, 0.4, shape), rng.permutation(11),
        rng.choice(4, shape, p=sh.arange(4) / 6), rng.choice(999, 5, replace=False), rng.permuted(sh.eye(5), axis=0),
    ])  # fmt: skip


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_the_layout_never_changes_a_value(setting):
    expected = sampled()
    setting.start()
    for pair in zip(sampled(), expected):
        np.testing.assert_array_equal(*pair, strict=True)


def test_a_value_depends_on_its_flat_index_alone():
    huge = default_rng(7).random((2**27, 2**20))
    np.testing.assert_array_equal(huge[-1, -3:], default_rng(7).random(2**47)[-3:])
    np.testing.assert_array_equal(huge[0, :6], default_rng(7).random((2, 3)).ravel())
    assert default_rng(7).poisson(20, 2**47)[-3:].tolist() == default_rng(7).poisson(20, 2**47)[-9:].tolist()[-3:]


def test_numbers_are_made_where_they_are_asked_for():
    columns = sh.NamedSharding(sh.make_mesh((2,), ("a",)), sh.P(None, "a"))
    x = default_rng(0).normal(size=(6, 8), device=columns)
    assert x.sharding == default_rng(0).poisson(abs(x)).sharding == columns
    assert counted(x.block_until_ready).bytes_moved == 0
    np.testing.assert_array_equal(x, default_rng(0).normal(size=(6, 8)))


def test_a_pickled_generator_carries_on():
    rng = default_rng(0)
    rng.random()
    assert pickle.loads(pickle.dumps(rng)).bytes(9) == default_rng(rng).bytes(9) != rng.bytes(9)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8"])
def test_integers_span_their_dtype(dtype):
    info = np.iinfo(dtype)
    values = np.asarray(default_rng(0).integers(info.min, info.max, 4000, dtype, endpoint=True))
    assert values.dtype == dtype
    assert stats.kstest(values.astype(float), stats.uniform(info.min, info.max - info.min).cdf).pvalue > UNLIKELY
    top = np.asarray(default_rng(0).integers(info.max - 1, info.max + 1, 99, dtype))
    assert set(top.tolist()) == {info.max - 1, info.max}


@pytest.mark.parametrize("convert", [np.asarray, sh.asarray, list])
def test_parameters_broadcast(convert):
    rng = default_rng(0)
    values = np.asarray(rng.integers(convert([-5, 0, 7]), 9, (500, 3)))
    assert (values.min(0).tolist(), values.max(0).tolist()) == ([-5, 0, 7], [8, 8, 8])
    assert np.asarray(rng.normal(convert([[0], [99]]), convert([0, 0, 0]))).tolist() == [[0] * 3, [99] * 3]
    with pytest.raises(ValueError, match="scale < 0"):
        rng.normal(0, convert([1, -1]))


def test_float32_and_out():
    out = sh.empty(N, "f4")
    assert default_rng(0).random(out=out, dtype="f4") is out
    assert stats.kstest(np.asarray(out), "uniform").pvalue > UNLIKELY
    assert default_rng(0).standard_normal(3, "f4").dtype == "f4"


def test_vectors():
    rng, cov = default_rng(0), np.array([[2, -1], [-1, 1.5]])
    values = np.asarray(rng.multivariate_normal([1, 5], cov, (N // 2, 2))).reshape(-1, 2)
    np.testing.assert_allclose([values.mean(0), *np.cov(values.T)], [[1, 5], *cov], atol=0.06)
    shares = np.asarray(rng.dirichlet([1, 2, 0.5], N))
    np.testing.assert_allclose(shares.sum(1), 1)
    assert stats.kstest(shares[:, 1], stats.beta(2, 1.5).cdf).pvalue > UNLIKELY


def test_shuffles_keep_the_elements():
    rng, host = default_rng(0), np.arange(60).reshape(3, 20)
    x = sh.asarray(host)
    fibers, everything = np.asarray(rng.permuted(x, axis=1)), np.asarray(rng.permuted(x))
    rng.shuffle(x, axis=1)
    columns = np.asarray(x)
    assert (np.sort(fibers) == host).all() and (np.diff(fibers, axis=0) != 20).any()
    assert (np.sort(columns) == host).all() and (np.diff(columns, axis=0) == 20).all() and (columns != host).any()
    assert sorted(everything.flat) == list(range(60)) and everything[0].max() >= 20
    orders = np.asarray(rng.permuted(sh.tile(sh.arange(3), (6000, 1)), axis=1)) @ [9, 3, 1]
    assert stats.chisquare(np.unique(orders, return_counts=True)[1], [1000] * 6).pvalue > UNLIKELY


def test_choice():
    rng, p = default_rng(0), np.array([0.5, 0, 0.2, 0.3])
    counts = np.bincount(np.asarray(rng.choice(4, N, p=p)))
    assert counts[1] == 0 and stats.chisquare(counts[p > 0], N * p[p > 0]).pvalue > UNLIKELY
    assert sorted(rng.choice([4, 5, 6, 7], 3, replace=False, p=p).tolist()) == [4, 6, 7]
    assert rng.choice(sh.ones((2, 5, 3)), (4, 6), axis=1).shape == (2, 4, 6, 3)
    assert rng.choice(["a", "b"]).item() in "ab"
    for population in (1000, 70_000, 2**50):
        sample = np.asarray(rng.choice(population, 1000, replace=False))
        assert len(set(sample)) == 1000
        assert stats.kstest(sample[:200] / population, "uniform").pvalue > UNLIKELY


REFUSED = [
    ("random", (-1,)), ("random", (2, int)), ("normal", ([0, 1], 1, 3)), ("normal", ([0, 1], 1, 1)), ("normal", (1j,)),
    ("uniform", (0, np.inf)), ("integers", (0,)), ("integers", (0, 257, 1, "u1")), ("integers", (-1, 3, 1, "u1")),
    ("integers", (0, 3, 1, float)), ("gamma", (-1,)), ("beta", (0, 1)), ("poisson", (np.nan,)), ("binomial", (-1, 0.5)),
    ("binomial", (1, 1.5)), ("geometric", (0,)), ("triangular", (0, 2, 1)), ("dirichlet", ([-1, 1],)), ("choice", (0,)),
    ("choice", (2, 3, False)), ("choice", (2, 1, True, [0.5, 0.6])), ("choice", (2, 2, False, [1, 0])),
    ("multivariate_normal", ([0, 0], [[1, 2], [2, 1]], 1, "raise")), ("permutation", (1.5,)),
]  # fmt: skip


@pytest.mark.parametrize(("name", "args"), REFUSED, ids=str)
def test_refuses_what_numpy_refuses_and_keeps_its_place(name, args):
    with pytest.raises((ValueError, TypeError, OverflowError)) as expected:
        getattr(np.random.default_rng(0), name)(*args)
    rng = default_rng(0)
    with pytest.raises(expected.type):
        getattr(rng, name)(*args)
    assert float(rng.random()) == float(default_rng(0).random())
