"""Prepares the calls that make boxes of a loop's steps: one rule for each kind of step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.dynamic import prepare_slice
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import is_narrow
from sharded.kernels.fused.copying import Copier, compiled_copy, plain_copy
from sharded.kernels.fused.runner import FusedKernel
from sharded.kernels.points import interleave
from sharded.kernels.user_functions import checked_block
from sharded.runtime.device.context import Execution, prepare_read
from sharded.runtime.device.places import PLACES, is_in, prepare_pieces, reshaped_view
from sharded.runtime.device.point_reader import PointReader, prepare_arrangement
from sharded.runtime.device.prefetch import Fetches, FileReader
from sharded.runtime.device.script import CALL_BYTES, EXECUTION, NOTHING, SOURCES, Register, Script
from sharded.runtime.device.state import DeviceState
from sharded.runtime.device.tasks import Need, Tasks, borders_suffice, solid_piece, tasks_for
from sharded.runtime.memory.buffer_pool import is_pooled
from sharded.sharding.box import (
    Box,
    Shape,
    around,
    as_slices,
    index_within,
    intersect,
    part_of,
    shape_of,
    whole,
    within,
)
from sharded.stages.loop import Argument, Fused, Loop, Read
from sharded.stages.needs import Step, overlapping_pieces

Place = np.ndarray | None
Write = tuple[tuple, np.ndarray]
"""An index, and the piece that goes there."""
Registers = Sequence[Register]
_COPY_OPERATIONS = 4
"""What NumPy takes to copy an element between strides, in the units of `Limits.compile_above`."""


class Sources:
    """What one run of a loop has read ahead, or keeps for later blocks."""

    execution: Execution
    files: FileReader
    fetches: Fetches
    fixed: dict[tuple[Read, Box], np.ndarray]


class Preparer:
    """Writes scripts for a device's part in a loop. If it `streams`, places are written past the caches.

    A rule adds the calls that make a box of its step from the registers of its inputs, and returns the register of the
    result. It may make that in its place, if it has one and that is not None in the run.
    """

    def __init__(
        self, loop: Loop, state: DeviceState, streams: bool = False, loose: frozenset[int] = frozenset()
    ) -> None:
        self.loose = loose
        self.loop, self.steps, self.state, self.empty = loop, loop.steps, state, state.store.pool.empty
        self.shard: Box | None = loop.layout.boxes.get(state.device)
        self._kernels: dict[tuple[int, bool], FusedKernel] = {}
        is_large = _COPY_OPERATIONS * loop.layout.shard_size > state.limits.compile_above
        self._streams = streams and is_large
        self.copy: Copier = compiled_copy if is_large else plain_copy
        self._copy_to_place: Copier = functools.partial(compiled_copy, streams=True) if self._streams else self.copy
        fixed = loop.fixed_boxes(state.device) if self.shard and loop.fixed else ()
        self._fixed = {(loop.reads[index], box) for index, box in fixed}
        self._is_free = not (loop.looks_ahead or loop.window_bytes or fixed)  # which go by the boxes that steps need
        self._assembled: Register | None = None
        """A block that only one step will see. A chain of writes then copies it once, not once for each."""
        self._ahead: list[tuple[int, int, Box]] | None = None
        """The small boxes of peers that the script asks for as it begins."""

    def begin(self, given: int = NOTHING + 1) -> Script:
        self.script, self._ahead = Script(given), None
        self.add = self.script.add
        if not (self.state.peers.gives_views or self.loop.looks_ahead):
            ahead = self._ahead = []
            self.add(lambda execution: ahead and execution.ask_ahead(ahead), EXECUTION)
        return self.script

    def allocate(self, box: Box, dtype: np.dtype) -> Register:
        return self.add(self.state.store.pool.maker(shape_of(box), dtype))

    def operands(self, box: Box) -> list[Need]:
        steps = self.steps
        return [(index, own.of_box(box, steps[index].shape)) for index, own in self.loop.operands]

    def evaluate(self, sources: Sources, wanted: Sequence[Need]) -> list[np.ndarray]:
        """Prepares and runs at once, for boxes that the data decides."""
        return self.begin().finish(self.make(wanted)).run(sources.execution, sources, None)

    def make(self, wanted: Sequence[Need], places: Mapping[Need, Register] | None = None) -> list[Register]:
        """Finds every box that is needed, users first, and then makes each once, inputs first."""
        steps, script = self.steps, self.script
        tasks, uses = tasks_for(steps, wanted, self.loop.layout if self._is_free else None)
        places = self._handed_down(tasks, uses, dict(places)) if places else {}
        made: dict[Need, Register] = {}
        for task, needs in reversed(tasks):
            index, box = task
            step = steps[index]
            script.origin = step.origin
            if needs and needs[0][0] == index:
                own = script.add(itemgetter(index_within(box, needs[0][1])), made[needs[0]])
            elif all(box):
                own = RULES[type(step.op)](
                    self, step, step.op, box, [made[x] for x in needs], places.get(task, NOTHING)
                )
            else:
                own = self.allocate(box, step.dtype)
            if own == self._assembled and uses[task] > 1:
                self._assembled = None
            made[task] = own
        self._assembled = script.origin = None
        return [made[need] for need in wanted]

    def fill(self, place: Register, block: Register, or_take: bool) -> Register:
        """The place with the block in it; `or_take` the block instead, if that is a buffer of the pool already."""
        copy = self._copy_to_place

        def fill(place: np.ndarray, block: np.ndarray) -> np.ndarray:
            if block is not place and not is_in(place, block):
                if or_take and is_pooled(block):
                    return block
                copy(place, block)
            return place

        return self.add(fill, place, block)

    def points(self, sources: Sources) -> PointReader:
        def evaluate(index: int, box: Box) -> np.ndarray:
            return self.evaluate(sources, [(index, box)])[0]

        return PointReader(self.steps, sources.execution, sources.files, evaluate, self._kernel)

    def _handed_down(self, tasks: Tasks, uses: dict[Need, int], places: dict[Need, Register]) -> dict[Need, Register]:
        """Hands places down to the boxes that nothing else needs."""
        steps = self.steps
        for task, needs in tasks:
            step = steps[task[0]]
            if needs and task in places and (divide := PLACES.get(type(step.op))):
                for need, view in zip(needs, divide(step, step.op, steps[step.inputs[0]].shape, task[1])):
                    if view is not None and uses[need] == 1 and steps[need[0]].dtype == step.dtype:
                        places[need] = self.add(lambda out, view=view: out if out is None else view(out), places[task])
        return places

    def _kernel(self, op: Fused, streams: bool = False) -> FusedKernel:
        if (kernel := self._kernels.get((id(op), streams))) is None:
            kernel = FusedKernel(op.program, op.large, streams, compile_above=self.state.limits.compile_above)
            self._kernels[id(op), streams] = kernel
        return kernel

    def _read(self, step: Step, op: Read, box: Box, inputs: Registers, place: Register) -> Register:
        if (slot := op.slot) in self.loose:
            block = self.add(lambda execution: execution.loose[slot], EXECUTION)
            return self._part(block, box, op.layout.boxes[self.state.device])
        key, copy = (op, box), self.copy if place == NOTHING else self._copy_to_place
        if not (self._fixed or self.loop.looks_ahead):
            read = prepare_read(self.state, op, step.dtype, box, copy, self.script, self._ahead)
            return self.add(read, EXECUTION, place)
        read = prepare_read(
            self.state, op, step.dtype, box, copy, self.script, None if key in self._fixed else self._ahead
        )

        def kept(sources: Sources) -> np.ndarray:
            if key not in sources.fixed:
                sources.fixed[key] = read(sources.execution, None)
            return sources.fixed[key]

        def fetched(sources: Sources, out: Place) -> np.ndarray:
            fetch = sources.fetches.pop(key, None) if sources.fetches else None
            return fetch.result() if fetch else read(sources.execution, out)

        if self._fixed and key in self._fixed:
            return self.add(kept, SOURCES)
        return self.add(fetched, SOURCES, place) if self.loop.looks_ahead else self.add(read, EXECUTION, place)

    def _argument(self, step: Step, op: Argument, box: Box, inputs: Registers, place: Register) -> Register:
        number = op.number
        value = self.add(lambda execution: execution.arguments[number], EXECUTION)
        return value if box == whole(step.shape) else self.add(itemgetter(as_slices(box)), value)

    def _iota(self, step: Step, op: p.Iota, box: Box, inputs: Registers, place: Register) -> Register:
        return self.add(functools.partial(np.arange, box[0].start, box[0].stop, box[0].step, dtype=step.dtype))

    def _file(self, step: Step, op: p.File, box: Box, inputs: Registers, place: Register) -> Register:
        def read(sources: Sources, out: Place) -> np.ndarray:
            execution = sources.execution
            out = out if out is not None and out.flags.c_contiguous else execution.empty(shape_of(box), step.dtype)
            execution.state.counts["bytes_read"] += sources.files.read(op.stored, box, out)
            return out

        return self.add(read, SOURCES, place)

    def _callback(self, step: Step, op: p.Callback, box: Box, inputs: Registers, place: Register) -> Register:
        index = tuple(
            slice(None)
            if len(span) == length
            else slice(span.start, span[-1] + 1, span.step if span.step > 1 else None)
            for span, length in zip(box, step.shape)
        )
        shape, name = shape_of(box), f"the callback, given {index},"
        return self.add(lambda: checked_block(op.function(index), shape, step.dtype, name))

    def _same(self, step: Step, op: p.Primitive, box: Box, inputs: Registers, place: Register) -> Register:
        return inputs[0]

    def _view(self, step: Step, op: p.View | p.DynamicSlice, box: Box, inputs: Registers, place: Register) -> Register:
        register = inputs[0]
        for function in prepare_arrangement(op.map, shape_of(box)):
            register = self.add(function, register)
        return register

    def _fused(self, step: Step, op: Fused, box: Box, inputs: Registers, place: Register) -> Register:
        kernel = self._kernel(op, self._streams and place != NOTHING)
        if op.program.folds:
            (fold,) = op.program.folds
            fibers = interleave(fold.axes, [range(op.space[axis]) for axis in fold.axes], box)
            reduce, finish = kernel.over(fibers, op.space), fold.monoid.finish
            return self.add(lambda *operands: finish(reduce(operands, ())[0]), *inputs)
        run, make = kernel.over(box, op.space), self.state.store.pool.maker(shape_of(box), step.dtype)

        def compute(out: Place, *operands: np.ndarray) -> np.ndarray:
            out = make() if out is None else out
            run(operands, (out,))
            return out

        return self.add(compute, place, *inputs)

    def _blockwise(self, step: Step, op: p.Blockwise, box: Box, inputs: Registers, place: Register) -> Register:
        def several(*blocks: np.ndarray) -> Sequence[Any]:
            results = run_kernel(op, blocks)
            if not isinstance(results, tuple | list) or len(results) != op.results:
                raise ValueError(f"{op.name} must return a tuple of {op.results} arrays, as its signature says")
            return results

        if op.results:
            return self.add(several, *inputs)
        computed = tuple(
            range(length) if label in op.whole else range(span[0], span[-1] + 1) if extra else span
            for label, span, length, extra in zip(op.output, box, step.shape, op.halo or (0,) * len(box))
        )
        return self._part(self.add(prepare_kernel(op, shape_of(computed), step.dtype), *inputs), box, computed)

    def _result(self, step: Step, op: p.Result, box: Box, inputs: Registers, place: Register) -> Register:
        shared, name = op.map.axes, self.steps[step.inputs[0]].op.name
        computed = tuple(box[axis] if axis in shared else range(length) for axis, length in enumerate(step.shape))
        shape = shape_of(computed)
        block = self.add(lambda results: checked_block(results[op.index], shape, step.dtype, name), inputs[0])
        return self._part(block, box, computed)

    def _part(self, block: Register, part: Box, box: Box) -> Register:
        return block if part == box else self.add(itemgetter(index_within(part, box)), block)

    def _assemble(self, step: Step, op: p.Assemble, box: Box, inputs: Registers, place: Register) -> Register:
        if len(inputs) == 1:
            return inputs[0]
        parts, solid = overlapping_pieces(op, box), solid_piece(op, box)
        slabs = list(around(solid, box)) if solid else [box]
        indices = [index_within(part, box) for _, part in parts]
        borders = [index_within(slab, box) for slab in slabs] if len(inputs) > len(parts) else []
        if solid and borders and self._is_free and borders_suffice(self.steps, step, self.loop.layout):
            indices, borders = indices + borders, []  # each border is an input
        elif place == NOTHING and inputs[-1] == self._assembled and borders:
            place, borders = inputs[-1], []
        make = self.state.store.pool.maker(shape_of(box), step.dtype)
        is_own = place in (NOTHING, self._assembled)
        copy, plain = self.copy if is_own else self._copy_to_place, self.copy

        def assemble(place: Place, *blocks: np.ndarray) -> np.ndarray:
            out, fill = (make(), plain) if place is None else (place, copy)
            if borders and (is_own or not is_in(place, blocks[-1])):
                for index in borders:
                    fill(out[index], blocks[-1][index])
            for index, piece in zip(indices, blocks):
                if is_own or not is_in(place, piece):
                    fill(out[index], piece)
            return out

        assembled = self.add(assemble, place, *inputs)
        self._assembled = assembled if is_own else self._assembled
        return assembled

    def _dynamic_slice(self, step: Step, op: p.DynamicSlice, box: Box, inputs: Registers, place: Register) -> Register:
        source, copy = self.steps[step.inputs[0]], self.copy
        moved = prepare_slice(op, step.shape, source.shape, box)

        def read(execution: Execution, *starts: np.ndarray) -> np.ndarray:
            if isinstance(source.op, Argument):
                return part_of(execution.arguments[source.op.number], moved(starts))
            assert isinstance(source.op, Read)
            return execution.read(source.op, source.dtype, moved(starts), None, copy)

        return self._view(step, op, box, [self.add(read, EXECUTION, *inputs)], place)

    def _dynamic_update(self, step: Step, op: Any, box: Box, inputs: Registers, place: Register) -> Register:
        make, copy = self.state.store.pool.maker(shape_of(box), step.dtype), self.copy

        def update(place: Place, base: np.ndarray, write: Write | None) -> np.ndarray:
            if write is None:
                return base
            copy(out := make() if place is None else place, base)
            out[write[0]] = write[1]
            return out

        return self.add(update, place, inputs[0], self.dynamic_write(step, box, box, inputs[1:]))

    def dynamic_write(self, step: Step, box: Box, outer: Box, starts: Registers) -> Register:
        """What an update writes in a box, if anything, with its index in an `outer` one."""
        op, piece = step.op, step.inputs[0]
        assert isinstance(op, p.DynamicUpdate)
        moved = prepare_slice(op, self.steps[piece].shape, step.shape, whole(self.steps[piece].shape))
        latest: tuple[Box | None, Any] = None, None

        def write(sources: Sources, *starts: np.ndarray) -> Write | None:
            nonlocal latest
            if not all(part := intersect(box, filled := moved(starts))):
                return None
            if (needed := within(part, filled)) != latest[0]:
                latest = needed, self.begin().finish(self.make([(piece, needed)]))
            return index_within(part, outer), latest[1].run(sources.execution, sources, None)[0]

        self.script.nbytes += CALL_BYTES * piece
        self.script.origin, before = step.origin, self.script.origin
        written = self.add(write, SOURCES, *starts)
        self.script.origin = before
        return written

    def _reshape(self, step: Step, op: p.Reshape, box: Box, inputs: Registers, place: Register) -> Register:
        shape, source, empty = shape_of(box), self.steps[step.inputs[0]].shape, self.empty
        views = functools.cache(lambda: prepare_pieces(step, source, box))
        copy, plain = self._copy_to_place, self.copy

        def reshape(place: Place, *blocks: np.ndarray) -> np.ndarray:
            if len(blocks) == 1 and (view := reshaped_view(blocks[0], shape)) is not None:
                return view
            if place is None or views()[0](place) is None:
                place = None
            out, fill = (empty(shape, step.dtype), plain) if place is None else (place, copy)
            for view_of, piece in zip(views(), blocks, strict=True):
                if not is_in(place, piece):
                    fill(view_of(out), piece)
            return out

        return self.add(reshape, place, *inputs)

    def _gather(self, step: Step, op: p.Gather, box: Box, inputs: Registers, place: Register) -> Register:
        def gather(sources: Sources, *indices: np.ndarray) -> np.ndarray:
            flat, rest = [index.reshape(-1) for index in indices], box[indices[0].ndim :]
            return self.points(sources).take(step.inputs[0], op.axes, flat, rest).reshape(shape_of(box))

        return self.add(gather, SOURCES, *inputs)


RULES: dict[type, Callable[[Preparer, Step, Any, Box, Registers, Register], Register]] = {
    Read: Preparer._read,
    Argument: Preparer._argument,
    Fused: Preparer._fused,
    p.Iota: Preparer._iota,
    p.File: Preparer._file,
    p.Callback: Preparer._callback,
    p.Pin: Preparer._same,
    p.Result: Preparer._result,
    p.View: Preparer._view,
    p.Blockwise: Preparer._blockwise,
    p.ByGroup: Preparer._blockwise,
    p.Assemble: Preparer._assemble,
    p.DynamicSlice: Preparer._dynamic_slice,
    p.DynamicUpdate: Preparer._dynamic_update,
    p.Reshape: Preparer._reshape,
    p.Gather: Preparer._gather,
}


def run_kernel(op: p.Blockwise, inputs: Sequence[np.ndarray]) -> Any:
    """What a kernel returns. Stored blocks are shared, so it gets views that it cannot write to."""
    views = [block.view() for block in inputs]
    for view in views:
        view.setflags(write=False)
    return op.kernel(*views)


def prepare_kernel(op: p.Blockwise, shape: Shape, dtype: np.dtype) -> Callable[..., np.ndarray]:
    """A call of a kernel that is to return a block of this shape and type."""

    def call(*blocks: np.ndarray) -> np.ndarray:
        result = run_kernel(op, blocks)
        if type(result) is np.ndarray and result.shape == shape and result.dtype == dtype:
            return result
        return checked_block(result, shape, dtype, op.name)

    return op.kernel if isinstance(op.kernel, Contraction) and not is_narrow(dtype) else call  # it needs no watching
