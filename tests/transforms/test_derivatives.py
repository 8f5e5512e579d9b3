import gc

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.runtime import session
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, counted, normal, use

X = normal(7)


def test_an_argument_is_told_from_the_same_array_in_a_closure(put):
    x = put(X)
    assert_same(sh.grad(lambda w: (w * x).sum())(x), X)
    assert float(sh.grad(lambda x: x * sh.grad(lambda y: x + y)(1.0))(1.0)) == 1


def test_trees_argnums_and_aux(put):
    def loss(scale, weights, *, shift):
        weights["w"][0] = 0
        return (scale * weights["w"] ** 2).sum() + shift, {"note": "kept", "size": weights["w"].max()}

    weights = {"w": put(X), "unused": np.ones(2, "f4")}
    (value, aux), (by_scale, by_weights) = sh.value_and_grad(loss, (0, 1), has_aux=True)(2.0, weights, shift=1)
    rest = np.r_[0, X[1:]]
    assert_same([value, by_scale, aux["size"]], [2 * rest @ rest + 1, rest @ rest, rest.max()])
    assert_same([by_weights["w"], by_weights["unused"], weights["w"]], [4 * rest, np.zeros(2, "f4"), X])
    assert aux["note"] == "kept" and by_weights["w"].sharding == weights["w"].sharding


def test_running_work_inside_does_not_cut_the_graph(put):
    def loss(x):
        y = (x * x).block_until_ready()
        for _ in range(300):
            y = y * 1.001
        return y[y > 0.1].sum() if float(y.sum()) > 0 else -y.sum()

    scale = 1.001**300
    assert_same(sh.grad(loss)(put(X)), np.where(X * X * scale > 0.1, 2 * X * scale, 0))


def test_gradient_returns_to_the_arguments_device(put):
    x = sh.device_put(X, sh.devices()[0])
    gradient = sh.grad(lambda x: (sh.device_put(x * 2, sh.devices()[2])[[1, 1]] ** 2).sum())(x)
    assert gradient.device == x.device
    assert_same(gradient, 16 * X * (np.arange(7) == 1))


def test_a_training_loop_plans_once_and_holds_no_history(put):
    x, w = put(normal(7, 3)), sh.zeros(3)
    held, plans = [], []
    for _ in range(6):
        loss, gradient = sh.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
        w = w - 0.1 * gradient
        sh.compute(loss, w)
        held.append(sh.stats().bytes_held)
        plans.append(set(session.current()._planner._cache))
    assert held[-1] == held[2] and plans[-1] == plans[2]
    assert not node_of(w).traces


LOSSES = {
    "product": (lambda x, w: sh.sin(x @ w).sum(), lambda x, w: x.T @ np.cos(x @ w)),
    "elementwise": (lambda x, w: (sh.sin(x * w) ** 2).sum(), lambda x, w: (np.sin(2 * x * w) * x).sum(0)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradient_over_a_file_streams_in_one_pass(tmp_path, name):
    use(2, memory_limit=1 << 20, split_above=4096)
    data, w, (loss, reference) = normal(60000, 16), normal(16) / 4, LOSSES[name]
    np.save(tmp_path / "x.npy", data)
    x = sh.load(tmp_path / "x.npy")
    gradient = sh.grad(loss, 1)(x, w)
    done = counted(gradient.block_until_ready)
    assert (done.bytes_spilled, done.bytes_read) == (0, data.nbytes)
    both = counted(lambda: sh.compute(sh.value_and_grad(loss, 1)(x, w)))
    assert both.bytes_spilled == 0 and both.bytes_read <= 2 * data.nbytes
    assert sh.stats().peak_bytes_per_device <= 1 << 20
    assert_same(gradient, reference(data, w))


def test_jacobians_and_hessian(put):
    a = normal(3, 7)

    def function(x, y):
        return {"vector": sh.tanh(a @ x) * y, "scalar": x @ x}, "aux"

    for transform in (sh.jacfwd, sh.jacrev):
        matrix, aux = transform(function, (0, 1), has_aux=True)(put(X), 2.0)
        assert_same(matrix["vector"], (2 * a / np.cosh(a @ X)[:, None] ** 2, np.tanh(a @ X)))
        assert_same(matrix["scalar"], (2 * X, 0.0))
        assert aux == "aux"
    assert_same(sh.hessian(lambda x: (x**3).sum() + x[0] * x[0])(put(X)), np.diag(6 * X + 2 * (np.arange(7) == 0)))


def test_complex_values_follow_jax(put):
    z = 1.0 + 2.0j
    assert complex(sh.grad(lambda z: abs(z) ** 2)(z)) == pytest.approx(2 * z.conjugate())
    for transform in (sh.grad, sh.jacfwd, sh.jacrev):
        assert complex(transform(sh.sin, holomorphic=True)(z)) == pytest.approx(np.cos(z))


def test_stopped_and_scaled_gradients(put):
    assert_same(sh.grad(lambda x: (x * sh.stop_gradient(x)).sum())(put(X)), X)
    assert_same(sh.grad(lambda x: sh.vmap(lambda x: x * sh.stop_gradient(x))(x).sum())(put(X)), X)
    assert_same(sh.value_and_grad(lambda x: sh.scale_gradient(x, -3).sum())(put(X)), (X.sum(), np.full(7, -3.0)))


def opaque(function, x):
    return sh.map_blocks(function, x, dtype=x.dtype)


def test_custom_rule_holds_to_any_order_and_under_vmap(put):
    power = sh.custom_jvp(lambda n, x: opaque(lambda block: block**n, x), nondiff_argnums=(0,))
    power.defjvp(lambda n, xs, ts: (power(n, *xs), n * power(n - 1, *xs) * ts[0]))
    check_derivatives(lambda x: (power(3, x), sh.vmap(lambda row: power(4, row))(x)), [normal(3, 2)], 2, put)


def test_linear_map_is_transposed_as_declared(put):
    def times(x, factor):
        return opaque(lambda block: 2j * block, x) * factor

    linear = sh.linear_map(times, times)
    x, factor = normal(3, 2, dtype="c16"), normal(3, 2)
    check_derivatives(lambda x: (linear(x, factor) ** 2, sh.vmap(linear, (None, 0))(x[0], factor)), [x], 2, put)


def test_defjvps_with_no_rule_gives_zeros_and_refuses_nondiff_arguments(put):
    doubled = sh.custom_jvp(lambda x: 2 * x)
    doubled.defjvps(None)
    assert sh.grad(lambda x: (doubled(x) + x).sum())(np.ones(3)).tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="use defjvp"):
        sh.custom_jvp(lambda n, x: n * x, nondiff_argnums=[0]).defjvps(None)


def closing_over(x):
    scaled = sh.custom_jvp(lambda y: y * x)
    scaled.defjvps(lambda t, *_: t)
    return scaled(x).sum()


def with_rule(rule):
    function = sh.custom_jvp(lambda x: x.sum())
    function.defjvp(rule)
    return function


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x, TypeError, r"scalar result, not shape \(7,\).*jacrev"),
        (lambda x: (x.sum(), x), TypeError, "has_aux"),
        (lambda x: x.argmax(), TypeError, "real floating-point result, not int64"),
        (lambda x: x.sum() * 1j, TypeError, "holomorphic=True"),
        (lambda x: opaque(np.sin, x).sum(), NotImplementedError, "no derivative.*custom_jvp"),
        (lambda x: np.asarray(x).sum(), TypeError, "went through np.asarray"),
        (lambda x: sh.sin(float(x[0] * 2)), TypeError, "stop_gradient"),
        (closing_over, TypeError, "closes over"),
        (with_rule(None), TypeError, "defjvp"),
        (with_rule(lambda xs, ts: (xs[0].sum(), ts[0])), ValueError, "shape of its value"),
        (with_rule(lambda xs, ts: (xs[0].sum(), sh.sin(ts[0]).sum())), TypeError, "linear in their tangents"),
    ],
)
def test_bad_gradients_are_explained(put, function, error, message):
    with pytest.raises(error, match=message):
        sh.grad(function)(put(X))


def test_bad_arguments_are_explained(put):
    with pytest.raises(TypeError, match=r"int64.*astype\(float\)"):
        sh.grad(sh.sin)(1)
    with pytest.raises(TypeError, match="beyond the 1 positional"):
        sh.grad(sh.sin, 1)(1.0)
    with pytest.raises(ValueError, match=r"\(7,\), not \(2,\)"):
        sh.jvp(sh.sin, (X,), (np.ones(2),))
    with pytest.raises(TypeError, match="tuples"):
        sh.jvp(sh.sin, 1.0, 1.0)


def test_backward_overwrites_grad_and_releases_the_graph(put):
    x, other = put(X), put(X)
    x.requires_grad = True
    first, second = (x * x * other).sum(), (3 * x[1:]).sum()
    assert first.requires_grad and not other.requires_grad and x.grad is None
    assert float(first) == pytest.approx((X**3).sum())
    first.backward()
    assert_same(x.grad, 2 * X * X)
    second.backward()
    assert_same(x.grad, np.r_[0, np.full(6, 3.0)])
    assert x.grad.sharding == x.sharding and other.grad is None and not x.grad.requires_grad
    with pytest.raises(RuntimeError, match="released"):
        first.backward()
    with pytest.raises(RuntimeError, match="requires_grad = True"):
        other.sum().backward()
    with pytest.raises(TypeError, match="real scalar"):
        (x * 2).backward()
    stale = (x * x).sum()
    x[0] = 1
    with pytest.raises(RuntimeError, match="written to"):
        stale.backward()


@pytest.mark.parametrize("in_place", [True, False])
def test_descent_by_backward_holds_no_history(put, in_place):
    w, held = put(X), []
    for _ in range(12):
        w.requires_grad = True
        loss = (w * w).sum()
        float(loss)
        loss.backward()
        if in_place:
            w -= 0.25 * w.grad
        else:
            w = w - 0.25 * w.grad
        gc.collect(0)
        held.append(sh.stats().bytes_held)
    assert held[-1] <= held[4]
    assert_same(w, X / 2**12)
