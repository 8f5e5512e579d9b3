"""Recutting a stored array for a loop whose blocks run across its own, such as columns across rows.

Read directly, every block of the loop would need a sliver of every stored block. Instead each round reads
whole blocks, as many as fit, and stores them as pieces that are longer and narrower.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from sharded.sharding.box import Shape, fit_block
from sharded.stages.limits import Limits


def visits(unit: Shape, extent: Shape) -> float:
    """How many boxes of this extent share one unit."""
    return math.prod(max(1, own / max(1, length)) for own, length in zip(unit, extent))


def piece_elements(dtype: np.dtype, limits: Limits) -> int:
    """Below this, the work for each piece outweighs the work on its data."""
    return max(limits.block_bytes // 64, min(limits.block_bytes // 4, limits.tuning.piece_bytes)) // max(
        1, dtype.itemsize
    )


def pieces_for(block: Shape, wanted: Shape, dtype: np.dtype, limits: Limits) -> Shape:
    """How to cut a block so that a reader of `wanted` boxes takes whole pieces, unless those would be tiny."""
    return fit_block(block, piece_elements(dtype, limits), tuple(map(min, block, wanted)))


def rounds(block: Shape, shard: Shape, wanted: Shape, dtype: np.dtype, limits: Limits) -> Iterator[tuple[Shape, Shape]]:
    """For each round that is worth its pass: the block that it reads, and the pieces that it stores."""
    on_disk, most = not limits.fits(math.prod(shard) * dtype.itemsize), limits.tuning.most_visits
    block, wanted = tuple(map(min, block, shard)), tuple(map(min, wanted, shard))
    while visits(block, wanted) > most:
        sliver = math.prod(map(min, block, wanted))
        are_many = on_disk or math.prod(shard) > limits.tuning.most_slivers * sliver
        slivers = are_many and 4 * sliver < piece_elements(dtype, limits)
        if not slivers and not (on_disk and visits(limits.disk_grain(block, dtype), wanted) > most):
            return
        longer = fit_block(tuple(map(max, block, wanted)), limits.scratch // 3 // dtype.itemsize, block)
        pieces = pieces_for(longer, wanted, dtype, limits)
        if visits(pieces, wanted) > visits(block, wanted) / 2:
            return
        yield longer, pieces
        block = pieces
