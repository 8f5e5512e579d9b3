import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.harness import use


@pytest.fixture(autouse=True)
def mesh():
    use(4)
    with sh.set_mesh(sh.make_mesh((4,), ("i",))):
        yield


def draws(seed):
    rng = sh.random.default_rng(seed)
    parts = rng.random(3), rng.normal(size=3), rng.gamma(2.0, size=3), rng.permutation(3), rng.spawn(2)[1].random(3)
    return sh.stack(parts)


@pytest.mark.parametrize(
    ("seed", "transform"),
    [
        (lambda n: n, sh.vmap),
        (lambda n: [2**70 + 1, n, 0], sh.vmap),
        (lambda n: sh.stack([n, n + 1]), sh.vmap),
        (lambda n: (7, n), lambda f: sh.shard_map(lambda n: f(n[0])[None], in_specs=P("i"), out_specs=P("i"))),
        (lambda n: (7, n), lambda f: lambda seeds: sh.scan(lambda _, n: (None, f(n)), None, seeds)[1]),
        (lambda n: n, lambda f: lambda seeds: sh.stack(list(map(sh.jit(f, replay=True), seeds.tolist())))),
    ],
)
def test_each_gets_the_numbers_of_its_own_seed(seed, transform):
    seeds = [0, 1, 5, 2**40]
    found = transform(lambda n: draws(seed(n)))(sh.asarray(seeds))
    np.testing.assert_allclose(np.asarray(found), [np.asarray(draws(seed(n))) for n in seeds], rtol=1e-14)


def test_dropout_differs_by_device_and_moves_nothing():
    @sh.shard_map(in_specs=P("i"), out_specs=P("i"))
    @sh.checkpoint
    def dropout(x):
        return x * (sh.random.default_rng([3, sh.axis_index("i")]).random(x.shape) < 0.5)

    x = sh.ones((4, 64), device=P("i"))
    assert sh.explain(dropout(x)).bytes_moved == 0
    kept = np.asarray(dropout(x))
    assert len(np.unique(kept, axis=0)) == 4
    np.testing.assert_array_equal(np.asarray(sh.grad(lambda x: dropout(x).sum())(x)), kept)


def test_a_choice_by_mapped_probabilities_and_the_older_interface():
    def sample(seed, p):
        return sh.random.default_rng(seed).choice(4, 5, p=p) + sh.random.RandomState(seed).rand()

    rows = np.random.default_rng(0).dirichlet(np.ones(4), 3)
    assert sh.vmap(sample)(sh.arange(3), rows).tolist() == [sample(*own).tolist() for own in enumerate(rows)]


def test_bad_seeds():
    with pytest.raises(TypeError, match="integers, not float64"):
        sh.vmap(draws)(sh.ones(2))
    with pytest.raises(ValueError, match="non-negative"):
        sh.vmap(lambda n: draws([-1, n]))(sh.arange(2))
    with pytest.raises(ValueError, match="non-negative"):
        sh.vmap(draws)(sh.arange(2) - 1).tolist()
