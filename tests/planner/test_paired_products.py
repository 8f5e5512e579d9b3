"""Two products of one matrix with vectors take one pass over it."""

import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, integers, use

A = integers(1003, 701, high=3, dtype="f8")
X, Y = integers(701, high=3, dtype="f8"), integers(1003, high=3, dtype="f8")
PAIRS = {
    "rows first": lambda a, x, y: (a @ x, y @ a),
    "columns first": lambda a, x, y: (a.T @ y, a @ (2 * x)[::-1]),
    "there and back": lambda a, x, y: (a.T @ (a @ x),),
    "with the middle": lambda a, x, y: ((z := a @ x) - y, z @ a),
}
OTHERS = {
    "a step between": lambda a, x, y: ((a @ x - y) @ a,),
    "back and there": lambda a, x, y: (a @ (y @ a),),
    "one way": lambda a, x, y: (a @ x, a @ (x + 1)),
}


@pytest.mark.parametrize("name", [*PAIRS, *OTHERS])
@pytest.mark.parametrize("tiles", [(1, 1), (2, 3)], ids=["small", "large"])
def test_pairs(name, tiles):
    use(2)
    program, operands = (PAIRS | OTHERS)[name], (np.tile(A, tiles), np.tile(X, tiles[1]), np.tile(Y, tiles[0]))
    results = program(*(sh.asarray(x).block_until_ready() for x in operands))
    plan = str(sh.explain(*results))
    if name in OTHERS or tiles != (1, 1):
        assert ("bothways" in plan, "contraction" in plan) == (name in PAIRS, name in OTHERS)
    for actual, expected in zip(sh.compute(*results), program(*operands)):
        assert_same(actual, expected)
