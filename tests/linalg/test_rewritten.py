"""The plan, not the call, decides whether a matrix or a fiber is cut up."""

import numpy as np
import pytest
import scipy.linalg

import sharded as sh
from tests.harness import SETTINGS, assert_same, normal, use

FUNCTIONS = {
    "cholesky": lambda xp, a: xp.linalg.cholesky(a),
    "det": lambda xp, a: xp.linalg.det(a),
    "fourier": lambda xp, a: xp.fft.fft(a.reshape(*a.shape[:-2], -1)),
    "inv": lambda xp, a: xp.linalg.inv(a),
    "qr": lambda xp, a: xp.linalg.qr(a, "r"),
    "slogdet": lambda xp, a: xp.linalg.slogdet(a)[1],
    "solve": lambda xp, a: xp.linalg.solve(a, a.mT),
}


def positive(*shape):
    return normal(*shape) + 20 * np.eye(shape[-1])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_cluster_is_planned_by_its_own_limits(name):
    use(2, memory_limit="64KiB", split_above=1 << 20)
    with sh.dry_run():
        result = FUNCTIONS[name](sh, sh.asarray(positive(40, 40)))
        here, there = (sh.explain(result, cluster=cluster).stages for cluster in (None, sh.ClusterModel(1, 2)))
    assert len(there) <= 2 < len(here)
    assert name in there[0].operations


@pytest.mark.parametrize("setting", ["uneven", "empty_shards"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_maps_of_any_depth(name, setting, cut_up):
    put, stack = SETTINGS[setting].start(), positive(3, 2, 8, 8)
    assert_same(sh.vmap(sh.vmap(lambda a: FUNCTIONS[name](sh, a)))(put(stack)), FUNCTIONS[name](np, stack))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_device_of_a_shard_map_cuts_up_its_own_matrix(name, cut_up):
    use(2, block_bytes=24)
    mesh, stack = sh.make_mesh((2,), ("a",)), positive(2, 8, 8)
    mapped = sh.shard_map(lambda a: FUNCTIONS[name](sh, a[0])[None], mesh=mesh, in_specs=sh.P("a"), out_specs=sh.P("a"))
    assert_same(mapped(sh.asarray(stack)), FUNCTIONS[name](np, stack))


@pytest.mark.parametrize("name", ["inv", "eigvalsh", "svdvals", "qr"])
def test_vmap_gives_lapack_the_whole_stack(name):
    use(2)
    function, stack = getattr(sh.linalg, name), sh.asarray(positive(6, 3, 3))
    with sh.dry_run():
        mapped, direct = ([x] if isinstance(x, sh.Array) else x for x in (sh.vmap(function)(stack), function(stack)))
        assert sh.explain(*mapped).peak_bytes_per_device == sh.explain(*direct).peak_bytes_per_device


@pytest.mark.parametrize("setting", ["uneven", "empty_shards"])
@pytest.mark.parametrize("solve", [sh.linalg.solve, sh.linalg.solve_triangular])
def test_each_operand_of_a_solve_may_have_a_map_of_its_own(solve, setting, cut_up):
    put, a, b = SETTINGS[setting].start(), np.triu(positive(2, 8, 8)), normal(3, 8, 2)
    expected = np.linalg.solve(a[:, None], b)
    assert_same(sh.vmap(sh.vmap(solve, (None, 0)), (0, None))(put(a), put(b)), expected)
    assert_same(sh.vmap(sh.vmap(solve, (0, None)), (None, 0))(put(a), put(b)), expected.swapaxes(0, 1))


def test_a_run_for_the_pivots_keeps_the_factors(cut_up):
    use(2, block_bytes=64)
    order, lower, upper = sh.linalg.lu(sh.asarray(a := normal(12, 12)), p_indices=True)
    order.block_until_ready()
    assert not any("lu" in stage.operations for stage in sh.explain(lower, upper).stages)
    assert_same((lower, upper), scipy.linalg.lu(a)[1:])


def test_a_run_for_r_keeps_the_reflectors_and_makes_no_q():
    use(2, block_bytes=4096)
    q, r = sh.linalg.qr(sh.asarray(normal(900, 3)))
    r.block_until_ready()
    operations = {name for stage in sh.explain(q).stages for name in stage.operations}
    assert "reflect" in operations and operations.isdisjoint(["householder", "qr"])
