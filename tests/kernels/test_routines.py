"""The compiled kernels that are no fused program: products, sliding dots, merges and scans."""

import itertools

import numpy as np
import pytest

import sharded as sh
from sharded.kernels import contraction, scanning, windows
from sharded.kernels.compiled.routines import sliding_dot
from sharded.kernels.compiled.routines.thin_product import is_thin, thin_product
from sharded.kernels.ordering import runs as merging
from tests.harness import assert_same, integers, normal, use

AWKWARD = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, -2.25, 1.5, 7])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 1, 2), (13, 5, 31), (6, 128, 16), (7, 300, 11), (5, 256, 3)])
def test_a_thin_product_takes_any_strides(shape, dtype):
    rows, depth, columns = shape
    a, b = integers(rows, depth, dtype=dtype), integers(depth, columns, dtype=dtype)
    for x, y in itertools.product(*([z, np.asfortranarray(z), z[::-1], np.repeat(z, 2, 1)[:, ::2]] for z in (a, b))):
        np.testing.assert_array_equal(thin_product(x, y), x @ y, strict=True)


def laid_out(x):
    return [x, np.asfortranarray(x), x[::-1].copy()[::-1], np.repeat(x, 2, -1)[..., ::2]]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "subscripts", ["ik,k->i", "k,ik->i", "ik,i->k", "ik,ik->i", "ik,ik->k", "l,l->", "isu,iut->ist", "isu,iu->si"]
)
def test_vector_and_small_products_take_any_strides(subscripts, dtype, monkeypatch):
    monkeypatch.setattr(contraction, "_WORTH_COMPILING", 0)
    left, right, output = map(tuple, subscripts.replace("->", ",").split(","))
    for lengths in (19, 35, 9000, 3, 5, 3), (3, 3, 4096, 1, 8, 1), (16, 32, 5, 2, 1, 4):
        sizes = dict(zip("iklsut", lengths))
        a, b = (integers(*map(sizes.get, own), dtype=dtype, seed=n) for n, own in enumerate([left, right]))
        for x, y in itertools.product(laid_out(a), laid_out(b)):
            product = contraction.Contraction(left, right, output)(x, y)
            np.testing.assert_array_equal(product, np.einsum(subscripts, a, b), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u8", "c16"])
@pytest.mark.parametrize("width", [1, 7, 128, 129, 700])
def test_sliding_dots_are_numpys(width, dtype, monkeypatch):
    monkeypatch.setattr(sliding_dot, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(windows, "_OVERHANGS", 400)
    x, weights = integers(1301, dtype=dtype)[::-1], integers(width, dtype=dtype)
    parts = windows.OverhangingDot(width - 1)(x[:width], weights), windows.SlidingDot(True)(x, weights)
    np.testing.assert_array_equal(np.concatenate(parts), np.correlate(x, weights, "full")[: len(x)], strict=True)


def test_a_part_of_a_long_convolution_has_the_bits_of_the_whole():
    use(2)
    x, weights = sh.asarray(normal(200_000)).block_until_ready(), normal(9)
    whole = np.asarray(sh.convolve(x, weights))
    for part in np.s_[100:200], np.s_[500:520]:
        np.testing.assert_array_equal(np.asarray(sh.convolve(x, weights)[part]), whole[part])


def test_timedeltas_correlate():
    use(2)
    x, weights = integers(9).astype("m8[s]"), integers(3).astype("m8[s]")
    for mode in "valid", "full":
        expected = np.correlate(x, weights, mode).astype(x.dtype)  # NumPy 2.2 drops the unit
        assert_same(sh.correlate(x, weights, mode), expected)


def test_only_large_thin_products_leave_blas():
    tall, wide = np.empty((1 << 15, 16)), np.empty((1 << 15, 128))
    assert is_thin(tall, tall[:16]) and is_thin(tall.T, tall)
    assert not is_thin(tall[:100], tall[:16]) and not is_thin(wide, wide[:128]) and not is_thin(wide.T, tall)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u8"])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 40), (41, 2), (9,), (30, 7, 1, 22, 5)])
def test_a_merge_is_stable(lengths, dtype, monkeypatch):
    monkeypatch.setattr(merging, "COMPILED_FROM", 0)
    choices = AWKWARD.astype(dtype) if dtype[0] == "f" else np.array([-128, -1, 0, 5, 127]).astype(dtype)
    runs = [np.sort(np.random.default_rng(n).choice(choices, n), stable=True) for n in lengths]
    keys = np.concatenate(runs)
    positions = np.split(np.arange(len(keys)), np.cumsum(lengths[:-1], dtype=int))
    for ranks in range(1, len(keys)), range(len(keys) // 3, len(keys) // 2 + 1):
        merged, order = merging.merge_runs(list(zip(runs, positions)), ranks)
        np.testing.assert_array_equal(order, np.argsort(keys, stable=True)[ranks])
        assert merged.tobytes() == keys[order].tobytes()


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.minimum])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_a_scan_gives_numpys_bits(ufunc, dtype, monkeypatch):
    monkeypatch.setattr(scanning, "COMPILED_FROM", 0)
    for shape, axis in [((200,), 0), ((131, 35), 0), ((3, 65, 3), 1), ((9, 1), 1)]:
        x = (normal(*shape) * 3).astype(dtype)
        x.flat[-5:] = AWKWARD[:5] if dtype[0] == "f" else 0
        out = np.empty_like(x)
        with np.errstate(all="ignore"):
            scanning.scan_block(ufunc, x, axis, None, out)
            np.testing.assert_array_equal(out, ufunc.accumulate(x, axis, x.dtype))


def test_large_arrays_take_them():
    use(2)
    value = normal(1 << 16, 16)
    for program in (lambda a: a @ a[:5].T, lambda a: a.T @ a, lambda a: a.cumsum(0), lambda a: a.argsort(None)):
        assert_same(program(sh.asarray(value)), program(value))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("count", "rows", "columns"), [(2, 67, 131), (4, 64, 64), (3, 70, 45_000)])
def test_products_with_a_few_vectors_take_any_strides(count, rows, columns, dtype, monkeypatch):
    monkeypatch.setattr(contraction, "_WORTH_COMPILING", 0)
    matrix = integers(rows, columns, high=5, dtype=dtype)
    for a, b in (integers(count, rows, dtype=dtype), matrix), (matrix, integers(columns, count, dtype=dtype)):
        expected = a @ b
        for x, y in zip(laid_out(a) * 2, laid_out(b) + laid_out(b)[::-1]) if columns < 1000 else [(a, b)]:
            np.testing.assert_array_equal(contraction._multiply(x, y), expected, strict=True)
