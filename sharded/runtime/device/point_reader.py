"""Evaluates a loop's steps at computed indices alone, down to the files and the held arrays behind them."""

from __future__ import annotations

import functools
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.fused.runner import FusedKernel
from sharded.kernels.monoids import without_axes
from sharded.kernels.points import Members, group_points, interleave, take_points
from sharded.kernels.tiles import broadcast
from sharded.runtime.device.context import Execution
from sharded.runtime.device.prefetch import FileReader
from sharded.sharding.box import Box, Shape, as_slices, fit_block, intersect, shape_of, size_of, whole, within
from sharded.sharding.index_map import Index, IndexMap
from sharded.sharding.reshape import axis_groups
from sharded.stages.cost import Work
from sharded.stages.loop import Fused, Read
from sharded.stages.needs import Step, overlapping_pieces
from sharded.storage.ahead.pieces import Points

_FOR_A_POINT = Work(misses=8)
"""Finding a point in a file and putting it in its place."""
_FOR_A_BOX = Work(pieces=4)


class _Indices:
    """An array of indices that hashes by identity."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        return int(self.array.min()), int(self.array.max())


class _Picks(NamedTuple):
    """`start + step * indices`. Views only change the numbers, so two paths to the same points meet again."""

    indices: _Indices
    start: int = 0
    step: int = 1

    def values(self) -> np.ndarray:
        array = self.indices.array if self.step == 1 else self.step * self.indices.array
        return array + self.start if self.start else array

    def hull(self) -> range:
        first, last = sorted(self.start + self.step * end for end in self.indices.ends)
        return range(first, last + 1)


class _Selection(NamedTuple):
    """Points along some axes of a step, and a box over the rest. The result has the points first, if it has any."""

    step: int
    axes: tuple[int, ...]
    picks: tuple[_Picks, ...]
    rest: Box

    @classmethod
    def of(cls, step: int, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box) -> _Selection:
        return cls(step, tuple(axes), tuple(_Picks(_Indices(index)) for index in indices), rest)

    @property
    def shape(self) -> Shape:
        return (len(self.picks[0].indices.array), *shape_of(self.rest))

    def indices(self) -> list[np.ndarray]:
        return [picks.values() for picks in self.picks]

    def hull(self) -> Box:
        return interleave(self.axes, [picks.hull() for picks in self.picks], self.rest)


_Recipe = tuple[Sequence[_Selection], Callable[..., np.ndarray]]
"""The selections that one is made from, and the function that makes it from those."""


class PointReader:
    """Reads a loop's steps at points. `evaluate` gives a box of a step, and `kernel` the kernel of a program."""

    def __init__(
        self,
        steps: Sequence[Step],
        execution: Execution,
        files: FileReader,
        evaluate: Callable[[int, Box], np.ndarray],
        kernel: Callable[[Fused], FusedKernel],
    ) -> None:
        self._steps, self._execution, self._files = steps, execution, files
        self._evaluate, self._kernel = evaluate, kernel

    def take(self, table: int, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box) -> np.ndarray:
        """Finds every selection that is needed, users first, and then makes each once, inputs first."""
        root = _Selection.of(table, axes, indices, rest)
        tasks, uses = self._tasks(root)
        values: dict[_Selection, np.ndarray] = {}
        while tasks:
            selection, needs, make = tasks.pop()
            try:
                values[selection] = make(*map(values.__getitem__, needs))
            except Exception:
                if self._execution.origin is None:
                    self._execution.origin = self._steps[selection.step].origin
                raise
            for need in needs:
                uses[need] -= 1
                if not uses[need]:
                    del values[need]
        return values[root]

    def sources(self, table: int, points: Points) -> Iterator[tuple[int, Box | Points]]:
        """The boxes and points of steps that `take` would start from, in its order."""
        for own, needs, _ in reversed(self._tasks(_Selection.of(table, points.axes, points.indices, points.rest))[0]):
            if not needs:
                yield own.step, Points(own.axes, own.indices(), own.rest) if own.picks else own.rest

    def _tasks(
        self, root: _Selection
    ) -> tuple[list[tuple[_Selection, Sequence[_Selection], Callable]], Counter[_Selection]]:
        waiting, uses, tasks = [(-root.step, 0, root)], Counter[_Selection](), []
        while waiting:
            selection = heapq.heappop(waiting)[2]
            needs, make = self._recipe(selection)
            tasks.append((selection, needs, make))
            for need in needs:
                uses[need] += 1
                if uses[need] == 1:
                    heapq.heappush(waiting, (-need.step, len(uses), need))
        return tasks, uses

    def masked(self, table: int, box: Box, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of a box that include all those where the mask is true, and the mask for those rows."""
        step, cost = self._steps[table], self._execution.limits.cost
        if not (count := int(np.count_nonzero(mask))):
            return np.empty((0, *shape_of(box[1:])), step.dtype), mask[:0]
        used = slice(int(mask.argmax()), len(mask) - int(mask[::-1].argmax()))
        skipped = Work(file_bytes=(used.stop - used.start - count) * size_of(box[1:]) * step.dtype.itemsize)
        if cost(skipped) <= count * cost(_FOR_A_POINT):
            return self._evaluate(table, (box[0][used], *box[1:])), mask[used]
        return self.take(table, [0], [np.flatnonzero(mask) + box[0].start], box[1:]), np.ones(count, bool)

    def _recipe(self, selection: _Selection) -> _Recipe:
        step = self._steps[selection.step]
        if not selection.picks:
            return (), lambda: self._evaluate(selection.step, selection.rest)
        rule = _RULES.get(type(step.op), PointReader._around)
        if not isinstance(step.op, Read | p.View) and size_of(hull := selection.hull()) <= math.prod(selection.shape):
            indices, box = selection.indices, _Selection(selection.step, (), (), hull)
            return [box], lambda data: take_points(data, hull, selection.axes, indices(), selection.rest)
        return rule(self, step, step.op, selection)

    def _around(self, step: Step, op: Any, selection: _Selection) -> _Recipe:
        """What has no form for points is evaluated in boxes around them, each about as large as the result."""

        def make() -> np.ndarray:
            axes, indices, rest = selection.axes, selection.indices(), selection.rest
            out = np.empty(selection.shape, step.dtype)
            elements = max(len(out), min(2048, self._execution.limits.elements(out.itemsize)) // size_of(rest))
            period = fit_block(tuple(step.shape[axis] for axis in axes), elements)
            for members, _ in group_points([index // length for index, length in zip(indices, period)]):
                own = [index[members] for index in indices]
                around = interleave(axes, [range(index.min(), index.max() + 1) for index in own], rest)
                out[members] = take_points(self._evaluate(selection.step, around), around, axes, own, rest)
            return out

        return (), make

    def _read(self, step: Step, op: Read, selection: _Selection) -> _Recipe:
        return (), lambda: self._execution.take(op, step.dtype, selection.axes, selection.indices(), selection.rest)

    def _iota(self, step: Step, op: p.Iota, selection: _Selection) -> _Recipe:
        return (), lambda: selection.picks[0].values().astype(step.dtype, copy=False)

    def _file(self, step: Step, op: p.File, selection: _Selection) -> _Recipe:
        def make() -> np.ndarray:
            out = self._execution.empty(selection.shape, step.dtype)
            nbytes = self._files.take(op.stored, selection.axes, selection.indices(), selection.rest, out)
            self._execution.state.counts["bytes_read"] += nbytes
            return out

        return (), make

    def _view(self, step: Step, op: p.Primitive, selection: _Selection) -> _Recipe:
        need, arrangement = _through(step.maps[0], step.inputs[0], selection)
        return [need], lambda block: arrange(block, arrangement, selection.shape)

    def _fused(self, step: Step, op: Fused, selection: _Selection) -> _Recipe:
        if op.program.folds:
            return self._around(step, op, selection)
        paths = [_through(own, source, selection) for own, source in zip(step.maps, step.inputs)]

        def make(*blocks: np.ndarray) -> np.ndarray:
            out = self._execution.empty(selection.shape, step.dtype)
            operands = [arrange(x, own, out.shape) if x.ndim else x for x, (_, own) in zip(blocks, paths)]
            self._kernel(op).run(operands, [out], whole(out.shape), out.shape)
            return out

        return [need for need, _ in paths], make

    def _assemble(self, step: Step, op: p.Assemble, selection: _Selection) -> _Recipe:
        axes, indices, rest = selection.axes, selection.indices(), selection.rest
        groups: list[tuple[Members, int]]
        if len(op.boxes) > 1 and op.axis in axes:
            starts = [box[op.axis].start for box in op.boxes[1:]]
            pieces = np.searchsorted(starts, indices[axes.index(op.axis)], "right")
            groups = [(members, piece) for members, (piece,) in group_points([pieces])]
        else:
            groups = [(slice(None), piece) for piece, _ in overlapping_pieces(op, selection.hull())]
        needs: list[_Selection] = []
        places: list[tuple] = []
        if len(step.inputs) > len(op.boxes):
            needs, places = [selection._replace(step=step.inputs[-1])], [()]
        for members, piece in groups:
            box = op.boxes[piece]
            others: Any = without_axes(box, axes)
            members, own = _inside([box[axis] for axis in axes], indices, members)
            if len(own[0]) and all(part := intersect(rest, others)):
                needs.append(_Selection.of(step.inputs[piece], axes, own, within(part, others)))
                places.append((members, *as_slices(within(part, rest))))

        def make(*blocks: np.ndarray) -> np.ndarray:
            if len(blocks) == 1:
                return blocks[0]
            out = self._execution.empty(selection.shape, step.dtype)
            for place, block in zip(places, blocks):
                out[place] = block
            return out

        return needs, make

    def _reshape(self, step: Step, op: p.Reshape, selection: _Selection) -> _Recipe:
        """Where the input has no box for some of the rest, each index along those axes becomes a point."""
        source, (count, *_) = self._steps[step.inputs[0]].shape, selection.shape
        others = [axis for axis in range(len(step.shape)) if axis not in selection.axes]
        spans, groups = dict(zip(others, selection.rest)), axis_groups(source, step.shape)
        boxed = dict.fromkeys(range(len(source)), range(1))
        pointed = []
        for ins, outs in groups:
            if len(ins) == len(outs) == 1 and outs[0] in spans:
                boxed[ins[0]] = spans[outs[0]]
            elif all(spans.get(axis) == range(step.shape[axis]) for axis in outs):
                boxed.update((axis, range(source[axis])) for axis in ins)
            else:
                pointed.append((ins, outs))
        spelled = [axis for _, outs in pointed for axis in outs if axis in spans]
        shape, cost = (count, *(len(spans[axis]) for axis in spelled)), self._execution.limits.cost
        if not pointed or math.prod(shape[1:]) * cost(_FOR_A_POINT) > cost(_FOR_A_BOX):
            return self._around(step, op, selection)
        lines = np.ix_(range(1), *(spans[axis] for axis in spelled))[1:]
        along = dict(zip(spelled, lines))
        along.update(
            (a, index.reshape(-1, *[1] * len(spelled))) for a, index in zip(selection.axes, selection.indices())
        )
        indices: dict[int, np.ndarray] = {}
        for ins, outs in pointed:
            flat = np.ravel_multi_index([along[axis] for axis in outs], [step.shape[axis] for axis in outs])
            flat = np.broadcast_to(flat, shape).reshape(-1)
            indices.update(zip(ins, np.unravel_index(flat, [source[axis] for axis in ins]) if ins[1:] else [flat]))
        rest = tuple(span for axis, span in boxed.items() if axis not in indices)
        order = spelled + [axis for axis in others if axis not in spelled]

        def make(block: np.ndarray) -> np.ndarray:
            block = block.reshape(count, *(len(spans[axis]) for axis in order))
            return block.transpose(0, *(1 + order.index(axis) for axis in others))

        return [_Selection.of(step.inputs[0], list(indices), list(indices.values()), rest)], make

    def _windows(self, step: Step, op: p.Blockwise, selection: _Selection) -> _Recipe:
        """Each index in a point's halo becomes a point. The kernel then shows a stack of windows."""
        axes, (count, *_), source = selection.axes, selection.shape, self._steps[step.inputs[0]].shape
        box, cost = interleave(axes, [range(1)] * len(axes), selection.rest), self._execution.limits.cost
        behind = step.maps[0].of_box(box, source)
        if not op.is_view or axes[-1] >= len(source) or box[len(source) :] != whole(step.shape[len(source) :]):
            return self._around(step, op, selection)
        halos = [behind[axis] for axis in axes]
        if size_of(tuple(halos)) * cost(_FOR_A_POINT) > cost(_FOR_A_BOX):
            return self._around(step, op, selection)
        offsets = np.indices(shape_of(tuple(halos))).reshape(len(axes), -1)
        indices = [np.add.outer(*pair).reshape(-1) for pair in zip(selection.indices(), offsets)]
        rest: Any = without_axes(behind, axes)
        picked = [slice(None, None, span.step if halo else 1) for span, halo in zip(box, op.halo)]

        def make(block: np.ndarray) -> np.ndarray:
            block = block.reshape(count, *map(len, halos), *shape_of(rest))
            windows = op.kernel(np.moveaxis(block, range(1, 1 + len(axes)), [1 + axis for axis in axes]))
            return windows[:, *(0 if axis in axes else own for axis, own in enumerate(picked))]

        return [_Selection.of(step.inputs[0], axes, indices, rest)], make


_RULES: dict[type, Callable[[PointReader, Step, Any, _Selection], _Recipe]] = {
    Read: PointReader._read,
    Fused: PointReader._fused,
    p.Iota: PointReader._iota,
    p.File: PointReader._file,
    p.Pin: PointReader._view,
    p.View: PointReader._view,
    p.Blockwise: PointReader._windows,
    p.Assemble: PointReader._assemble,
    p.Reshape: PointReader._reshape,
}


def _through(own: IndexMap, source: int, selection: _Selection) -> tuple[_Selection, IndexMap]:
    """What a selection needs of the input that a view shows, and how to `arrange` that."""
    axes = selection.axes
    others = [axis for axis in range(len(axes) + len(selection.rest)) if axis not in axes]
    picked: dict[int, _Picks] = {}
    spans: list[range] = []
    arrangement: list[Index] = []
    for number, (axis, start, step, *_) in enumerate(own):
        if axis is None:
            spans.append(range(start, start + 1))
            arrangement.append(Index(None))
        elif axis in axes:
            picks = selection.picks[axes.index(axis)]
            picked[number] = _Picks(picks.indices, start + step * picks.start, step * picks.step)
        else:
            spans.append(Index(others.index(axis), start, step).of_box(selection.rest, 0))
            arrangement.append(Index(1 + others.index(axis), 0, step))
    need = _Selection(source, tuple(picked), tuple(picked.values()), tuple(spans))
    return need, IndexMap([Index(0)] * bool(picked) + arrangement)


def _inside(
    spans: Sequence[range], indices: Sequence[np.ndarray], members: Members
) -> tuple[Members, list[np.ndarray]]:
    """Those of the members that lie within spans, and their positions there."""
    own = [index[members] - span.start for index, span in zip(indices, spans)]
    is_inside = np.ones(len(own[0]), bool)
    for number, span in enumerate(spans):
        if span.step > 1:
            own[number], remainder = np.divmod(own[number], span.step)
            is_inside &= remainder == 0
        is_inside &= (own[number] >= 0) & (own[number] < len(span))
    if is_inside.all():
        return members, own
    chosen = np.flatnonzero(is_inside)
    return chosen if isinstance(members, slice) else members[chosen], [index[chosen] for index in own]


def prepare_arrangement(axes: IndexMap, shape: Shape) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Calls that flip, transpose and broadcast a block that has just the elements of a view, in ascending order."""
    calls: list[Callable[[np.ndarray], np.ndarray]] = []
    followed = [own.axis for own in axes if own.axis is not None]
    if len(followed) < len(axes) or any(own.step < 0 for own in axes):
        index = [0 if own.axis is None else slice(None, None, 1 if own.step > 0 else -1) for own in axes]
        calls.append(itemgetter((*index, ...)))
    if followed != sorted(followed):
        calls.append(methodcaller("transpose", sorted(range(len(followed)), key=followed.__getitem__)))
    if len(followed) < len(shape):
        calls.append(itemgetter(tuple(slice(None) if axis in followed else None for axis in range(len(shape)))))
        if any(length != 1 and axis not in followed for axis, length in enumerate(shape)):
            calls.append(functools.partial(broadcast, shape))
    return calls


def arrange(block: np.ndarray, axes: IndexMap, shape: Shape) -> np.ndarray:
    for call in prepare_arrangement(axes, shape):
        block = call(block)
    return block if block.shape == shape else broadcast(shape, block)
