"""Dtypes, empty matrices, bad input, and transforms."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import sharded as sh
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, normal, use

UNARY = [
    "cholesky",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matrix_rank",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "svd",
    "svdvals",
]
POSITIVE = np.array([[5, 2], [2, 9]])


def test_numpy_linalg_is_covered():
    assert set(np.linalg.__all__) - {"test"} <= set(sh.linalg.__all__)


@pytest.mark.parametrize("name", UNARY)
def test_dtypes_fields_and_empty_matrices_are_numpys(name):
    use(2)
    function = getattr(np.linalg, name)
    empties = [np.zeros(shape, "f4") for shape in [(0, 0), (2, 0, 0), (0, 2, 2), (3, 0), (0, 3)]]
    for a in [POSITIVE, POSITIVE.astype("f4"), POSITIVE.astype("c8"), *empties]:
        try:
            expected = function(a)
        except ValueError:
            continue
        actual = function(sh.asarray(a))
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        assert_same(actual, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 2, 1), (3, 0, 2), (3, 2, 0), (40, 2, 20)])
def test_lstsq_of_any_proportions(m, n, k):
    use(2)
    a, b = normal(m, n, dtype="f4"), normal(m, k, dtype="f4")
    assert_same(sh.linalg.lstsq(a, b), np.linalg.lstsq(a, b))


@pytest.mark.parametrize("n", [3, 8])
@pytest.mark.parametrize(
    "call",
    [
        sh.linalg.inv,
        sh.linalg.cholesky,
        lambda a: sh.linalg.solve(a, a[0]),
        lambda a: sh.linalg.solve(a, sh.ones((len(a), 1 << 40))),
        lambda a: sh.linalg.solve_triangular(a - 1, a),
        lambda a: sh.linalg.eig(a * np.nan),
    ],
)
def test_a_bad_matrix_raises_at_the_call(put, call, n):
    a = put(np.ones((n, n)))
    with pytest.raises(LinAlgError):
        call(a)
    assert float(a.sum()) == n * n


@pytest.mark.parametrize("n", [3, 8])
def test_a_singular_matrix_has_a_determinant_and_a_condition(put, n):
    a = put(np.ones((n, n)))
    assert sh.device_get([sh.linalg.det(a), *sh.linalg.slogdet(a), sh.linalg.cond(a, 1)]) == [0, 0, -np.inf, np.inf]


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (LinAlgError, lambda xp: xp.linalg.qr(xp.ones(3))),
        (LinAlgError, lambda xp: xp.linalg.det(xp.ones((3, 2)))),
        (LinAlgError, lambda xp: xp.linalg.lstsq(xp.ones((3, 2)), xp.ones(4))),
        (LinAlgError, lambda xp: xp.linalg.tensorsolve(xp.ones((2, 3, 4)), xp.ones(2))),
        (ValueError, lambda xp: xp.linalg.solve(xp.eye(3), xp.ones(2))),
        (ValueError, lambda xp: xp.linalg.solve(xp.ones((2, 3, 3)), xp.ones((4, 3, 1)))),
        (ValueError, lambda xp: xp.linalg.qr(xp.eye(3), "thin")),
        (ValueError, lambda xp: xp.linalg.eigh(xp.eye(3), "X")),
        (ValueError, lambda xp: xp.linalg.norm(xp.eye(3), 3)),
        (ValueError, lambda xp: xp.linalg.norm(xp.ones(3), "fro")),
        (TypeError, lambda xp: xp.linalg.inv(xp.eye(3, dtype="f2"))),
        (TypeError, lambda xp: xp.linalg.matrix_power(xp.eye(3), 0.5)),
        (TypeError, lambda xp: xp.polyfit(xp.ones(3), xp.ones(4), 1)),
    ],
)
def test_bad_arguments_raise_as_in_numpy(put, error, call):
    for xp in np, sh:
        with pytest.raises(error):
            call(xp)


@pytest.mark.parametrize("name", ["eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals", "pinv"])
def test_a_matrix_too_large_for_one_device_is_refused(name):
    use(2, memory_limit="1MiB")
    with pytest.raises(MemoryError, match=r"300 x 300 matrix on one device.*would do"):
        getattr(sh.linalg, name)(sh.eye(300))


def test_polyfit_warns_of_a_poor_fit():
    use(2)
    with pytest.warns(np.exceptions.RankWarning):
        sh.polyfit(sh.ones(9), sh.arange(9), 2)


def test_det_has_a_gradient_at_a_singular_matrix():
    use(2)
    assert_same(sh.grad(sh.linalg.det)(sh.asarray([[1.0, 2], [2, 4]])), np.array([[4.0, -2], [-2, 1]]))


def test_transforms_compose_over_a_solve():
    use(2)
    stack, b = normal(3, 2, 2), normal(2)
    gradients = sh.vmap(sh.grad(lambda a: sh.linalg.solve(a, b).sum()))(sh.asarray(stack))
    expected = [-np.outer(np.linalg.solve(a.T, np.ones(2)), np.linalg.solve(a, b)) for a in stack]
    assert_same(gradients, np.stack(expected))
    a = stack[0]
    hessian = sh.hessian(lambda x: (sh.linalg.solve(a, x) ** 2).sum())(sh.asarray(b))
    assert_same(hessian, 2 * np.linalg.inv(a @ a.T))


def test_complex_least_squares_has_a_derivative():
    use(1)
    values = [normal(5, 2, dtype="c16"), normal(5, dtype="c16")]
    check_derivatives(lambda a, b: (*sh.linalg.lstsq(a, b)[:2], sh.linalg.pinv(a)), values, order=1)
