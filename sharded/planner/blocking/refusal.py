"""The error for work whose smallest unit does not fit in the memory limit."""

from __future__ import annotations

import math
from collections.abc import Iterator

from sharded.graph import primitives as p
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.values import rules_of
from sharded.sizes import format_bytes
from sharded.stages.loop import Write


def refusal(blocking: Blocking) -> MemoryError:
    limits, group = blocking.limits, blocking.group
    enough = format_bytes(-(-blocking.scratch * limits.memory // max(1, limits.scratch)) + 4, round_up=True)
    _, unit, remedy = max(_units(blocking))
    return MemoryError(
        f"{group.first.op.name} over an array of shape {group.shape} cannot work on less than {unit}, which does not "
        f"fit in a memory_limit of {format_bytes(limits.memory)}: {enough} would do{remedy}"
    )


def _units(blocking: Blocking) -> Iterator[tuple[int, str, str]]:
    """What cannot be made smaller: about the bytes that it takes, what it is, and what else would help."""
    body, limits = blocking.body, blocking.limits
    yield 0, f"a block of shape {blocking.extent}", ""
    for x in blocking.group.sinks:
        if isinstance(x.op, Write) and x.op.chunks:
            size = math.prod(x.op.chunks) * x.dtype.itemsize
            unit = f"one chunk to write, of shape {x.op.chunks} and {format_bytes(size)}"
            yield size + x.op.scratch, unit, ", and so would smaller chunks"
    for step, extent in zip(body.steps, blocking.extents):
        op, inputs = step.op, [blocking.extents[index] for index in step.inputs]
        given = sum(math.prod(own) * body.steps[index].dtype.itemsize for index, own in zip(step.inputs, inputs))
        nbytes = given + sum(rules_of(op).scratch(step, extent, given, limits))
        if isinstance(op, p.File) and (chunks := op.stored.chunks):
            text = format_bytes(math.prod(chunks) * step.dtype.itemsize)
            unit = f"one chunk of {op.stored.path}, of shape {chunks} and {text}, since each is decoded whole"
            yield nbytes, unit, ", and so would a copy of the file in smaller chunks"
        elif isinstance(op, p.Blockwise) and inputs and (op.whole or any(op.halo)):
            unit = f"a block of shape {max(inputs, key=math.prod)} for {op.name}"
            if any(op.halo):
                yield nbytes, f"{unit}, with its overlap", ", and so would a smaller depth or window"
            else:
                remedy = ", and so would shorter such axes, or several chunks along any that were asked for as one"
                yield nbytes, f"{unit}, whole along the axes that it works on", remedy
