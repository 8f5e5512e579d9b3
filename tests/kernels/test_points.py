"""Grouping, reading and updating at points: the compiled forms and NumPy's give the same bytes."""

import numpy as np
import pytest

from sharded.kernels import points
from sharded.sharding.box import whole

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True, params=[0, 1 << 30], ids=["compiled", "numpy"])
def _tier(request, monkeypatch):
    monkeypatch.setattr(points, "COMPILED_FROM", request.param)


@pytest.mark.parametrize(
    "cuts", [[(3, 4, 4, 5, 6, 900, 1000)], [range(0, 1201, 4)], [(0, 5, 9), (2, 8), (0, 1, 2, 30)], [range(257)]]
)
@pytest.mark.parametrize("row", ["u1", "(3,)f4", "(19,)f8", "U3"])
def test_grouping_is_stable_and_can_be_undone(cuts, row):
    indices = [RNG.integers(own[0], own[-1], 500) for own in cuts]
    cells = [np.searchsorted(own[1:], index, "right") for own, index in zip(cuts, indices)]
    keys = np.ravel_multi_index(cells, [len(own) - 1 for own in cuts])
    grouping, rows = points.Grouping(indices, cuts), np.empty(1000, row)[::2]
    rows[...] = RNG.integers(0, 200, rows.shape)
    np.testing.assert_array_equal(grouping.keys, keys)
    grouped, back = grouping.group(rows, np.empty(500, row)), np.empty(500, row)
    np.testing.assert_array_equal(grouped, rows[np.argsort(keys, stable=True)])
    grouping.ungroup(grouped, back)
    np.testing.assert_array_equal(back, rows)


@pytest.mark.parametrize("combine", [None, np.add, np.multiply, np.maximum, np.fmin])
@pytest.mark.parametrize(("dtype", "width"), [("f8", 1), ("f4", 21), ("i1", 3), ("c16", 2), ("?", 1)])
def test_updates_apply_in_order(combine, dtype, width):
    choices = np.array([0.1, -3, 1e17, np.nan, np.inf] if dtype[0] in "fc" else [0, 1, 127, -5]).astype(dtype)
    data, rows = RNG.choice(choices, (6, 5, width)), RNG.choice(choices, (60, width))
    indices, expected = (RNG.integers(0, 6, 60), RNG.integers(0, 5, 60)), data.copy()
    with np.errstate(all="ignore"):
        combine.at(expected, indices, rows) if combine else expected.__setitem__(indices, rows)
        box, moved = (range(10, 16), range(2, 7), range(width)), (indices[0] + 10, indices[1] + 2)
        points.update_points(data, box, moved, rows, combine)
    np.testing.assert_array_equal(data, expected)
    np.testing.assert_array_equal(points.take_points(data, box, (0, 1), moved, box[2:]), expected[indices])


def test_no_index_leads_outside_its_block():
    with pytest.raises(IndexError):
        points.update_points(np.zeros(4), whole((4,)), [np.array([1, 1 << 40])], np.ones(2), np.add)
