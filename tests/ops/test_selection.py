"""Ranks that are found without a full sort: slices of sorts, and quantiles of one long fiber."""

import time

import numpy as np
import pytest

import sharded as sh
from sharded.kernels.ordering import sieve
from sharded.runtime.device.context import Execution
from tests.harness import assert_same, counted, integers, normal, tune, use

LENGTH = 6000
KEYS = {
    "random": normal(LENGTH),
    "ascending": np.arange(LENGTH),
    "ties": integers(LENGTH, high=3).astype("u1"),
    "gaps": np.array([np.nan, -0.0, 0.0, np.inf, -1, np.nan])[integers(LENGTH, high=6)],
    "all_nan": np.full(LENGTH, np.nan, "f4"),
    "durations": np.where(integers(LENGTH) < 2, np.iinfo("i8").min, integers(LENGTH, high=999)).astype("m8[s]"),
}
PARTS = [np.s_[-20:], np.s_[3:900:7], np.s_[LENGTH // 2], np.s_[:-5:-1]]


def operations(x):
    return {name for stage in sh.explain(x).stages for name in stage.operations}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("deviations", [5, 0], ids=["sound", "misleading"])
@pytest.mark.parametrize("name", KEYS)
def test_any_sample_gives_the_right_ranks(name, deviations, monkeypatch):
    monkeypatch.setattr(sieve, "DEVIATIONS", deviations)
    use(3, block_bytes=4096)
    keys = KEYS[name]
    x = sh.asarray(keys).block_until_ready()
    for function in "sort", "argsort":
        for part in PARTS:
            found, expected = getattr(sh, function)(x)[part], getattr(np, function)(keys, stable=True)[part]
            assert "ranked" in operations(found)
            assert np.asarray(found).tobytes() == expected.tobytes()
    for call in (lambda xp, a: xp.median(a), lambda xp, a: xp.nanquantile(a.reshape(60, 100), [0, 0.3, 0.31])):
        assert "ranked" in operations(call(sh, x))
        is_typed = name != "all_nan"  # for which the dtype depends on NumPy's version
        np.testing.assert_array_equal(np.asarray(call(sh, x)), call(np, keys), strict=is_typed)


@pytest.mark.parametrize("shape", [(LENGTH,), (4, 300), (300, 4)])
def test_a_slice_goes_through_what_follows_the_sort(shape):
    use(2, block_bytes=4096)
    a, axis = integers(*shape, high=200), int(np.argmax(shape))
    x = sh.asarray(a)
    for found, expected in [
        (sh.argsort(x, axis, descending=True), np.argsort(-a, axis, stable=True)),
        (sh.sqrt(sh.partition(x, 5, axis)) * 2, np.sqrt(np.sort(a, axis)) * 2),
        (sh.lexsort([-x, x // 9], axis), np.lexsort([-a, a // 9], axis)),
    ]:
        assert_same(sh.moveaxis(found, axis, 0)[2:5], np.moveaxis(expected, axis, 0)[2:5])


def test_a_sort_that_is_sliced_again_is_made_once_and_kept():
    use(2)
    order = sh.argsort(sh.asarray(KEYS["random"]))
    for start, algorithm in enumerate([{"ranked"}, {"sort"}, set()]):
        assert operations(order[start : start + 9]) & {"ranked", "sort"} == algorithm
        assert_same(order[start : start + 9], np.argsort(KEYS["random"])[start : start + 9])


def test_a_selection_from_more_than_the_memory_spills_nothing(stopped):
    use(2, memory_limit="3MiB")
    x = sh.arange(1_000_000) * 7919 % 1_000_000
    for result, expected in (sh.median(x), 499_999.5), (sh.partition(x, -2)[-2:], [999_998, 999_999]):
        growth = counted(result.block_until_ready)
        assert growth.bytes_spilled == 0 and growth.bytes_moved < x.nbytes / 100
        assert_same(result, expected)


def test_the_samples_wait_for_a_slow_device_with_an_empty_shard(stopped, monkeypatch):
    def late(execution, *args):
        time.sleep(0.05 * (execution.device not in busy))
        return notes(execution, *args)

    notes = Execution.notes
    monkeypatch.setattr(Execution, "notes", late)
    tune(monkeypatch, selecting_halvings=0)
    use(8)
    keys = normal(5)
    x = sh.device_put(keys, sh.NamedSharding(sh.make_mesh((8,), ("a",)), sh.P("a")))
    least, busy = sh.sort(x)[0], {shard.device.id for shard in x.addressable_shards if shard.data.size}
    assert "ranked" in operations(least)
    assert_same(least, keys.min())
