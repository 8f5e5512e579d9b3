"""Slices and updates at computed starts."""

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.graph.direct import flatten
from tests.harness import SETTINGS, assert_same, counted, integers, normal, use

A, PIECE = normal(9, 6), normal(3, 2)


def box(starts, sizes, shape=A.shape):
    firsts = [max(0, min(start + n * (start < 0), n - size)) for start, size, n in zip(starts, sizes, shape)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def updated(a, piece, starts):
    a = a.copy()
    a[box(starts, piece.shape, a.shape)] = piece
    return a


@pytest.mark.parametrize("setting", SETTINGS)
def test_starts_wrap_and_are_clamped(setting):
    put = SETTINGS[setting].start()
    a, piece = put(A), put(PIECE)
    for starts in [(4, 3), (8, 9), (-99, -5)]:
        lazy = put(starts) + 0
        for given in starts, lazy, (starts[0], lazy[1]):
            assert_same(sh.dynamic_slice(a * 2, given, (3, 2)), 2 * A[box(starts, (3, 2))])
            assert_same(sh.dynamic_update_slice(a, piece + 1, given), updated(A, PIECE + 1, starts))
        assert_same(sh.dynamic_slice(a, lazy, (1, 1)).reshape(()) + lazy[0], A[box(starts, (1, 1))][0, 0] + starts[0])


def test_whole_arrays_give_the_same(put):
    a, piece, starts = put(A), put(PIECE), put([-1, 2])
    results = sh.dynamic_slice(a, starts, (3, 2)), sh.dynamic_update_slice(a, piece, starts)
    function, _ = flatten(list(map(node_of, (a, piece, starts))), list(map(node_of, results)), None)
    assert_same(results, function(A, PIECE, np.array([-1, 2])))


def test_the_forms_for_one_axis(put):
    a, i = put(A), put(-2)
    assert_same(sh.dynamic_slice_in_dim(a, i, 3, axis=-1), A[:, 3:])
    assert_same(sh.dynamic_slice_in_dim(a, i, 3, allow_negative_indices=False), A[:3])
    assert_same(sh.dynamic_slice_in_dim(a, i, 0), A[:0])
    assert_same(sh.dynamic_index_in_dim(a, i), A[7:8])
    assert_same(sh.dynamic_index_in_dim(a, i, 1, keepdims=False), A[:, 4])
    assert_same(sh.dynamic_update_slice_in_dim(a, PIECE, i, 1), updated(A, PIECE, (0, 4)))
    assert_same(sh.dynamic_update_index_in_dim(a, A[0], i, 0), updated(A, A[:1], (7, 0)))


@pytest.mark.parametrize(
    ("starts", "sizes", "error", "words"),
    [
        ((0, 0), (10, 1), TypeError, "does not fit"),
        ((0, 0), (1,), TypeError, "does not fit"),
        ((0,), (1, 1), ValueError, "needs 2 of start_indices"),
        (0, (1, 1), ValueError, "a sequence or a 1-d array"),
        ((0.5, 0), (1, 1), TypeError, "must be one integer"),
    ],
)
def test_bad_arguments_are_named(put, starts, sizes, error, words):
    with pytest.raises(error, match=words):
        sh.dynamic_slice(put(A), starts, sizes)


def test_derivatives(put):
    a, piece, starts, weights = put(A), put(PIECE), put([7, 1]), normal(9, 6, seed=1)
    assert_same(
        sh.grad(lambda a: (sh.dynamic_slice(a, starts, (3, 2)) * PIECE).sum())(a), updated(0 * A, PIECE, (7, 1))
    )
    gradients = sh.grad(lambda a, p: (sh.dynamic_update_slice(a, p, starts) * weights).sum(), (0, 1))(a, piece)
    assert_same(gradients, (updated(weights, 0 * PIECE, (7, 1)), weights[6:, 1:3]))


def test_vmap_over_arrays_and_over_starts(put):
    stack, pieces, starts = normal(4, 9, 6), normal(4, 3, 2), integers(4, 2) - 8
    for mapped in (0, 0, None), (0, None, 0), (None, 0, 0), (None, None, 0), (None, 0, None):
        given = [put(x if axis == 0 else x[0]) for x, axis in zip((stack, pieces, starts), mapped)]
        rows = [[x[i if axis == 0 else 0] for x, axis in zip((stack, pieces, starts), mapped)] for i in range(4)]
        both = sh.vmap(lambda a, p, s: (sh.dynamic_slice(a, s, (3, 1)), sh.dynamic_update_slice(a, p, s)), mapped)
        assert_same(
            both(*given), (np.stack([a[box(s, (3, 1))] for a, _, s in rows]), np.stack([updated(*row) for row in rows]))
        )


def test_traced_integers_index_as_others_do(put):
    def changed(a, i):
        a = a.copy()
        a[i, 1:4] += a[2, i]
        a[..., i] = a[None, ::-1, i - 1]
        return a

    indices = np.array([0, -1, 5])
    assert_same(sh.vmap(changed, (None, 0))(put(A), put(indices)), np.stack([changed(A, i) for i in indices]))
    with pytest.raises(IndexError, match="index 6 is out of bounds for axis 1"):
        sh.vmap(changed, (None, 0))(put(A), put(indices + 1)).block_until_ready()


def test_only_the_touched_blocks_are_read_and_written(stopped, tmp_path):
    use(2, block_bytes=8 * 64 * 16)
    value = normal(1024, 64)
    sh.save(tmp_path / "x.zarr", value, chunks=(16, -1))
    x, start = sh.compute(sh.asarray(value), sh.arange(600).max())
    from_file = sh.dynamic_slice_in_dim(sh.load(tmp_path / "x.zarr"), start, 4)
    assert counted(from_file.block_until_ready).bytes_read <= 2 * value[:16].nbytes
    changed = sh.dynamic_update_slice_in_dim(x, -sh.dynamic_slice_in_dim(x, start, 4), start, 0)
    assert sh.explain(changed).bytes_moved <= 2 * value[:4].nbytes
    counts = counted(changed.block_until_ready)
    assert counts.bytes_held <= value[:16].nbytes and not counts.bytes_moved
    assert_same((from_file, changed), (value[599:603], updated(value, -value[599:603], (599, 0))))
