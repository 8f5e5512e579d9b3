"""Seeds that are mapped, traced or in a dry run. The devices hash them as the driver would hash each one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.seeding import KEY, SEED_WORD, key_kernel
from sharded.ops.base.operands import as_node, is_sharded
from sharded.running import DRY_RUN


@dataclass
class TracedSeed:
    """As a `SeedSequence` of these integer scalars."""

    parts: list[Node]
    spawn_key: tuple[int, ...] = ()
    children: int = 0

    def key(self) -> Node:
        return build.elementwise(key_kernel(self.spawn_key), self.parts, KEY)

    def spawn(self, count: int) -> list[TracedSeed]:
        first, self.children = self.children, self.children + count
        return [TracedSeed(self.parts, (*self.spawn_key, number)) for number in range(first, self.children)]


def sequence_of(seed: Any) -> np.random.SeedSequence | TracedSeed:
    if isinstance(seed, np.random.SeedSequence | TracedSeed):
        return seed
    if not is_sharded(seed):
        return np.random.SeedSequence(seed)
    parts = list(_integers(seed))
    if not any(isinstance(part, Node) for part in parts):
        return np.random.SeedSequence(parts)  # type: ignore[arg-type]
    return TracedSeed([part if isinstance(part, Node) else as_node(part) for part in parts])


def _is_out_of_reach(x: Node) -> bool:
    return is_abstract(x) or (DRY_RUN.get() is True and x.value is None)


def _integers(seed: Any) -> Iterator[Node | int]:
    """Those that are concrete come as the words of 32 bits that NumPy makes of them."""
    if isinstance(seed, Array) and _is_out_of_reach(x := node_of(seed)):
        if x.dtype.kind not in "iu":
            raise TypeError(f"a seed consists of integers, not {x.dtype}")
        yield from (node_of(seed[index]) if index else x for index in np.ndindex(x.shape))
    elif isinstance(seed, Array | np.ndarray):
        yield from _integers(seed.tolist())
    elif isinstance(seed, list | tuple | range):
        for part in seed:
            yield from _integers(part)
    elif (number := operator.index(seed)) < 0:
        raise ValueError(f"a seed consists of non-negative integers, not {number}")
    else:
        yield from (number >> shift & 0xFFFFFFFF for shift in range(0, max(1, number.bit_length()), 32))


def traced_words(key: Node, call: int) -> Iterator[tuple[Array, Array]]:
    """As `words_of`. The numbers are operands, so that every call has the same plan."""

    def word(number: int) -> Array:
        numbers = [build.scalar(own, build.INDEX, key.placement.fleet) for own in (call, number)]
        return wrap(build.elementwise(SEED_WORD, [key, *numbers], np.dtype(np.uint64)))

    return ((word(number), word(number + 1)) for number in itertools.count(0, 2))
