"""`jit(replay=True)` gives what the function gives, and runs its Python once for each signature."""

import collections
import sys

import cloudpickle
import numpy as np
import pytest

import sharded as sh
from sharded import P
from sharded.planner import schedule_cache, snapshot
from sharded.runtime import scheduler, session
from sharded.runtime.recovery import checkpoint_policy
from tests.harness import counted, normal
from tests.runtime.mortal_backend import MortalBackend

X = normal(6, 4)
Pair = collections.namedtuple("Pair", "a b")


@pytest.fixture(autouse=True, params=[0, None], ids=["on the devices", "with the driver"])
def split_above(request, stopped):
    sh.init(2, backend="local", split_above=request.param)
    return request.param


on_devices = pytest.mark.parametrize("split_above", [0], indirect=True)


def replayed(function, *args, **options):
    """With a count of its `traces`."""

    def counting(*args, **kwargs):
        result.traces += 1
        return function(*args, **kwargs)

    counting.__wrapped__ = function
    result = sh.jit(counting, *args, replay=True, **options)
    result.traces = 0
    return result


def same(actual, expected):
    np.testing.assert_equal(sh.device_get(actual), sh.device_get(expected))


def step(state, x, rate):
    loss, gradient = sh.value_and_grad(lambda w: (sh.tanh(x @ w) ** 2).mean())(state["w"])
    return loss, {"w": state["w"] - rate * gradient, "count": state["count"] + 1}


def test_a_training_loop_is_traced_once_and_has_the_same_bits():
    fast, x = replayed(step), sh.asarray(X, "float32")
    one = other = {"w": sh.ones(4, "float32"), "count": 0}
    for number in range(4):
        (loss, one), (expected, other) = fast(one, x, 1 / (1 + number)), step(other, x, 1 / (1 + number))
        same((loss, one), (expected, other))
    assert fast.traces == 1 and one["w"].dtype == "float32" and one["count"] == 4 and type(one["count"]) is int


def test_a_call_neither_snapshots_nor_sends_a_schedule(monkeypatch, split_above):
    monkeypatch.setattr(schedule_cache, "MOST_SCHEDULES", 1)
    fast, x = replayed(lambda x, a: sum((x * a * n).sum() for n in range(20))), sh.asarray(X).block_until_ready()
    fast(x, 1.0)
    sh.compute(x.max()), sh.compute(x.min())
    orders, worker = [], session.current().dispatcher.backend._workers[0]
    monkeypatch.setattr(worker, "run", lambda order, run=worker.run: orders.append(order) or run(order))
    monkeypatch.setattr(snapshot.Snapshot, "__init__", None)
    assert float(fast(x, 2.0)) == pytest.approx(380 * X.sum())
    assert [(each.schedule, len(each.arguments)) for each in orders] == ([(None, 1)] if split_above == 0 else [])


def test_what_makes_a_new_signature():
    fast, x = replayed(lambda x, n, *, name="sin": getattr(sh, name)(x) * n, static_argnums=1), sh.asarray(X)
    calls = [(x, 2), (x, 2.0), (x, 3), (x[:3], 2), (x.astype("float32"), 2), (sh.device_put(x, sh.devices()[1]), 2)]
    for _ in range(2):
        for args in calls:
            result, expected = fast(*args), sh.sin(args[0]) * args[1]
            same(result, expected)
            assert (result.dtype, result.sharding) == (expected.dtype, expected.sharding)
        same(fast(x, n=2, name="cos"), sh.cos(x) * 2)
    assert fast.traces == len(calls) + 1


def test_equal_arguments_stay_apart():
    fast, x = replayed(lambda x, y, a, b: x * a - y * b + 2.0), sh.asarray(X)
    same(fast(x, x, 2.0, 2.0), np.full_like(X, 2))
    same(fast(x, x + 1, 3.0, 5.0), X * 3 - (X + 1) * 5 + 2)
    assert fast.traces == 1


def test_numbers_stay_weak_and_numpy_arrays_are_arguments():
    fast = replayed(lambda x, i, flag, z: (sh.where(flag, x[i] * (i + 1), 0), x * z))
    for i, flag in (1, True), (-2, False), (4, True):
        row, scaled = fast(X.astype("float32") + i, i, flag, 1j)
        same(row, (X.astype("float32") + i)[i] * (i + 1) * flag)
        assert (row.dtype, scaled.dtype) == ("float32", "complex64")
    assert fast.traces == 1


def test_any_tree_is_returned():
    constant = sh.arange(3)

    def function(x, pair):
        q, _ = sh.linalg.qr(x)
        return {"z": [x, x.T, x.T, q, x[:0]], "a": Pair(None, "text"), "c": (constant, sh.ones(2), np.ones(2), pair.b)}

    fast = replayed(function)
    for value in X, X * 2:
        same(result := fast(sh.asarray(value), Pair(None, 7)), function(sh.asarray(value), Pair(None, 7)))
        assert list(result) == ["z", "a", "c"] and type(result["a"]) is Pair
        result["c"][0][0] = result["c"][2][0] = 9
    assert fast.traces == 1 and replayed(lambda: None)() is None


DRAWS = {
    "normal": lambda rng: rng.normal(size=(5, 3)) + rng.random(3),
    "permutation": lambda rng: rng.permutation(9),
    "beta": lambda rng: rng.beta(2, 3, 4) + rng.integers(10, size=4) + rng.poisson(3, 4),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_advance_as_they_would(draw):
    ours, plain = sh.random.default_rng(0), sh.random.default_rng(0)
    closing, taking = replayed(lambda: draw(ours)), replayed(draw)
    for seed in range(2):
        same([closing(), draw(ours), taking(ours)], [draw(plain) for _ in range(3)])
        same(taking(sh.random.default_rng(seed)), draw(sh.random.default_rng(seed)))
    assert closing.traces == taking.traces == 1


def test_a_seed_inside_repeats_and_the_global_one_is_followed():
    fast = replayed(lambda: (sh.random.default_rng(1).random(3), sh.random.default_rng().random(3), sh.random.rand(3)))
    sh.random.seed(5)
    first, second = sh.device_get([fast(), fast()])
    sh.random.seed(5)
    assert list(map(np.array_equal, first, second)) == [True, False, False]
    same(fast()[2], first[2])


def test_a_write_to_a_closed_over_array_is_seen():
    weights = sh.ones((4, 4))
    row, other = weights[0], weights.T.copy()
    fast = replayed(lambda x: x @ other.T + row)
    same([fast(X), fast(X)], [sh.asarray(X) @ sh.ones((4, 4)) + 1] * 2)
    weights += 1
    same(fast(X * 0), X * 0 + 2)
    other[...] = 0
    same([fast(X), fast(X)], [X * 0 + 2] * 2)
    assert fast.traces == 3


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x**n,
        lambda x, n: x[n],
        lambda x, n: x * float(n),
        lambda x, n: sh.cond(n, sh.sin, sh.cos, x),
        lambda x, n: sh.fori_loop(0, n, lambda _, x: x + 1, x),
    ],
)
def test_a_write_is_seen_though_only_the_value_was_used(use):
    n, other = sh.array(1), sh.zeros(2)
    fast = replayed(lambda x: use(x, n))
    for value in 1, 0:
        n[...] = value
        for _ in range(2):
            other += 1
            same(fast(X), use(sh.asarray(X), n))
    assert fast.traces == 2


def test_a_generator_that_is_returned_is_the_one_that_was_passed():
    fast, ours, plain = replayed(lambda rng: (rng.random(2), rng)), sh.random.default_rng(0), sh.random.default_rng(0)
    for _ in range(3):
        drawn, ours = fast(ours)
        same(drawn, plain.random(2))


def test_writes_inside_reach_nothing_outside():
    x, total = sh.asarray(X), sh.zeros(4)

    def function(x, view=None):
        x[0] = 0
        if view is not None:
            total[view] += x.sum()
        return x

    same(replayed(function)(x), np.concatenate([X[:1] * 0, X[1:]]))
    with pytest.raises(TypeError, match=r"cannot write to the array made at .*test_replay.py.*return its new value"):
        replayed(function)(x, ...)
    same((x, total), (X, np.zeros(4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x if x.sum() > 0 else -x,
        lambda x, n: x[x > 0],
        lambda x, n: sh.ones(n),
        lambda x, n: np.asarray(x),
        lambda x, n: x * sh.random.rand(),
    ],
)
def test_a_concrete_value_is_refused_with_the_remedy(function):
    with pytest.raises(TypeError, match=r"replay=True.*sh\.where.*static_argnums"):
        replayed(function)(sh.asarray(X), 3)


def test_constants_may_be_made_concrete():
    same(replayed(lambda x: x[sh.arange(6) % 2 == 0] * float(sh.ones(3).sum()))(X), X[::2] * 3)


class Box:
    __hash__ = None

    def __init__(self, x):
        self.x = x


def test_what_cannot_be_replayed_is_named():
    rng = sh.random.default_rng(0)
    with pytest.raises(TypeError, match=r"argument 1.*unhashable Box"):
        replayed(lambda x, box: x)(X, Box(1))
    with pytest.raises(TypeError, match=r"argument 'x'.*unhashable ndarray"):
        replayed(lambda x: x, static_argnames="x")(x=X)
    with pytest.raises(TypeError, match="arrays inside a Box"):
        replayed(Box)(X)
    with pytest.raises(TypeError, match="spawn them outside"):
        replayed(lambda: rng.spawn(1)[0].random(2))()


def test_transforms_and_dry_runs_see_through_it():
    def plain(x):
        return sh.sin(x).sum()

    fast, x, mesh = replayed(plain), sh.asarray(X), sh.make_mesh((2,), ("i",))
    fast(x)
    for transform in [
        sh.grad,
        sh.vmap,
        sh.jit,
        lambda f: replayed(sh.grad(f)),
        lambda f: sh.shard_map(lambda x: f(x)[None], mesh=mesh, in_specs=P("i"), out_specs=P("i")),
        lambda f: sh.grad(lambda w: replayed(lambda x: f(x * w))(x)),
    ]:
        same(transform(fast)(x), transform(plain)(x))
    with sh.dry_run():
        assert sh.explain(fast(x)).stages


def test_loops_on_the_devices_draw_alike_around_it_and_inside_it():
    def noisy(rng, x):
        return x * 0.5 + rng.random(4)

    def loop(step, rng, x, count):
        return sh.fori_loop(0, count, lambda _, x: step(rng, x), x)

    ours, plain, x = sh.random.default_rng(0), sh.random.default_rng(0), sh.ones(4)
    outer = replayed(loop)
    for count in 3, 5:
        same(outer(noisy, ours, x, count), loop(noisy, plain, x, count))
        same(loop(replayed(noisy), ours, x, count), loop(noisy, plain, x, count))
    assert outer.traces == 1
    choose = replayed(lambda x, flag: sh.cond(flag, sh.sin, sh.cos, x))
    same([choose(x, True), choose(x, False)], [sh.sin(x), sh.cos(x)])


@on_devices
def test_inside_a_plain_jit_it_is_a_part_of_the_one_run():
    fast, x = replayed(lambda x: x[::-1] + 1), sh.asarray(X)
    assert counted(lambda: sh.jit(lambda x: fast(fast(x)))(x).block_until_ready()).driver_calls == 2
    assert fast.traces == 1


def test_methods_and_pickles():
    class Model:
        def __init__(self, scale):
            self.scale = sh.full(4, scale)

        @sh.jit(replay=True)
        def apply(self, x):
            return x * self.scale

    same([Model(2.0).apply(X), Model(3.0).apply(X)], [X * 2, X * 3])
    (fast := sh.jit(sh.sin, replay=True))(X)
    same(cloudpickle.loads(cloudpickle.dumps(fast))(X), sh.sin(X))


def test_shardings_are_honoured():
    mesh = sh.make_mesh((2,), ("i",))
    rows, columns = sh.NamedSharding(mesh, P("i")), sh.NamedSharding(mesh, P(None, "i"))
    fast = replayed(lambda x: (x + 1, x.sharding == rows), rows, (columns, None))
    for x in X, sh.asarray(X), X:
        y, was_placed = fast(x)
        assert was_placed and y.sharding == columns
        same(y, X + 1)
    assert fast.traces == 2


def test_a_new_runtime_traces_again_and_no_argument_is_kept(split_above):
    fast, old = replayed(lambda x: x + np.arange(4)), sh.asarray(X)
    fast(old)
    sh.shutdown()
    sh.init(3, backend="local", split_above=split_above)
    with pytest.raises(RuntimeError, match="shut down"):
        fast(old)
    same(fast(sh.asarray(X)), X + np.arange(4))
    assert sh.stats().bytes_held == 0 and not sh.live_arrays()[1:]


def test_what_does_not_fit_stays_lazy():
    sh.shutdown()
    sh.init(2, backend="local", memory_limit="1MiB")
    double, total = replayed(lambda x: x * 2), replayed(sh.sum)
    for _ in range(2):
        large = double(sh.ones(1 << 19))
        assert total(large) == 1 << 20 and sh.stats().bytes_spilled == 0
    assert double.traces == total.traces == 1


@on_devices
def test_an_error_on_a_device_names_the_line():
    line, fast = sys._getframe().f_lineno, replayed(lambda x, index: x[index])
    x = sh.asarray(X)
    with pytest.raises(IndexError, match=rf"test_replay.py:{line}"):
        fast(x, np.array([0, 6]))
    same(fast(x, np.array([0, 5])), X[[0, 5]])


def test_delete_inputs_finds_the_arguments():
    x, other = sh.asarray(X), sh.asarray(X)
    replayed(sh.sin)(x).delete_inputs()
    assert x.is_deleted() and not other.is_deleted()


@on_devices
def test_a_long_loop_survives_losses_with_a_bounded_lineage(monkeypatch):
    sh.shutdown()
    monkeypatch.setattr(checkpoint_policy, "RECORD_LIMIT", 50_000)
    monkeypatch.setattr(scheduler, "_start_backend", lambda own: MortalBackend(scheduler._WorkerFactory(own), 2))
    sh.init(2, backend="local", split_above=0)
    fast, x, dispatcher = replayed(lambda x, n: x[::-1] + n * 2), sh.arange(4), session.current().dispatcher
    for number in range(100):
        if number % 30 == 29:
            dispatcher.backend.lose(number // 30 % 2)
        x = fast(x, number)
        assert dispatcher._ledger.record_bytes < 100_000
    assert x.tolist() == [9900 + n for n in range(4)] and sh.stats().recoveries == 3 and fast.traces == 1
