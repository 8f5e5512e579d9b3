"""Recutting a stored array for a loop whose blocks run across its own, such as columns across rows.

Read directly, every block of the loop would need a sliver of every stored block. Instead each round reads
whole blocks, as many as fit, and stores them as pieces that are longer and narrower.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping

import numpy as np

from sharded.planner.cost.reading import Walk, reading_blocks
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.layout import Layout
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


def piece_elements(dtype: np.dtype, limits: Limits) -> int:
    """Below this, the work for each piece outweighs the work on its data."""
    return max(limits.block_bytes // 64, min(limits.block_bytes // 4, limits.tuning.piece_bytes)) // max(
        1, dtype.itemsize
    )


def pieces_for(block: Shape, wanted: Shape, dtype: np.dtype, limits: Limits) -> Shape:
    """How to cut a block so that a reader of `wanted` boxes takes whole pieces, unless those would be tiny."""
    return fit_block(block, piece_elements(dtype, limits), tuple(map(min, block, wanted)))


def rounds(
    block: Shape, layout: Layout, asked: Mapping[Shape, float], dtype: np.dtype, limits: Limits
) -> Iterator[tuple[Shape, Shape]]:
    """For each round that costs less than it saves: the block that it reads, and the pieces that it stores.

    `asked` says how many boxes of each extent a device will read.
    """
    shard, walk = layout.largest_shard, Walk.aligned(len(block))
    nbytes = layout.shard_size * dtype.itemsize
    most = max((count * math.prod(extent) for extent, count in asked.items()), default=0)
    main = [extent for extent, count in asked.items() if 2 * count * math.prod(extent) > most]
    block, wanted = tuple(map(min, block, shard)), tuple(map(min, shard, shard, *main))

    def reading(stored: Shape) -> float:
        works = (reading_blocks(own, stored, layout, dtype, walk, limits).times(count) for own, count in asked.items())
        return sum(limits.cost(work._replace(assembled_bytes=0)) for work in works)  # seams may spare that

    while any(map(operator.lt, wanted, block)):
        longer = fit_block(tuple(map(max, block, wanted)), limits.scratch // 3 // dtype.itemsize, block)
        pieces = pieces_for(longer, wanted, dtype, limits)
        count = layout.shard_size / math.prod(pieces)
        copy = limits.storing(nbytes).plus(Work(assembled_bytes=nbytes, pieces=2 * count, blocks=1))
        if limits.cost(copy) + reading(pieces) >= reading(block):
            return
        yield longer, pieces
        block = pieces
