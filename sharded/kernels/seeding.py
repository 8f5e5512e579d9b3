"""From a seed to the words of its random draws: for one seed, and as kernels for an array of them."""

from __future__ import annotations

import hashlib
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sharded.kernels.elementwise import Kernel

KEY = np.dtype("V32")
_COST = 10_000
"""Each element takes some microseconds of Python."""


def key_of(seed: np.random.SeedSequence) -> bytes:
    return seed.generate_state(8).astype("<u4").tobytes()


def words_of(key: bytes, call: int) -> Iterator[tuple[int, int]]:
    """The offset and the tweak of each request of a call."""
    key += struct.pack("<Q", call)
    while True:
        key = hashlib.blake2b(key).digest()
        yield struct.unpack_from("<2Q", key)


def _elements(operands: tuple[np.ndarray, ...], out: np.ndarray) -> Iterator[tuple]:
    return zip(*(np.broadcast_to(x, out.shape).flat for x in operands))


@dataclass(frozen=True)
class _Keys:
    spawn_key: tuple[int, ...]

    def __call__(self, *parts: np.ndarray, out: np.ndarray) -> None:
        for at, seed in enumerate(_elements(parts, out)):
            out.flat[at] = np.void(key_of(np.random.SeedSequence(list(map(int, seed)), spawn_key=self.spawn_key)))


def _word(*operands: np.ndarray, out: np.ndarray) -> None:
    for at, (key, call, number) in enumerate(_elements(operands, out)):
        out.flat[at] = next(itertools.islice(words_of(key.tobytes(), call), number // 2, None))[number % 2]


def key_kernel(spawn_key: tuple[int, ...]) -> Kernel:
    """Its operands are the integers of a seed."""
    return Kernel("seed", _Keys(spawn_key), _COST)


SEED_WORD = Kernel("seed_word", _word, _COST)
"""From a key, the number of a call, and that of a word in the call."""
