"""Discrete Fourier transforms of whole fibers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sharded.kernels.libraries import resources

Kind = Literal["fft", "ifft", "rfft", "irfft"]


def large_primes(length: int) -> list[int]:
    """The prime factors that an FFT has no quick pass for."""
    primes, divisor = [], 2
    while divisor * divisor <= length:
        while length % divisor == 0:
            primes.append(divisor)
            length //= divisor
        divisor += 1
    return [prime for prime in (*primes, length) if prime > 11]


def transform_additions(length: int) -> float:
    """What each complex element costs. It grows faster than the passes do, since long fibers leave the caches."""
    passes = sum(min(prime, 6 * math.log2(2 * prime) ** 2 / 4) for prime in large_primes(length))
    return math.log2(length) ** 2 / 4 + passes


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
    def is_real(self) -> bool:
        return self.kind in ("rfft", "irfft")

    @property
    def workspace(self) -> int:
        """A length with a large prime factor is transformed by way of a convolution that is twice as long."""
        return 10 if large_primes(self.length) else 3

    def __call__(self, block: np.ndarray) -> np.ndarray:
        import scipy.fft

        norm = {0: "backward", 0.5: "ortho", 1: "forward"}[self.power if self.sign < 0 else 1 - self.power]
        if in_place := not self.is_real:
            block, given = resources.empty(block.shape, block.dtype), block
            block[...] = given
        function = getattr(scipy.fft, self.kind)
        result = function(block, self.length, self.axis, norm, overwrite_x=in_place, workers=resources.cores())
        return block if in_place and np.may_share_memory(result, block) else result
