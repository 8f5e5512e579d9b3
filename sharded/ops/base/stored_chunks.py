"""The chunks in which an array is stored, from those that it declares."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable

from sharded.graph.chunk_rules import chunks_of
from sharded.graph.node import Node
from sharded.running import current_limits
from sharded.sharding.box import Shape
from sharded.sharding.chunking import Standing
from sharded.sizes import format_bytes
from sharded.storage.saving import default_chunks

CHUNKS_IN_SCRATCH = 6
"""Writing a chunk takes its block, the copies that its codecs make, and room for what computes it."""
STREAMED_CHUNKS_IN_SCRATCH = 3
"""The same where it is encoded a little at a time, straight into its file."""


def _shorter(length: int, most: int) -> int:
    """A divisor if a long one exists, so that regions of the declared chunks still line up."""
    counts = range(least := -(-length // max(1, most)), 2 * least + 1)
    return -(-length // next((count for count in counts if length % count == 0), least))


def _shrunk(chunk: Shape, axes: list[int], elements: int) -> Shape:
    lengths = list(chunk)
    for axis in axes:
        lengths[axis] = _shorter(lengths[axis], elements * lengths[axis] // math.prod(lengths))
    return tuple(lengths)


def chunks_to_store(x: Node, name: Hashable, is_streamed: bool = False) -> Shape | None:
    """The longest chunk along each axis, cut if it could not be written. None if nothing is asked for or cut."""
    chunks, limits = chunks_of(x), current_limits()
    if not any(own.cuts or own.standing == Standing.ASKED for own in chunks):
        return None
    wanted = tuple(max(1, own.longest(length)) for own, length in zip(chunks, x.shape))
    copies = STREAMED_CHUNKS_IN_SCRATCH if is_streamed else CHUNKS_IN_SCRATCH
    most = max(1, limits.scratch // copies // max(1, x.dtype.itemsize))
    if math.prod(wanted) <= most:
        return wanted
    asked = [axis for axis, own in enumerate(chunks) if own.standing == Standing.ASKED]
    others = sorted(set(range(x.ndim)) - set(asked), key=lambda axis: (chunks[axis].standing, axis))
    chunk = _shrunk(wanted, others, math.prod(default_chunks(x.shape, x.dtype, limits.memory)))
    chunk = _shrunk(chunk, asked, most)
    if any(own.standing >= Standing.FOUND and new != old for own, new, old in zip(chunks, chunk, wanted)):
        warnings.warn(
            f"{name!r} is stored in chunks of {chunk}, since chunks of {wanted} are too large to write in a "
            f"memory_limit of {format_bytes(limits.memory)}: ask for smaller ones, or raise the limit",
            stacklevel=2,
        )
    return chunk
