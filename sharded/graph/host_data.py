"""Records a NumPy array without giving it to the devices, as a dry run does."""

from __future__ import annotations

import numpy as np

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.sites import user_site
from sharded.sharding.placement import Placement, default_placement

_SEARCHED_BYTES = 1 << 22


def unsent(value: np.ndarray, placement: Placement) -> Node:
    """A node with a copy of `value`, which the first run that needs it sends. What only repeats is copied once."""
    distinct = value[(*(slice(None if stride else 1) for stride in value.strides), ...)]
    if _is_blank(distinct):
        return build.full(np.zeros((), value.dtype), value.shape, value.dtype, placement)
    placement.fleet.driver.count(distinct := distinct.copy())
    if distinct.shape == value.shape and distinct.nbytes > LITERAL_BYTES:
        node = build.literal(distinct, placement)
        node.site = user_site()
        return node
    node = build.literal(distinct, default_placement(placement.mesh, distinct.shape, 0))
    return build.pin(build.broadcast(node, value.shape), placement)


def _is_blank(value: np.ndarray) -> bool:
    """Whether all its bytes are zero, as in `np.zeros` or a large `np.empty`, whose pages reading leaves unused."""
    if not (value.flags.c_contiguous or value.flags.f_contiguous):
        return False
    data = value.ravel("K").view(np.uint8)
    return not any(data[start : start + _SEARCHED_BYTES].max() for start in range(0, data.size, _SEARCHED_BYTES))
