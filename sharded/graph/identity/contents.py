"""A digest of a computed array's elements, which the devices make where they are, alike for any layout."""

from __future__ import annotations

import numpy as np

from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Iota
from sharded.kernels.elementwise import Kernel, ufunc_kernel
from sharded.kernels.monoids import UfuncMonoid
from sharded.kernels.sampling import GOLDEN, ROUNDS, mix

WORD = np.dtype(np.uint64)


def _hash_items(items: np.ndarray, places: np.ndarray, *, out: np.ndarray) -> None:
    """Each word of an item is mixed into its place by steps that can be undone, so a change of one always shows."""
    size = next(size for size in (8, 4, 2, 1) if items.itemsize % size == 0)
    words = np.ascontiguousarray(np.broadcast_to(items, out.shape)).reshape(-1).view(f"u{size}")
    state = mix(np.broadcast_to(places, out.shape).reshape(-1), *ROUNDS[0])
    for column in words.reshape(out.size, -1).T:
        state = mix(mix(state + column, *ROUNDS[1]), *ROUNDS[2])
    out[...] = (state ^ (state >> 32)).reshape(out.shape)


_HASH_ITEMS = Kernel("digest", _hash_items, cost=12, workspace=32)


def digest_node(x: Node) -> Node:
    """The sum of a hash of each element and its index."""
    add, multiply, placement = ufunc_kernel(np.add), ufunc_kernel(np.multiply), x.placement
    places, stride = build.scalar(GOLDEN, WORD, placement.fleet), GOLDEN
    for axis, length in reversed(list(enumerate(x.shape))):
        line = build.source(Iota(), (length,), build.INDEX, placement.with_axes([placement.axes[axis]]))
        line = build.expand_dims(line, [other for other in range(x.ndim) if other != axis])
        factors = [build.cast(line, WORD), build.scalar(stride, WORD, placement.fleet)]
        places = build.elementwise(add, [places, build.elementwise(multiply, factors, WORD)], WORD)
        stride = stride * length % 2**64
    return build.reduce(UfuncMonoid(np.add, WORD), [build.elementwise(_HASH_ITEMS, [x, places], WORD)], range(x.ndim))
