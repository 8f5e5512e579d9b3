"""Functions record the same graph under any limits and transform, and the planner picks their algorithm."""

import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, use

RNG = np.random.default_rng(0)
X, IDS = RNG.normal(size=(40, 24)), RNG.integers(3, size=40)
ORDER, KNOTS = np.argsort(X), np.linspace(-3, 3, 5)
FAST = {
    "quantile": lambda x: sh.median(x, axis=1),
    "take_in_rows": lambda x: sh.take_along_axis(x, ORDER),
    "windows": lambda x: sh.sliding_window_view(x, 3, axis=0).sum(-1),
    "interpolate": lambda x: sh.interp(x, KNOTS, KNOTS**2),
    "slidingdot": lambda x: sh.convolve(x[:, 0], X[0, :5]),
    "bintotals": lambda x: sh.segment_sum(x, IDS, 3),
    "segmenttotals": lambda x: sh.add.reduceat(x, [0, 7, 30]),
    "combinerows": lambda x: sh.zeros((3, 24)).at[IDS].add(x),
}


def operations(*arrays, **options):
    return {name for stage in sh.explain(*arrays, **options).stages for name in stage.operations}


@pytest.mark.parametrize("kernel", FAST)
def test_the_value_under_grad_takes_the_fast_form(kernel):
    use(2)
    x, direction = sh.asarray(X), RNG.normal(size=X.shape)

    def loss(x):
        return sh.sin(FAST[kernel](x)).sum()

    value, gradient = sh.value_and_grad(loss)(x)
    assert kernel in operations(value)
    difference = (loss(x + 1e-7 * direction) - loss(x - 1e-7 * direction)) / 2e-7
    assert float((gradient * direction).sum()) == pytest.approx(float(difference), rel=1e-5)


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("quantile", lambda x: sh.quantile(x, [0.2, 0.7], axis=1)),
        ("take_in_rows", lambda x: sh.take_along_axis(x, sh.argsort(x))),
        ("windows", FAST["windows"]),
        ("interpolate", FAST["interpolate"]),
        ("searchsorted", lambda x: sh.searchsorted(KNOTS, x)),
        ("combinerows", FAST["bintotals"]),
    ],
)
def test_vmap_takes_the_fast_form(kernel, function):
    use(2)
    stack = sh.asarray(RNG.normal(size=(2, 3, *X.shape)))
    mapped = sh.vmap(sh.vmap(function))(stack)
    assert kernel in operations(mapped)
    assert_same(mapped, np.array([[np.asarray(function(x)) for x in row] for row in stack]))


def test_a_cluster_is_planned_by_its_own_limits():
    use(2, memory_limit="16KiB")
    median = sh.median(sh.arange(40_000.0).reshape(40, 1000), axis=1)
    assert "quantile" not in operations(median)
    assert "quantile" in operations(median, cluster=sh.ClusterModel(nodes=1, devices_per_node=2))


def test_the_gradient_of_a_small_table_needs_no_shuffle():
    use(2)
    gradient = sh.grad(lambda table: (table[IDS] * X).sum())(sh.ones((3, 24)))
    assert "scatter" not in operations(gradient)
    assert_same(gradient, np.array([X[each == IDS].sum(0) for each in range(3)]))


def test_a_selection_that_is_only_reduced_is_never_made():
    use(2)
    x = sh.asarray(X)
    value, gradient = sh.value_and_grad(lambda x: x[x > 0].sum())(x)
    assert {"select", "gather"}.isdisjoint(operations(value, gradient))
    assert_same(gradient, (X > 0) * 1.0)
    value, gradient = sh.value_and_grad(lambda x: sh.sqrt(x[x > 0]).sum())(x)
    assert "select" not in operations(value)
    assert_same(gradient, np.where(X > 0, 0.5 / np.sqrt(abs(X)), 0))


def test_a_result_that_is_used_again_is_not_sorted_again():
    use(2, memory_limit="16KiB")
    median = sh.median(sh.arange(4000.0).reshape(2, 2000), axis=1)
    assert float(median.sum()) == 3999
    assert "sort" not in operations(median + 1)


def test_a_rule_may_apply_such_a_function_to_tangents():
    use(2)

    @sh.custom_jvp
    def totals(x):
        return FAST["bintotals"](x)

    totals.defjvp(lambda primals, tangents: (totals(*primals), 2 * FAST["bintotals"](*tangents)))
    assert_same(sh.grad(lambda x: (totals(x) * X[:3]).sum())(sh.asarray(X)), 2 * X[IDS])


def test_a_rule_may_carry_tangents_through_a_sort():
    use(2)

    def shuffle(x):
        return sh.random.default_rng(0).permutation(x)

    shuffled = sh.custom_jvp(shuffle)
    shuffled.defjvp(lambda primals, tangents: (shuffled(*primals), 2 * shuffle(*tangents)))
    gradient = sh.grad(lambda x: (shuffled(x) * X[1]).sum())(sh.asarray(X[0]))
    assert_same(shuffle(gradient), 2 * X[1])


@pytest.mark.parametrize("width", [9, 100])
def test_the_gradient_of_a_filter_reads_the_signal_through_a_view(width):
    use(2)
    signal, weights = X.ravel(), RNG.normal(size=width)
    gradient = sh.grad(lambda w: sh.correlate(sh.asarray(signal), w).sum())(sh.asarray(weights))
    assert {"gather", "assemble"}.isdisjoint(operations(gradient))
    assert_same(gradient, np.lib.stride_tricks.sliding_window_view(signal, width).sum(0))


def test_a_users_ufunc_may_call_sinc():
    use(2)
    assert_same(sh.frompyfunc(sh.sinc, 1, 1)(sh.asarray(X)), np.sinc(X))


def test_an_operation_whose_results_are_all_empty_is_planned():
    use(2)
    stack = sh.zeros((0, 3, 3))
    assert_same(sh.linalg.slogdet(stack).sign, np.zeros(0))
    assert_same(sh.linalg.lu(stack)[1], np.zeros((0, 3, 3)))


def test_the_ends_of_a_convolution_need_no_copy_of_the_signal():
    use(2)
    signal = sh.zeros(10**8, device=sh.NamedSharding(sh.make_mesh((2,), ("i",)), sh.PartitionSpec("i")))
    plan = sh.explain(sh.convolve(signal, np.ones(9), "same"), cluster=sh.ClusterModel(1, 2))
    assert [stage.shape for stage in plan.stages].count(signal.shape) == 1
