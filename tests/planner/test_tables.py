"""The tables of rules: each is complete, and they are all that a new primitive needs."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of, wrap
from sharded.autodiff import axes, batching, jvp, transpose
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.planner.cost import stages as work
from sharded.planner.rules.common import STEP, own_name
from sharded.planner.traffic import transfers
from sharded.planner.values import RULES, PartialReduce, Parts
from sharded.runtime.device import preparer, worker
from sharded.sharding.index_map import WHOLE, Index, IndexMap
from sharded.stages.loop import Argument, Fused, Read, Write
from sharded.stages.stage import Stage
from tests.harness import assert_same, normal


def ours(base):
    found = {each for sub in base.__subclasses__() for each in (sub, *ours(sub))}
    return {each for each in found if each.__module__.startswith("sharded.")}


CROSSINGS = ours(axes.Crossing)
PRIMITIVES = ours(p.Primitive) - CROSSINGS - {axes.Crossing, p.Control, p.Dynamic}
IN_PLANS_ONLY = {
    Read,
    Argument,
    Write,
    Fused,
    PartialReduce,
    Parts,
    p.LookUp,
    p.Ranked,
    p.RoutedGather,
    p.ByGroup,
    p.After,
}
SOURCES = {p.Known, p.Iota, p.File, p.Callback, p.Placeholder}


def test_the_planner_has_a_record_for_every_primitive():
    assert set(RULES) == PRIMITIVES


def test_the_devices_can_evaluate_every_step():
    in_programs, gone = {p.Elementwise, p.Reduce, PartialReduce}, {p.Known, p.Mark, p.Placeholder, p.Composite, p.After}
    steps = {kind for kind, rules in RULES.items() if rules.lower is None} - in_programs - gone - {Write}
    assert set(preparer.RULES) == steps


def test_the_transforms_have_a_rule_for_every_primitive_with_inputs():
    recorded = (PRIMITIVES | CROSSINGS) - IN_PLANS_ONLY - SOURCES - {p.Result}  # which has the rule of its call
    assert set(jvp.RULES) == recorded
    assert set(batching.RULES) == recorded - {p.Mark}
    assert set(transpose.RULES) == recorded - {p.Sort, p.Composite}  # whose tangents are made of others


def test_every_kind_of_stage_can_be_run_and_explained():
    stages = {kind for kind in ours(Stage) if not kind.__subclasses__()}
    assert set(worker.STAGES) == set(transfers.OWN_TRANSFERS) == set(work.OWN_WORK) == stages


@dataclass(frozen=True)
class Rotate(p.Primitive):
    """`np.roll` along the last axis."""

    shift: int


def rotate(x, shift):
    return Node(Rotate(shift), (x,), x.shape, x.dtype, x.placement)


def test_a_primitive_without_a_record_is_refused(put):
    with pytest.raises(NotImplementedError, match="Rotate has no record"):
        wrap(rotate(node_of(put(normal(6, 4))), 1)).block_until_ready()


def test_a_record_without_index_maps_is_refused(put, monkeypatch):
    monkeypatch.setitem(RULES, Rotate, STEP)
    with pytest.raises(NotImplementedError, match="Rotate needs an index map"):
        wrap(rotate(node_of(put(normal(6, 4))), 1)).block_until_ready()


def test_a_new_primitive_needs_only_the_tables(put, monkeypatch):
    def maps(value):
        return [IndexMap([*map(Index, range(value.ndim - 1)), WHOLE])]

    def prepare(preparer, step, op, box, inputs, place):
        return preparer.add(lambda block: np.roll(block, op.shift, -1)[..., box[-1]], *inputs)

    for table, rule in [
        (RULES, replace(STEP, maps=maps, names=own_name)),
        (preparer.RULES, prepare),
        (jvp.RULES, lambda node, op, tangents: rotate(tangents[0], op.shift)),
        (transpose.RULES, lambda node, op, cotangent, *_: rotate(cotangent, -op.shift)),
        (batching.RULES, lambda node, op, inputs, shape: rotate(inputs[0].node, op.shift)),
    ]:
        monkeypatch.setitem(table, Rotate, rule)

    def rolled(x):
        return wrap(rotate(node_of(x), 1))

    value, weights = normal(7, 5), normal(7, 5, seed=1)
    x = put(value)
    (stage,) = sh.explain(rolled(x * 2) + 1).stages
    assert stage.operations == ("multiply", "rotate", "add", "store") and not stage.collectives
    assert_same(rolled(x * 2)[1:, ::2] + 1, np.roll(value * 2, 1, -1)[1:, ::2] + 1)
    assert_same(rolled(x.T), np.roll(value.T, 1, -1))
    assert_same(sh.grad(lambda x: (rolled(x) * weights).sum())(x), np.roll(weights, -1, -1))
    assert_same(sh.vmap(rolled)(x), np.roll(value, 1, -1))
