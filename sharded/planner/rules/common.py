"""The record that the others are variations of: that of a light step, which any loop can compute or store."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sharded.graph.node import Node
from sharded.planner.fusion.analysis import inherited_locality
from sharded.planner.fusion.iteration_space import own_space
from sharded.planner.values import Rules, Value
from sharded.sharding.box import Shape
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.needs import BY_MAPS, Step

T = TypeVar("T")
SHUFFLE_COPIES = 4
"""Sorting or routing a block holds about this many arrays of its elements with their positions."""


def always(answer: T) -> Callable[..., T]:
    return lambda *_: answer


def own_name(op: Any) -> list[str]:
    return [op.name]


def box_bytes(step: Step, extent: Shape) -> int:
    return math.prod(extent) * step.dtype.itemsize


def written_once(step: Step, steps: Sequence[Step], extent: Shape, *_: Any) -> Work:
    return Work(memory_bytes=box_bytes(step, extent), pieces=1)


def opaque_work(step: Step, steps: Sequence[Step], extent: Shape, walk: Any, limits: Limits) -> Work:
    return written_once(step, steps, extent)._replace(additions=math.prod(extent) * limits.tuning.opaque_cost)


def size_ratio(step: Step, source: Step) -> float:
    return math.prod(step.shape) / max(1, math.prod(source.shape))


def stored_block_bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    """The block, and a piece of it if it is too large to be stored as one."""
    size = math.prod(extent) * value.dtype.itemsize
    return size, min(size, value.limits.block_bytes)


STEP = Rules(
    rewrite=always(None),
    fills=always(True),
    maps=always(()),
    locate=inherited_locality,
    must_store=always(False),
    stores_inputs=always(()),
    cost=always(0),
    is_heavy=False,
    is_view=always(False),
    monoid=always(None),
    spaces=lambda value: [own_space(value)],
    shares_loops=True,
    sink_bytes=stored_block_bytes,
    lower=None,
    needs=BY_MAPS,
    scratch=lambda step, extent, *_: (box_bytes(step, extent), 0),
    cuts=always(()),
    share_used=always(math.inf),
    is_read_badly=None,
    work=written_once,
    names=always(()),
)


def _spelled_out(node: Any, limits: Limits) -> list[Node]:
    return node.op.operation.lower(limits, *node.inputs)


COMPOSITE = replace(STEP, rewrite=_spelled_out, fills=always(False))
