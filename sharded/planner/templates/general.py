"""The structure of an outline with arguments for the starts and the lengths that have varied."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.build import INDEX
from sharded.planner.outline import GIVEN, HELD, JOIN, VIEW, WRITE, Outline
from sharded.planner.pushdown.pushdown import after_partial_work
from sharded.planner.snapshot import Entry, Snapshot, Structure, merged
from sharded.planner.templates.history import BLOCK, LENGTH, SCALAR, History
from sharded.planner.templates.lengths import NotGeneralError, unused
from sharded.planner.templates.template import Guard, Template
from sharded.sharding.box import Shape
from sharded.sharding.index_map import Index, IndexMap
from sharded.sharding.placement import Placement, layout_of
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument, Read
from sharded.stages.schedule import Schedule

_MOST_PIECES = 8
"""A join whose lengths vary becomes a write for each piece."""
_PLANNING_AN_ENTRY = Work(blocks=1)


def shortest_varying(limits: Limits) -> int:
    """A shorter axis may broadcast, or leave a shard empty, and either changes the plan."""
    return max(2, len(limits.hosts))


class Generaliser:
    """Makes a template of the latest outline of a history."""

    def __init__(self, outline: Outline, history: History, kinds: Sequence[str], limits: Limits) -> None:
        self._outline, self._history, self._kinds, self._limits = outline, history, kinds, limits
        self._entries: list[Entry] = []
        self._rows: list[int] = []
        """The entry of each row."""
        self._arguments: dict[Hashable, tuple[Argument, Any]] = {}
        self._moved: list[int] = []
        """The rows that views show at varying starts."""
        self._moved_bytes = 0
        lengths = [at for at, kind in enumerate(kinds) if kind == LENGTH]
        used = {outline.numbers[at] for at in lengths if not history.varied[at]}
        self._bounds: dict[int, int] = {}
        for at in lengths:
            if history.varied[at] and history.leaders[at] == at:
                self._bounds[at] = unused(max(history.bounds[at], shortest_varying(limits) + 1), used)

    def template(self, schedule_of: Callable[[Structure], Schedule]) -> Template:
        outline, history = self._outline, self._history
        for row in range(len(outline.nodes)):
            self._rows.append(self._add(self._entry(row)))
        lengths = []
        for at, bound in self._bounds.items():
            self._number(at, outline.nodes[-1].placement)
            lengths.append((bound, self._arguments[at][0].number))
        self._check_gain()
        structure, entries = merged(self._entries, outline.key, self._rows)
        structure = structure._replace(lengths=tuple(lengths))
        leaders = [
            leader if kind == SCALAR or (has_varied and kind != BLOCK) else None
            for leader, has_varied, kind in zip(history.leaders, history.varied, self._kinds)
        ]
        guard = Guard(outline.numbers, leaders, self._bounds, shortest_varying(self._limits), history.varying_shapes())
        return Template(guard, structure, schedule_of(structure), entries, [own for _, own in self._arguments.values()])

    def _check_gain(self) -> None:
        """An exact plan makes only the used parts of costly work, and cuts its blocks where the data is cut."""
        limits, exact = self._limits, Snapshot.of(self._outline)
        is_partial = after_partial_work(exact.structure, limits)
        if any(is_partial[exact.numbers[row]] for row in self._moved):
            raise NotGeneralError
        planning = limits.cost(_PLANNING_AN_ENTRY) * len(exact.structure.entries)
        if planning < limits.tuning.margin * limits.cost(Work(assembled_bytes=self._moved_bytes)):
            raise NotGeneralError

    def _add(self, entry: Entry) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def _argument(self, key: Hashable, source: Any) -> Argument:
        return self._arguments.setdefault(key, (Argument(len(self._arguments)), source))[0]

    def _number(self, at: int, near: Placement) -> int:
        """An entry for the number at a place."""
        at = self._history.leaders[at]
        return self._add(Entry(self._argument(at, at), (), (), INDEX, near.with_axes([])))

    def _shape(self, row: int) -> Shape:
        outline, first = self._outline, self._outline.firsts[row]
        own = range(first, first + outline.nodes[row].ndim)
        return tuple(self._bounds.get(self._history.leaders[at], outline.numbers[at]) for at in own)

    def _entry(self, row: int) -> Entry:
        outline, shape = self._outline, self._shape(row)
        _, rows, dtype, placement, several = outline.key.rows[row]
        inputs, form, x = tuple(self._rows[own] for own in rows), outline.form(row), outline.nodes[row]
        entry = Entry(outline.primitive(row), inputs, shape, dtype, placement, several)
        first = outline.firsts[row] + len(shape)
        if form == GIVEN:
            return entry._replace(op=self._argument(~row if shape else self._history.leaders[first], ~row))
        if form == HELD:
            _, slot, layout = cast(tuple, outline.key.rows[row][0])
            block = tuple(own or max(1, n) for own, n in zip(outline.numbers[first : first + len(shape)], shape))
            return entry._replace(op=Read(slot, layout or layout_of(placement, shape), block))
        if form is None or not x.size:
            return entry
        return {VIEW: self._view, WRITE: self._write, JOIN: self._join}[form](entry, row, first)

    def _moving_axes(self, indices: Sequence[Index], first: int, part: Shape, whole: Shape) -> list[int]:
        """Those whose start has varied, or that lie at no fixed place in a length that has."""
        bounds, axes = self._bounds.values(), []
        for axis, (index, length) in enumerate(zip(indices, whole)):
            own = 1 if index.axis is None else part[index.axis]
            is_all = index.is_identity and own == length
            if self._history.varied[first + axis] or (not is_all and (length in bounds or own in bounds)):
                axes.append(axis)
        return axes

    def _dynamic(self, kind: type, entry: Entry, indices: Sequence[Index], starts: dict[int, int]) -> Entry:
        own = IndexMap([index._replace(start=0) if axis in starts else index for axis, index in enumerate(indices)])
        numbers = [self._number(at, entry.placement) for at in starts.values()]
        return entry._replace(op=kind(tuple(starts), own), inputs=(*entry.inputs, *numbers))

    def _view(self, entry: Any, row: int, first: int) -> Entry:
        axes = self._moving_axes(entry.op.map, first, entry.shape, self._entries[entry.inputs[0]].shape)
        if not axes:
            return entry
        x = self._outline.nodes[row]
        self._moved.append(self._outline.key.rows[row][1][0])
        self._moved_bytes += x.dtype.itemsize * math.prod(x.shape[a] // x.placement.grid[a] for a in entry.op.map.axes)
        starts, order = {axis: first + axis for axis in axes}, [a for a in entry.op.map.follows if a is not None]
        if order == sorted(order):
            return self._dynamic(p.DynamicSlice, entry, entry.op.map, starts)
        # Transposed afterwards, so that `batch` and `batch.T` are one read.
        indices = [own if own.axis is None else own._replace(axis=order.index(own.axis)) for own in entry.op.map]
        shape, placement = (
            tuple(entry.shape[a] for a in order),
            x.placement.with_axes([x.placement.axes[a] for a in order]),
        )
        part = self._dynamic(p.DynamicSlice, entry._replace(shape=shape, placement=placement), indices, starts)
        return entry._replace(op=p.View(IndexMap.following(tuple(order))), inputs=(self._add(part),))

    def _write(self, entry: Any, row: int, first: int) -> Entry:
        indices = [Index(axis, span.start, span.step) for axis, span in enumerate(entry.op.boxes[0])]
        piece = self._entries[entry.inputs[0]].shape
        axes = self._moving_axes(indices, first, piece, entry.shape)
        if not axes and not self._has_bound(entry.shape):
            return entry
        self._moved_bytes += self._outline.nodes[row].inputs[0].shard_bytes
        return self._dynamic(p.DynamicUpdate, entry, indices, {axis: first + axis for axis in axes or [0]})

    def _has_bound(self, shape: Shape) -> bool:
        return any(length in self._bounds.values() for length in shape)

    def _join(self, entry: Any, row: int, first: int) -> Entry:
        if not any(self._has_bound(self._entries[own].shape) for own in entry.inputs):
            return entry
        if len(entry.inputs) > _MOST_PIECES:
            raise NotGeneralError
        zero = self._argument((entry.dtype,), np.zeros((), entry.dtype))
        filler = self._add(Entry(zero, (), (), entry.dtype, entry.placement.with_axes([])))
        result = entry._replace(op=p.View(IndexMap()), inputs=(filler,))
        for at, piece in enumerate(entry.inputs, first):
            written = entry._replace(inputs=(piece, self._add(result)))
            result = self._dynamic(p.DynamicUpdate, written, IndexMap.identity(len(entry.shape)), {entry.op.axis: at})
        return result
