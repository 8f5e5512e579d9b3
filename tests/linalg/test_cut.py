"""Matrices and fibers are cut up when they must be or when that costs less, and the results stay NumPy's."""

import numpy as np
import pytest

import sharded as sh
from tests.harness import SETTINGS, all_cases, assert_same, check_case, normal, use

CASES = {name: row for name, row in all_cases().items() if name.startswith(("linalg.", "fft.long", "fft.prime"))}


@pytest.mark.parametrize("name", CASES)
def test_cases_that_are_cut_up(name, cut_up):
    check_case(CASES[name], SETTINGS["uneven"], shards=True)


@pytest.mark.parametrize("name", ["linalg.solve", "linalg.cholesky", "linalg.qr_square", "fft.long_real"])
def test_cutting_up_on_a_mesh_of_two_axes(name, cut_up):
    check_case(CASES[name], SETTINGS["tiles_spilling"])


@pytest.mark.parametrize("length", [36, 45, 2 * 37, 3 * 13, 42, 37])
def test_real_fibers_of_any_length_are_cut(length, cut_up):
    use(2)
    x, z = normal(2, length, 2), normal(2, length // 2 + 1, 2, dtype="c16")
    assert_same(sh.fft.rfft(sh.asarray(x), axis=1), np.fft.rfft(x, axis=1))
    assert_same(sh.fft.irfft(sh.asarray(z), length, 1, "ortho"), np.fft.irfft(z, length, 1, "ortho"))


def calls(name, function, shape, cluster):
    with sh.dry_run():
        stages = sh.explain(function(sh.ones(shape)), cluster=cluster).stages
    return sum(name in stage.operations for stage in stages)


@pytest.mark.parametrize(
    ("hosts", "side", "is_whole"), [(1, 500, True), (1, 8000, True), (4, 500, True), (4, 8000, False)]
)
def test_a_matrix_is_halved_only_for_the_cores_of_other_hosts(hosts, side, is_whole):
    use(4)
    cluster = sh.ClusterModel(hosts, 4 // hosts, memory_limit="16GiB")
    assert (calls("cholesky", sh.linalg.cholesky, (side, side), cluster) == 1) == is_whole


@pytest.mark.parametrize(("length", "count"), [(1 << 17, 1), (1 << 24, 2), (300_007, 1)])
def test_a_fiber_is_cut_once_that_gains_more_than_its_exchanges_cost(length, count):
    use(2)
    assert calls("fourier", sh.fft.rfft, length, sh.ClusterModel(1, 2, memory_limit="16GiB")) == count


@pytest.mark.parametrize(("columns", "factorises_first"), [(1, False), (20_000, True)])
def test_many_right_hand_sides_share_one_factorisation(columns, factorises_first):
    use(2)
    cluster = sh.ClusterModel(1, 2, memory_limit="16GiB")
    assert calls("lu", lambda b: sh.linalg.solve(sh.eye(2000), b), (2000, columns), cluster) == factorises_first


def test_a_shared_factorisation_solves_stacks():
    use(3, block_bytes=2048)
    a, b = normal(2, 200, 200), normal(2, 200, 40)
    with sh.dry_run():
        assert any("lu_solve" in stage.operations for stage in sh.explain(sh.linalg.solve(a, sh.asarray(b))).stages)
    assert_same(sh.linalg.solve(a, sh.asarray(b)), np.linalg.solve(a, b))
