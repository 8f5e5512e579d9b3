"""Lowers a group once for each form, so that the layers of a model share their blocks and their collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from sharded.planner.fusion.group import Group
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.stages.kinds import ComputeStage, FoldSink, KernelCall, MergeStage
from sharded.stages.loop import Argument, Read
from sharded.stages.needs import Step
from sharded.stages.stage import Stage

_NOT_OF_THE_FORM = frozenset(
    {"index", "origin", "inputs", "op"}  # a form has them in terms of its group
    | {"limits", "rules", "monoid", "maps", "layout"}  # they follow from the rest
    | {"sources", "source_bytes", "cost", "has_heavy", "ends_work"}  # only fusion reads these
    | {"follows_work", "awaited", "phase"}
)
"""Attributes of a `Value`. Any other may decide how its group is lowered."""
_FINDINGS = "badly_read", "worth_trying", "reblocked_reads"


class _Names(NamedTuple):
    """What a form leaves out of a group, in the order in which it numbers them."""

    values: list[Value]
    slots: list[int]
    arguments: list[int]
    origins: list[int]


class _Model(NamedTuple):
    """What lowering the first group of a form gave. Values are named by their place in it."""

    names: _Names
    stages: Sequence[Stage]
    made: Sequence[Read]
    reads: Sequence[tuple[int, Read]]
    states: Sequence[tuple[int, tuple[Read, ...]]]
    findings: Sequence[tuple[str, int, Shape]]


class Forms:
    """The groups that have been lowered for one plan. A *form* is a group without its slots, arguments and lines."""

    def __init__(self) -> None:
        self.models: dict[Hashable, _Model] = {}
        self.kinds: dict[Hashable, int] = {}
        """A number for each description of a value, which is quicker to hash."""


class RepeatingLowering(Lowering):
    """Gives the same stages as a `Lowering`, but copies those of a group whose form it has seen."""

    def __init__(self, forms: Forms, groups: Sequence[Group], values: list[Value], **fields: Any) -> None:
        super().__init__(values=values, **fields)
        self._forms, self._sizes = forms, Counter(map(_size_of, groups))
        self._facts = attrgetter(*sorted(vars(values[0]).keys() - _NOT_OF_THE_FORM)) if values else repr
        self._kinds: dict[Value, int] = {}

    def lower(self, group: Group) -> None:
        if group.first.has_own_stage or self._sizes[_size_of(group)] == 1:
            super().lower(group)
            return
        form, names = self._form_of(group)
        if model := self._forms.models.get(form):
            self._repeat(model, names)
        elif model := self._lower_first(group, names):
            self._forms.models[form] = model

    def _form_of(self, group: Group) -> tuple[Hashable, _Names]:
        values = sorted({*group.members, *group.sinks}, key=attrgetter("index"))
        places = {x: place for place, x in enumerate(values)}
        origins = sorted({x.origin for x in values})
        ranks = {origin: rank for rank, origin in enumerate(origins)}
        slots: dict[int, int] = {}
        arguments: dict[int, int] = {}
        rows = []
        for x in values:
            source: Hashable
            if read := self.reads.get(x):
                source = slots.setdefault(read.slot, len(slots)), read.layout, read.block, x in group.stored_inputs
            elif isinstance(x.op, Argument):
                source = arguments.setdefault(x.op.number, len(arguments))
            else:
                source = tuple(map(places.get, x.inputs))
            rows.append((self._kind_of(x), ranks[x.origin], source, *group.members.get(x, ())))
        sinks = [(places[x], _form_of_space(space, places)) for x, space in group.sinks.items()]
        form = tuple(rows), tuple(sinks), tuple(map(places.get, group.results)), frozenset(group.whole)
        return form, _Names(values, list(slots), list(arguments), origins)

    def _kind_of(self, x: Value) -> int:
        if (kind := self._kinds.get(x)) is None:
            op, kinds = type(x.op) if isinstance(x.op, Read | Argument) else x.op, self._forms.kinds
            facts: tuple = op, self._facts(x), x in self.kept, self.reblocked.get(x.index)
            kind = self._kinds[x] = kinds.setdefault(facts, len(kinds))
        return kind

    def _lower_first(self, group: Group, names: _Names) -> _Model | None:
        first, refused = len(self.stages), len(self.too_large)
        earlier = {name: getattr(self, name) for name in _FINDINGS}
        vars(self).update({name: {} for name in _FINDINGS})
        super().lower(group)
        places = {x.index: place for place, x in enumerate(names.values)}
        findings = [(name, places[index], own) for name in _FINDINGS for index, own in getattr(self, name).items()]
        for name, found in earlier.items():
            found.update(getattr(self, name))
        vars(self).update(earlier)
        stages = self.stages[first:]
        if len(self.too_large) > refused or not all(type(stage) in (ComputeStage, MergeStage) for stage in stages):
            return None
        made = sorted((read for stage in stages for read, _ in stage.outputs), key=attrgetter("slot"))
        reads = [(places[x.index], self.reads[x]) for x in group.results or group.sinks if x in self.reads]
        states = [(places[x.index], self.states[x]) for x in group.sinks if x.partial]
        return _Model(names, stages, made, reads, states, findings)

    def _repeat(self, model: _Model, names: _Names) -> None:
        slots = dict(zip(model.names.slots, names.slots))
        for read in model.made:
            slots[read.slot] = self.new_array(read.layout, read.block).slot
        arguments = dict(zip(model.names.arguments, names.arguments))
        renaming = _Renaming(slots, arguments, dict(zip(model.names.origins, names.origins)))
        self.stages += map(renaming.stage, model.stages)
        for place, read in model.reads:
            self.reads[names.values[place]] = renaming.read(read)
        for place, state in model.states:
            self.states[names.values[place]] = tuple(map(renaming.read, state))
        for name, place, extent in model.findings:
            getattr(self, name)[names.values[place].index] = extent


def _size_of(group: Group) -> Hashable:
    """Groups that differ in this have different forms, so most of a small plan needs none."""
    return group.shape, len(group.members)


def _form_of_space(space: Space, places: Mapping[Value, int]) -> Hashable:
    return tuple((vars(space) | {"operands": tuple([(places[x], own) for x, own in space.operands])}).values())


class _Renaming(NamedTuple):
    """From the names in a model to those in a repeat of it."""

    slots: Mapping[int, int]
    arguments: Mapping[int, int]
    origins: Mapping[int, int]

    def stage(self, model: Any) -> Stage:
        parts: dict[str, Any]
        if isinstance(model, MergeStage):
            parts = {"sources": tuple(map(self.read, model.sources)), "sink": self._fold(model.sink)}
        else:
            loop = replace(model.loop, steps=tuple(map(self._step, model.loop.steps)))
            parts = {"loop": loop, "calls": tuple(map(self._call, model.calls))}
        return replace(model, origin=self.origins[model.origin], model=model, **parts)

    def read(self, read: Read) -> Read:
        return Read(self.slots[read.slot], read.layout, read.block)

    def _step(self, step: Step) -> Step:
        op = step.op
        if isinstance(op, Read):
            op = self.read(op)
        elif isinstance(op, Argument):
            op = Argument(self.arguments[op.number])
        return step._replace(op=op, origin=self.origins[step.origin])

    def _call(self, call: KernelCall) -> KernelCall:
        stores = [(self.read(own) if isinstance(own, Read) else own, dtype) for own, dtype in call.stores]
        return call._replace(stores=tuple(stores), folds=tuple(map(self._fold, call.folds)))

    def _fold(self, sink: FoldSink) -> FoldSink:
        return sink._replace(targets=tuple(map(self.read, sink.targets)))
