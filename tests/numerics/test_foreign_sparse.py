"""Products with SciPy's and pydata's sparse arrays are lazy, on either side."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import sharded as sh
from tests.harness import use

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(9, 9)) * (RNG.random((9, 9)) < 0.3)
X = RNG.normal(size=(9, 9)).astype("f4")


def pydata(value, **options):
    return pytest.importorskip("sparse").COO.from_numpy(value, **options)


KINDS = [scipy.sparse.csr_array, scipy.sparse.coo_array, scipy.sparse.csc_matrix, scipy.sparse.dia_array, pydata]
PRODUCTS = {
    "right": lambda x, m: x[:7] @ m,
    "left": lambda x, m: m @ x[:, :7],
    "vector_right": lambda x, m: x[0] @ m,
    "vector_left": lambda x, m: m @ x[0],
    "stack": lambda x, m: np.matmul(x.reshape(3, 3, 9), m),
    "complex": lambda x, m: np.dot(x * 1j, m),
    "tensordot": lambda x, m: np.tensordot(x, m, 2),
    "masked": lambda x, m: np.einsum("ij,ij->j", x, m),
    "three": lambda x, m: np.einsum("ti,ij,jk->kt", x, m, m),
    "trace": lambda x, m: np.einsum("ij,jj->i", x, m),
}


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.fixture(autouse=True)
def _devices():
    use(3, gather_limit=16)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_that_with_the_dense_matrix(name, kind):
    with sh.dry_run():
        result = PRODUCTS[name](sh.asarray(X), kind(MATRIX))
    assert isinstance(result, sh.Array)
    assert_same(sh.device_get(result), PRODUCTS[name](X, MATRIX))


def test_what_is_not_stored_takes_no_part():
    x = np.where(X > 1, np.nan, X)
    matrix = scipy.sparse.csr_array(MATRIX)
    assert_same(sh.device_get(sh.asarray(x) @ matrix), x @ matrix)
    assert_same(sh.device_get(sh.asarray(x) @ scipy.sparse.csr_array((9, 4))), np.zeros((9, 4)))


def test_a_matrix_too_large_to_be_dense_stays_sparse():
    matrix = scipy.sparse.coo_array(([2.0], ([5], [7])), shape=(10**5, 10**5))
    assert float((matrix @ sh.arange(1e5))[5]) == 14


def test_transforms_pass_through():
    matrix, x = scipy.sparse.csr_array(MATRIX), sh.asarray(X, float)
    assert_same(sh.device_get(sh.grad(lambda x: (x @ matrix).sum())(x)), np.ones((9, 9)) @ MATRIX.T)
    assert_same(sh.device_get(sh.vmap(lambda row: matrix @ row)(x)), X @ MATRIX.T)


def test_bad_factors_are_refused():
    with pytest.raises(ValueError, match="mismatch"):
        scipy.sparse.csr_array(MATRIX) @ sh.ones((4, 2))
    with pytest.raises(ValueError, match="fill value 0"):
        sh.ones(9) @ pydata(MATRIX, fill_value=1.0)


def test_xarray_regrids_with_sparse_weights():
    weights = xr.DataArray(MATRIX.reshape(3, 3, 9), dims=("lat", "lon", "cell"))
    plain = xr.DataArray(X.reshape(9, 3, 3), dims=("time", "lat", "lon"))
    result = xr.dot(plain.chunk(chunked_array_type="sharded"), weights.copy(data=pydata(weights.values)))
    assert "sparseproduct" in sh.explain(result).stages[0].operations
    xr.testing.assert_allclose(sh.device_get(result), xr.dot(plain, weights))
