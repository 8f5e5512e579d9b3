import numpy as np
import pytest

import sharded as sh
from sharded.fft.fibers import square_residues
from tests.harness import assert_same, counted, normal, use


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f4", "g", "c8", "G"])
def test_dtypes_are_numpys(put, dtype):
    x = (normal(4, 2) ** 2).astype(dtype)
    for name in ["fft", "irfft", "hfft"] + ["rfft", "ihfft"] * (x.dtype.kind != "c"):
        assert_same(getattr(np.fft, name)(put(x), axis=0), getattr(np.fft, name)(x, axis=0))


@pytest.mark.parametrize(("length", "dtype"), [(4096, "c16"), (2 * 1009, "c16"), (4099, "c16"), (4099, "c8")])
def test_a_cut_fiber_is_accurate_to_rounding(length, dtype):
    use(3, block_bytes=8192, memory_limit="256KiB")
    z = normal(length, dtype=dtype)
    x, expected = sh.asarray(z), np.fft.fft(z.astype("G"))
    spectrum = sh.fft.fft(x)
    assert (spectrum.dtype, spectrum.sharding) == (z.dtype, x.sharding)
    assert np.linalg.norm(np.asarray(spectrum) - expected) < 6 * np.finfo(dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("length", [1 << 15, 16411])
def test_a_fiber_longer_than_memory_stays_inside_it(length):
    use(2, memory_limit=1 << 18)
    x = normal(length, dtype="c16")
    spectrum = sh.fft.fft(sh.asarray(x))
    assert counted(spectrum.block_until_ready).bytes_to_driver == 0
    assert_same(spectrum, np.fft.fft(x))
    assert sh.stats().peak_bytes_per_device <= 1 << 18


def test_fibers_that_are_not_split_move_nothing(put):
    assert sh.explain(sh.fft.irfft(sh.fft.rfft(put(normal(6, 64))))).bytes_moved == 0


def test_a_huge_transform_is_planned_without_running():
    use(4, memory_limit="1GiB")
    assert sh.explain(sh.fft.fft(sh.arange(1 << 36))).peak_bytes_per_device <= 1 << 30


def test_chirp_exponents_are_exact_where_squares_overflow(put):
    modulus, k = 2 * (10**13 + 37), [3, 4_000_000_007, -(10**13), 10**13 + 36]
    residues = square_residues(put(k), modulus).tolist()
    assert [r % modulus for r in residues] == [each**2 % modulus for each in k]
    assert max(map(abs, residues)) < modulus


def test_under_vmap(put):
    x = normal(4, 36)
    assert_same(sh.vmap(sh.fft.rfft, 1)(put(x.T)), np.fft.rfft(x))


def test_out_device_and_dtype(put):
    out = sh.zeros(5, complex)
    assert sh.fft.fft(put(normal(5)), out=out) is out
    assert_same(out, np.fft.fft(normal(5)))
    frequencies = sh.fft.fftfreq(5, device=sh.devices()[1], dtype="f4")
    assert (frequencies.device, frequencies.dtype) == (sh.devices()[1], "f4")


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda fft, x: fft.fft(x, 0)),
        (ValueError, lambda fft, x: fft.irfft(x[:, :1])),
        (ValueError, lambda fft, x: fft.fft(x, norm="unit")),
        (ValueError, lambda fft, x: fft.fftn(x, (2,), (0, 1))),
        (ValueError, lambda fft, x: fft.fftfreq(2.5)),
        (IndexError, lambda fft, x: fft.fft(x, axis=2)),
        (IndexError, lambda fft, x: fft.rfftn(x, axes=())),
        (TypeError, lambda fft, x: fft.rfft(x * 1j)),
        (TypeError, lambda fft, x: fft.fft(x.astype(str))),
    ],
)
def test_errors_are_numpys(put, error, call):
    for fft, place in (np.fft, np.asarray), (sh.fft, put):
        with pytest.raises(error):
            call(fft, place(normal(4, 3)))
