import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.harness import assert_same, normal, use

LAYERS, WIDTH = 8, 8


def block(x, w):
    return x + sh.nn.relu(x @ w["up"]) @ w["down"]


def stacked(layer):
    def loss(weights, x):
        for w in weights:
            x = layer(x, w)
        return (x * x).mean()

    return loss


def scanned(layer):
    def loss(weights, x):
        stack = sh.tree.map(lambda *own: sh.stack(own), *weights)
        return (sh.scan(lambda x, w: (layer(x, w), None), x, stack)[0] ** 2).mean()

    return loss


def problem(rows, spec):
    shapes = {"up": (WIDTH, 16 * WIDTH), "down": (16 * WIDTH, WIDTH)}
    weights = [{name: normal(*shape, seed=n) / 20 for name, shape in shapes.items()} for n in range(LAYERS)]
    return sh.compute(sh.device_put(weights, spec), sh.device_put(normal(rows, WIDTH), P("i")))


def by_vjp(loss):
    return lambda weights, x: (lambda value, back: (value, back(1.0)[0], back))(*sh.vjp(loss, weights, x))


@pytest.mark.parametrize(
    ("network", "spec", "differentiate"),
    [
        (stacked, P("i"), by_vjp),
        (stacked, P(), lambda loss: sh.jit(sh.value_and_grad(loss), replay=True)),
        (scanned, P(), sh.value_and_grad),
    ],
    ids=["fully sharded", "data parallel and replayed", "scanned"],
)
def test_the_real_peak_is_lower(network, spec, differentiate):
    found = []
    for layer in block, sh.checkpoint(block):
        sh.shutdown()
        use(2, block_bytes=1 << 16)
        with sh.set_mesh(sh.make_mesh((2,), ("i",))):
            results = differentiate(network(layer))(*problem(512, spec))
            found.append((sh.device_get(results[:2]), sh.stats().peak_bytes_per_device))
    (plain, before), (again, after) = found
    sh.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-12), plain, again)
    assert after < 0.5 * before


def test_the_planned_peak_is_lower_and_weights_are_gathered_again(mesh):
    def gathering(x, w):
        return block(x, sh.reshard(w, P()))

    weights, x = problem(4096, P("i"))
    plain, again = (sh.explain(sh.grad(stacked(own))(weights, x)) for own in (gathering, sh.remat(gathering)))
    assert again.needed_bytes_per_device < 0.5 * plain.needed_bytes_per_device
    assert again.traffic("kind")["all_gather"].bytes > 1.4 * plain.traffic("kind")["all_gather"].bytes


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("is_shared", [False, True])
def test_the_gradient_of_a_weight_is_not_left_for_a_later_loop(devices, is_shared):
    """Products down the same rows could share one pass, and a sum could take all its terms at the end."""

    def chain(x, weights):
        for w in weights:
            x = sh.tanh(x @ w)
        return x

    def loss(weights):
        h = x
        for first in range(0, 32, 4):
            h = sh.checkpoint(chain)(h, weights[:4] if is_shared else weights[first : first + 4])
        return h.sum()

    use(devices)
    with sh.dry_run():
        mesh = sh.make_mesh((devices,), ("i",))
        x = sh.zeros((1 << 18, 32), device=sh.NamedSharding(mesh, P("i")))
        weights = [sh.zeros((32, 32), device=sh.NamedSharding(mesh, P())) for _ in range(32)]
        plan = sh.explain(sh.grad(loss)(weights), cluster=sh.ClusterModel(1, devices, memory_limit="8GiB"))
    assert plan.memory()["temporaries"] < 16 * x.nbytes / devices


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: sh.jit(f, replay=True)])
def test_the_same_numbers_are_drawn_again(form, transform):
    rng, calls = sh.random.default_rng(0), []

    @sh.checkpoint
    def dropped(x):
        calls.append(x.shape)
        return x * rng.random(x.shape)

    @transform
    def both(x):
        value, back = sh.vjp(lambda x: sh.scan(lambda x, _: (dropped(x), None), dropped(x), length=2)[0], x)
        return value, back(x)[0]

    first, second = both(sh.ones(40)), both(sh.ones(40))
    assert_same(first[1], np.asarray(first[0]))
    assert_same(second[1], np.asarray(second[0]))
    assert (first[0] != second[0]).all() and len(calls) <= 4


def test_backward_writes_and_bad_arguments(mesh):
    @sh.checkpoint(static_argnums=1)
    def doubled(x, label):
        x *= 2
        return sh.sin(x), label

    x = sh.asarray(np.arange(3.0))
    x.requires_grad = True
    y, label = doubled(x, "text")
    y.sum().backward()
    assert label == "text" and x.tolist() == [0, 1, 2]
    assert_same(x.grad, 2 * np.cos(2 * np.arange(3.0)))
    with pytest.raises(TypeError, match="beyond"):
        sh.checkpoint(sh.sin, static_argnums=1)(x)
    with pytest.raises(NotImplementedError, match="policies"):
        sh.checkpoint(sh.sin, policy=print)
