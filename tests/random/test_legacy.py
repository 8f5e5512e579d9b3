import inspect
import pickle

import numpy as np
import pytest

import sharded as sh
from tests.harness import use

PARAMETERS = {
    "": "exponential gumbel laplace logistic lognormal normal poisson random random_sample ranf rayleigh sample "
    "standard_cauchy standard_exponential standard_normal uniform",
    "3": "chisquare choice pareto power randint standard_gamma standard_t weibull zipf",
    "0.5": "geometric logseries",
    "3 0.5": "beta binomial f gamma negative_binomial noncentral_chisquare vonmises wald",
    "2 3 4": "hypergeometric noncentral_f triangular",
}
CALLS = [(name, list(map(eval, given.split()))) for given, names in PARAMETERS.items() for name in names.split()]


@pytest.fixture(autouse=True)
def devices():
    use(2)


def test_every_function_of_numpys_is_there():
    names = {name for name in np.random.__all__ if not inspect.isclass(getattr(np.random, name))}
    assert names - {"get_bit_generator", "set_bit_generator"} <= set(sh.random.__all__)


@pytest.mark.parametrize(("name", "given"), CALLS, ids=[name for name, _ in CALLS])
def test_types_are_numpys(name, given):
    ours, numpys = getattr(sh.random, name), getattr(np.random, name)
    assert type(ours(*given)) is type(numpys(*given))
    actual, expected = ours(*given, size=(2, 3)), numpys(*given, size=(2, 3))
    assert (type(actual), actual.shape, actual.dtype) == (sh.Array, expected.shape, expected.dtype)


def test_a_seed_starts_the_stream_of_the_generator():
    rng = sh.random.default_rng(7)
    expected = [rng.random((2, 3)), rng.standard_normal(4), rng.integers(2, 9, 5), rng.uniform(1, 2, 3), rng.random()]
    sh.random.seed(7)
    for source in sh.random, sh.random.RandomState(7):
        actual = [source.rand(2, 3), source.randn(4), source.randint(2, 9, 5), source.uniform(1, 2, 3), source.rand()]
        assert [np.asarray(x).tolist() for x in actual] == [x.tolist() for x in expected]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_state_repeats_the_draws(legacy):
    sh.random.seed(1)
    sh.random.rand(3)
    state = pickle.dumps(sh.random.get_state(legacy))
    expected = sh.random.randn(5).tolist()
    other = sh.random.RandomState()
    other.set_state(pickle.loads(state))
    assert pickle.loads(pickle.dumps(other)).randn(5).tolist() == other.randn(5).tolist() == expected
    with pytest.raises(ValueError, match="MT19937"):
        other.set_state(np.random.RandomState(0).get_state(legacy))
    with pytest.raises(TypeError, match="get_state"):
        other.set_state(3)


def test_lists_and_arrays_are_shuffled_alike():
    kinds = [list(range(20)), np.arange(20), sh.arange(20)]
    for each in kinds:
        sh.random.RandomState(3).shuffle(each)
    assert kinds[0] == kinds[1].tolist() == kinds[2].tolist() != sorted(kinds[0]) == list(range(20))


def test_what_only_the_older_functions_allow_or_refuse():
    source = sh.random.RandomState(0)
    assert all(1 < x <= 5 for x in source.uniform(5, 1, 20).tolist())
    assert set(source.random_integers(2, size=50).tolist()) == {1, 2}
    assert source.choice(["a", "b"]) in {"a", "b"} and source.choice([None]) is None
    assert source.rand(0).shape == (0,) and source.normal(size=()).shape == ()
    assert float(sh.grad(source.normal)(sh.asarray(2.0))) == 1
    with pytest.raises(ValueError, match="1-dimensional"):
        source.choice(np.eye(2))
    with pytest.raises(TypeError):
        source.rand((2, 3))
    with pytest.raises(TypeError, match="dtype"):
        source.random(3, dtype="f4")


def test_degenerate_parameters():
    source = sh.random.RandomState(0)
    assert [source.logseries(0), source.zipf(np.inf), source.vonmises(1, np.inf)] == [1, 1, 1]
    assert source.hypergeometric([0, 0, 4, 1, 3], [0, 4, 0, 0, 2], [0, 2, 3, 1, 5]).tolist() == [0, 0, 3, 1, 3]
    assert np.isnan(source.vonmises(0, np.nan)) and source.zipf(1 + 1e-12) >= 1
