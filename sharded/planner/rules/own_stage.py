"""What the primitives that have stages of their own have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.rules.common import STEP, always
from sharded.planner.values import Value
from sharded.sharding.layout import Layout, spread

OWN_STAGE = replace(STEP, fills=always(False), must_store=always(True), cost=always(1), shares_loops=False)


def shared_fields(value: Value, blocking: Blocking) -> dict[str, Any]:
    return {"loop": blocking.loop(), "scratch": blocking.scratch, "origin": value.origin}


def split_along(x: Value, axis: int) -> Layout:
    """Split along one axis alone and without replicas, unless the array is replicated throughout."""
    return spread(x.shape, x.layout.devices, [axis]) if x.placement.is_split else x.layout
