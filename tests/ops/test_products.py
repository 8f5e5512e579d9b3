import itertools

import numpy as np
import pytest

import sharded as sh
from sharded.kernels.contraction import Contraction
from tests.harness import assert_same, counted, integers, normal, use

SPECS = [(None, None), ("a", None), (None, "a"), ("b", None), (None, "b"), ("a", "b"), ("b", "a"), (("a", "b"), None)]


@pytest.fixture
def place():
    use(4)
    mesh = sh.make_mesh((2, 2), ("a", "b"))
    return lambda x, *spec: sh.device_put(x, sh.NamedSharding(mesh, sh.P(*spec))).block_until_ready()


def moved(action):
    return counted(lambda: action().block_until_ready()).bytes_moved


@pytest.mark.parametrize(("left", "right"), list(itertools.product(SPECS, SPECS)))
def test_every_pair_of_shardings(place, left, right):
    a, b = normal(7, 5), normal(5, 3)
    assert_same(place(a, *left) @ place(b, *right), a @ b)


@pytest.mark.parametrize(
    ("left", "right"), [((("a", "b"), None), ()), ((), (None, ("a", "b"))), (("a", None), (None, "b"))]
)
def test_splitting_the_free_axes_moves_nothing(place, left, right):
    a, b = place(normal(64, 32), *left), place(normal(32, 48), *right)
    assert moved(lambda: a @ b) == 0


def test_summing_over_a_split_axis_moves_only_partial_results(place):
    x = place(normal(4000, 8), ("a", "b"))
    assert 0 < moved(lambda: x.T @ x) <= 2 * 3 * (8 * 8 * 8)


def test_the_smaller_operand_is_the_one_that_moves(place):
    x, w = place(normal(4000, 8), ("a", "b")), place(normal(8, 4), ("a", "b"))
    assert moved(lambda: x @ w) <= 3 * w.nbytes


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "g", "c8"])
def test_dtypes(place, dtype):
    a = integers(6, 40, high=2 if dtype == "?" else 30).astype(dtype)
    assert_same(place(a, None, "a") @ place(a.T, "a"), a @ a.T)


def test_integers_beyond_float_precision_wrap_exactly(place):
    a = integers(8, 8, high=2**62)
    assert_same(place(a, "a") @ a, a @ a)


def test_half_precision_partial_sums_do_not_overflow(place):
    a = np.array([250, 250, -250, -249], "f2")
    assert_same(sh.dot(place(a, "a"), abs(a)), np.dot(a, abs(a)))


@pytest.mark.parametrize("view", [np.s_[::-1, :], np.s_[:, ::2], np.s_[::2, :5]])
def test_kernel_takes_any_strides(view):
    a = normal(12, 10)[view]
    b = np.broadcast_to(normal(a.shape[1]), (3, a.shape[1]))
    np.testing.assert_allclose(Contraction("ik", "jk", "ji")(a, b), b @ a.T)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bij,bjk->kbi", [(3, 4, 2), (3, 2, 5)]),
        ("ijk,kjl", [(3, 4, 2), (2, 4, 5)]),
        ("ij,kl->", [(3, 4), (2, 5)]),
        ("Ba,aA", [(3, 4), (4, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("i,i,i,i,ij->j", [(4,), (4,), (1,), (4,), (4, 2)]),
        (",i->i", [(), (4,)]),
        ("ij,jk,kl->il", [(3, 0), (0, 2), (2, 4)]),
        ("ij->i", [(3, 0)]),
    ],
)
def test_einsum(put, subscripts, shapes):
    arrays = [normal(*shape) for shape in shapes]
    assert_same(sh.einsum(subscripts, *map(put, arrays)), np.einsum(subscripts, *arrays))


def test_einsum_orders_its_products_to_keep_them_small():
    use(2)
    tall, v = sh.ones((10**6, 2)), sh.ones(10**6)
    assert float(sh.einsum("ik,jk,j->i", tall, tall, v)[0]) == 2e6
    assert sh.einsum_path("ik,jk,j->i", tall, tall, v)[0] == ["einsum_path", (1, 2), (0, 1)]


@pytest.mark.parametrize("lengths", [(2, 2), (2, 3), (3, 2)])
def test_cross_in_a_plane(put, lengths):
    a, b = (normal(4, length, seed=seed) for seed, length in enumerate(lengths))
    padded = [np.pad(x, [(0, 0), (0, 3 - x.shape[1])]) for x in (a, b)]
    assert_same(sh.cross(put(a), put(b)), np.cross(*padded)[:, 2 if lengths == (2, 2) else slice(None)])


def test_out_and_requested_dtype(put):
    a, out = integers(4, 4, high=100, dtype="i1"), put(np.zeros((4, 4)))
    assert sh.matmul(put(a), a, out=out) is out
    assert_same(out, (a @ a).astype(float))
    assert_same(sh.dot(put(a), a, preferred_element_type="i4", precision="highest"), a.astype("i4") @ a)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda xp, a: xp.matmul(a, a)),
        (ValueError, lambda xp, a: xp.matmul(a, 2)),
        (ValueError, lambda xp, a: xp.matmul(a, a[:1])),
        (TypeError, lambda xp, a: xp.matmul(a, ["x", "y", "z"])),
        (TypeError, lambda xp, a: xp.matmul(a, a.T, out=xp.zeros((4, 4), int))),
        (ValueError, lambda xp, a: xp.dot(a, a)),
        (ValueError, lambda xp, a: xp.dot(a, a.T, out=xp.zeros((4, 4), "f4"))),
        (ValueError, lambda xp, a: xp.vdot(a, a[0])),
        (ValueError, lambda xp, a: xp.vecdot(a, a[:, :1])),
        (ValueError, lambda xp, a: xp.tensordot(a, a, 1)),
        (ValueError, lambda xp, a: xp.cross(a.T, a.T)),
        (ValueError, lambda xp, a: xp.einsum("ij,jk", a, a)),
        (ValueError, lambda xp, a: xp.einsum("ii", a)),
        (ValueError, lambda xp, a: xp.einsum("ij->k", a)),
        (TypeError, lambda xp, a: xp.einsum("ij->i", a, dtype="f4")),
    ],
)
def test_errors_are_numpys(put, error, call):
    for xp, a in ((np, normal(4, 3)), (sh, put(normal(4, 3)))):
        with pytest.raises(error):
            call(xp, a)


def test_a_row_that_every_block_needs_is_fetched_once():
    use(2, block_bytes=4096)
    a = sh.asarray(value := normal(400, 16)).block_until_ready()
    product = a @ a[0]
    assert sh.explain(product).bytes_moved == counted(product.block_until_ready).bytes_moved == 16 * 8
    assert_same(product, value @ value[0])


def test_a_gram_matrix_keeps_blocks_that_are_symmetric():
    use(2)
    with sh.dry_run():
        a = sh.zeros((1500, 1500), device=sh.NamedSharding(sh.make_mesh((2,), ("a",)), sh.P("a")))
        assert "blocks of (1500, 1500, " in str(sh.explain(a.T @ a, cluster=sh.ClusterModel(1, 2)))


def test_points_of_complex_dot_products_keep_the_conjugate():
    use(2)
    a, b = normal(300, 300, 4, dtype="c16"), normal(300, 300, 4, dtype="c16", seed=1)
    x, y = sh.block_until_ready((sh.asarray(a), sh.asarray(b)))
    assert_same(sh.vecdot(x, y)[[1, 2], [3, 4]], np.vecdot(a, b)[[1, 2], [3, 4]])
    assert_same(sh.vecdot(x, y).trace(), np.vecdot(a, b).trace())
