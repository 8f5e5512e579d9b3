"""Runs a fused loop: a script for each block, which evaluates its operands and calls its kernels."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple, Protocol

import numpy as np

from sharded.graph.primitives import Blockwise, ByGroup
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import working_dtype
from sharded.kernels.fused.runner import FusedKernel
from sharded.kernels.monoids import without_axes
from sharded.kernels.tallies import TakenTally, Tally
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Evaluator
from sharded.runtime.device.outputs import (
    Output,
    finished_blocks,
    is_one_block,
    prepare_edit,
    prepare_loose_state,
    prepare_put,
    prepare_state_put,
    put_loose,
)
from sharded.runtime.device.preparer import Preparer, prepare_kernel
from sharded.runtime.device.script import EXECUTION, NOTHING, SOURCES, Register, Script
from sharded.runtime.device.state import DeviceState
from sharded.runtime.device.tasks import Need, writes_over
from sharded.runtime.memory.block_store import is_worth_editing
from sharded.runtime.memory.buffer_pool import POOLED_FROM
from sharded.sharding.box import Box, contains, index_within, shape_of, size_of
from sharded.stages.course import Course, Skips
from sharded.stages.kinds import ComputeStage, FoldSink, KernelCall
from sharded.stages.limits import Limits
from sharded.stages.loop import Fused, Read, Write

_PENDING = NOTHING + 1
"""The register of the states that later blocks will add to. Those of the outputs follow it."""
Pending = dict[tuple[int, Box], Tally]
"""By the first slot of a reduction's sink, and the box."""


class HandOver(Protocol):
    """Passes on to the owner of a taken block what is to be stored in a box of a slot, or `count` merged states."""

    def __call__(self, slot: int, box: Box, arrays: Sequence[np.ndarray] = (), count: int = 0) -> None: ...


def run_compute(stage: ComputeStage, execution: Execution) -> None:
    skips = finished_blocks(stage, execution)
    course = Course(stage.loop, execution.device, skips=skips) if skips else None
    evaluator, outputs = Evaluator(stage.loop, execution, course), outputs_of(stage, execution)
    pending: Pending = {}
    with execution.uploads as uploads:
        uploads.room = stage.loop.upload_bytes
        for script in scripts_of(stage, execution, skips):
            script.run(execution, evaluator, None, pending, *outputs)
        for output in outputs:
            output.publish()


def outputs_of(stage: ComputeStage, execution: Execution) -> list[Output]:
    return [Output(execution, target, dtype) for target, dtype in stage.outputs if target.slot not in stage.loose]


def scripts_of(stage: ComputeStage, execution: Execution, skips: Skips | None) -> Iterable[Script]:
    """Those of a device's own shard."""
    if skips:
        return _scripts(stage, execution.state, Course(stage.loop, execution.device, skips=skips))
    return execution.scripts(stage, _scripts)


def taken_scripts(stage: ComputeStage, state: DeviceState, course: Course, hand_over: HandOver) -> Iterator[Script]:
    """Those for some blocks of the device that the state stands in for. They take no outputs."""
    return _scripts(stage, state, course, hand_over)


def _streams(call: KernelCall, stage: ComputeStage, limits: Limits) -> bool:
    """Whether a kernel's outs are stored as they are, and too many to be in a cache when they are next read."""
    block, nbytes = call.stores and call.map.of_extent(stage.loop.block, call.shape), 0
    for target, dtype in call.stores:
        if isinstance(target, Write) or target.block != block:
            return False
        nbytes += target.layout.shard_size * dtype.itemsize
    return nbytes > (POOLED_FROM if stage.streams else limits.tuning.cached_bytes)


class _Targets(NamedTuple):
    """Where the results of some blocks go: to the outputs in these registers, or else to their owner."""

    course: Course
    outputs: dict[int, Register]
    hand_over: HandOver | None
    segment: int
    """How many blocks add to one table."""


def _scripts(
    stage: ComputeStage, state: DeviceState, course: Course | None = None, hand_over: HandOver | None = None
) -> Iterator[Script]:
    """One for each block, and then one for the reductions that are still open."""
    loop, course = stage.loop, course or Course(stage.loop, state.device)
    if course.shard is None:
        return
    streams = [_streams(call, stage, state.limits) for call in stage.calls]
    preparer = Preparer(loop, state, any(streams), stage.loose)
    stored = [] if hand_over else [target.slot for target, _ in stage.outputs if target.slot not in stage.loose]
    outputs = dict.fromkeys(stage.loose, EXECUTION) | dict(zip(stored, itertools.count(_PENDING + 1)))
    targets = _Targets(course, outputs, hand_over, stage.sharing.segment if stage.sharing else sys.maxsize)
    firsts = itertools.accumulate((call.operands for call in stage.calls), initial=0)
    calls = [_Call(call, preparer, first, targets, own) for call, first, own in zip(stage.calls, firsts, streams)]
    folds = [fold for call in calls for fold in call.folds]
    for number, block in course.blocks():
        script = preparer.begin(_PENDING + 1 + len(stored))
        script.block = number
        script.add(Execution.tick, EXECUTION)
        _prepare_block(preparer, calls, block)
        for fold in folds:
            if fold.ends_with(block):
                fold.flush()
        yield script.finish()
    if any(fold.open for fold in folds):
        script = preparer.begin(_PENDING + 1 + len(stored))
        script.block = course.count
        for fold in folds:
            fold.flush(is_complete=False)
        yield script.finish()


def _prepare_block(preparer: Preparer, calls: Sequence[_Call], block: Box) -> None:
    loop = preparer.loop
    stores = [store for call in calls for store in call.stores]
    for store in stores:
        store.begin(block)
    subblocks = loop.subblocks(block)
    if not (loop.window_bytes or loop.looks_ahead or loop.chunk_cache or any(call.folds for call in calls)):
        subblocks.sort(key=size_of, reverse=True)  # the thin ones at the edges last, when their halos have come
    for subblock in subblocks:
        operands, places = preparer.operands(subblock), dict[Need, Register]()
        wanted = [store.wants(subblock, places) for store in stores]
        wanted += [[operands[number] for number in call.operands] for call in calls]
        if not any(wanted) and not any(call.computes for call in calls):
            continue
        if loop.window_bytes or loop.looks_ahead:
            preparer.add(methodcaller("reach", subblock), SOURCES)
        made = iter(preparer.make(list(itertools.chain(*wanted)), places))
        registers = [list(itertools.islice(made, len(own))) for own in wanted]
        for store, own in zip(stores, registers):
            store.take(subblock, own)
        for call, own in zip(reversed(calls), reversed(registers)):  # each lets go of its operands before the next runs
            call.run(own, block, subblock)
    for store in stores:
        store.end()


class _Store:
    """An array or a file that a kernel fills."""

    def __init__(self, call: KernelCall, number: int, preparer: Preparer, targets: _Targets) -> None:
        self._call, self._preparer, self._hand_over = call, preparer, targets.hand_over
        self._target, self._dtype = call.stores[number]
        self._output = targets.outputs.get(self._target.slot, NOTHING) if isinstance(self._target, Read) else EXECUTION

    def begin(self, block: Box) -> None:
        self._block, self._box = block, self._call.map.of_box(block, self._call.shape)
        self._out: Register | None = None

    def wants(self, subblock: Box, places: dict[Need, Register]) -> Sequence[Need]:
        """The boxes of steps that it takes itself. It may give them places."""
        return ()

    def take(self, subblock: Box, registers: Sequence[Register]) -> None:
        """Gets those boxes."""

    def place(self, subblock: Box) -> Register:
        """Where a subblock lies in the out of its block."""
        if self._out is None:
            self._out = self._preparer.allocate(self._box, self._dtype)
        if subblock is self._block:
            return self._out
        index = index_within(self._call.map.of_box(subblock, self._call.shape), self._box)
        return self._preparer.add(itemgetter(index), self._out)

    def end(self) -> None:
        target, box, preparer = self._target, self._box, self._preparer
        assert self._out is not None

        def write(execution: Execution, data: np.ndarray) -> None:
            assert isinstance(target, Write)
            execution.check()
            execution.order.drafts[target.number].write(box, data, execution.uploads)

        put: Callable[[Any, np.ndarray], None] = write
        if isinstance(target, Read) and (hand_over := self._hand_over):
            put = lambda _, data: hand_over(target.slot, box, (data,))  # noqa: E731
        elif isinstance(target, Read) and target.slot in preparer.loose:
            put = functools.partial(put_loose, target.slot)
        elif isinstance(target, Read):
            put = prepare_put(target, box, preparer.copy, is_own=True)
        preparer.add(put, self._output, self._out)


class _Move(_Store):
    """A store of an operand as it is, which is made right in the block, unless it is mostly a stored block already."""

    def __init__(self, *store: Any, operand: int, may_edit: bool) -> None:
        super().__init__(*store)
        self._step, self._map = self._preparer.loop.operands[operand]
        self._may_edit = may_edit and isinstance(self._target, Read) and not self._hand_over

    def _need(self, box: Box) -> Need:
        return self._step, self._map.of_box(box, self._preparer.steps[self._step].shape)

    def begin(self, block: Box) -> None:
        super().begin(block)
        self._edited = self._source() if self._may_edit else None
        self._writes: list[Register] = []

    def _source(self) -> Read | None:
        """The array on this device that the block is a copy of, if but little of it is written over."""
        preparer, box = self._preparer, self._box
        assert isinstance(self._target, Read)
        if self._need(self._block)[1] != box or not is_one_block(box, self._target):
            return None
        base, writes = writes_over(preparer.steps, self._step, box)
        if not isinstance(source := base.op, Read) or base.dtype != self._dtype:
            return None
        if not preparer.loose.isdisjoint((source.slot, self._target.slot)):
            return None
        own, itemsize = source.layout.boxes.get(preparer.state.device), self._dtype.itemsize
        written = [size_of(part) * itemsize for _, part, _ in writes if part is not None]
        if written and (preparer.loop.window_bytes or not is_worth_editing(written, size_of(box) * itemsize)):
            return None
        return source if own is not None and contains(own, box) else None

    def wants(self, subblock: Box, places: dict[Need, Register]) -> Sequence[Need]:
        need = self._need(subblock)
        if self._edited:
            self._written = writes_over(self._preparer.steps, *need)[1]
            return [need for each in self._written for need in each.needs]
        self._place = NOTHING
        if subblock is not self._block or isinstance(self._target, Read):
            self._place = self.place(subblock)
            places.setdefault(need, self._place)
        return [need]

    def take(self, subblock: Box, registers: Sequence[Register]) -> None:
        preparer = self._preparer
        if self._edited:
            given, nbytes = iter(registers), size_of(self._box) * self._dtype.itemsize
            for step, part, needs in self._written:
                own = list(itertools.islice(given, len(needs)))
                if part is None:
                    write = preparer.dynamic_write(step, self._need(subblock)[1], self._box, own)
                else:
                    write = preparer.add(functools.partial(_paired, index_within(part, self._box)), *own)
                self._writes.append(preparer.add(functools.partial(_detached, nbytes), write))
        elif self._place == NOTHING:
            (self._out,) = registers
        else:
            filled = preparer.fill(self._place, registers[0], or_take=subblock is self._block)
            self._out = filled if subblock is self._block else self._out

    def end(self) -> None:
        if not self._edited:
            return super().end()
        edit = prepare_edit(self._edited, self._dtype, self._box, self._preparer.copy)
        self._preparer.add(edit, self._output, *self._writes)
        return None


def _paired(index: tuple, piece: np.ndarray) -> tuple[tuple, np.ndarray]:
    return index, piece


def _detached(nbytes: int, write: tuple[tuple, np.ndarray] | None) -> tuple[tuple, np.ndarray] | None:
    """With a copy of its piece if it may be written in place, since that could be a view of the very block."""
    return (write[0], np.array(write[1])) if write and is_worth_editing([write[1].nbytes], nbytes) else write


class _Fold:
    """Merges the states of a reduction, and stores each part of the result once it is complete."""

    def __init__(self, sink: FoldSink, call: KernelCall, preparer: Preparer, targets: _Targets) -> None:
        self.sink, self._preparer, self._targets = sink, preparer, targets
        self._is_own = isinstance(call.kernel, Fused) or isinstance(call.kernel.kernel, Contraction)
        self._axes = call.axes_of(sink)
        self._varies_fastest = preparer.loop.varies_fastest(self._axes)
        self.open: dict[Box, None] = {}
        """The boxes that have states pending."""

    def ends_with(self, block: Box) -> bool:
        """A fold whose axes vary fastest is complete, for the blocks so far, each time they reach their end."""
        shard = self._preparer.shard
        assert shard is not None
        return block == shard or (self._varies_fastest and all(block[i].stop == shard[i].stop for i in self._axes))

    def add(self, box: Box, state: Register, block: Box, subblock: Box) -> None:
        box = without_axes(box, self.sink.axes)
        if subblock is block and not self.open and self.ends_with(block) and not self._targets.hand_over:
            self._put(box, state)
            return
        key = self._key(box, lambda: self._targets.course.subblocks_before(block, self._axes))
        self._preparer.add(lambda pending, state: pending[key].add(state), _PENDING, state)

    def table(self, box: Box, block: Box) -> Register:
        """The present state of a box, for a kernel that adds to it where it lies."""
        box = without_axes(box, self.sink.axes)
        segment = self._targets.course.blocks_before(block, self._axes) // self._targets.segment
        key, shape = self._key(box, lambda: segment), shape_of(box)
        return self._preparer.add(lambda pending: pending[key].table(shape, segment), _PENDING)

    def _key(self, box: Box, states_before: Callable[[], int]) -> tuple[int, Box]:
        """That of the box's tally, which it begins if there is none."""
        key, monoid, hand_over = (self.sink.target.slot, box), self.sink.monoid, self._targets.hand_over
        if box not in self.open:
            self.open[box] = None
            begin: Callable[[], Tally] = functools.partial(Tally, monoid)
            if hand_over:
                begin = functools.partial(TakenTally, monoid, states_before(), functools.partial(hand_over, *key))
            self._preparer.add(lambda pending: pending.__setitem__(key, begin()), _PENDING)
        return key

    def flush(self, is_complete: bool = True) -> None:
        """The last of some taken blocks need not be the last of their boxes."""
        for box in self.open:
            tally = self._preparer.add(methodcaller("pop", (self.sink.target.slot, box)), _PENDING)
            if not (hand_over := self._targets.hand_over):
                self._put(box, self._preparer.add(Tally.result, tally))
                continue
            self._preparer.add(TakenTally.hand_over_rest, tally)
            if is_complete:
                self._preparer.add(functools.partial(hand_over, self.sink.target.slot, box))
        self.open.clear()

    def _put(self, box: Box, state: Register) -> None:
        put: Callable[..., None] = prepare_state_put(self.sink, self._preparer.state.device, box)
        if self.sink.target.slot in self._preparer.loose:
            put = prepare_loose_state(self.sink, self._is_own)
        self._preparer.add(put, state, *(self._targets.outputs[target.slot] for target, _ in self.sink.outputs))


class _Call:
    """One of a loop's kernels, with the arrays, files and folds that its results go to."""

    def __init__(self, call: KernelCall, preparer: Preparer, first: int, targets: _Targets, streams: bool) -> None:
        self._call, self._preparer = call, preparer
        self.folds = [_Fold(sink, call, preparer, targets) for sink in call.folds]
        self.stores: list[_Store] = []
        self._computed: list[_Store] = []
        self.operands: Sequence[int] = range(first, first + call.operands)
        """Those of the loop's that its kernel takes."""
        self.computes = True
        if isinstance(op := call.kernel, Fused):
            self._divide(op, first, targets, streams)

    def _divide(self, op: Fused, first: int, targets: _Targets, streams: bool) -> None:
        """Takes the stores of operands out of the program."""
        call, preparer, program = self._call, self._preparer, op.program
        used = program.used
        computed = []
        for number, value in enumerate(program.stores):
            if value < call.operands and self._is_unbroadcast(first + value):
                store: _Store = _Move(
                    call, number, preparer, targets, operand=first + value, may_edit=value not in used
                )
            else:
                self._computed.append(store := _Store(call, number, preparer, targets))
                computed.append(value)
            self.stores.append(store)
        self.computes = bool(computed or program.folds)
        if not self.computes:
            self.operands = ()
            return
        if len(computed) < len(program.stores):
            program, kept = program.with_stores(computed)
            self.operands = [first + value for value in kept]
        self._fused = FusedKernel(program, op.large, streams, preparer.empty, preparer.state.limits.compile_above)

    def _is_unbroadcast(self, operand: int) -> bool:
        step, own = self._preparer.loop.operands[operand]
        return self._call.is_copy or (own == self._call.map and self._preparer.steps[step].shape == self._call.shape)

    def run(self, operands: Sequence[Register], block: Box, subblock: Box) -> None:
        call, add = self._call, self._preparer.add
        if not self.computes:
            return
        box = call.map.of_box(subblock, call.shape)
        if isinstance(call.kernel, ByGroup):
            add(call.kernel.kernel.add, self.folds[0].table(box, block), *operands[1:])  # type: ignore[attr-defined]
        elif isinstance(call.kernel, Blockwise):
            (fold,) = self.folds
            monoid = fold.sink.monoid
            shape = shape_of(without_axes(box, fold.sink.axes))
            kernel = prepare_kernel(call.kernel, shape, working_dtype(monoid.dtype))
            (dtype,) = monoid.state_dtypes  # what a kernel has reduced itself is a whole state
            fold.add(box, add(lambda *x: (kernel(*x).astype(dtype, copy=False),), *operands), block, subblock)
        else:
            run, count = self._fused.over(box, call.shape), len(operands)
            outs = [store.place(subblock) for store in self._computed]
            states = add(lambda *arrays: run(arrays[:count], arrays[count:]), *operands, *outs)
            for number, fold in enumerate(self.folds):
                fold.add(box, add(itemgetter(number), states), block, subblock)
