"""Routes, by which records reach the blocks that their indices name in work that is linear in the data.

A round orders each batch of records by *bucket*, a box of whole blocks, and stores it. The next round reads one bucket
from all batches and divides it further, until a bucket is one block. The first round's buckets are pulled by their
owners; the others stay on the device. More buckets in a round mean fewer rounds, and smaller pieces to read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from sharded.sharding.box import Cuts, Shape
from sharded.stages.cost import Work
from sharded.stages.hops import on_fewer_devices
from sharded.stages.limits import Limits

INDEX_BYTES = 8
GROUPING_COST = 8
"""Of finding a point's cell, in additions."""
_TABLE_COPIES = 8
"""What a block's own table of results takes, with the wider states that it is merged into."""
_TABLE_SHARE = 32
"""The tables that say where each batch has each bucket may take one part in this many of the scratch."""
_BLOCK_OVERHEAD = 256
"""Beyond that, a batch's entries may take this many bytes, which is less than any stored block costs to list."""


class Rounds(NamedTuple):
    """How many buckets the first round makes of each cell, and each later one of a bucket; with what that takes."""

    first: int
    fan_out: int
    later: int
    """The number of rounds after the first."""
    table_bytes: int
    work: Work


def cheapest_rounds(limits: Limits, records: float, record_bytes: int, batch: int, cells: int, blocks: int) -> Rounds:
    """For a device's share of `records` that go to `cells` of as many `blocks` each, `batch` of them at a time."""
    nbytes, batches = records * record_bytes, math.ceil(records / batch)
    on_disk, notes = not limits.fits(int(nbytes)), min(cells - 1, 2 * limits.tuning.hop_messages)

    def one_round(buckets: int, batches: int) -> Work:
        pieces = min(records, batches * buckets)
        work = Work(records * GROUPING_COST, memory_bytes=4 * nbytes, blocks=3 * batches)
        return work._replace(spilled_bytes=2 * nbytes, seeks=pieces) if on_disk else work._replace(pieces=pieces / 2)

    def in_rounds(later: int) -> Rounds:
        first = max(1, min(blocks, math.ceil((cells * blocks) ** (1 / (1 + later)) / cells))) if later else blocks
        fan_out = max(2, math.ceil(math.ceil(blocks / first) ** (1 / max(1, later))))
        pulls = Work(moved_bytes=nbytes * (1 - 1 / cells), messages=notes + min(records, (cells - 1) * first))
        parents = (int(min(records, first * fan_out**depth)) for depth in range(later))
        work = one_round(cells * first, batches).plus(pulls, *(one_round(fan_out, batches + own) for own in parents))
        entries = (batches + cells + 1) * (max(cells * first, fan_out if later else 0) + 1)
        return Rounds(first, fan_out, later, entries * INDEX_BYTES, work)

    def rank(own: Rounds) -> tuple[int, float]:
        return max(own.table_bytes, limits.scratch // _TABLE_SHARE + batches * _BLOCK_OVERHEAD), limits.cost(own.work)

    return min(map(in_rounds, range(max(1, (blocks - 1).bit_length()))), key=rank)


def scattering(limits: Limits, updates: int, rows: int, row_bytes: int, senders: int, cells: int) -> Work:
    """Of routing updates to the `cells` of a base."""
    batch = max(1, limits.block_bytes // max(row_bytes, INDEX_BYTES))
    blocks = -(-rows // cells // batch)
    return cheapest_rounds(limits, updates / cells, INDEX_BYTES + row_bytes, batch, max(senders, cells), blocks).work


def are_tables_cheaper(
    limits: Limits, updates: int, rows: int, row_bytes: int, senders: int, cells: int, passes: int = 0
) -> bool:
    """Whether each block of updates should fill a table of its own, to be merged, rather than route them to `cells`.

    Routing would also take some `passes` over the result.
    """
    table = rows * row_bytes
    batch = max(1, limits.block_bytes // max(row_bytes, INDEX_BYTES))
    blocks, levels = math.ceil(updates / senders / batch), math.ceil(math.log(senders, limits.tuning.fan_in))
    if table * (_TABLE_COPIES + math.log(blocks, 4)) > limits.scratch / 2:
        return False
    merges = levels * (min(senders, limits.tuning.fan_in) - 1)
    tree = Work(memory_bytes=4 * table * merges, moved_bytes=table * merges, messages=merges)
    shared_out = Work(memory_bytes=4 * table, moved_bytes=table * (1 + 1 / cells), messages=2 * (senders - 1))
    tables = Work(memory_bytes=4 * table * (blocks + 1), blocks=blocks + levels + 2)
    tables = tables.plus(min(tree, shared_out, key=limits.cost))
    routing = scattering(limits, updates, rows, row_bytes, senders, cells)
    moved = [table, updates * row_bytes, updates * INDEX_BYTES, table]
    if fewer := on_fewer_devices(limits, cells, moved, lambda n: scattering(limits, updates, rows, row_bytes, n, n)):
        routing = min(routing, fewer[1], key=limits.cost)
    besides = Work(memory_bytes=2 * table / cells, blocks=1).times(passes)
    return limits.cost(tables) < limits.cost(routing.plus(besides))


def bucket_cuts(cuts: Sequence[Cuts], block: Shape, buckets: int) -> list[list[int]]:
    """Cuts each cell of a grid into at most this many boxes of whole blocks."""
    finer = []
    for points, period in zip(cuts, block):
        cells = [(range(start // period, -(-stop // period)), stop) for start, stop in pairwise(points) if start < stop]
        parts = min(buckets, max(len(own) for own, _ in cells))
        buckets //= parts
        finer.append([points[0]])
        for own, stop in cells:
            count = min(parts, len(own))
            finer[-1] += [*(own[len(own) * part // count] * period for part in range(1, count)), stop]
    return finer
