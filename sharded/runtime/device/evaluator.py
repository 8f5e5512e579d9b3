"""Evaluates boxes of a loop's steps: one rule for each kind of step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.fused.copying import Copier, compiled_copy, plain_copy
from sharded.kernels.fused.runner import FusedKernel
from sharded.kernels.points import interleave
from sharded.kernels.user_functions import checked_block
from sharded.runtime.device.context import Execution
from sharded.runtime.device.foresight import Foresight
from sharded.runtime.device.places import PLACES, around, is_in, reshaped_pieces, reshaped_view
from sharded.runtime.device.point_reader import PointReader, arrange
from sharded.runtime.device.prefetch import Fetches, FileReader, Prefetcher
from sharded.runtime.device.tasks import Need, tasks_for
from sharded.runtime.memory.block_store import Block
from sharded.sharding.box import (
    Box,
    blocks,
    index_within,
    part_of,
    shape_of,
    size_of,
)
from sharded.stages.ir import Argument, Fused, Loop, Read
from sharded.stages.needs import Step, boxes_needed, overlapping_pieces, shows_through

Blocks = list[np.ndarray]
_COPY_OPERATIONS = 4
"""What NumPy takes to copy an element between strides, in the units of `Limits.compile_above`."""


class Evaluator:
    """Goes through a device's blocks of a loop, and computes the operands for each.

    If it `streams`, the places that it is given are written past the caches.
    """

    def __init__(self, loop: Loop, execution: Execution, streams: bool = False) -> None:
        self.loop, self.steps, self.execution = loop, loop.steps, execution
        self.shard: Box | None = loop.layout.boxes.get(execution.device)
        reads_of = None
        if loop.window_bytes:
            scout = Evaluator(replace(loop, window_bytes=0, looks_ahead=False, fixed=frozenset()), execution)
            reads_of = Foresight(loop, scout.evaluate, scout._points()).reads_of
        self._files = FileReader(loop, execution, reads_of)
        self._kernels: dict[tuple[int, bool], FusedKernel] = {}
        is_large = _COPY_OPERATIONS * loop.layout.shard_size > execution.limits.compile_above
        self._streams = streams and is_large
        self.copy: Copier = compiled_copy if is_large else plain_copy
        self._copy_to_place: Copier = functools.partial(compiled_copy, streams=True) if self._streams else self.copy
        self._place: np.ndarray | None = None
        """That of the step being computed."""
        self._assembled: np.ndarray | None = None
        """A block that only one step will see. A chain of writes then copies it once, not once for each."""
        self._prefetcher = Prefetcher(loop, execution) if loop.looks_ahead and self.shard else None
        self._fetches: Fetches = {}
        fixed = loop.fixed_boxes(execution.device) if self.shard else ()
        self._fixed: dict[tuple[Read, Box], np.ndarray | None] = {(loop.reads[i], box): None for i, box in fixed}
        self._joins_columns = not (self._prefetcher or fixed)  # which go by the boxes that steps need

    def blocks(self) -> Iterator[Box]:
        if self.shard is not None:
            for box in blocks(self.shard, self.loop.block, self.loop.order):
                self.execution.tick()
                yield box

    def operands(self, box: Box, place: np.ndarray | None = None) -> Blocks:
        """None of them may be written to. A lone operand may be made in its `place`."""
        steps = self.steps
        self._files.reach(box)
        if self._prefetcher:
            self._fetches = self._prefetcher.reach(box)
        return self.evaluate([(i, own.of_box(box, steps[i].shape)) for i, own in self.loop.operands], place)

    def fill(self, place: np.ndarray, block: np.ndarray) -> None:
        if not is_in(place, block):
            self._copy_to_place(place, block)

    def masked(self, box: Box) -> Sequence[np.ndarray]:
        """The operands of a selection, an array and a mask, without rows that the mask saves evaluating."""
        if not self._mask_saves_work:
            return self.operands(box)
        (table, _), (mask, _) = self.loop.operands
        return self._points().masked(table, box, self.evaluate([(mask, box[:1])])[0])

    @functools.cached_property
    def _mask_saves_work(self) -> bool:
        """Whether the rows come from files or from nothing, and not mostly from what the mask reads anyway."""
        sources = {index for index, step in enumerate(self.steps) if isinstance(step.op, p.File | p.Iota)}
        if not sources or self.shard is None:
            return False
        rows, mask = (boxes_needed(self.steps, [own], self.shard, sources) for own in self.loop.operands)
        needed, shared = {index for index, _ in rows}, 0
        for index, box in mask:
            step, grain = self.steps[index], shape_of(box)
            if isinstance(step.op, p.File):
                stored = step.op.stored
                grain = stored.chunks or self.execution.limits.disk_grain(stored.file_shape, step.dtype, stored.order)
            shared += (index in needed) * math.prod(map(max, grain, shape_of(box)))
        return sum(size_of(box) for _, box in rows) > 2 * shared

    def unchanged_block(self, box: Box) -> Block | None:
        """The stored block that the only operand equals in this box, if there is one."""
        step = self.steps[self.loop.operands[0][0]]
        while (base := shows_through(step)) is not None:
            if isinstance(step.op, p.Assemble) and overlapping_pieces(step.op, box):
                return None
            step = self.steps[base]
        return self.execution.own_block(step.op, box) if isinstance(step.op, Read) else None

    def evaluate(self, wanted: Sequence[Need], place: np.ndarray | None = None) -> Blocks:
        """Finds every box that is needed, users first, and then computes each once, inputs first."""
        tasks, uses = tasks_for(self.steps, wanted, self._joins_columns)
        places = {} if place is None else self._places(tasks, uses, place)
        values: dict[Need, np.ndarray] = {}
        for task, needs in reversed(tasks):
            self._place = places.get(task) if places else None
            if needs and needs[0][0] == task[0]:
                values[task] = values[needs[0]][index_within(task[1], needs[0][1])]
            else:
                values[task] = self._compute(self.steps[task[0]], task[1], [values[need] for need in needs])
            if uses[task] > 1 and values[task] is self._assembled:
                self._assembled = None
            for need in needs:
                uses[need] -= 1
                if not uses[need]:
                    del values[need]
        self._assembled = self._place = None
        self.execution.check()  # a function that was given up may still return, when another thread has the store
        return [values[need] for need in wanted]

    def _places(
        self, tasks: Sequence[tuple[Need, Sequence[Need]]], uses: dict[Need, int], place: np.ndarray
    ) -> dict[Need, np.ndarray]:
        """Hands the first task's place down to the boxes that nothing else needs."""
        places, steps = {tasks[0][0]: place}, self.steps
        for task, needs in tasks:
            step = steps[task[0]]
            if needs and task in places and (divide := PLACES.get(type(step.op))):
                for need, own in zip(needs, divide(step, step.op, steps[step.inputs[0]].shape, task[1], places[task])):
                    if own is not None and uses[need] == 1 and steps[need[0]].dtype == own.dtype:
                        places[need] = own
        return places

    def _compute(self, step: Step, box: Box, inputs: Blocks) -> np.ndarray:
        if not all(box):
            return np.empty(shape_of(box), step.dtype)
        try:
            return RULES[type(step.op)](self, step, step.op, box, inputs)
        except Exception:
            if self.execution.origin is None:
                self.execution.origin = step.origin
            raise

    def _read(self, step: Step, op: Read, box: Box, inputs: Blocks) -> np.ndarray:
        if self._fetches and (fetch := self._fetches.pop((op, box), None)):
            return fetch.result()
        if self._fixed and (op, box) in self._fixed:
            if (kept := self._fixed[op, box]) is None:
                kept = self._fixed[op, box] = self.execution.read(op, step.dtype, box)
            return kept
        copy = self.copy if self._place is None else self._copy_to_place
        return self.execution.read(op, step.dtype, box, self._place, copy)

    def _argument(self, step: Step, op: Argument, box: Box, inputs: Blocks) -> np.ndarray:
        return part_of(self.execution.arguments[op.number], box)

    def _iota(self, step: Step, op: p.Iota, box: Box, inputs: Blocks) -> np.ndarray:
        return np.arange(box[0].start, box[0].stop, box[0].step, dtype=step.dtype)

    def _file(self, step: Step, op: p.File, box: Box, inputs: Blocks) -> np.ndarray:
        out = self._place
        out = out if out is not None and out.flags.c_contiguous else self.execution.empty(shape_of(box), step.dtype)
        self.execution.state.counts["bytes_read"] += self._files.read(op.stored, box, out)
        return out

    def _callback(self, step: Step, op: p.Callback, box: Box, inputs: Blocks) -> np.ndarray:
        index = tuple(
            slice(None)
            if len(span) == length
            else slice(span.start, span[-1] + 1, span.step if span.step > 1 else None)
            for span, length in zip(box, step.shape)
        )
        return checked_block(op.function(index), shape_of(box), step.dtype, f"the callback, given {index},")

    def _same(self, step: Step, op: p.Primitive, box: Box, inputs: Blocks) -> np.ndarray:
        return inputs[0]

    def _view(self, step: Step, op: p.View, box: Box, inputs: Blocks) -> np.ndarray:
        return arrange(inputs[0], op.map, shape_of(box))

    def _fused(self, step: Step, op: Fused, box: Box, inputs: Blocks) -> np.ndarray:
        kernel = self._kernel(op, self._streams and self._place is not None)
        if not op.program.folds:
            out = self.execution.empty(shape_of(box), step.dtype) if self._place is None else self._place
            kernel.run(inputs, [out], box, op.space)
            return out
        (fold,) = op.program.folds
        fibers = interleave(fold.axes, [range(op.space[axis]) for axis in fold.axes], box)
        return fold.monoid.finish(kernel.run(inputs, [], fibers, op.space)[0])

    def _blockwise(self, step: Step, op: p.Blockwise, box: Box, inputs: Blocks) -> Any:
        if op.results:
            results = run_kernel(op, inputs)
            if not isinstance(results, tuple | list) or len(results) != op.results:
                raise ValueError(f"{op.name} must return a tuple of {op.results} arrays, as its signature says")
            return results
        computed = tuple(
            range(length) if label in op.whole else range(span[0], span[-1] + 1) if extra else span
            for label, span, length, extra in zip(op.output, box, step.shape, op.halo or (0,) * len(box))
        )
        block = checked_block(run_kernel(op, inputs), shape_of(computed), step.dtype, op.name)
        return block[index_within(box, computed)]

    def _result(self, step: Step, op: p.Result, box: Box, inputs: Blocks) -> np.ndarray:
        shared = op.map.axes
        computed = tuple(box[axis] if axis in shared else range(length) for axis, length in enumerate(step.shape))
        block = checked_block(inputs[0][op.index], shape_of(computed), step.dtype, self.steps[step.inputs[0]].op.name)
        return block[index_within(box, computed)]

    def _assemble(self, step: Step, op: p.Assemble, box: Box, inputs: Blocks) -> np.ndarray:
        if len(inputs) == 1:
            return inputs[0]
        parts = overlapping_pieces(op, box)
        base = inputs[-1] if len(inputs) > len(parts) else None
        out = self._place
        fill: Copier = self.fill
        if out is None:
            if base is None or base is not self._assembled:
                self._assembled = self.execution.empty(shape_of(box), step.dtype)
            out, fill = self._assembled, self.copy
        if base is not None and base is not out:
            for index in around(parts[0][1], box) if is_in(self._place, inputs[0]) else [...]:
                fill(out[index], base[index])
        for (_, part), piece in zip(parts, inputs):
            fill(out[index_within(part, box)], piece)
        return out

    def _reshape(self, step: Step, op: p.Reshape, box: Box, inputs: Blocks) -> np.ndarray:
        if len(inputs) == 1 and (view := reshaped_view(inputs[0], shape_of(box))) is not None:
            return view
        source, out = self.steps[step.inputs[0]].shape, self._place
        fill: Copier = self.fill
        if out is None or (pieces := reshaped_pieces(step, source, box, out)) is None:
            out, fill = self.execution.empty(shape_of(box), step.dtype), self.copy
            pieces = reshaped_pieces(step, source, box, out) or []
        for place, piece in zip(pieces, inputs, strict=True):
            fill(place, piece)
        return out

    def _gather(self, step: Step, op: p.Gather, box: Box, inputs: Blocks) -> np.ndarray:
        indices = [index.reshape(-1) for index in inputs]
        return self._points().take(step.inputs[0], op.axes, indices, box[inputs[0].ndim :]).reshape(shape_of(box))

    def _points(self) -> PointReader:
        return PointReader(
            self.steps, self.execution, self._files, lambda *need: self.evaluate([need])[0], self._kernel
        )

    def _kernel(self, op: Fused, streams: bool = False) -> FusedKernel:
        if (kernel := self._kernels.get((id(op), streams))) is None:
            kernel = self._kernels[id(op), streams] = FusedKernel(op.program, op.large, streams)
        return kernel


RULES: dict[type, Callable[[Evaluator, Step, Any, Box, Blocks], np.ndarray]] = {
    Read: Evaluator._read,
    Argument: Evaluator._argument,
    Fused: Evaluator._fused,
    p.Iota: Evaluator._iota,
    p.File: Evaluator._file,
    p.Callback: Evaluator._callback,
    p.Pin: Evaluator._same,
    p.Result: Evaluator._result,
    p.View: Evaluator._view,
    p.Blockwise: Evaluator._blockwise,
    p.ByGroup: Evaluator._blockwise,
    p.Assemble: Evaluator._assemble,
    p.Reshape: Evaluator._reshape,
    p.Gather: Evaluator._gather,
}


def run_kernel(op: p.Blockwise, inputs: Blocks) -> Any:
    """What a kernel returns. Stored blocks are shared, so it gets views that it cannot write to."""
    views = [block.view() for block in inputs]
    for view in views:
        view.flags.writeable = False
    return op.kernel(*views)
