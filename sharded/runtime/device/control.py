"""Runs loops and branches. The arrays of a body have names that say which step made them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sharded.kernels.libraries import resources
from sharded.runtime.device.context import Execution
from sharded.runtime.device.outputs import Output
from sharded.runtime.protocol import FromPeer, Name, message
from sharded.sharding.box import Box, blocks, contains, index_within, intersect_spans, part_of, shape_of, whole
from sharded.stages.control import Body, BranchStage, ControlStage, RepeatStage, SerialStage
from sharded.stages.loop import Argument, Read
from sharded.stages.schedule import Halo

_MOST_WAITING = 512
"""How many arrays of past steps may wait for the peers that read them, however small they are."""


class _Array(NamedTuple):
    """An array, with the execution that knows its name."""

    execution: Execution
    source: Any
    dtype: np.dtype

    @property
    def name(self) -> Name:
        return self.execution.name(self.source.slot)

    def read(self, box: Box) -> np.ndarray:
        if isinstance(self.source, Argument):
            return part_of(self.execution.arguments[self.source.number], box)
        own = self.source.layout.boxes.get(self.execution.device)
        is_here = own is not None and contains(own, box)  # or it must not stay a view of a local peer's buffer
        return self.execution.read(
            self.source, self.dtype, box, None if is_here else self.execution.empty(shape_of(box), self.dtype)
        )


def _fill(
    execution: Execution, target: Read, dtype: np.dtype, read: Callable[[Box], np.ndarray], like: _Array | None = None
) -> _Array:
    """Makes this device's shard of an array. It shares those of its blocks that an equal array has."""
    if (shard := target.layout.boxes.get(execution.device)) is not None:
        output = Output(execution, target, dtype)
        for box in blocks(shard, target.block) if all(shard) else ():
            is_stored = like is not None and isinstance(like.source, Read)
            if not (like and is_stored and output.share(box, like.execution.own_block(like.source, box))):
                output.put(box, read(box))
        output.publish()
    return _Array(execution, target, dtype)


def _copy(execution: Execution, target: Read, x: _Array) -> _Array:
    return _fill(execution, target, x.dtype, x.read, x)


def _segments(stage: ControlStage) -> Iterator[range]:
    starts = range(0, stage.length or 1, stage.segment)
    for start in starts[::-1] if stage.reverse else starts:
        yield range(start, min(start + stage.segment, stage.length or 1))


def run_serial(stage: SerialStage, execution: Execution) -> None:
    sources = [_Array(execution, *each) for each in stage.sources]
    boxes = [whole(layout.shape) for _, layout in stage.fetches]
    sliced = range(stage.carries, stage.carries + stage.stacks)
    values: list[Any] = [None if own in sliced else x.read(boxes[own]) for own, x in enumerate(sources)]
    count = stage.carries if stage.is_loop else len(stage.results)
    outputs = [Output(execution, *each) for each in stage.results]
    for steps in _segments(stage):
        for own in sliced:
            values[own] = sources[own].read((steps, *boxes[own][1:]))
        with resources.BLAS_THREADS:
            results = stage.code.run(len(steps), execution.tick, *values)
        values[: stage.carries] = results[: stage.carries]
        for output, rows in zip(outputs[count:], results[count:]):
            output.put((steps, *whole(rows.shape[1:])), rows)
    for output, last in zip(outputs, results[:count]):
        output.put(whole(output.target.layout.shape), np.asarray(last, output.shard.dtype))
    for output in outputs:
        output.publish()


class _Steps:
    """Runs bodies one after another, and frees their arrays once no peer can need them."""

    def __init__(self, stage: ControlStage, execution: Execution, reserved: int = 0) -> None:
        self._execution, self._state, self._reserved = execution, execution.state, reserved
        self._path, self._count = (*execution.path, execution.stage - 1), 0
        readers = stage.devices if stage.length is None else frozenset().union(*(x.readers for x in stage.bodies))
        self._readers = sorted(readers)
        self.shared: set[Name] = set()
        self._halos: dict[Name, Halo] = {}
        """Of the parameters of the latest step."""
        self._living: set[Name] = set()
        self._waiting: list[Name] = []
        self._waiting_bytes = 0
        self._state.has_inner_arrays = True

    def begin(self) -> Execution:
        """That of the next step. This device has then passed those before it."""
        self._count += 1
        self._state.pass_to((self._execution.order.run, *self._path, self._count))
        return self._execution.inner((*self._path, self._count), self._reserved)

    def own(self, x: _Array) -> _Array:
        self._living.add(x.name)
        return x

    def run(self, body: Body, inner: Execution, parameters: Sequence[_Array]) -> None:
        inner.inputs = [parameters[own].name for own in body.reads]
        given = self._execution.arguments
        inner.arguments = (*[given[parameters[own].source.number] for own in body.arguments], *body.schedule.constants)
        self._state.run_stages(body.schedule, inner)  # type: ignore[attr-defined]
        self._living.update(map(inner.name, [*body.schedule.leftovers, *(read.slot for read in body.outputs)]))
        names = list(map(inner.name, body.shared))
        for halo in body.halos:  # unless peers have read it in any other way
            if (name := inner.name(halo.slot)) not in self.shared and names.count(name) == 1:
                self._halos[name] = halo
        self.shared.update(self._living.intersection(names))

    def end(self, kept: Sequence[_Array] | None) -> None:
        """Lets go of the arrays of past steps, but for these. None means that the last step is over."""
        state, limits = self._state, self._execution.limits
        if kept is None:
            self.begin()
        position = (self._execution.order.run, *self._path, self._count)
        dead, self._living = self._living, {x.name for x in kept or ()}
        for name in dead - self._living:
            if name in self.shared:
                self.shared.remove(name)
                if name in self._halos:
                    state.trim(name, self._halos[name])
                self._waiting.append(name)
                self._waiting_bytes += (
                    sum(each.nbytes for each in state.shards[name].blocks.values()) if name in state.shards else 0
                )
            else:
                self._free(name)
        self._halos.clear()
        is_due = len(self._waiting) > _MOST_WAITING or self._waiting_bytes > min(
            limits.memory // 8, limits.tuning.release_bytes
        )
        if kept is None:  # every device comes here, whereas each decides for itself what is due
            self._execution.wait_for_all(self._readers, position, is_needed=bool(self._waiting))
        elif is_due:
            others = [reader for reader in self._readers if reader != state.device]
            self._execution.ask_all(others, message(FromPeer.wait_until_passed, position))
        if is_due or kept is None:
            while self._waiting:
                self._free(self._waiting.pop())
            self._waiting_bytes = 0

    def _free(self, name: Name) -> None:
        if shard := self._state.shards.pop(name, None):
            self._state.store.free(shard)


def run_branch(stage: BranchStage, execution: Execution) -> None:
    *operands, index = (_Array(execution, *each) for each in stage.sources)
    body, steps = stage.bodies[int(index.read(()))], _Steps(stage, execution)
    steps.run(body, inner := steps.begin(), operands)
    for read, (target, dtype) in zip(body.outputs, stage.results):
        _copy(execution, target, _Array(inner, read, dtype))
    steps.end(None)


def _row_reader(stack: _Array, steps: range, shard: Box | None) -> Callable[[int, Box], np.ndarray]:
    """Small rows are fetched for all the steps at once."""
    if len(steps) == 1 or not (shard is not None and all(shard)):
        return lambda step, box: stack.read((range(step, step + 1), *box))[0, ...]
    rows = stack.read((steps, *shard))
    return lambda step, box: rows[step - steps.start, ...][index_within(box, shard)]


def _row_writer(output: Output, steps: range, is_buffered: bool, reverse: bool) -> Callable[[int, _Array], None]:
    """Small rows are stored for all the steps at once."""
    span, *shard = output.target.layout.boxes[output.execution.device]
    span = intersect_spans(span, steps) if all(shard) else range(0)
    buffer = output.execution.empty((len(span), *shape_of(tuple(shard))), output.shard.dtype) if is_buffered else None

    def write(step: int, row: _Array) -> None:
        if step in span and buffer is None:
            for box in blocks(tuple(shard), output.target.block[1:]):
                output.put((range(step, step + 1), *box), row.read(box)[None])
        elif step in span and buffer is not None:
            buffer[step - span.start] = row.read(tuple(shard))
            if step == span[0 if reverse else -1]:
                output.put((span, *shard), buffer)

    return write


def run_repeat(stage: RepeatStage, execution: Execution) -> None:
    (body,), count, device = stage.bodies, stage.carries, execution.device
    sources, steps = [_Array(execution, *each) for each in stage.sources], _Steps(stage, execution, stage.buffers)
    targets = [replace(read, slot=-1 - own) for own, read in enumerate(stage.parameters)]  # no schedule has such slots
    stacks, constants = sources[count : count + stage.stacks], sources[count + stage.stacks :]
    stacked = {
        own: Output(execution, *each)
        for own, each in enumerate(stage.results)
        if own >= count and device in each[0].layout.boxes
    }
    inner = steps.begin()
    carries = [steps.own(_copy(inner, target, x)) for target, x in zip(targets, sources[:count])]
    decider = targets[0].layout.without_replicas() if stage.length is None else None
    for segment in itertools.repeat(range(1)) if decider else _segments(stage):
        if decider:  # one device decides for all, so that they cannot disagree
            steps.shared.add(carries[0].name)
            if not carries[0]._replace(source=replace(carries[0].source, layout=decider)).read(()):
                break
        readers = [_row_reader(x, segment, own.layout.boxes.get(device)) for x, own in zip(stacks, targets[count:])]
        writers = {
            own: _row_writer(output, segment, stage.segment > 1, stage.reverse) for own, output in stacked.items()
        }
        for step in segment[::-1] if stage.reverse else segment:
            execution.check()
            rows = [
                steps.own(_fill(inner, target, x.dtype, functools.partial(reader, step)))
                for target, x, reader in zip(targets[count:], stacks, readers)
            ]
            steps.run(body, inner, [*carries, *rows, *constants])
            made = [_Array(inner, read, dtype) for read, (_, dtype) in zip(body.outputs, stage.results)]
            for own, write in writers.items():
                write(step, made[own])
            inner = steps.begin()
            carries = [
                y if y.source.block == own.block else steps.own(_copy(inner, own, y))
                for y, own in zip(made[:count], targets)
            ]
            steps.end(carries)
    for x, (target, _) in zip(carries, stage.results):
        _copy(execution, target, x)
    for output in stacked.values():
        output.publish()
    steps.end(None)
