import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, integers, normal

TABLE, POINTS = normal(4, 5, 3), integers(4, 6, high=5)


def written(xp, x, points):
    x = xp.array(x)
    x[points] = x[0] * xp.arange(6)[:, None]
    x[1:4:2, ::-1] += 1
    return x


FUNCTIONS = {
    "elementwise": lambda xp, x, points: xp.sin(x[:, 0]) * points[:, None],
    "reductions": lambda xp, x, points: x.var(0) + x.argmax() + points.max(),
    "views": lambda xp, x, points: x.T[::-1, 1:].reshape(2, 6) + points,
    "joins": lambda xp, x, points: xp.concatenate([x.ravel(), points]),
    "scan_and_sort": lambda xp, x, points: xp.sort(x.cumsum(0), axis=0).sum() + xp.argsort(points, kind="stable"),
    "products": lambda xp, x, points: (x @ x.T).ravel()[:6] @ points,
    "gather": lambda xp, x, points: x.T[:, points],
    "scatter": written,
    "mask": lambda xp, x, points: x[np.arange(5) % 2 == 0] + points[0],
    "empty": lambda xp, x, points: x[:0].sum(0) + points[:0].sum(),
}


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_is_a_loop(put, name, in_axes):
    args = [x[0] if axis is None else x for x, axis in zip((TABLE, POINTS), in_axes)]
    examples = [[x if axis is None else x[i] for x, axis in zip(args, in_axes)] for i in range(4)]
    mapped = sh.vmap(lambda *xs: FUNCTIONS[name](sh, *xs), in_axes)(*map(put, args))
    assert_same(mapped, np.stack([FUNCTIONS[name](np, *each) for each in examples]))


def test_a_users_kernel_sees_one_example_at_a_time(put):
    mapped = sh.vmap(lambda x: sh.map_blocks(lambda block: block * block.ndim, x))
    assert_same(mapped(put(TABLE)), TABLE * 2)


def test_axes_trees_keywords_and_nesting(put):
    def scaled(pair, *, by):
        return {"sum": (pair["a"] + pair["b"]) * by, "shared": pair["b"]}

    a, b, by = normal(3, 4), normal(3), normal(4)
    result = sh.vmap(scaled, ({"a": -1, "b": None},), {"sum": 1, "shared": None})({"a": put(a), "b": put(b)}, by=by)
    assert_same([result["sum"], result["shared"]], [(a + b[:, None]) * by, b])
    assert_same(sh.vmap(lambda x: sh.vmap(lambda y: x * y)(by))(b), np.outer(b, by))
    assert_same(sh.vmap(lambda: sh.ones(2), axis_size=3)(), np.ones((3, 2)))
    assert_same(sh.vmap(sh.sum)(np.ones((0, 2))), np.zeros(0))


def test_gradients_for_each_example_stay_on_its_device(mesh):
    x, y, w = normal(16, 5), normal(16), normal(5)
    each = sh.vmap(sh.grad(lambda w, x, y: ((x * w).sum() - y) ** 2), in_axes=(None, 0, 0))
    gradients = each(sh.device_put(w, sh.P()), *sh.device_put((x, y), sh.P(("i", "j"))))
    assert gradients.sharding.spec == sh.P(("i", "j"))
    assert sh.explain(gradients).bytes_moved == 0
    assert_same(gradients, 2 * (x @ w - y)[:, None] * x)


def test_a_long_mapped_loop_is_not_run_early(put):
    def count(x):
        for _ in range(1200):
            x = x + 1
        return x

    assert_same(sh.vmap(count)(put(np.arange(3))), np.arange(3) + 1200)


def test_writes_do_not_reach_the_caller(put):
    def overwrite(x, shared):
        x[0] = shared[0] = 9
        return x

    x, shared = put(np.zeros((3, 2))), put(np.zeros(2))
    sh.vmap(overwrite, (0, None))(x, shared)
    assert not x.any() and not shared.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sh.vmap(sh.add)(np.ones(2), np.ones(3)), ValueError, r"lengths \[2, 3\]"),
        (lambda: sh.vmap(sh.sin)(1.0), ValueError, "axis 0 of an array with 0 dimensions"),
        (lambda: sh.vmap(sh.sin, None)(np.ones(2)), ValueError, "axis_size"),
        (lambda: sh.vmap(sh.sin, (0, 0))(np.ones(2)), ValueError, "2 entries"),
        (lambda: sh.vmap(sh.sin, 0, None)(np.ones(2)), ValueError, "differs between examples"),
        (lambda: sh.vmap(lambda x: x[x > 0])(np.ones((2, 2))), TypeError, "sh.where"),
        (lambda: sh.vmap(np.ones(2)), TypeError, "transforms a function"),
    ],
)
def test_bad_maps_are_explained(put, call, error, message):
    with pytest.raises(error, match=message):
        call()
