"""`suggest_shardings`."""

import dataclasses
import functools

import numpy as np
import pytest

import sharded as sh
from sharded import P


@pytest.fixture(autouse=True)
def _devices():
    sh.shutdown()
    with sh.init(devices=64, backend="local"):
        yield


def typed(*shape):
    return sh.ShapeDtypeStruct(shape, "float32")


def layers(count, width, hidden):
    return [{"up": typed(width, hidden), "down": typed(hidden, width)} for _ in range(count)]


def loss(weights, x):
    for w in weights:
        x = x + sh.tanh(x @ w["up"]) @ w["down"]
    return (x * x).mean()


def step(weights, x, loss=loss):
    return sh.tree.map(lambda w, g: w - 0.1 * g, weights, sh.grad(loss)(weights, x))


def parts(sharding, shape):
    return tuple(whole // own for whole, own in zip(shape, sharding.shard_shape(shape)))


def test_a_small_model_with_a_large_batch_is_data_parallel():
    advice = sh.suggest_shardings(step, layers(2, 64, 256), typed(1 << 20, 64), cluster=sh.ClusterModel.accelerators(2))
    weights, x = advice.best.in_shardings
    assert x.spec == P("data") and advice.best.mesh.shape["data"] == 16
    assert all(own.is_fully_replicated for own in sh.tree.leaves(weights))
    assert "splits axis 0 of x" in advice.best.reasons[0]
    seconds = [each.plan.seconds for each in advice.ranked]
    assert seconds == sorted(seconds) and len(seconds) > 3
    assert sh.stats().bytes_held == sh.stats().bytes_moved == 0


def test_weights_that_do_not_fit_are_sharded():
    cluster = sh.ClusterModel.accelerators(2, memory_limit="3GiB")
    advice = sh.suggest_shardings(step, layers(8, 4096, 16384), typed(1 << 14, 4096), cluster=cluster, tries=4)
    assert advice.best.plan.needed_bytes_per_device <= 3 << 30
    assert not any(own.is_fully_replicated for own in sh.tree.leaves(advice.best.in_shardings[0]))
    assert all(each.plan.fits for each in advice.ranked)


def test_tensor_parallelism_stays_inside_a_node_when_the_links_between_nodes_are_slow():
    # A node has a little fewer rows than there are hidden units, so its activations are cheaper to sum than gradients.
    cluster = sh.ClusterModel.accelerators(16, 4, bandwidth="5GB")
    best = sh.suggest_shardings(step, layers(2, 2048, 32768), typed(16 * 28672, 2048), cluster=cluster, tries=6).best
    assert dict(best.mesh.shape) == {"data": 16, "model": 4} and best.mesh.axis_names[-1] == "model"
    weights, x = best.in_shardings
    assert (x.spec, weights[0]["up"].spec[1], weights[0]["down"].spec[0]) == (P("data"), "model", "model")
    assert "'model', within a node" in best.reasons[1]


def test_square_layers_alternate_between_columns_and_rows():
    def forward(weights, x):
        for w in weights:
            x = sh.tanh(x @ w)
        return x.sum()

    cluster = sh.ClusterModel.accelerators(1, 4)
    best = sh.suggest_shardings(forward, [typed(16384, 16384)] * 6, typed(2, 16384), cluster=cluster, tries=1).best
    assert "weights[0:5:2]" in repr(best) and "weights[1:6:2]" in repr(best)
    found = [parts(own, (16384, 16384)) for own in best.in_shardings[0]]
    assert {*found[::2], *found[1::2]} == {(1, 4), (4, 1)} and len(set(found[::2])) == 1


def test_stacked_layers_are_followed_into_a_scan():
    def scanned(weights, x):
        return sh.scan(lambda x, w: (x + sh.tanh(x @ w["up"]) @ w["down"], None), x, weights)[0].sum()

    weights, cluster = {"up": typed(4, 4096, 65536), "down": typed(4, 65536, 4096)}, sh.ClusterModel.accelerators(1, 4)
    best = sh.suggest_shardings(scanned, weights, typed(2, 4096), cluster=cluster, tries=3).best
    assert best.in_shardings[0]["up"].spec == P(None, None, "model")
    assert best.in_shardings[0]["down"].spec == P(None, "model")


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_axis_of_stacked_layers_is_not_split_along_with_the_batch(is_scanned):
    def stacked(weights, x):
        if is_scanned:
            return sh.scan(lambda x, w: (sh.tanh(x @ w), None), x, weights)[0].sum()
        return sh.tanh(x @ weights[0] @ weights[1]).sum()

    for fun in stacked, lambda weights, x: step(weights, x, stacked):
        cluster = sh.ClusterModel.accelerators(1, 4)
        best = sh.suggest_shardings(fun, typed(4, 64, 64), typed(1 << 20, 64), cluster=cluster, tries=1).best
        assert best.in_shardings[0].is_fully_replicated and best.in_shardings[1].spec == P("data")


def test_layers_of_many_widths_print_in_a_few_rows():
    def forward(weights, x):
        return functools.reduce(sh.matmul, weights, x)

    weights = [typed(n, n + 1) for n in range(8, 40)]
    best = sh.suggest_shardings(forward, weights, typed(1 << 20, 8), cluster=sh.ClusterModel(1, 2), tries=1).best
    assert "weights[0:32]" in repr(best) and len(repr(best).splitlines()) < 10


def test_generators_and_arrays_that_are_closed_over_stay_as_they_are():
    rng, mean = sh.random.default_rng(0), sh.zeros(8, "float32")

    def dropped(x, seed):
        return x * rng.random(x.shape) * rng.spawn(1)[0].random(8) * sh.random.default_rng(seed).random(x.shape)

    def normalised(x):
        mean[...] = x.mean(0)
        return x - mean

    assert sh.suggest_shardings(dropped, typed(64, 8), sh.ShapeDtypeStruct((2,), "uint32"), tries=2).ranked
    with pytest.raises(TypeError, match="suggest_shardings traces cannot write"):
        sh.suggest_shardings(normalised, typed(64, 8))
    fresh = sh.random.default_rng(0)
    for own, other in (rng, fresh), (*rng.spawn(1), *fresh.spawn(1)):
        assert own.random(3).tolist() == other.random(3).tolist()
    assert mean.tolist() == [0] * 8


def test_donated_weights_are_not_counted_twice():
    args, cluster = (layers(4, 1024, 4096), typed(4, 1024)), sh.ClusterModel.accelerators(1, 2)
    kept, donated = (
        sh.suggest_shardings(fun, *args, cluster=cluster, tries=1).best.plan.needed_bytes_per_device
        for fun in (step, sh.jit(step, donate_argnums=0))
    )
    assert donated < 0.7 * kept


def test_a_function_needs_no_signature_that_fits():
    wrapper = functools.wraps(lambda x: x)(lambda x, y, z: x + y + z)
    assert "args[0:3]" in repr(sh.suggest_shardings(wrapper, *[typed(64)] * 3, tries=1))


def test_weights_with_one_role_share_a_choice():
    calls = []

    def counted(weights, x):
        calls.append(1)
        return loss(weights, x)

    few, many = (
        sh.suggest_shardings(counted, layers(count, 512, 2048), typed(64, 512), cluster=sh.ClusterModel(1, 4), tries=2)
        for count in (2, 60)
    )
    assert few.considered == many.considered and len(calls) == 2 * 3
    assert len({w["up"] for w in many.best.in_shardings[0]}) == 1
    assert "weights[0:60]['up']" in repr(many)


@dataclasses.dataclass
class State:
    weights: list
    rate: float


def test_every_suggestion_gives_the_same_answer_under_jit():
    sh.shutdown()
    sh.init(devices=4, backend="local", split_above=0)
    rng = np.random.default_rng(0)
    state = State(sh.tree.map(lambda x: rng.normal(size=x.shape) / 4, layers(2, 8, 12)), 0.5)
    x = rng.normal(size=(10, 8))

    def train(state, x):
        return State(step(state.weights, x), state.rate), loss(state.weights, x) * state.rate

    expected = sh.device_get(train(State(sh.device_put(state.weights), 0.5), sh.asarray(x)))
    advice = sh.suggest_shardings(train, state, x, tries=5)
    assert len(advice.ranked) == 5
    for each in advice.ranked:
        assert each.in_shardings[0].rate is None
        result = sh.jit(train, each.in_shardings, each.out_shardings)(state, x)
        assert sh.tree.map(lambda w: w.sharding, result[0].weights) == each.in_shardings[0].weights
        sh.tree.map(np.testing.assert_allclose, sh.device_get(result), expected)


def test_constraints_may_name_the_mesh_axes():
    def constrained(w, x):
        return sh.with_sharding_constraint(x @ w, P("data", "model")).sum()

    assert sh.suggest_shardings(constrained, typed(64, 64), typed(4096, 64), tries=3).ranked


def test_a_layout_that_the_function_refuses_is_dropped_with_the_error():
    mapped = sh.shard_map(lambda x: x * 2, in_specs=P("data"), out_specs=P("data"))
    advice = sh.suggest_shardings(mapped, typed(24, 1 << 20), cluster=sh.ClusterModel.accelerators(2))
    assert advice.ranked and any("ValueError" in each.reasons[-1] and each.plan is None for each in advice.dropped)


@pytest.mark.parametrize(("limit", "reason"), [("1MiB", "its arguments alone take"), ("100MiB", "it needs")])
def test_if_nothing_fits_it_says_by_how_much(limit, reason):
    cluster = sh.ClusterModel.accelerators(1, 2, memory_limit=limit)
    advice = sh.suggest_shardings(step, layers(1, 512, 8192), typed(16384, 512), cluster=cluster, tries=2)
    assert not advice.ranked and reason in repr(advice)
    with pytest.raises(ValueError, match=f"no layout that was tried fits.*{reason}"):
        advice.best  # noqa: B018


@pytest.mark.parametrize("devices", [1, 7])
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (x - x.mean(0)) / x.std(0),
        lambda x: x[1:, 1:] + x[:-1, :-1],
        lambda x: sh.sort(x, axis=0),
        lambda x: abs(sh.fft.rfft(x, axis=0)),
        lambda x: sh.median(x, axis=0),
    ],
)
def test_programs_that_are_no_models_are_split_where_they_move_least(fun, devices):
    best = sh.suggest_shardings(fun, typed(7 << 9, 7 << 9), cluster=sh.ClusterModel(1, devices), tries=2).best
    assert best.plan.bytes_moved < 1 << 20 and np.prod(parts(best.in_shardings[0], (7 << 9, 7 << 9))) == devices


def test_names_stay_text_in_a_notebook():
    advice = sh.suggest_shardings(lambda w: w["<b>x"] * 2, {"<b>x": typed(1024, 1024)}, tries=2)
    for html in advice._repr_html_(), advice.best._repr_html_():
        assert "&lt;b&gt;x" in html and "<b>x" not in html


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((3, typed(4)), {}, TypeError, "suggest_shardings"),
        ((sh.sum, 3), {}, TypeError, "needs arguments to shard"),
        ((lambda x: 3, typed(4)), {}, TypeError, "must return arrays"),
        ((sh.sum, typed(4)), {"cluster": 8}, TypeError, "ClusterModel"),
        ((sh.sum, typed(4)), {"cluster": sh.ClusterModel(9, 8)}, ValueError, r"sh.init\(devices=72"),
        ((sh.sum, typed(4)), {"tries": 0}, ValueError, "tries"),
    ],
)
def test_bad_arguments_are_named(args, options, error, message):
    with pytest.raises(error, match=message):
        sh.suggest_shardings(*args, **options)
