"""Runs the stages whose data movement is known in advance: fused passes, merges and scans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from sharded.graph.primitives import Blockwise
from sharded.kernels.fused import FusedKernel
from sharded.kernels.magnitudes import BoundedTotal, scan_monoid
from sharded.kernels.monoids import Accumulator, Monoid, State
from sharded.kernels.scanning import hold_within, scan_block
from sharded.planner.demand import followed_box
from sharded.planner.reads import cells_of
from sharded.planner.stages import Compute, FoldSink, Fused, Merge, Read, ScanStage, Write, state_dtype
from sharded.runtime.buffers import is_pooled
from sharded.runtime.evaluator import Blocks, Evaluator, run_kernel
from sharded.runtime.execution import Execution
from sharded.sharding.box import Box, Shape, blocks, index_within, shape_of


class Output:
    """This device's shard of an array that a stage is making."""

    def __init__(self, execution: Execution, target: Read, dtype: np.dtype) -> None:
        self.execution, self.target = execution, target
        self.shard = execution.new_shard(target, dtype)

    def put(self, box: Box, data: np.ndarray) -> None:
        self.execution.store.put(self.shard, box, data, self.target.block)

    def share_unchanged(self, evaluator: Evaluator, box: Box) -> bool:
        """Takes over the block of the array that this one is a changed copy of, if it is the same here."""
        fits = len(list(zip(range(2), blocks(box, self.target.block)))) == 1
        if block := fits and evaluator.unchanged_block(box):
            self.execution.store.share(self.shard, box, block)
        return bool(block)

    def publish(self, notes: object = None) -> None:
        self.shard.notes = notes
        self.execution.publish(self.target)


class _Folding:
    """Merges the states of a reduction, and stores each part of the result once it is complete."""

    def __init__(self, execution: Execution, sink: FoldSink) -> None:
        self.sink = sink
        self.output = Output(execution, sink.target, state_dtype(sink.monoid) if sink.partial else sink.monoid.dtype)
        self._part = sink.target.layout.boxes.get(execution.device, ())[:1]
        self._pending: dict[Box, Accumulator] = {}

    def kept(self, box: Box) -> Box:
        return tuple([span for axis, span in enumerate(box) if axis not in self.sink.axes])

    def add(self, box: Box, state: State) -> None:
        if (accumulator := self._pending.get(box)) is None:
            accumulator = self._pending[box] = Accumulator(self.sink.monoid)
        accumulator.add(state)

    def flush(self) -> None:
        for box, accumulator in self._pending.items():
            state = accumulator.result()
            if self.sink.partial:
                self.output.put(self._part + box, _packed(state, self.output.shard.dtype)[None])
            else:
                self.output.put(box, np.asarray(self.sink.monoid.finish(state)))
        self._pending.clear()


def _packed(state: State, dtype: np.dtype) -> np.ndarray:
    if len(state) == 1:
        return state[0]
    records = np.empty(state[0].shape, dtype)
    for name, part in zip(dtype.names or (), state):
        records[name] = part
    return records


def _stored_state(execution: Execution, parts: Read, monoid: Monoid, part: int, box: Box) -> State:
    records = execution.read(parts, state_dtype(monoid), (range(part, part + 1), *box))[0, ...]
    names = records.dtype.names if len(monoid.state_dtypes) > 1 else None
    return tuple(np.array(records[name]) for name in names) if names else (np.array(records),)


class _Kernel:
    """One of a pass's kernels, with the folds that its states go to."""

    def __init__(self, op: Fused | Blockwise, shape: Shape, folds: Sequence[_Folding]) -> None:
        self._op, self._shape, self._folds = op, shape, folds
        self._fused = FusedKernel(op.program, op.large) if isinstance(op, Fused) else None

    def run(self, operands: Blocks, outs: Blocks, box: Box) -> None:
        if isinstance(self._op, Blockwise):
            (fold,) = self._folds
            result = run_kernel(self._op, operands, shape_of(fold.kept(box)), fold.sink.monoid.dtype)
            states = [_lift_whole(fold.sink.monoid, result)]
        else:
            assert self._fused is not None
            states = self._fused.run(operands, outs, box, self._shape)
        for fold, state in zip(self._folds, states):
            fold.add(fold.kept(box), state)


def run_compute(stage: Compute, execution: Execution) -> None:
    sweep, op = stage.sweep, stage.kernel
    evaluator = Evaluator(sweep, execution)
    outputs = [
        execution.order.drafts[target.number] if isinstance(target, Write) else Output(execution, target, dtype)
        for target, dtype in stage.stores
    ]
    folds = [_Folding(execution, sink) for sink in stage.folds]
    own_folds = folds[: len(folds) - len(stage.guests)]
    # A fold whose axes vary fastest is complete, for the blocks so far, each time they reach their end.
    streaming = [
        fold for fold in own_folds if set(sweep.order[len(sweep.order) - len(fold.sink.axes) :]) == set(fold.sink.axes)
    ]
    kernel = _Kernel(op, sweep.layout.shape, own_folds)
    guests = [(g, _Kernel(g.kernel, g.shape, [fold])) for g, fold in zip(stage.guests, folds[len(own_folds) :])]
    is_copy = isinstance(op, Fused) and op.is_copy
    for box in evaluator.blocks():
        if is_copy and isinstance(outputs[0], Output) and outputs[0].share_unchanged(evaluator, box):
            continue
        cells = cells_of(box, sweep.seams) if sweep.seams else [box]
        outs: Blocks = []
        for cell in cells:
            operands = evaluator.operands(cell)
            if is_copy and cell is box and (is_pooled(operands[0]) or not isinstance(outputs[0], Output)):
                outs = operands
                break
            for guest, own in reversed(guests):
                own.run(operands[-guest.operands :], [], followed_box(guest.follows, cell, guest.shape))
                del operands[-guest.operands :]
            outs = outs or [execution.empty(shape_of(box), dtype) for _, dtype in stage.stores]
            kernel.run(operands, outs if cell is box else [out[index_within(cell, box)] for out in outs], cell)
            del operands
        for output in outputs:
            if isinstance(output, Output):
                output.put(box, outs.pop(0))
            else:
                output.write(box, outs.pop(0))
        for fold in streaming:
            assert evaluator.shard is not None
            if all(box[axis].stop == evaluator.shard[axis].stop for axis in fold.sink.axes):
                fold.flush()

    for fold in folds:
        fold.flush()
    for output in (*outputs, *(fold.output for fold in folds)):
        if isinstance(output, Output):
            output.publish()


def _lift_whole(monoid: Monoid, result: np.ndarray) -> State:
    """The state of a result that a kernel has reduced itself."""
    (dtype,) = monoid.state_dtypes
    return (result.astype(dtype, copy=False),)


def _merged_boxes(stage: Merge, device: int) -> Iterator[tuple[range, Box]]:
    """For each of a device's blocks of the result: the parts that it merges, and its box in each."""
    target = stage.sink.target
    for box in blocks(target.layout.boxes[device], target.block) if device in target.layout.boxes else ():
        yield (stage.groups[box[0].start], box[1:]) if stage.sink.partial else (stage.groups[0], box)


def run_merge(stage: Merge, execution: Execution) -> None:
    execution.preload(
        (each.source, state_dtype(each.sink.monoid), (range(part, part + 1), *lanes))
        for each in stage.batch
        for group, lanes in _merged_boxes(each, execution.device)
        for part in group
    )
    fold = _Folding(execution, stage.sink)
    for group, lanes in _merged_boxes(stage, execution.device):
        execution.tick()
        for part in group:
            fold.add(lanes, _stored_state(execution, stage.source, stage.sink.monoid, part, lanes))
        fold.flush()
    fold.output.publish()


class _Seams:
    """Where some lanes of a scan enter and leave this device's part of the axis."""

    def __init__(self, stage: ScanStage, execution: Execution, lanes: Box) -> None:
        self.carry: np.ndarray | None = None
        """The result just before the next block."""
        self._end: tuple[np.ndarray, np.ndarray] | None = None
        if stage.carries is None:
            return
        carries, part = stage.carries, stage.carries.layout.boxes[execution.device][0].start

        def relayed() -> np.ndarray:
            assert stage.relay is not None
            return execution.read(stage.relay, stage.dtype, (range(part - 1, part), *lanes))[0, ...]

        if not stage.op.associative:
            self.carry = relayed() if part else None
            return
        monoid = scan_monoid(stage.op.ufunc, stage.dtype)
        totals = (_stored_state(execution, carries, monoid, each, lanes) for each in range(part + 1))
        before = functools.reduce(monoid.merge, itertools.islice(totals, part)) if part else None
        if before:
            self.carry = np.array(monoid.finish(before))
        if not isinstance(monoid, BoundedTotal):
            return
        if before and (is_unsure := monoid.may_leave_range(before)).any():
            self.carry = np.where(is_unsure, relayed(), monoid.finish(before))
        if part + 1 < carries.layout.shape[0]:
            own = next(totals)
            through = monoid.merge(before, own) if before else own
            direction = np.where(monoid.may_leave_range(through), 0, monoid.direction(own))
            self._end = (monoid.finish(through), direction) if direction.any() else None

    def leave(self, rows: np.ndarray) -> None:
        """Takes a block's results, and holds a monotonic sum within the total that the next device starts from."""
        if self._end is not None:
            hold_within(rows, *self._end)
        self.carry = np.array(rows[-1, ...])


def run_scan(stage: ScanStage, execution: Execution) -> None:
    op, axis = stage.op, stage.op.axis
    evaluator = Evaluator(stage.sweep, execution)
    output = Output(execution, stage.target, stage.dtype)
    relay = stage.relay and Output(execution, stage.relay, stage.dtype)
    for box in evaluator.blocks():
        assert evaluator.shard is not None
        lanes = box[:axis] + box[axis + 1 :]
        if box[axis].start == evaluator.shard[axis].start:
            seams = _Seams(stage, execution, lanes)
        out = execution.empty(shape_of(box), stage.dtype)
        scan_block(op.ufunc, evaluator.operands(box)[0], axis, seams.carry, out)
        seams.leave(np.moveaxis(out, axis, 0))
        output.put(box, out)
        if relay and box[axis].stop == evaluator.shard[axis].stop:
            relay.put((relay.target.layout.boxes[execution.device][0], *lanes), np.asarray(seams.carry)[None])
    output.publish()
    if relay:
        relay.publish()
