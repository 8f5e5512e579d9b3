"""Makes the stages of a loop or a branch, in the cheaper of its two forms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.graph.subgraph import Subgraph
from sharded.planner.control.bodies import pruned, unrolled
from sharded.planner.control.serial import USUAL_STEPS, NotSerialError, Writer
from sharded.planner.cost.stages import work_of
from sharded.planner.fusion.group import Group
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.releases import halo_of
from sharded.planner.snapshot import Snapshot
from sharded.planner.traffic.transfers import peer_transfers, readers_of
from sharded.planner.values import Value
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.sharding.placement import layout_of
from sharded.stages.control import Body, BranchStage, ControlStage, RepeatStage, SerialStage, Source
from sharded.stages.cost import Work
from sharded.stages.loop import Argument, Read

_FUSED_STEPS = 16
"""How many steps of a loop that is all elementwise are made in one pass over its carries."""
_STEP = Work(blocks=1)
"""What it takes the devices to begin a body."""


def _nbytes(own: ResultType) -> int:
    return math.prod(own.shape) * own.dtype.itemsize


def _layout(own: ResultType) -> Layout:
    return layout_of(own.placement, own.shape)


def _stacked(layout: Layout, length: int) -> Layout:
    return Layout([(0, length), *layout.cuts], layout.owners)


class _Forms:
    """The ways to run a primitive whose inputs are stored, and whose results have these types."""

    def __init__(self, lowering: Lowering, value: Value, types: Sequence[ResultType]) -> None:
        self.lowering, self.limits, self.origin, self.types = lowering, lowering.limits, value.origin, types
        self.mesh = value.placement.mesh

    def _array(self, layout: Layout, dtype: Any, block: Shape | None = None) -> tuple[Read, Any]:
        block = layout.standard_block(self.limits.elements(dtype.itemsize)) if block is None else block
        return self.lowering.new_array(layout, block), dtype

    def _loop_fields(self, op: Repeat, room: int) -> dict[str, Any]:
        """With as long a segment as has `room` for its rows."""
        rows = [*op.split(op.body.parameters)[1], *(op.body.types[own] for own in op.body.outputs[op.carries :])]
        nbytes = sum(math.prod(own.shape) * max(8, own.dtype.itemsize) for own in rows)
        segment = max(1, min(op.length or 1, room // nbytes if nbytes else op.length or 1))
        shared = {name: getattr(op, name) for name in ("carries", "stacks", "length", "reverse")}
        return {**shared, "is_loop": True, "segment": segment}

    def serial(self, op: Any, sources: Sequence[Source], inputs: Sequence[ResultType]) -> SerialStage | None:
        limits, writer, is_loop = self.limits, Writer(self.limits), isinstance(op, Repeat)
        try:
            code, work = writer.function(op, [build.source(p.KNOWN, *own) for own in inputs], is_loop and op.length)
        except NotSerialError:
            return None
        fields = self._loop_fields(op, limits.block_bytes) if is_loop else {}
        count, segment = op.carries if is_loop else len(self.types), fields.get("segment", 1)
        stacks = [*(op.split(inputs)[1] if is_loop else ()), *self.types[count:]]
        rows = sum(_nbytes(own) // own.shape[0] for own in stacks)
        whole = sum(map(_nbytes, [*inputs, *self.types])) - sum(map(_nbytes, stacks))
        scratch = whole + 2 * (writer.nbytes + segment * rows) + writer.workspace
        if rows > limits.block_bytes * len(stacks) or scratch > limits.scratch * 2 // 3:
            return None
        devices = sorted(device.id for device in self.mesh.device_set)

        def alone(shape: Shape) -> Layout:
            return Layout([(0, length) for length in shape], [devices[:1]])

        results = [self._array(alone(own.shape), own.dtype) for own in self.types[:count]]
        results += [self._array(alone(own.shape), own.dtype, (segment, *own.shape[1:])) for own in self.types[count:]]
        moved = [_nbytes(own) for own in (*inputs, *self.types) if own.placement.is_split]
        return SerialStage(
            sources=tuple(sources),
            results=tuple(results),
            fetches=tuple((number, alone(own.shape)) for number, own in enumerate(inputs)),
            work=work.plus(Work(moved_bytes=sum(moved), messages=len(moved), blocks=1)),
            code=code,
            names=tuple(writer.operations),
            scratch=scratch,
            origin=self.origin,
            idle=frozenset(devices[1:]),
            **fields,
        )

    def _body(self, body: Subgraph, sources: Sequence[Read | Argument], repeats: bool = False) -> Body:
        used = body.below(body.outputs)
        numbers: dict[type, list[int]] = {Read: [], Argument: []}
        nodes: dict[Read | Argument, Node] = {}
        for number, source in enumerate(sources):
            if number in used and source not in nodes:
                own = numbers[type(source)]
                op = replace(source, slot=len(own)) if isinstance(source, Read) else Argument(len(own))
                nodes[source] = build.source(op, *body.parameters[number])
                own.append(number)
        made = body.values({own: nodes[sources[own]] for own in used if own < len(sources)}, body.outputs)
        roots = [y if y.inputs else Node(p.Pin(), (y,), *body.types[own]) for y, own in zip(made, body.outputs)]
        for x in {*nodes.values(), *roots}.difference(y for y in made if y.inputs):
            x.site = None  # no line of the user's made it
        snapshot = Snapshot(roots)
        schedule = self.lowering.plan(
            snapshot.structure._replace(wanted=frozenset(), named=frozenset(), repeats=repeats)
        )
        entries = {node: number for number, own in enumerate(snapshot.nodes) for node in own}
        readers = readers_of(transfers := peer_transfers(schedule.stages))
        least = self.lowering.limits.tuning.trimmed_bytes
        slots = [x.op.slot for x in nodes.values() if isinstance(x.op, Read) and x.shard_bytes >= least]
        return Body(
            schedule,
            tuple(numbers[Read]),
            tuple(numbers[Argument]),
            tuple(schedule.kept[entries[y]] for y in roots),
            frozenset(readers),
            frozenset().union(*readers.values()),
            tuple(halo for slot in slots if slot in transfers and (halo := halo_of(slot, transfers[slot]))),
            tuple(own[0].site for own in snapshot.nodes),
        )

    def _work(self, body: Body) -> Work:
        stages = body.schedule.stages
        waits = sum(any(read.slot in body.shared for read in stage.inputs) for stage in stages)
        return _STEP.plus(Work(messages=waits), *(work_of(stage, self.limits) for stage in stages))

    def branching(self, op: Branch, sources: Sequence[Source]) -> BranchStage:
        (index, dtype), *operands = sources
        bodies = tuple(self._body(body, [source for source, _ in operands]) for body in op.branches)
        results = [self._array(read.layout, own.dtype, read.block) for read, own in zip(bodies[-1].outputs, self.types)]
        if isinstance(index, Read):  # one device decides for all
            index = replace(index, layout=index.layout.without_replicas())
        devices = {device for body in bodies for device in body.schedule.devices}
        return BranchStage(
            sources=(*operands, (index, dtype)),
            results=tuple(results),
            fetches=((len(operands), Layout([], [sorted(devices)])),),
            work=max(map(self._work, bodies), key=self.limits.cost),
            bodies=bodies,
            scratch=self.limits.block_bytes,
            origin=self.origin,
        )

    def repeating(self, op: Repeat, sources: Sequence[Source]) -> list[RepeatStage]:
        """A second stage makes the steps that unrolling leaves over."""
        is_elementwise = all(isinstance(each.op, p.Elementwise) for each in op.body.equations)
        count = min(op.length or 1, _FUSED_STEPS if is_elementwise and op.unroll == 1 else op.unroll)
        if count == 1 or op.stacks or len(op.body.outputs) > op.carries:
            return [self._repeating(op, sources)]
        first, rest = self._repeating(unrolled(op, count), sources), replace(op, length=(op.length or 0) % count)
        first = replace(first, unrolled=count)
        return [first, self._repeating(rest, [*first.results, *sources[op.carries :]])] if rest.length else [first]

    def _repeating(self, op: Repeat, sources: Sequence[Source]) -> RepeatStage:
        limits, count, end = self.limits, op.carries, op.carries + op.stacks
        room = min(limits.block_bytes, limits.memory // 32)
        fields = self._loop_fields(op, room)
        parameters = [self._array(_layout(own), own.dtype)[0] for own in op.body.parameters[:end]]
        constants, repeats = [source for source, _ in sources[end:]], (op.length or USUAL_STEPS) >= USUAL_STEPS
        body = self._body(op.body, [*parameters, *constants], repeats)
        if (blocks := [read.block for read in body.outputs[:count]]) != [read.block for read in parameters[:count]]:
            parameters[:count] = [replace(read, block=block) for read, block in zip(parameters, blocks)]
            body = self._body(op.body, [*parameters, *constants], repeats)  # so that no step has to cut a carry anew
        results = [self._array(read.layout, own.dtype, read.block) for read, own in zip(parameters[:count], self.types)]
        for row, own in zip(body.outputs[count:], self.types[count:]):
            block = (fields["segment"], *own.shape[1:]) if fields["segment"] > 1 else (1, *row.block)
            results.append(self._array(_layout(own), own.dtype, block))
        layouts = [
            read.layout if own < count else _stacked(read.layout, op.length or 0) for own, read in enumerate(parameters)
        ]
        buffers = room if fields["segment"] > 1 and (op.stacks or len(results) > count) else 0
        return RepeatStage(
            sources=tuple(sources),
            results=tuple(results),
            fetches=tuple(enumerate(layouts)),
            work=self._work(body).times(USUAL_STEPS if op.length is None else op.length),
            bodies=(body,),
            parameters=tuple(parameters),
            buffers=buffers,
            scratch=buffers + limits.block_bytes,
            origin=self.origin,
            **fields,
        )


def lower(lowering: Lowering, value: Any, group: Group) -> None:
    limits, made = lowering.limits, {x.op.index: x for x in group.results} or {0: value}  # type: ignore[attr-defined]
    op, used, kept = pruned(value.op, sorted(made))
    inputs = [value.inputs[own] for own in used]
    body, count = op.bodies[0], op.carries if isinstance(op, Repeat) else len(kept)
    types = [body.parameters[own] if isinstance(op, Repeat) else body.types[body.outputs[own]] for own in range(count)]
    types += [ResultType.of(made[own]) for own in kept[count:]]  # type: ignore[arg-type]
    forms, first = _Forms(lowering, value, types), len(lowering.stages)
    sources = [(lowering.reads.get(x, x.op), x.dtype) for x in inputs]
    serial = forms.serial(op, sources, list(map(ResultType.of, inputs))) if limits.tuning.serial_loops else None
    stages: Sequence[ControlStage] = [serial] if serial else []
    steps = 1 if isinstance(op, Branch) else USUAL_STEPS if op.length is None else op.length / _FUSED_STEPS
    if serial is None or limits.cost(serial.work) > limits.cost(_STEP.times(steps + 2)):
        for number, x in enumerate(inputs):  # what every step reads is first brought to where it belongs
            if x in lowering.reads and isinstance(op, Repeat) and number >= op.carries + op.stacks:
                sources[number] = lowering.move(lowering.reads[x], x.dtype, x.layout, value.origin), x.dtype
        staged = forms.repeating(op, sources) if isinstance(op, Repeat) else [forms.branching(op, sources)]
        if serial is None or sum(limits.cost(stage.work) for stage in staged) < limits.cost(serial.work):
            stages = staged
        else:
            del lowering.stages[first:]
    lowering.stages += stages
    for own, (read, dtype) in zip(kept, stages[-1].results):
        if (x := made.get(own)) is not None:
            lowering.reads[x] = lowering.move(read, dtype, x.layout, value.origin) if x in lowering.kept else read
