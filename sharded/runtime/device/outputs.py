"""The shards that a stage is making, and the calls that store their blocks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.kernels.monoids import State
from sharded.runtime.device.context import Execution
from sharded.runtime.memory.block_store import Block
from sharded.sharding.box import Box, shape_of
from sharded.stages.course import Skips
from sharded.stages.kinds import ComputeStage, FoldSink
from sharded.stages.loop import Read, Write
from sharded.storage.resuming.journal import Journaled


def is_one_block(box: Box, target: Read) -> bool:
    return all(span and span.start // n == (span.stop - 1) // n for span, n in zip(box, target.block))


def finished_blocks(stage: ComputeStage, execution: Execution) -> Skips | None:
    """Tells the blocks that a stage which only writes can leave out, if an earlier attempt has finished any."""
    if stage.outputs:
        return None
    drafts, writes = execution.order.drafts, []
    for call in stage.calls:
        for target, _ in call.stores:
            draft = drafts[target.number] if isinstance(target, Write) else None
            if not isinstance(draft, Journaled) or draft.finished is None:
                return None
            writes.append((call, draft.finished))
    return lambda block: all(finished.covers(call.map.of_box(block, call.shape)) for call, finished in writes)


class Output:
    """This device's shard of an array that a stage is making."""

    __slots__ = ("execution", "name", "shard", "target")

    def __init__(self, execution: Execution, target: Read, dtype: np.dtype) -> None:
        self.execution, self.target, self.name = execution, target, execution.name(target.slot)
        self.shard = execution.state.begin(self.name, dtype)

    def put(self, box: Box, data: np.ndarray, copy: Copier = plain_copy) -> None:
        self.execution.check()  # a function that was given up may still return, when another thread has the store
        self.execution.store.put(self.shard, box, data, self.target.block, copy)

    def share(self, box: Box, block: Block | None) -> bool:
        """Takes over a block of another array, if there is one and it has this array's cuts."""
        if block is None or not is_one_block(box, self.target):
            return False
        self.execution.store.share(self.shard, box, block)
        return True

    def publish(self, notes: object = None) -> None:
        self.shard.notes = (notes,)
        self.execution.state.publish(self.name)


def prepare_put(target: Read, box: Box, copy: Copier, is_own: bool = False) -> Callable[[Output, np.ndarray], None]:
    """Data that `is_own` is a new array in row-major order, which nothing will write to."""
    if not is_one_block(box, target):
        return lambda output, data: output.put(box, data, copy)

    def put(output: Output, data: np.ndarray) -> None:
        execution = output.execution
        execution.check()
        execution.store.keep(
            output.shard, box, data if is_own else execution.store.owned(data, output.shard.dtype, copy)
        )

    return put


def put_loose(slot: int, execution: Execution, data: np.ndarray) -> None:
    """The data is in row-major order, and nothing will write to it."""
    execution.loose[slot] = data
    execution.reserved += data.nbytes


def prepare_loose_state(sink: FoldSink, is_own: bool) -> Callable[[State, Execution], None]:
    """Holds a reduction's result or own part. A state that `is_own` is new, and no user's function still has it."""
    slot, monoid, copy = sink.target.slot, sink.monoid, None if is_own else True
    ((_, dtype),) = sink.outputs

    def put(state: State, execution: Execution) -> None:
        data = state[0][None] if sink.partial else monoid.finish(state)
        put_loose(slot, execution, np.array(data, dtype, copy=copy, order="C"))

    return put


def prepare_edit(source: Read, dtype: np.dtype, box: Box, copy: Copier) -> Callable[..., None]:
    """Stores a block of a source with pieces written at their indices, in order: in its own memory if possible."""

    def edit(output: Output, *given: tuple[tuple, np.ndarray] | None) -> None:
        execution = output.execution
        execution.check()
        block, writes = execution.own_block(source, box), [write for write in given if write]
        if not writes and output.share(box, block):
            return
        if not (block and writes and execution.store.edit(output.shard, box, block, writes)):
            out = execution.empty(shape_of(box), dtype)
            if (data := execution.read(source, dtype, box, out, copy)) is not out:
                copy(out, data)
            for index, piece in writes:
                out[index] = piece
            execution.store.keep(output.shard, box, out)

    return edit


def prepare_state_put(sink: FoldSink, device: int, box: Box) -> Callable[..., None]:
    """Stores the complete state of a box of a reduction, given that and the sink's outputs."""
    if not sink.partial:
        put, finish = prepare_put(sink.target, box, plain_copy), sink.monoid.finish
        return lambda state, output: put(output, np.asarray(finish(state)))
    put = prepare_put(sink.target, (sink.target.layout.boxes[device][0], *box), plain_copy)
    dtypes = sink.part_dtypes

    def put_parts(state: State, *outputs: Output) -> None:
        for output, array, dtype in zip(outputs, state, dtypes):
            put(output, array[None].astype(dtype, copy=False))

    return put_parts
