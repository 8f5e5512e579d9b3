"""A device that factorises or transforms alone has the cores of those that wait for it."""

import numpy as np
import pytest
import scipy.linalg
from threadpoolctl import threadpool_info

import sharded as sh
from sharded.kernels.libraries import lapack, resources
from sharded.linalg.local import per_matrix
from sharded.machine import usable_cores
from sharded.runtime import session
from tests.harness import assert_same, normal, use


@pytest.fixture
def undisturbed():
    """Two devices that free nothing in the background, since BLAS has their setting during any call to them."""
    use(2)
    with session.current().dispatcher.lock:
        yield


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def threads_seen(a):
    return np.full(a.shape[:-2], max(blas_threads(), default=resources.cores()), float)


def test_only_a_device_that_others_wait_for_gets_their_cores(undisturbed):
    sh.ones(2).block_until_ready()
    before, share = blas_threads(), max(1, usable_cores() // 2)
    alone, stack = sh.asarray(normal(4, 4)), sh.asarray(normal(2, 4, 4))
    placed = sh.device_put(normal(4, 4), sh.devices()[0])
    seen = [per_matrix(threads_seen, a, [()])[0] for a in (alone, stack, placed)]
    sh.compute(*seen)
    assert [x.tolist() for x in seen] == [min(2 * share, usable_cores()), [share] * 2, share]
    assert blas_threads() == before


def test_the_users_own_blas_gets_its_cores_back(undisturbed):
    before = resources.set_blas_threads(2)
    try:
        sh.ones(4).block_until_ready()
        assert blas_threads() <= {2}
    finally:
        resources.restore_blas_threads(before)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("batch", [(), (2,), (30,)])
def test_kernels_that_work_in_place_are_numpys(batch, dtype, monkeypatch):
    monkeypatch.setattr(lapack, "_WORTH_A_CALL", 1)
    a, b = normal(*batch, 3, 3, dtype=dtype) + 9 * np.eye(3), normal(*batch, 3, 2, dtype=dtype)
    for x in a, a.mT.copy().mT:
        np.testing.assert_allclose(lapack.cholesky(x), np.linalg.cholesky(x), atol=1e-13)
        np.testing.assert_allclose(lapack.inv(x), np.linalg.inv(x), atol=1e-13)
        np.testing.assert_allclose(np.tril(x) @ lapack.solve_triangular(x, b, True, False), b, atol=1e-13)
        np.testing.assert_allclose(np.triu(x) @ lapack.solve_triangular(x, b, False, False), b, atol=1e-13)
        mixed, order, _ = lapack.lu(x[..., ::-1, :])
        np.testing.assert_allclose(x[..., ::-1, :] @ lapack.lu_solve(mixed, order[..., None], b), b, atol=1e-13)
    for kernel in lapack.cholesky, lapack.inv, lambda x: lapack.solve_triangular(x, b, True, False):
        with pytest.raises(np.linalg.LinAlgError):
            kernel(a * [1, 0, 1])


def test_large_matrices_take_them():
    use(2)
    a = normal(130, 130) + 200 * np.eye(130)
    assert_same(sh.linalg.cholesky(sh.asarray(a), upper=True), scipy.linalg.cholesky(a))
    assert_same(sh.linalg.inv(sh.asarray(a).T), np.linalg.inv(a.T))
