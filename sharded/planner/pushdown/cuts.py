"""How each primitive makes a part of its result from parts of its inputs. Those without a rule make only all of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sharded.graph import build, results
from sharded.graph import primitives as p
from sharded.graph.contract import contract
from sharded.graph.node import Node
from sharded.kernels.contraction import Contraction
from sharded.kernels.points import interleave
from sharded.planner.pushdown.parts import (
    Part,
    Picks,
    as_rows,
    part_behind,
    part_shape,
    part_size,
    picked_axes,
    shown,
    taken,
    without_picks,
)
from sharded.planner.values import rules_of
from sharded.sharding.box import size_of, whole, within
from sharded.sharding.index_map import IndexMap
from sharded.sharding.reshape import axis_groups
from sharded.stages.needs import overlapping_pieces


class Cut(NamedTuple):
    """A way to make a part of a node."""

    part: Part
    """It covers the part that was asked for."""
    needs: Sequence[tuple[Node, Part]]
    make: Callable[..., Node]
    """From a node for each need."""
    indices: Sequence[Node] = ()
    """The other inputs, which it uses as they are."""


def cut_of(x: Node, part: Part) -> Cut:
    return CUTS.get(type(results.call_of(x)[0].op), _all_of_it)(x, part)


def _all_of_it(x: Node, part: Part) -> Cut:
    return Cut(whole(x.shape), (), lambda: x, results.call_of(x)[0].inputs)


def _again(x: Node, part: Part, inputs: Sequence[Node]) -> Node:
    """The same primitive on other inputs. An elementwise kernel stays the one that was chosen for the whole array."""
    (call, number), shape = results.call_of(x), part_shape(part)
    if not isinstance(call, results.Call):
        return Node(x.op, tuple(inputs), shape, x.dtype, x.placement)
    types = [
        own._replace(shape=tuple(shape[axis] if axis in call.shared else n for axis, n in enumerate(own.shape)))
        for own in call.types
    ]
    return results.record(call.op, inputs, types, call.shared)[number]


def _maps_of(x: Node) -> Sequence[IndexMap]:
    call: Any = results.call_of(x)[0]
    maps = rules_of(call.op).maps(call)
    return [own.compose(x.op.map) for own in maps] if isinstance(x.op, p.Result) else maps


def _widened(x: Node, part: Part, maps: Sequence[IndexMap]) -> Part:
    """To all of the axes that no input follows, and to a range without gaps where there is a halo."""
    indices = [index for own in maps for index in own]
    free = {index.axis for index in indices if index.step} - {a for index in indices for a in index.varies or ()}
    if not free.issuperset(picked_axes(part)):
        part = without_picks(part, x.shape)
    halos = {index.axis for index in indices if index.halo}
    return tuple(
        own if axis in free else range(own[0], own[-1] + 1) if axis in halos else range(length)  # type: ignore[arg-type]
        for axis, (own, length) in enumerate(zip(part, x.shape))
    )


def _has_points_astray(part: Part, index_map: IndexMap) -> bool:
    """Whether an input would have the points along another axis than the output has."""
    axes = picked_axes(part)
    return [axis for axis in index_map.follows if axis in axes][:1] not in ([], axes[:1])


def _by_maps(x: Node, part: Part, maps: Sequence[IndexMap] | None = None) -> Cut:
    maps, inputs = maps or _maps_of(x), results.call_of(x)[0].inputs
    part = _widened(x, part, maps)
    if any(_has_points_astray(part, own) for own in maps):
        part = without_picks(part, x.shape)
    needs = [(own, part_behind(part, index_map, own.shape)) for own, index_map in zip(inputs, maps)]
    return Cut(part, needs, lambda *parts: _again(x, part, parts))


def _elementwise(x: Node, part: Part) -> Cut:
    maps = _maps_of(x)

    def make(*parts: Node) -> Node:
        inputs = [shown(own, at, part) if _has_points_astray(part, at) else own for own, at in zip(parts, maps)]
        return _again(x, part, inputs)

    return Cut(part, [(own, part_behind(part, at, own.shape)) for own, at in zip(x.inputs, maps)], make)


def _blockwise(x: Any, part: Part) -> Cut:
    """Points along several axes of a product, such as its diagonal, make it a product for each point."""
    op, axes = x.op, picked_axes(part)
    if len(axes) < 2 or not isinstance(op, p.Blockwise) or not isinstance(op.kernel, Contraction):
        return _by_maps(x, part)
    needs = [(own, part_behind(part, at, own.shape)) for own, at in zip(x.inputs, _maps_of(x))]
    kept = [axis for axis in range(x.ndim) if axis not in axes]

    def make(*parts: Node) -> Node:
        operands: list[Any] = []
        for own, (_, behind), labels in zip(parts, needs, op.inputs):
            others = [label for label, span in zip(labels, behind) if isinstance(span, range)]
            operands += [as_rows(own, behind), ["point", *others]] if picked_axes(behind) else [own, labels]
        rows = contract(*operands, ["point", *(op.output[axis] for axis in kept)])  # type: ignore[call-arg]
        return build.view(rows, [(axis, 0, 1) for axis in (axes[0], *kept)], part_shape(part))

    return Cut(part, needs, make)


def _by_group(x: Any, part: Part) -> Cut:
    cut = _by_maps(x, without_picks(part, x.shape))
    lengths = build.label_sizes(x.op, [part_shape(own) for _, own in cut.needs])
    op = replace(x.op, lengths=tuple(lengths.items()))
    return cut._replace(make=lambda *parts: Node(op, parts, part_shape(cut.part), x.dtype, x.placement))


def _fibers(x: Node, axis: int) -> list[IndexMap]:
    others = IndexMap.following(tuple(None if own == axis else own for own in range(x.ndim)))
    return [others] * len(results.call_of(x)[0].inputs)


def _sort(x: Node, part: Part) -> Cut:
    return _by_maps(x, part, _fibers(x, results.call_of(x)[0].op.axis))  # type: ignore[attr-defined]


def _scan(x: Any, part: Part) -> Cut:
    """An element needs those before it."""
    axis = x.op.axis
    if isinstance(part[axis], Picks):
        part = without_picks(part, x.shape)
    part = (*part[:axis], range(part[axis][-1] + 1), *part[axis + 1 :])
    placement = x.placement
    if part_size(part) * x.dtype.itemsize <= placement.fleet.split_above:  # a short start needs no carries
        placement = placement.with_axes([() if own == axis else names for own, names in enumerate(placement.axes)])
    return Cut(part, [(x.inputs[0], part)], lambda own: Node(x.op, (own,), own.shape, x.dtype, placement))


def _view(x: Any, part: Part) -> Cut:
    (source,), index_map = x.inputs, x.op.map
    return Cut(part, [(source, part_behind(part, index_map, source.shape))], lambda own: shown(own, index_map, part))


def _reshape(x: Node, part: Part) -> Cut:
    """Where axes merge or split, the part grows to whole rows of both shapes."""
    (source,), groups = x.inputs, axis_groups(x.inputs[0].shape, x.shape)
    same = {outs[0]: ins[0] for ins, outs in groups if len(ins) == len(outs) == 1}
    if not same.keys() >= set(picked_axes(part)):
        part = without_picks(part, x.shape)
    cover: list[Any] = list(whole(x.shape))
    behind: list[Any] = list(whole(source.shape))
    for ins, outs in groups:
        span = cover[outs[0]] = behind[ins[0]] = part[outs[0]]
        if outs[0] not in same and isinstance(span, range):
            old, new = math.prod(source.shape[a] for a in ins[1:]), math.prod(x.shape[a] for a in outs[1:])
            unit = math.lcm(old, new)
            start, stop = span[0] * new // unit * unit, -(-(span[-1] + 1) * new // unit) * unit
            cover[outs[0]], behind[ins[0]] = range(start // new, stop // new), range(start // old, stop // old)
    return Cut(tuple(cover), [(source, tuple(behind))], lambda own: build.reshape(own, part_shape(tuple(cover))))


def _assemble(x: Any, part: Part) -> Cut:
    """Picks pass along the axes that every piece has all of."""
    op, box = x.op, without_picks(part, x.shape)
    if any(len(own[axis]) < x.shape[axis] for axis in picked_axes(part) for own in op.boxes):
        part = box
    shape, pieces = part_shape(part), overlapping_pieces(op, box)

    def with_picks(spans: Sequence[range], picks: Sequence[Any]) -> tuple:
        return tuple(span if isinstance(own, range) else other for span, own, other in zip(spans, part, picks))

    needs = [(x.inputs[i], with_picks(within(own, op.boxes[i]), part)) for i, own in pieces]
    if sum(size_of(own) for _, own in pieces) < size_of(box):
        needs.append((x.inputs[-1], part))
    boxes = tuple(with_picks(within(own, box), whole(shape)) for _, own in pieces)

    def make(*parts: Node) -> Node:
        return Node(replace(op, boxes=boxes), parts, shape, x.dtype, x.placement) if parts[1:] else parts[0]

    return Cut(part, needs, make)


def _at_indices(x: Node, part: Part, indices: Sequence[Node], axes: Sequence[int], ordered: bool) -> Cut:
    rank = indices[0].ndim
    if picked_axes(part[rank:]):
        part = without_picks(part, x.shape)
    points = part[:rank]
    lines = [build.reshape(taken(own, whole(own.shape), points), (part_size(points),)) for own in indices]
    behind = interleave(axes, [Picks(line, ordered and not picked_axes(part)) for line in lines], part[rank:])
    table, *others = x.inputs
    return Cut(part, [(table, behind)], lambda own: build.reshape(as_rows(own, behind), part_shape(part)), others)


def _gather(x: Any, part: Part) -> Cut:
    # An index may itself be rewritten later. The mark keeps a view of it from looking past it now.
    return _at_indices(x, part, [build.mark(None, own) for own in x.inputs[1:]], x.op.axes, x.op.ordered)


def _select(x: Node, part: Part) -> Cut:
    mask = x.inputs[1]
    positions = build.source(p.Iota(), mask.shape, build.INDEX, mask.placement)
    return _at_indices(x, part, [build.select(positions, mask, x.shape[0])], [0], ordered=True)


CUTS: dict[type, Callable[[Any, Part], Cut]] = {
    p.Elementwise: _elementwise,
    p.Reduce: _by_maps,
    p.Pin: _by_maps,
    p.Blockwise: _blockwise,
    p.ByGroup: _by_group,
    p.Sort: _sort,
    p.Scan: _scan,
    p.View: _view,
    p.Reshape: _reshape,
    p.Assemble: _assemble,
    p.Gather: _gather,
    p.Select: _select,
}
