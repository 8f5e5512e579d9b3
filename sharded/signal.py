"""Signal processing."""

from __future__ import annotations

import operator

from sharded.array import Array
from sharded.fft import fft, rfft
from sharded.fft.fibers import resized
from sharded.ops.base.array_steps import reshaped
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.manipulation.complex_views import view_as_real
from sharded.ops.manipulation.padding import pad
from sharded.ops.math.windows import sliding_window_view

__all__ = ["stft"]


def _frames(x: Array, width: int, hop: int) -> Array:
    """Windows slide over whole hops, so that neither they nor their derivatives touch frames that are skipped."""
    *batch, length = x.shape
    count, hops = 1 + (length - width) // hop, -(-width // hop)
    rows = reshaped(resized(x, x.ndim - 1, (count + hops - 1) * hop), (*batch, count + hops - 1, hop))
    return reshaped(sliding_window_view(rows, hops, -2).mT, (*batch, count, hops * hop))[..., :width]


def _centred(window: Array, n_fft: int) -> Array:
    if window.ndim != 1 or not 0 < window.size <= n_fft:
        raise ValueError(f"window must be 1-d, with 1 to n_fft={n_fft} elements, not of shape {window.shape}")
    spare = n_fft - window.size
    return pad(window, (spare // 2, spare - spare // 2))


def stft(
    x: ArrayLike,
    n_fft: int,
    hop_length: int | None = None,
    center: bool = True,
    window: ArrayLike = None,
    normalize: bool = False,
    return_complex: bool = True,
) -> Array:
    """The short-time Fourier transform along the last axis, as in PyTorch, with shape (..., frequencies, frames).

    Frames are `hop_length` apart, by default a quarter of `n_fft`. `center` first extends both ends by their
    reflections, `n_fft // 2` long. `normalize` divides by `sqrt(n_fft)`. A real signal gives no negative frequencies.
    """
    signal, n_fft = as_array(x), operator.index(n_fft)
    hop = max(1, n_fft // 4) if hop_length is None else operator.index(hop_length)
    if n_fft < 1 or hop < 1:
        raise ValueError(f"n_fft and hop_length must be positive, not {n_fft} and {hop}")
    shortest = n_fft // 2 + 1 if center else n_fft
    if not signal.ndim or signal.shape[-1] < shortest:
        raise ValueError(f"n_fft={n_fft} needs at least {shortest} samples on the last axis, not shape {signal.shape}")
    if center:
        signal = pad(signal, [(0, 0)] * (signal.ndim - 1) + [(n_fft // 2, n_fft // 2)], "reflect")
    frames = _frames(signal, n_fft, hop)
    if window is not None:
        frames = frames * _centred(as_array(window), n_fft)
    spectra = (fft if frames.dtype.kind == "c" else rfft)(frames, norm="ortho" if normalize else None).mT
    return spectra if return_complex else view_as_real(spectra)
