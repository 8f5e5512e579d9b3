"""The chunks that another library's array declares, and how it is read in parts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, blocks, fit_block, whole

PART_BYTES = 4 << 20


def declared_chunks(x: Any) -> Shape | None:
    """Those of a library's array, if it has regular ones."""
    chunks = None
    with suppress(NotImplementedError):  # zarr's answer for chunks of several lengths
        chunks = x.chunking() if hasattr(x, "chunking") else getattr(x, "chunks", None)
    return tuple(chunks) if isinstance(chunks, list | tuple) and chunks else None


def part_shape(x: Any, dtype: np.dtype) -> Shape:
    """How much of a source to copy at a time, in whole chunks."""
    grain = [max(own) if isinstance(own, tuple | list) else own for own in declared_chunks(x) or ()]
    is_usable = len(grain) == len(x.shape) and all(isinstance(own, int) for own in grain)
    return fit_block(tuple(x.shape), PART_BYTES // max(1, dtype.itemsize), tuple(grain) if is_usable else None)


def send_parts(x: Any, part: Shape, receive: Callable[[Box, np.ndarray], None]) -> None:
    for box in blocks(whole(tuple(x.shape)), part):
        receive(box, x[tuple(slice(span.start, span.stop) for span in box)])
