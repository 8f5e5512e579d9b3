"""Discrete Fourier transforms of whole fibers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sharded.kernels.libraries import resources

Kind = Literal["fft", "ifft", "rfft", "irfft"]


@dataclass(frozen=True)
class Fourier:
    """SciPy's function of that name, divided by `length ** power`."""

    kind: Kind
    length: int
    axis: int
    power: float
    """0, 0.5 or 1."""

    @property
    def sign(self) -> int:
        """That of the exponent."""
        return 1 if self.kind in ("ifft", "irfft") else -1

    @property
    def workspace(self) -> int:
        """A length with a large prime factor is transformed by way of a convolution that is twice as long."""
        import scipy.fft

        return 3 if scipy.fft.next_fast_len(self.length) == self.length else 10

    def __call__(self, block: np.ndarray) -> np.ndarray:
        import scipy.fft

        norm = {0: "backward", 0.5: "ortho", 1: "forward"}[self.power if self.sign < 0 else 1 - self.power]
        if in_place := self.kind in ("fft", "ifft"):
            block, given = resources.empty(block.shape, block.dtype), block
            block[...] = given
        function = getattr(scipy.fft, self.kind)
        result = function(block, self.length, self.axis, norm, overwrite_x=in_place, workers=resources.cores())
        return block if in_place and np.may_share_memory(result, block) else result
