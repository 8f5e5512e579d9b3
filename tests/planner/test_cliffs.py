"""A seeded search for plans that cost far more than they must, or than those of neighbouring cases.

`SHARDED_CLIFF_SEEDS=50 pytest tests/planner/test_cliffs.py` searches further.
"""

import math
import os
import random

import pytest

import sharded as sh
from tests.harness import tune
from tests.planner.cliffs import DEVICES, LIMITS, OPERATIONS, SIZES, SOURCES, Case, Operation, random_case

SEEDS = int(os.environ.get("SHARDED_CLIFF_SEEDS", "1"))


def cliffs(cases):
    """What is wrong with these cases, and between them and their neighbours."""
    pairs = [(case, other) for case in cases for other in case.neighbours()]
    plans, found = {}, []
    for case in sorted(
        {*cases, *(other for _, other in pairs)}, key=lambda case: (case.devices, case.limit, repr(case))
    ):
        try:
            plans[case] = case.planned()
        except MemoryError as error:
            if 64 * OPERATIONS[case.operation].whole(case.shape) <= case.limit:
                found.append(f"{case} is refused: {error}")
        else:
            found += [f"{case} has {factor} times the most {name}" for name, factor in plans[case].excesses().items()]
    for pair in pairs:
        for case, other in (pair, pair[::-1]) if plans.keys() >= set(pair) else ():
            if plans[case].jumps_from(plans[other]):
                found.append(f"{case} costs far more for each element than {other}")
    return found


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_operation_has_a_cliff(seed):
    """Each operation goes through all sizes in one setting, and is tried at one size in two others."""
    rng, cases = random.Random(seed), []
    for name in OPERATIONS:
        line, *others = (random_case(rng, name) for _ in range(3))
        cases += [Case(**vars(line) | {"size": size}) for size in SIZES[::2]] + others
    assert cliffs(cases) == []


def test_the_search_finds_the_cliff_of_a_planner_that_ignores_costs(stopped, monkeypatch):
    case = Case("overlap_8", "cube", "held", 10**9, 2, LIMITS[-1], is_saved=False)
    assert cliffs([case]) == []
    sh.shutdown()
    tune(monkeypatch, margin=1)
    assert any("arithmetic" in each for each in cliffs([case]))


@pytest.mark.parametrize("limit", LIMITS)
def test_a_large_product_is_bound_by_its_arithmetic(limit, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "product", Operation(sh.matmul, inputs=2))
    rng = random.Random(limit)
    for size in SIZES[4:]:
        plan = Case("product", "square", rng.choice(SOURCES), size, rng.choice(DEVICES), limit, False).planned()
        flops = 2 * math.sqrt(size) ** 3 / plan.case.devices
        assert plan.cost < 4 * flops * plan.limits.tuning.prices.flops, plan.case
