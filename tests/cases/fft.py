"""Fourier transforms. tests/linalg/test_cut.py runs those with long fibers again, cut."""

from tests.harness import case, integers, normal

Z, X = normal(7, 4, dtype="c16"), normal(7, 4)

CASES = [
    case("fft", lambda xp, z: (xp.fft.fft(z, axis=0), xp.fft.ifft(z, 3, norm="ortho")), Z),
    case("padded", lambda xp, x: xp.fft.fft(x, 10, 0, "forward"), X),
    case("rfft", lambda xp, x: (xp.fft.rfft(x, axis=0), xp.fft.rfft(x, 6, 0, "ortho")), X),
    case("irfft", lambda xp, z: (xp.fft.irfft(z, axis=0), xp.fft.irfft(z, 7, 0, "forward")), Z),
    case("hermitian", lambda xp, z: (xp.fft.hfft(z, 9, 0), xp.fft.ihfft(z.real, axis=0)), Z),
    case("fft2", lambda xp, z: (xp.fft.fft2(z), xp.fft.ifft2(z, (5, 6))), Z),
    case("rfft2", lambda xp, x: xp.fft.irfft2(xp.fft.rfft2(x) ** 2, x.shape), X),
    case("fftn", lambda xp, x: (xp.fft.fftn(x), xp.fft.ifftn(x, (-1, 2), (2, 0))), normal(4, 3, 2)),
    case("rfftn", lambda xp, x: (xp.fft.rfftn(x, axes=(2, 0)), xp.fft.irfftn(x, axes=(1, 0))), normal(4, 3, 2)),
    case("single_precision", lambda xp, x: xp.fft.irfft(xp.fft.rfft(x, axis=0)), normal(7, 4, dtype="f4")),
    case("integers", lambda xp, n: xp.fft.fft(n, axis=0), integers(5, 2, dtype="i1")),
    case("no_fibers", lambda xp, x: (xp.fft.rfft(x), xp.fft.irfft(x)), normal(0, 4)),
    case("long", lambda xp, z: xp.fft.ifft(z), normal(36, dtype="c16")),
    case("long_real", lambda xp, x: xp.fft.irfft(xp.fft.rfft(x, norm="ortho") * 1j, 35), normal(35)),
    case("prime", lambda xp, x: xp.fft.fft(x, axis=0, norm="ortho"), normal(37, 1)),
    case("shifts", lambda xp, x: (xp.fft.fftshift(x), xp.fft.ifftshift(x, 0)), X),
    case("frequencies", lambda xp: (xp.fft.fftfreq(7, 0.5), xp.fft.fftfreq(8), xp.fft.rfftfreq(9, 2))),
]
