"""Work that a device does on whole matrices, and the sizes up to which it may."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from sharded.array import Array, compute_nodes, current_limits, is_abstract, node_of, wrap
from sharded.graph import build
from sharded.graph.primitives import Blockwise
from sharded.kernels.lapack import Lapack
from sharded.linalg.stacks import filled
from sharded.sizes import format_bytes

COPIES = 16
"""A device needs this many times a matrix's size to factorise it: operands, results and workspace."""
WORKSPACE = 3
BLOCKS_IN_LEAF = 16
ALWAYS_SETTLED_BYTES = 1 << 30


def is_small(a: Array, rows: int | None = None, columns: int | None = None) -> bool:
    """Whether one matrix of `a`, or one with other lengths, is left to LAPACK rather than cut up."""
    size = (a.shape[-2] if rows is None else rows) * (a.shape[-1] if columns is None else columns)
    limits = current_limits()
    return size <= 1 or size * a.itemsize <= min(limits.memory // COPIES, BLOCKS_IN_LEAF * limits.block_bytes)


def require_one_device(name: str, a: Array, remedy: str = "") -> None:
    """For a method that needs a square matrix, of the shorter side of `a`, in the memory of one device."""
    side, memory = min(a.shape[-2:]), current_limits().memory
    if (needed := COPIES * side * side * a.itemsize) > memory:
        raise MemoryError(
            f"{name} of shape {a.shape} works on a {side} x {side} matrix on one device, which does not fit in a "
            f"memory_limit of {format_bytes(memory)}: {format_bytes(needed, round_up=True)} would do{remedy}"
        )


def per_matrix(
    function: Callable[..., Any], a: Array, shapes: Sequence[tuple[int, int]], *options: Hashable, dtype: Any = None
) -> list[Array]:
    """The results of one kernel call for each matrix, which have the given shapes."""
    rows, columns = sum(shape[0] for shape in shapes), max(shape[1] for shape in shapes)
    dtype = dtype or a.dtype
    if not a.size:
        return [filled(0, (*a.shape[:-2], *shape), a).astype(dtype) for shape in shapes]
    batch = tuple(range(a.ndim - 2))
    op = Blockwise(
        Lapack(function, options), ((*batch, "m", "n"),), (*batch, "i", "j"), frozenset("mnij"), workspace=WORKSPACE
    )
    packed = wrap(build.blockwise(op, [node_of(a)], dtype, {"i": rows, "j": columns}))
    ends = itertools.accumulate(shape[0] for shape in shapes)
    return [packed[..., end - height : end, :width] for end, (height, width) in zip(ends, shapes)]


def per_column(function: Callable[..., Any], a: Array, b: Array, rows: int, *options: Hashable) -> Array:
    """A kernel that takes each matrix of `a` whole, and any columns of the matching one of `b`."""
    if not b.size:
        return filled(0, (*b.shape[:-2], rows, b.shape[-1]), b)
    batch = tuple(range(a.ndim - 2))
    inputs = ((*batch, "m", "n"), (*batch, "k", "j"))
    op = Blockwise(Lapack(function, options), inputs, (*batch, "i", "j"), frozenset("mnki"), workspace=WORKSPACE)
    return wrap(build.blockwise(op, [node_of(a), node_of(b)], b.dtype, {"i": rows}))


def is_affordable(x: Array) -> bool:
    """Whether it is reasonable to compute an array that the user has not asked for yet."""
    limits = current_limits()
    return not is_abstract(node_of(x)) and x.nbytes <= max(ALWAYS_SETTLED_BYTES, limits.memory * len(limits.hosts))


def settled(x: Array) -> Array:
    """Computes a result now if that is affordable, so that a `LinAlgError` comes from the call."""
    if is_affordable(x):
        compute_nodes([node_of(x)])
    return x
