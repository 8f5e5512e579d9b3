import threading
import traceback

import numpy as np
import pytest
from scipy import ndimage

import sharded as sh
from tests.harness import SETTINGS, assert_same, integers, normal, use

M = normal(7, 4)


@pytest.fixture(params=["uneven", "empty_shards", "tiles_spilling"])
def anywhere(request):
    return SETTINGS[request.param].start()


def test_map_blocks_gives_matching_blocks_and_passes_the_rest(anywhere):
    def combine(a, factor, b, *, offset):
        assert type(a) is np.ndarray and a.shape == b.shape
        return a * factor > b + offset

    assert_same(sh.map_blocks(combine, anywhere(M), 2, M[0], offset=0.5), M[0] + 0.5 < M * 2)


def test_map_blocks_with_whole_dropped_and_new_axes(anywhere):
    x = anywhere(M)
    assert_same(sh.map_blocks(np.cumsum, x, whole_axes=0, axis=0), M.cumsum(0))
    assert_same(sh.map_blocks(np.sum, x, drop_axis=0, axis=0), M.sum(0))
    assert_same(sh.map_blocks(np.sum, x[:0], drop_axis=0, axis=0), np.zeros(4))
    assert_same(sh.map_blocks(lambda a: np.stack([a, -a]), x, new_axis=0, chunks=(2, 7, 4)), np.stack([M, -M]))


@pytest.mark.parametrize(
    ("boundary", "mode"),
    [("reflect", "reflect"), ("mirror", "mirror"), ("periodic", "wrap"), ("nearest", "nearest"), (1.5, "constant")],
)
def test_map_overlap_boundaries_deeper_than_a_shard(anywhere, boundary, mode):
    result = sh.map_overlap(ndimage.uniform_filter, anywhere(M), depth=(4, 1), boundary=boundary, size=(9, 3))
    assert_same(result, ndimage.uniform_filter(M, (9, 3), mode=mode, cval=1.5))


def test_without_a_boundary_the_function_sees_the_true_edges(anywhere):
    x = anywhere(M)
    assert_same(sh.map_overlap(np.gradient, x, depth={0: 1}, axis=0), np.gradient(M, axis=0))
    mixed = sh.map_overlap(ndimage.uniform_filter, x, depth=2, boundary={1: "wrap"}, size=5, mode="nearest")
    assert_same(mixed, ndimage.uniform_filter(M, 5, mode=["nearest", "wrap"]))


def test_map_overlap_on_one_side_and_trimmed_by_the_function(anywhere):
    x = anywhere(M)
    result = sh.map_overlap(lambda a, b: a[1:] - b[:-1], x, 2 * x, depth={0: (1, 0)}, boundary=0, trim=False)
    assert_same(result, M - 2 * np.pad(M, ((1, 0), (0, 0)))[:-1])


def test_gufunc_broadcasts_loops_and_moves_cores(anywhere):
    stack, x = normal(5, 3, 3), anywhere(M)
    assert_same(sh.apply_gufunc(np.linalg.inv, "(n,n)->(n,n)", anywhere(stack)), np.linalg.inv(stack))
    assert_same(sh.apply_gufunc(np.vecdot, "(i),(i)->()", x[:, None], x), M @ M.T)
    assert_same(sh.apply_gufunc(np.ptp, "(i)->()", x, axis=0, keepdims=True, vectorize=True), np.ptp(M, 0)[None])
    assert_same(sh.apply_gufunc(np.diff, "(i)->(j)", x, axes=[0, 0]), np.diff(M, axis=0))


def test_several_outputs_come_from_one_call(anywhere):
    def noisy(a):
        noise = np.random.default_rng().random(a.shape)
        return noise, noise.argmax(-1)

    noise, largest = sh.apply_gufunc(noisy, "(i)->(i),()", anywhere(M), output_dtypes=(float, int))
    assert_same(largest, np.asarray(noise).argmax(-1))


@pytest.mark.parametrize("function", [np.ptp, np.sort, lambda fiber: np.outer(fiber[:2], fiber[:3]) > 0])
def test_apply_along_axis(anywhere, function):
    assert_same(sh.apply_along_axis(function, 0, anywhere(M)), np.apply_along_axis(function, 0, M))


def test_vectorize(anywhere):
    def pick(a, table, b):
        return table[a % 2] + b, a > b

    x = integers(7, 4)
    results = [
        xp.vectorize(pick, excluded=[1])(put(x), [0.5, 2], b=x[0]) for xp, put in ((sh, anywhere), (np, np.array))
    ]
    assert_same(*results)
    assert_same(sh.vectorize(otypes="f")(abs)(anywhere(M)), abs(M).astype("f"))
    assert_same(sh.vectorize(np.dot, signature="(i),(i)->()")(anywhere(M), M[0]), M @ M[0])


def test_strings_are_never_cut_short(put):
    x = put([1, 22, 333])
    with pytest.raises(ValueError, match="dtype"):
        np.asarray(sh.vectorize(str)(x))
    assert_same(sh.vectorize(str, otypes=["U3"])(x), np.array(["1", "22", "333"]))


def test_a_function_keeps_the_variables_of_its_call(put):
    scale = [2]
    result = sh.map_blocks(lambda a: a * scale[0], put(M))
    scale[0] = 3
    assert_same(result, M * 2)


def test_an_error_keeps_its_type_and_names_the_line(put):
    def fail(block):
        raise KeyError("no such station")

    result, line = sh.map_blocks(fail, put(M), dtype=float), traceback.extract_stack()[-1].lineno
    with pytest.raises(KeyError, match="no such station") as caught:
        np.asarray(result)
    assert f"test_mapping.py:{line}" in "".join(traceback.format_exception_only(caught.value))
    assert_same(put(M) + 1, M + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sh.map_blocks(lambda a: a[99], x), ValueError, "could not infer.*IndexError.*dtype="),
        (lambda x: sh.map_blocks(np.ravel, x), ValueError, "ravel returned a block of shape"),
        (lambda x: sh.map_blocks(x, np.abs), TypeError, "expected a function"),
        (lambda x: sh.map_blocks(np.clip, x, a_min=x), TypeError, "every device"),
        (lambda x: sh.map_blocks(np.add, x, threading.Lock()), TypeError, "cannot be sent"),
        (lambda x: sh.map_overlap(np.abs, x, depth=-1), ValueError, "negative"),
        (lambda x: sh.map_overlap(np.abs, x, depth=(1,)), ValueError, "each of the 2 axes"),
        (lambda x: sh.map_overlap(np.diff, x, depth=1), ValueError, "trim=False"),
        (lambda x: sh.apply_gufunc(np.abs, "i->i", x), ValueError, "not a valid"),
        (lambda x: sh.apply_gufunc(np.add, "(i),(i)->(i)", x, x.T), ValueError, "lengths 4 and 7"),
        (lambda x: sh.apply_gufunc(np.abs, "()->(),()", x), ValueError, "do not fit"),
    ],
)
def test_misuse_is_explained(call, error, message):
    use(2)
    with pytest.raises(error, match=message):
        np.asarray(call(sh.asarray(M)))


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("rows", [2, 7])
def test_one_result_may_be_a_sequence_under_vmap(kind, rows):
    def ends(row):
        options = {"output_dtypes": float, "output_sizes": {"k": 2}}
        return sh.apply_gufunc(lambda block: kind([block.min(), block.max()]), "(n)->(k)", row, **options)

    use(1)
    assert_same(sh.vmap(ends)(sh.asarray(M[:rows])), np.sort(M[:rows])[:, [0, -1]])
