"""The room that a loop wants for the pieces of files that it fetches ahead."""

from __future__ import annotations

import math

from sharded.graph.primitives import File
from sharded.planner.cost.loops import LoopWork
from sharded.planner.cost.reading import Walk
from sharded.sharding.box import Shape
from sharded.stages.needs import extents_needed, read_at_points
from sharded.storage.ahead.pieces import usual_piece
from sharded.storage.ahead.window import PIECES_PER_THREAD

FEWEST_PIECES = 8


def window_wanted(work: LoopWork, extent: Shape) -> int:
    """For blocks of this extent: enough to keep its threads busy, but no more than the whole loop reads."""
    limits, steps = work.limits, work.steps
    files = {index: step.op.stored for index, step in enumerate(steps) if isinstance(step.op, File)}
    if not (files := {index: stored for index, stored in files.items() if limits.threads_to_read(stored)}):
        return 0
    in_block, in_shard = (extents_needed(steps, work.operands, own)[0] for own in (extent, work.shard))
    at_points, busy, largest, total = read_at_points(steps, work.operands), 0, 0, 0.0
    for index, stored in files.items():
        piece, nbytes = usual_piece(stored, tuple(max(1, length) for length in in_block[index]))
        shape = tuple(max(1, length) for length in stored.shape)
        walk, span = (Walk.aligned(len(shape)), shape) if index in at_points else (work.walks[index], in_shard[index])
        total += nbytes * math.prod(walk.touched(span, piece, shape))
        busy = max(busy, nbytes * PIECES_PER_THREAD * limits.threads_to_read(stored))
        largest = max(largest, nbytes)
    # Stored blocks get the rest, unless the usual share would hold too few pieces to hide their latency.
    share = max(min(limits.tuning.window_bytes, limits.memory // 3), min(FEWEST_PIECES * largest, limits.memory // 2))
    return max(1, min(busy, math.ceil(total), share))
