import numpy as np
import pytest
import scipy.sparse

import sharded as sh
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, integers, normal, use

DENSE = normal(7, 5) * (integers(7, 5, high=2) * np.array([0, 1, 1, 0, 1, 1, 0])[:, None])


@pytest.mark.parametrize("format", ["csr", "coo"])
@pytest.mark.parametrize("x", [DENSE, (DENSE * 50).astype("i1"), DENSE > 0, DENSE * 0, DENSE[:0]], ids=range(5))
def test_acts_as_the_dense_matrix(put, format, x):
    s, right, left = sh.sparse.from_dense(put(x), format), normal(5, 2), normal(3, len(x))
    assert (s.format, s.T.format, s.shape, s.dtype, s.nnz) == (format, format, x.shape, x.dtype, np.count_nonzero(x))
    assert_same((s.todense(), s.T.todense(), s.sum(), s.sum(0), s.sum(-1)), (x, x.T, x.sum(), x.sum(0), x.sum(1)))
    assert_same(
        (s @ put(right), s @ right[:, 0], left @ s, put(left) @ s), (x @ right, x @ right[:, 0], *[left @ x] * 2)
    )
    assert (sh.sparse.issparse(s), sh.sparse.issparse(s.data)) == (True, False)


def test_parts_are_scipys(put):
    ours, theirs = sh.sparse.from_dense(put(DENSE)).T, scipy.sparse.csr_array(DENSE.T)
    parts = theirs.data, theirs.indices.astype(int), theirs.indptr.astype(int)
    assert_same((ours.data, ours.indices, ours.indptr), parts)
    assert_same(sh.sparse.from_parts(parts, theirs.shape).todense(), DENSE.T)


def test_results_stay_on_the_devices_of_the_parts(put):
    s = sh.sparse.from_dense(sh.device_put(DENSE, sh.devices()[1]))
    assert {each.device for each in (s.todense(), s.sum(0), s @ normal(5))} == {sh.devices()[1]}


def test_a_matrix_too_large_to_be_dense():
    use(3)
    n = 200_000
    s = sh.sparse.from_parts((sh.ones(n), sh.arange(n) // 2, sh.arange(n) // 2), (n, n), "coo")
    assert_same(s @ sh.arange(n), 2.0 * np.arange(n) * (np.arange(n) < n // 2))


def test_derivatives():
    use(1)

    def function(x, v):
        s = sh.sparse.from_dense(x * (DENSE != 0))
        return s @ v, s.T.sum(1), s.todense()

    check_derivatives(function, [normal(7, 5), normal(5)], order=2)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "format must be", lambda: sh.sparse.from_dense(DENSE, "csc")),
        (ValueError, "2 axes", lambda: sh.sparse.from_dense(DENSE[0])),
        (ValueError, "cannot multiply", lambda: sh.sparse.from_dense(DENSE) @ DENSE),
        (TypeError, "todense", lambda: sh.sin(sh.sparse.from_dense(DENSE))),
        (ValueError, "col must lie between 0 and 1", lambda: sh.sparse.from_parts(([1], [0], [2]), (2, 2), "coo")),
        (ValueError, "must ascend", lambda: sh.sparse.from_parts(([1], [0], [0, 1, 0]), (2, 2))),
        (TypeError, "integers", lambda: sh.sparse.from_parts(([1], [0.5], [0, 1, 1]), (2, 2))),
    ],
)
def test_bad_arguments(put, error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("format", ["csr", "coo"])
def test_compute_and_explain_reach_the_parts_of_a_matrix(format):
    matrix = sh.sparse.from_dense(sh.eye(5) * 2, format)
    assert sh.explain(matrix).stages
    assert sh.compute(matrix) == (matrix,) and not sh.explain(matrix.data, matrix.col).stages
    assert sh.device_get([matrix, sh.ones(())]) == [matrix, 1]
