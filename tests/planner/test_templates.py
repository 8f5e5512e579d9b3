"""Loops whose starts, lengths and scalars change: they give NumPy's values, and plan a few times."""

from dataclasses import replace

import numpy as np
import pytest

import sharded as sh
from sharded.runtime import session
from tests.harness import SETTINGS, assert_same, counted, integers, normal, use

N = 40
A, V, ROWS = normal(N, N) + N * np.eye(N), normal(N), integers(N, high=N)


def written(a, key, value):
    a = a.copy()
    a[key] = value
    return a


def eliminated(xp, a, k):
    a = a.copy()
    a[k + 1 :, k] /= a[k, k]
    a[k + 1 :, k + 1 :] -= xp.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


STEPS = {
    "row and column": lambda xp, a, v, i, k: xp.minimum(a, a[:, k, None] + a[k]),
    "minibatch": lambda xp, a, v, i, k: a[k : k + 5].T @ (a[k : k + 5] @ v - 1),
    "strides and flips": lambda xp, a, v, i, k: a[k + 8 : k : -2, k : k + 9 : 3] * k,
    "strided write": lambda xp, a, v, i, k: written(a, np.s_[k + 6 : k : -2, 1:4], a[:3, k : k + 3]),
    "element": lambda xp, a, v, i, k: written(v, k, a[k, N - k] + v[k - 1]),
    "sorted window": lambda xp, a, v, i, k: xp.sort(a[k : k + 4].ravel())[::3],
    "gather from a window": lambda xp, a, v, i, k: (a * 2)[k : k + 3][i % 3, i],
    "elimination": lambda xp, a, v, i, k: eliminated(xp, a, k),
    "trailing products": lambda xp, a, v, i, k: a[:, k] @ a[:, k:],
    "leading products": lambda xp, a, v, i, k: a[:k, : k + 2].T @ v[:k],
    "reductions": lambda xp, a, v, i, k: (a[k:].var(0), a[:k].argmax(), a[k:, :k].mean(1)),
    "scans": lambda xp, a, v, i, k: (xp.cumsum(v[:k]), xp.cumsum(i[k:]), xp.cumsum(a[:k], 1)),
    "sorted": lambda xp, a, v, i, k: (xp.sort(v[k:]), a[:k].ravel()),
    "shifted": lambda xp, a, v, i, k: (a[k:] * 2)[1:][::-1] - a[k:-1],
    "joined": lambda xp, a, v, i, k: xp.concatenate([a[:k], a[-2:], -a[k:]]),
    "joined across": lambda xp, a, v, i, k: xp.stack([v[:k], v[-k:]], 1),
    "regrouped": lambda xp, a, v, i, k: a[:k].reshape(k, 5, 8).sum(1),
    "mask": lambda xp, a, v, i, k: (a[i < k] + 1, v[i < k].sum()),
    "indices": lambda xp, a, v, i, k: (a[i[:k]], written(v, i[:k], 7.0)),
}
REPLANNED = {"scans", "sorted"}
"""Their lengths are part of their plans."""


@pytest.mark.parametrize(("number", "name"), list(enumerate(STEPS)), ids=list(STEPS))
def test_steps_have_numpys_values(number, name, plans):
    setting = list(SETTINGS.values())[number % len(SETTINGS)]
    put = replace(setting, options=setting.options | {"block_bytes": 2048, "memory_limit": 1 << 20}).start()
    arrays = put(A), put(V), put(ROWS)
    for turn, k in enumerate([28, 12, 25, 19, 30, 14, 21, 27, 13, 2, 1]):
        before = len(plans)
        result = STEPS[name](sh, *arrays, k)
        assert_same(sh.block_until_ready(result), STEPS[name](np, A, V, ROWS, k), shards=False)
        assert len(plans) == before or turn not in (6, 7, 8) or name in REPLANNED


@pytest.mark.parametrize("every", [1, 7, 1000])
def test_a_factorisation_plans_a_few_times_however_it_is_cut(stopped, plans, every):
    use(2)
    value = normal(120, 120) + 120 * np.eye(120)
    a = sh.asarray(value)
    for k in range(80):
        a, value = eliminated(sh, a, k), eliminated(np, value, k)
        if k % every == every - 1:
            a.block_until_ready()
    assert_same(a, value)
    assert len(plans) <= 9


def test_results_of_any_length_have_the_right_shards(put):
    a = put(A)
    for k in 30, 20, 25, 11:
        result = (a[:k] + 1).block_until_ready()
    assert_same(result, A[:11] + 1, shards=True)


def test_minibatches_of_a_file_read_only_their_chunks(stopped, plans, tmp_path):
    use(2)
    value = normal(640, 8)
    sh.save(tmp_path / "x.zarr", value, chunks=(16, -1))
    x, before = sh.load(tmp_path / "x.zarr"), len(plans)
    for start in range(0, 640, 32):
        total = x[start : start + 32].sum(0)
        assert counted(total.block_until_ready).bytes_read == value[:32].nbytes
        assert_same(total, value[start : start + 32].sum(0))
    assert len(plans) - before <= 4


def test_a_batch_and_its_transpose_are_fetched_once(stopped):
    use(2)
    value = normal(1024, 8)
    x = sh.asarray(value).block_until_ready()
    for start in range(0, 50, 10):
        batch = x[start : start + 400]
        gradient = batch.T @ (batch * 2).sum(1)
        moved = counted(gradient.block_until_ready).bytes_moved
    assert value[:200].nbytes <= moved < value[:250].nbytes
    assert_same(gradient, value[40:440].T @ (2 * value[40:440]).sum(1))


def test_scalars_that_are_equal_by_chance_need_few_plans(put, plans):
    a = put(V)
    for terms in integers(60, 6, high=4):
        assert_same(sum(a * float(term) for term in terms), V * terms.sum())
    assert len(plans) <= 6


def test_scalars_that_become_equal_keep_the_plan(put, plans):
    a = put(V)
    assert_same((a * 2 + 3, a * 2 + 2), (V * 2 + 3, V * 2 + 2))
    assert len(plans) == 1


def test_moving_parts_of_costly_work_are_still_made_alone(stopped):
    use(2)
    value, sizes = normal(512, 256), []
    x = sh.asarray(value).block_until_ready()

    def doubled(block):
        sizes.append(block.size)
        return 2 * block

    for start in range(0, 60, 10):
        part = (sh.map_blocks(doubled, x, dtype=float) @ x[:256]).cumsum(1)[start : start + 2]
        assert_same(part, (2 * value[start : start + 2] @ value[:256]).cumsum(1))
    assert sum(sizes) < value.size


def test_what_was_explained_is_what_runs(put):
    a = put(A)
    for k in range(6):
        a[k : k + 9].sum(0).block_until_ready()
    total = a[11:20].sum(0)
    planned = sh.explain(total).bytes_moved
    assert counted(total.block_until_ready).bytes_moved == planned


def test_one_axis_that_grows_while_another_shrinks_leaves_blocks_large():
    use(2, block_bytes=1 << 15)
    workers = session.current().dispatcher.backend._workers
    for shape in (256, 256), (2048, 32), (8192, 8), (16384, 4), (32768, 2):
        x = sh.asarray(np.ones(shape))
        assert x.sum() == 1 << 16
        assert max(worker.blocks_done for worker in workers) <= 8 * 8  # an exact plan has 8
