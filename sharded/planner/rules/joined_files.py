"""The rewrite that reads a stack or a concatenation of whole files as one source, as `sh.load` does for a list."""

from __future__ import annotations

from typing import Any

from sharded import storage
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.sharding.index_map import IndexMap
from sharded.stages.limits import Limits
from sharded.storage.joined import JoinedArray


def as_one_file(node: Any, limits: Limits) -> list[Node] | None:
    pieces, axis = node.inputs, node.op.axis
    if len(pieces) != len(node.op.boxes) or len(pieces) < 2:
        return None
    new_axis = p.View(IndexMap.following(tuple(own for own in range(node.ndim) if own != axis)))
    if is_stacked := all(x.op == new_axis and x.shape[axis] == 1 for x in pieces):
        pieces = [x.inputs[0] for x in pieces]
    files = [x.op.stored for x in pieces if isinstance(x.op, p.File) and not isinstance(x.op.stored, JoinedArray)]
    if len(files) < len(pieces) or any(x.size != whole.size for x, whole in zip(node.inputs, pieces)):  # or sliced
        return None
    joined, *others = storage.join(files, axis, is_stacked)
    return None if others else [build.source(p.File(joined), node.shape, node.dtype, node.placement)]
