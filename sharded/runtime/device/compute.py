"""Runs the stages whose data movement is known in advance: fused loops, merges and scans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from sharded.graph.primitives import Blockwise, ByGroup
from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.kernels.fused.runner import FusedKernel
from sharded.kernels.magnitudes import BoundedTotal, scan_direction
from sharded.kernels.monoids import Accumulator, Monoid, State
from sharded.kernels.scanning import hold_within, scan_block
from sharded.kernels.user_functions import checked_block
from sharded.runtime.device.context import BORROWED_FROM, Execution
from sharded.runtime.device.evaluator import Blocks, Evaluator, run_kernel
from sharded.runtime.device.places import is_in
from sharded.runtime.memory.buffer_pool import is_pooled
from sharded.sharding.box import Box, blocks, index_within, shape_of, size_of
from sharded.stages.ir import (
    ComputeStage,
    FoldSink,
    Fused,
    KernelCall,
    Loop,
    MergeStage,
    Read,
    ScanStage,
    Write,
)


class Output:
    """This device's shard of an array that a stage is making."""

    def __init__(self, execution: Execution, target: Read, dtype: np.dtype) -> None:
        self.execution, self.target = execution, target
        self.shard = execution.state.begin(execution.name(target.slot), dtype)

    def put(self, box: Box, data: np.ndarray, copy: Copier = plain_copy) -> None:
        self.execution.store.put(self.shard, box, data, self.target.block, copy)

    def share_unchanged(self, evaluator: Evaluator, box: Box) -> bool:
        """Takes over the block of the array that this one is a changed copy of, if it is the same here."""
        block = evaluator.unchanged_block(box)
        if block is None or len(list(zip(range(2), blocks(box, self.target.block)))) != 1:
            return False
        self.execution.store.share(self.shard, box, block)
        return True

    def publish(self, notes: object = None) -> None:
        self.shard.notes = notes
        self.execution.state.publish(self.execution.name(self.target.slot))


class _Folding:
    """Merges the states of a reduction, and stores each part of the result once it is complete."""

    def __init__(self, execution: Execution, sink: FoldSink) -> None:
        self.sink = sink
        self.outputs = [Output(execution, *each) for each in sink.outputs]
        self._part = sink.target.layout.boxes.get(execution.device, ())[:1]
        self._pending: dict[Box, Accumulator] = {}

    def kept(self, box: Box) -> Box:
        return tuple([span for axis, span in enumerate(box) if axis not in self.sink.axes])

    def add(self, box: Box, state: State) -> None:
        if (accumulator := self._pending.get(box)) is None:
            accumulator = self._pending[box] = Accumulator(self.sink.monoid)
        accumulator.add(state)

    def table(self, box: Box) -> State:
        """The one state of a box, for a kernel that adds to it where it lies."""
        if box not in self._pending:
            self.add(box, self.sink.monoid.empty(shape_of(box)))  # type: ignore[attr-defined]
        return self._pending[box].latest

    def flush(self) -> None:
        for box, accumulator in self._pending.items():
            state = accumulator.result()
            if self.sink.partial:
                for output, array in zip(self.outputs, state):
                    output.put(self._part + box, array[None])
            else:
                self.outputs[0].put(box, np.asarray(self.sink.monoid.finish(state)))
        self._pending.clear()

    def publish(self) -> None:
        self.flush()
        for output in self.outputs:
            output.publish()


def _state_boxes(sources: Sequence[Read], monoid: Monoid, part: int, box: Box) -> list[tuple[Read, np.dtype, Box]]:
    return [(source, dtype, (range(part, part + 1), *box)) for source, dtype in zip(sources, monoid.state_dtypes)]


def _stored_state(
    execution: Execution, sources: Sequence[Read], monoid: Monoid, part: int, box: Box, writable: bool = True
) -> State:
    """A box of one part's state: a copy, or else a read-only view."""
    wanted = _state_boxes(sources, monoid, part, box)
    is_small = size_of(box) * monoid.state_itemsize < len(wanted) * BORROWED_FROM
    if len(wanted) > 1 and is_small and not execution.own_block(sources[0], wanted[0][2]):
        execution.preload(wanted)  # in one call
    state = []
    for source, dtype, own in wanted:
        out = execution.empty(shape_of(own), dtype) if writable else None
        data = execution.read(source, dtype, own, out)
        if out is not None and data is not out:
            out[...] = data
        state.append((data if out is None else out)[0, ...])
        state[-1].flags.writeable = writable
    return tuple(state)


def _streams(call: KernelCall, loop: Loop, execution: Execution) -> bool:
    """Whether a kernel's outs are stored as they are, and too many to be in a cache when they are next read."""
    block, nbytes = call.stores and call.map.of_extent(loop.block, call.shape), 0
    for target, dtype in call.stores:
        if isinstance(target, Write) or target.block != block:
            return False
        nbytes += target.layout.shard_size * dtype.itemsize
    return nbytes > execution.limits.tuning.cached_bytes


class _Call:
    """One of a loop's kernels, with the arrays, files and folds that its results go to."""

    def __init__(self, call: KernelCall, execution: Execution, loop: Loop) -> None:
        self.call, self._execution = call, execution
        self.streams = _streams(call, loop, execution)
        op = call.kernel
        self._fused = (
            FusedKernel(op.program, op.large, self.streams, execution.empty) if isinstance(op, Fused) else None
        )
        self.outputs = [
            execution.order.drafts[target.number] if isinstance(target, Write) else Output(execution, target, dtype)
            for target, dtype in call.stores
        ]
        self._folds = [_Folding(execution, sink) for sink in call.folds]
        self._outs: Blocks = []
        # A fold whose axes vary fastest is complete, for the blocks so far, each time they reach their end.
        self._streaming = [
            (fold, axes)
            for fold in self._folds
            if (axes := {own for axis in fold.sink.axes for own in call.map[axis].axes})
            == set(loop.order[len(loop.order) - len(axes) :])
        ]

    def _places(self, block: Box, subblock: Box) -> Blocks:
        """Where a subblock lies in the outs of its block."""
        call = self.call
        own = call.map.of_box(block, call.shape)
        self._outs = self._outs or [self._execution.empty(shape_of(own), dtype) for _, dtype in call.stores]
        if subblock is block:
            return self._outs
        return [out[index_within(call.map.of_box(subblock, call.shape), own)] for out in self._outs]

    def copy(self, evaluator: Evaluator, block: Box) -> None:
        """For a loop that stores its one operand, which is made right in the block unless it is one already."""
        output = self.outputs[0]
        if isinstance(output, Output) and output.share_unchanged(evaluator, block):
            return
        for subblock in evaluator.loop.subblocks(block):
            if subblock is block and not isinstance(output, Output):
                self._outs = evaluator.operands(block)
                continue
            (place,) = self._places(block, subblock)
            (operand,) = evaluator.operands(subblock, place)
            if subblock is block and is_pooled(operand) and not is_in(place, operand):
                self._outs = [operand]
            else:
                evaluator.fill(place, operand)
            del place, operand
        self.end_block(block, block, evaluator.copy)

    def run(self, operands: Blocks, block: Box, subblock: Box) -> None:
        call = self.call
        if call.is_copy and subblock is block and (is_pooled(operands[0]) or not isinstance(self.outputs[0], Output)):
            self._outs = operands
            return
        box = call.map.of_box(subblock, call.shape)
        if isinstance(call.kernel, ByGroup):
            (fold,) = self._folds
            call.kernel.kernel.add(fold.table(fold.kept(box)), *operands[1:])  # type: ignore[attr-defined]
            return
        if isinstance(call.kernel, Blockwise):
            (fold,) = self._folds
            result, monoid = run_kernel(call.kernel, operands), fold.sink.monoid
            result = checked_block(result, shape_of(fold.kept(box)), monoid.dtype, call.kernel.name)
            (dtype,) = monoid.state_dtypes  # what a kernel has reduced itself is a whole state
            states: list[State] = [(result.astype(dtype, copy=False),)]
        else:
            assert self._fused is not None
            states = self._fused.run(operands, self._places(block, subblock) if call.stores else (), box, call.shape)
        for fold, state in zip(self._folds, states):
            fold.add(fold.kept(box), state)

    def end_block(self, block: Box, shard: Box, copy: Copier) -> None:
        for output in self.outputs:
            box = self.call.map.of_box(block, self.call.shape)
            if isinstance(output, Output):
                output.put(box, self._outs.pop(0), copy)
            else:
                output.write(box, self._outs.pop(0), self._execution.uploads)
        for fold, axes in self._streaming:
            if all(block[axis].stop == shard[axis].stop for axis in axes):
                fold.flush()

    def publish(self) -> None:
        for fold in self._folds:
            fold.publish()
        for output in self.outputs:
            if isinstance(output, Output):
                output.publish()


def run_compute(stage: ComputeStage, execution: Execution) -> None:
    loop = stage.loop
    execution.uploads.room = loop.upload_bytes
    calls = [_Call(call, execution, loop) for call in stage.calls]
    evaluator = Evaluator(loop, execution, calls[0].streams)
    only_copies = len(calls) == 1 and stage.calls[0].is_copy
    for block in evaluator.blocks():
        assert evaluator.shard is not None
        if only_copies:
            calls[0].copy(evaluator, block)
            continue
        for subblock in loop.subblocks(block):
            operands = evaluator.operands(subblock)
            for each in reversed(calls):  # each lets go of its operands before the next runs
                first = len(operands) - each.call.operands
                each.run(operands[first:], block, subblock)
                del operands[first:]
        for each in calls:
            each.end_block(block, evaluator.shard, evaluator.copy)
    for each in calls:
        each.publish()


def _merged_boxes(stage: MergeStage, device: int) -> Iterator[tuple[range, Box]]:
    """For each of a device's blocks of the result: the parts that it merges, and its box in each."""
    target = stage.sink.target
    for box in blocks(target.layout.boxes[device], target.block) if device in target.layout.boxes else ():
        yield (stage.groups[box[0].start], box[1:]) if stage.sink.partial else (stage.groups[0], box)


def run_merge(stage: MergeStage, execution: Execution) -> None:
    execution.preload(
        wanted
        for each in stage.batch
        for group, box in _merged_boxes(each, execution.device)
        for part in group
        for wanted in _state_boxes(each.sources, each.sink.monoid, part, box)
    )
    fold = _Folding(execution, stage.sink)
    for group, box in _merged_boxes(stage, execution.device):
        execution.tick()
        for part in group:
            fold.add(box, _stored_state(execution, stage.sources, stage.sink.monoid, part, box, part == group[0]))
        fold.flush()
    fold.publish()


class _Carry:
    """Where some fibers of a scan enter and leave this device's part of the axis."""

    def __init__(self, stage: ScanStage, execution: Execution, fibers: Box) -> None:
        self.last: np.ndarray | None = None
        """The result just before the next block."""
        self._end: tuple[np.ndarray, np.ndarray] | None = None
        if (carries := stage.carries) is None:
            return
        part = carries.layout.boxes[execution.device][0].start

        def relayed() -> np.ndarray:
            assert stage.relay is not None
            return execution.read(stage.relay, stage.dtype, (range(part - 1, part), *fibers))[0, ...]

        if not stage.totals:
            self.last = relayed() if part else None
            return
        monoid = stage.monoid
        totals = (_stored_state(execution, stage.totals, monoid, each, fibers) for each in range(part + 1))
        before = functools.reduce(monoid.merge, itertools.islice(totals, part)) if part else None
        if before:
            self.last = np.array(monoid.finish(before))
        if before and isinstance(monoid, BoundedTotal) and (is_unsure := monoid.may_leave_range(before)).any():
            self.last = np.where(is_unsure, relayed(), monoid.finish(before))
        if part + 1 < carries.layout.shape[0] and not monoid.exact:
            own = next(totals)
            through = monoid.merge(before, own) if before else own
            direction = scan_direction(monoid, own, through)
            self._end = (monoid.finish(through), direction) if direction.any() else None

    def leave(self, rows: np.ndarray) -> None:
        """Takes a block's results, and holds a monotonic scan within the total that the next device starts from."""
        if self._end is not None:
            hold_within(rows, *self._end)
        self.last = np.array(rows[-1, ...])


def run_scan(stage: ScanStage, execution: Execution) -> None:
    op, axis = stage.op, stage.op.axis
    evaluator = Evaluator(stage.loop, execution)
    output = Output(execution, stage.target, stage.dtype)
    relay = stage.relay and Output(execution, stage.relay, stage.dtype)
    for box in evaluator.blocks():
        assert evaluator.shard is not None
        fibers = box[:axis] + box[axis + 1 :]
        if box[axis].start == evaluator.shard[axis].start:
            carry = _Carry(stage, execution, fibers)
        out = execution.empty(shape_of(box), stage.dtype)
        scan_block(op.ufunc, evaluator.operands(box)[0], axis, carry.last, out)
        carry.leave(np.moveaxis(out, axis, 0))
        output.put(box, out)
        if relay and box[axis].stop == evaluator.shard[axis].stop:
            relay.put((relay.target.layout.boxes[execution.device][0], *fibers), np.asarray(carry.last)[None])
    output.publish()
    if relay:
        relay.publish()
