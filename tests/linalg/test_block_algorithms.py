"""Accuracy, memory and cost, at sizes where no matrix is left to LAPACK whole."""

import numpy as np
import pytest
import scipy.linalg

import sharded as sh
from tests.harness import assert_same, counted, normal, use

size = np.linalg.norm


def ill_conditioned(m, n, condition=1e12):
    u, v = np.linalg.qr(normal(m, n)).Q, np.linalg.qr(normal(n, n, seed=1)).Q
    return (u * np.geomspace(1, 1 / condition, n)) @ v.T


def qr_errors(linalg, a):
    q, r = sh.device_get(linalg.qr(a))
    return size(q @ r - np.asarray(a)), size(q.T @ q - np.eye(len(r)))


def svd_errors(linalg, a):
    u, s, vh = sh.device_get(linalg.svd(a, full_matrices=False))
    return size((u * s) @ vh - np.asarray(a)), size(u.T @ u - np.eye(len(s)))


def solution_error(solve, a):
    b = np.asarray(a) @ normal(a.shape[1], 8)
    x = np.asarray(solve(a, b))
    return size(np.asarray(a) @ x - b) / size(x)


def inverse_error(linalg, a):
    return size(np.asarray(a) @ np.asarray(linalg.inv(a)) - np.eye(len(a)))


def cholesky_error(linalg, a):
    lower = np.asarray(linalg.cholesky(a))
    return size(lower @ lower.T - np.asarray(a))


TALL, SQUARE, ROOT = ill_conditioned(1500, 6), ill_conditioned(40, 40), ill_conditioned(40, 40, 1e6)
RESIDUALS = {
    "qr_tall": (qr_errors, TALL),
    "qr_square": (qr_errors, SQUARE[:24, :24]),
    "qr_deficient": (qr_errors, np.repeat(TALL[:, :3], 2, axis=1)),
    "svd": (svd_errors, TALL),
    "lstsq": (lambda linalg, a: solution_error(lambda a, b: linalg.lstsq(a, b)[0], a), TALL),
    "solve": (lambda linalg, a: solution_error(linalg.solve, a), SQUARE),
    "inv": (inverse_error, SQUARE),
    "cholesky": (cholesky_error, ROOT @ ROOT.T),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_residuals_are_within_ten_times_lapacks(name):
    use(3, block_bytes=1024, memory_limit=8192 * 8 if name == "lstsq" else 8192 * 4)
    errors, a = RESIDUALS[name]
    assert np.all(np.array(errors(sh.linalg, sh.asarray(a))) <= 10 * np.array(errors(np.linalg, a)))


@pytest.mark.parametrize("n", range(20, 50, 4))
def test_a_square_of_any_size_has_a_qr_within_the_limit(n):
    use(2, memory_limit="64KiB")
    assert_same(sh.linalg.qr(sh.asarray(normal(n, n))), np.linalg.qr(normal(n, n)))


def test_lu_pivots_over_columns_too_long_for_a_device(cut_up, put):
    a = normal(2, 50, 2, dtype="c16")
    order, lower, upper = sh.device_get(sh.linalg.lu(put(a), p_indices=True))
    for at in range(2):
        for actual, expected in zip((order, lower, upper), scipy.linalg.lu(a[at], p_indices=True)):
            np.testing.assert_allclose(actual[at], expected, atol=1e-13)


def test_fit_and_pca_of_a_file_eight_times_the_memory(tmp_path, stopped):
    limit = 1 << 19
    table = normal(2 * 8 * limit // (8 * 16) + 5, 17) * np.arange(1, 18)
    np.save(tmp_path / "a.npy", table[:, :-1])
    np.save(tmp_path / "b.npy", table[:, -1])
    sh.init(2, backend="local", memory_limit=limit, split_above=limit // 8)
    a, b = sh.load(tmp_path / "a.npy"), sh.load(tmp_path / "b.npy")
    assert a.nbytes > 8 * 2 * limit
    assert_same(sh.linalg.lstsq(a, b), np.linalg.lstsq(table[:, :-1], table[:, -1]))
    assert sh.stats().bytes_read < 1.1 * table.nbytes
    assert sh.stats().bytes_moved < table.nbytes / 10
    u, s, vh = sh.linalg.svd(a - a.mean(axis=0), full_matrices=False)
    assert_same((u, s, vh), np.linalg.svd(table[:, :-1] - table[:, :-1].mean(axis=0), full_matrices=False))
    assert u.sharding == a.sharding
    assert sh.stats().peak_bytes_per_device <= limit


def test_one_device_streams_the_levels_of_the_tree(tmp_path, stopped):
    np.save(tmp_path / "a.npy", a := normal(100_000, 4))
    sh.init(1, backend="local", memory_limit="1MiB")
    assert_same(sh.linalg.qr(sh.load(tmp_path / "a.npy"), "r"), np.linalg.qr(a, "r"))
    assert sh.stats().bytes_spilled == 0


def test_driver_calls_do_not_follow_the_number_of_panels():
    use(2, block_bytes=4096)

    def calls(rows):
        a = sh.asarray(normal(rows, 2)).block_until_ready()
        return counted(lambda: sh.compute(*sh.linalg.qr(a))).driver_calls

    assert calls(16_001) == calls(1001)


def test_a_petabyte_is_recorded_at_once():
    use(2)
    a = sh.ones((1 << 42, 32))
    assert sh.linalg.svd(a, full_matrices=False).U.shape == a.shape
    assert len(sh.explain(sh.linalg.qr(a, "r")).stages) < 30


def test_randomized_svd_finds_the_largest_values():
    use(3)
    a = (np.linalg.qr(normal(90, 40)).Q * 0.5 ** np.arange(40)) @ np.linalg.qr(normal(40, 40)).Q
    u, s, vh = sh.device_get(sh.linalg.randomized_svd(sh.asarray(a), 3, iterations=1))
    np.testing.assert_allclose(s, [1, 0.5, 0.25], rtol=1e-8)
    assert size(a - (u * s) @ vh, 2) == pytest.approx(0.125)
