"""Discrete Fourier transforms, as in `numpy.fft`, along any axes and of any length."""

from sharded.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from sharded.fft.multidimensional import fft2, fftn, ifft2, ifftn, irfft2, irfftn, rfft2, rfftn
from sharded.fft.one_dimensional import fft, hfft, ifft, ihfft, irfft, rfft

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]
