"""Each algorithm for looking needles up in a table gives NumPy's answers, and the sizes choose among them."""

import numpy as np
import pytest

import sharded as sh
from sharded.kernels.ordering import lookups
from sharded.ops.ordering.tables import Search
from tests.harness import assert_same, counted, integers, normal, use

AWKWARD = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-30, -3e38, 3e38]


def values(dtype, count, seed, awkward=True):
    rng = np.random.default_rng(seed)
    if dtype[0] == "f":
        return rng.permutation(np.append(rng.normal(size=count).round(2), AWKWARD * awkward)).astype(dtype)
    limits = np.iinfo(dtype)
    ends = np.array([limits.min, limits.max, limits.max - 1] * awkward, dtype)
    return rng.permutation(np.append(rng.integers(-120, 120, count).astype(dtype), ends))


@pytest.mark.parametrize("compiled_from", [0, np.inf])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u8", "i1", "u2"])
def test_the_kernels_agree_with_numpy(dtype, compiled_from, monkeypatch):
    monkeypatch.setattr(lookups, "COMPILED_FROM", compiled_from)
    needles = values(dtype, 1100, 0)
    for length, awkward in [(1, False), (2, False), (0, True), (9, False), (40, True), (700, False), (3000, True)]:
        table = np.sort(values(dtype, length, length, awkward))
        for side in "left", "right":
            found = lookups.SearchSorted(side)(needles, table)
            np.testing.assert_array_equal(found, np.searchsorted(table, needles, side), strict=True)
        among = lookups.IsIn()(needles, *lookups.IsIn().condensed(table[::-1]))
        np.testing.assert_array_equal(among, (needles[:, None] == table).any(1), strict=True)
        if dtype == "f8":
            xp = table[~np.isnan(table)]
            fp = values(dtype, len(xp), 1)[: len(xp)]
            np.testing.assert_allclose(lookups.Interpolate()(needles, xp, fp), np.interp(needles, xp, fp), 1e-14)


@pytest.mark.parametrize("algorithm", range(4), ids=["table_to_blocks", "table_once", "needles_to_blocks", "sorting"])
def test_every_algorithm_agrees_with_numpy(algorithm, monkeypatch, stopped):
    every = Search.algorithms
    monkeypatch.setattr(Search, "algorithms", lambda *given: list(every(*given))[: algorithm + 1][-1:])
    use(3, block_bytes=512)
    needles, table = values("f8", 292, 0).reshape(-1, 3), np.sort(values("f8", 22, 1))
    for call in (
        lambda xp, x, t: (xp.searchsorted(t, x), xp.searchsorted(t, x, "right"), xp.isin(x, t[::-1])),
        lambda xp, x, t: xp.interp(x, t[2:-3], t[2:-3] ** 2, right=7),
        lambda xp, x, t: xp.isin((x[0] > 0) + xp.arange(40)[:, None], (t > 0) * 3),
    ):
        assert_same(call(sh, sh.asarray(needles), sh.asarray(table)), call(np, needles, table))


def test_a_table_of_many_blocks_is_prepared_once_on_each_device(monkeypatch):
    use(2, block_bytes=1 << 16)
    calls, finder = [], lookups.IsIn.finder
    monkeypatch.setattr(lookups.IsIn, "finder", lambda *given: calls.append(1) or finder(*given))
    needles, table = integers(100_000, high=300), integers(100_000, high=100) * 2
    x, known = sh.block_until_ready((sh.asarray(needles), sh.asarray(table)))
    found = sh.isin(x, known)
    assert counted(found.block_until_ready).bytes_moved < table.nbytes / 20
    assert len(calls) == 2
    assert_same(found, np.isin(needles, table))


def test_a_table_of_a_few_times_the_memory_takes_a_few_passes(stopped):
    use(2, memory_limit="1MiB")
    needles, table = normal(200_000).round(4), np.sort(normal(70_000).round(4))
    for call in (lambda xp, x, t: xp.searchsorted(t, x), lambda xp, x, t: xp.isin(x, t)):
        found = call(sh, sh.asarray(needles), sh.asarray(table))
        assert not any("sort" in stage.operations for stage in sh.explain(found).stages)
        assert_same(found, call(np, needles, table))
    assert sh.stats().peak_bytes_per_device <= 1 << 20


@pytest.mark.parametrize("length", [10**3, 10**6, 10**8, 10**11])
@pytest.mark.parametrize("count", [10**3, 10**6, 10**8, 10**11])
def test_blocks_grow_in_proportion_to_both_operands(length, count):
    use(2, memory_limit="1GiB", split_above=1 << 20)
    needles, table = sh.arange(count) * 1.5, sh.arange(length) * 2.5
    for result in sh.isin(needles, table), sh.searchsorted(table, needles), sh.interp(needles, table, table):
        assert max(stage.blocks_per_device for stage in sh.explain(result).stages) <= 8 + (length + count) / 50_000


@pytest.mark.parametrize("function", [sh.searchsorted, lambda table, x: sh.isin(x, table)])
def test_a_mapped_table_may_exceed_the_memory(function):
    use(2, memory_limit="64KiB")
    tables = np.sort(normal(2, 9000).round(3))
    needles = sh.asarray(normal(2, 50).round(3))
    expected = [np.asarray(function(table, x)) for table, x in zip(tables, needles)]
    assert_same(sh.vmap(function)(sh.asarray(tables), needles), np.array(expected))


@pytest.mark.parametrize(
    ("needles", "table"),
    [("M8[D]", "M8[s]"), ("M8[D]", "i8"), ("m8[s]", "i8"), ("U2", "U3"), ("U2", "i8"), ("c8", "f8"), ("?", "i1")],
)
def test_isin_of_other_kinds(put, needles, table):
    a, b = integers(9, high=6).astype(needles), np.array([0, 3, 4]).astype(table)
    assert_same(sh.isin(put(a), put(b)), np.isin(a, b))


@pytest.mark.parametrize(("count", "length", "sorts"), [(4, 50_000, False), (5000, 3, True)])
@pytest.mark.parametrize("axis", [0, None])
def test_mapped_tables_are_sorted_with_the_needles_only_if_they_are_short(count, length, sorts, axis):
    use(2)
    tables, needles = np.sort(normal(count, length)), normal(count, 2)[() if axis == 0 else 0]
    found = sh.vmap(sh.searchsorted, (0, axis))(sh.asarray(tables), sh.asarray(needles))
    assert any("sort" in stage.operations for stage in sh.explain(found).stages) == sorts
    assert_same(found, (tables[:, None] < needles[..., None]).sum(axis=-1))
