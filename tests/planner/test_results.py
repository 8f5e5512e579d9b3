"""Nodes with several results, and operations whose algorithm the rewrite pass chooses."""

from dataclasses import dataclass

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of, wrap
from sharded.graph import build, results
from sharded.graph.primitives import Blockwise
from sharded.graph.results import ResultType
from sharded.ops.base.composite import Operation
from tests.harness import SETTINGS, assert_same, integers, normal, use

CALLS = []


def halves_and_sums(block):
    CALLS.append(len(block))
    return block / 2, block.sum(axis=1).astype("f4")


def split(x):
    node = node_of(x)
    op = Blockwise(halves_and_sums, (("row", "column"),), ("row", "own"), frozenset(["column", "own"]))
    rows = node.placement.axes[0]
    types = [
        ResultType(x.shape, x.dtype, node.placement.with_axes([rows, ()])),
        ResultType(x.shape[:1], np.dtype("f4"), node.placement.with_axes([rows])),
    ]
    return [wrap(each) for each in results.blockwise(op, [node], types, [0])]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_kernel_gives_several_results(setting):
    put, value = SETTINGS[setting].start(), normal(7, 4)
    expected = halves_and_sums(value)
    assert_same(sh.block_until_ready(split(put(value))), expected, shards=True)
    halves, sums = split(put(value))
    assert_same(halves[1::2, 1:] + sums[:3, None], expected[0][1::2, 1:] + expected[1][:3, None])
    assert_same(split(put(value))[0][[5, 0, 2]].T, expected[0][[5, 0, 2]].T)
    stack = normal(3, 7, 4)
    assert_same(sh.vmap(split)(put(stack)), [stack / 2, stack.sum(axis=2).astype("f4")])


def of_every_rank(x):
    return x.sum(-1), x[..., :0], x[..., None] * x[..., None, :], (x > 0).astype("U5")


@pytest.mark.parametrize("shape", [(4,), (7, 4), (2, 0, 4), (3, 2, 4)])
@pytest.mark.parametrize("setting", SETTINGS)
def test_results_of_any_rank_are_made_alone_or_together(setting, shape):
    put, expected = SETTINGS[setting].start(), of_every_rank(normal(*shape))

    def made():
        return sh.apply_gufunc(of_every_rank, "(i)->(),(j),(i,i),(i)", put(normal(*shape)))

    assert_same(sh.block_until_ready(made()), expected, shards=True)
    for index, own in enumerate(expected):
        alone = made()[index]
        assert_same(alone, own, shards=True)


def test_a_run_for_one_result_keeps_the_others(put):
    halves, sums = split(put(normal(7, 4)))
    CALLS.clear()
    sums.block_until_ready()
    assert sum(CALLS) == 7 and not sh.explain(halves).stages


def test_results_that_one_loop_uses_together_are_not_stored():
    use(2)
    total = (lambda halves, sums: (halves * sums[:, None]).sum(axis=1))(*split(sh.asarray(normal(8, 4))))
    CALLS.clear()
    assert len(sh.explain(total).stages) == 1
    assert_same(total, (normal(8, 4) / 2 * normal(8, 4).sum(axis=1, keepdims=True).astype("f4")).sum(axis=1))
    assert sum(CALLS) == 8


def test_a_kernel_with_several_results_has_no_silent_derivative(put):
    with pytest.raises(NotImplementedError, match="has no derivative"):
        sh.grad(lambda x: split(x)[0].sum())(put(normal(7, 4)))


def sort_by(keys, payload, gives):
    return [wrap(each) for each in build.sort_by(node_of(keys), [node_of(payload)], 0, gives)]


@pytest.mark.parametrize("gives", [(1,), (0, 1), (1, None), (None, 1, 0)])
@pytest.mark.parametrize("shape", [(700,), (9, 8)])
@pytest.mark.parametrize("setting", ["uneven", "tiles_spilling", "empty_shards"])
def test_a_sort_carries_a_payload(setting, shape, gives):
    put, keys, payload = SETTINGS[setting].start(), integers(*shape, dtype="i2"), normal(*shape, dtype="c8")
    order = np.argsort(keys, 0, stable=True)
    expected = [order if own is None else np.take_along_axis([keys, payload][own], order, 0) for own in gives]
    assert_same(sort_by(put(keys), put(payload), gives), expected)
    assert_same(sort_by(put(keys), put(payload), gives)[-1] + 1, expected[-1] + 1)


def test_a_payload_has_a_derivative(put):
    keys, weights = integers(9), normal(9)
    gradient = sh.grad(lambda x: (sort_by(put(keys), x, (0, 1))[1] * weights).sum())(put(normal(9)))
    assert_same(gradient, weights[np.argsort(np.argsort(keys, stable=True))])


@dataclass(frozen=True)
class Powers(Operation):
    def definition(self, x):
        return x * x, x * x * x

    def fast_form(self, limits, x):
        return (sh.square(x), x**3.0) if limits.memory > 1 << 30 else None

    def batched(self, mapped):
        return self


def powers(x):
    return Powers()([x], *[ResultType.of(node_of(x))] * 2)


def test_the_limits_of_the_plan_choose_the_form_of_an_operation():
    use(2, memory_limit="2GiB")
    value = normal(6, 4)
    x = sh.asarray(value)

    def names(*arrays, **options):
        return {name for stage in sh.explain(*arrays, **options).stages for name in stage.operations}

    assert "square" in names(powers(x)[0]) & names(sh.vmap(powers)(x)[0])
    assert "square" in names(sh.grad(lambda x: (powers(x)[0] ** 3).sum())(x))
    assert "square" not in names(powers(x)[0], cluster=sh.ClusterModel(1, 2, memory_limit="64MiB"))
    assert_same(powers(x), [value**2, value**3])
    assert_same(sh.vmap(powers)(x), [value**2, value**3])
    assert_same(sh.grad(lambda x: sum(powers(x[::-1])).sum())(x), 2 * value + 3 * value**2)
