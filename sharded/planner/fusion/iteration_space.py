"""Chooses which device takes which part of the index space that a stored value is computed over."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sharded.graph import primitives as p
from sharded.graph.build import label_sizes
from sharded.graph.sharding_rules import assign_axes, by_precedence
from sharded.planner.cost.kernels import opaque_cost
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout, even_cuts, spread
from sharded.sharding.placement import MeshAxes, Placement, layout_of
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


def spaces_of(value: Value) -> list[Space]:
    spaces = value.rules.spaces(value)
    if value.reads_file and not value.partial and not value.has_own_stage:
        # One replica reads the file, and the others get the result from it.
        return [replace(space, layout=space.layout.without_replicas()) for space in spaces]
    return list(spaces)


def own_space(value: Value) -> Space:
    """The value's own indices, as its sharding has them."""
    return Space.over(on_grain(value, value.grain) if value.reblocked or value.decoded_once else value.layout, value)


def in_place(x: Value) -> Layout:
    """The layout in which reading a value moves and decodes the least."""
    if x.stored:
        return x.layout
    return x.home or (x.layout if x.on_devices else on_grain(x, x.grain))


def on_grain(x: Value, grain: Shape | None) -> Layout:
    """As near to a value's layout as it can be while no cut goes through a grain."""
    layout = x.layout
    if grain is None or len(layout.owners) == 1:
        return layout
    snapped = layout.with_cuts([even_cuts(*each) for each in zip(layout.shape, layout.grid, grain)])
    others = [spread(layout.shape, layout.devices, [axis], grain) for axis in range(len(grain))]
    best = min(others, key=lambda each: each.shard_size)
    is_even = snapped.shard_size <= x.limits.tuning.imbalance * max(best.shard_size, layout.shard_size)
    return snapped if is_even else best


class Operand(NamedTuple):
    """What the split of a kernel's labels depends on, of its result or an input."""

    placement: Placement
    shape: Shape
    nbytes: int
    on_devices: bool = True
    reads_file: bool = False


def blockwise_space(value: Value, op: p.Blockwise) -> Space:
    """Over the labels of the result and the reduced ones."""
    labels = (*op.output, *op.reduced)
    sizes = label_sizes(op, [x.shape for x in value.inputs]) | dict(zip(op.output, value.shape))
    operands = _operands_of(value)
    split = op.split or split_of_labels(op, operands, value.limits)
    layout = layout_of(value.placement.with_axes(split), tuple(sizes[label] for label in labels))
    if op.whole.issuperset(labels) and _splitting(operands):
        layout = layout.without_replicas()
    whole = frozenset(axis for axis, label in enumerate(labels) if label in op.whole)
    if not op.reduced:
        return Space.over(layout, value, whole=whole)
    axes = {label: axis for axis, label in enumerate(labels) if label not in op.whole}
    inputs = tuple((x, IndexMap.following(tuple(map(axes.get, own)))) for x, own in zip(value.inputs, op.inputs))
    return Space(layout, inputs, whole, tuple(range(len(op.output), len(labels))))


def _operands_of(value: Value) -> tuple[Operand, ...]:
    return tuple(
        Operand(x.placement, x.shape, x.nbytes, x.on_devices or x.stored, x.reads_file) for x in (value, *value.inputs)
    )


def is_made_elsewhere(value: Value, op: p.Blockwise) -> bool:
    """Whether less moves if a product is made where its operands are, and not where its sharding has it."""
    if not any(x.placement.is_split and (x.on_devices or x.stored) for x in value.inputs):
        return False
    own = value.placement.with_axes(split_of_labels(op, _operands_of(value), value.limits)[: value.ndim])
    return own is not value.placement and (own.grid, own.owners) != (value.placement.grid, value.placement.owners)


def split_of_labels(op: p.Blockwise, operands: tuple[Operand, ...], limits: Limits) -> tuple[MeshAxes, ...]:
    """The mesh axes for each output and reduced label, so that the least moves. The first operand is the result."""
    opaque = opaque_cost(op, limits.tuning) if any(op.halo) else 0
    signature = p.Blockwise(len, op.inputs, op.output, op.whole, halo=op.halo)  # no user's function stays in the cache
    return _split(signature, operands, opaque, limits.tuning.prices)


@functools.lru_cache(maxsize=1024)
def _split(op: p.Blockwise, operands: tuple[Operand, ...], cost: float, prices: Work) -> tuple[MeshAxes, ...]:
    value, *inputs = operands
    labels, mesh, splitting = (*op.output, *op.reduced), value.placement.mesh, _splitting(operands)
    sizes = label_sizes(op, [x.shape for x in inputs]) | dict(zip(op.output, value.shape))
    parallel = [label for label in labels if label not in op.whole]
    result, *labelled = (
        (x.placement, x.nbytes, tuple(label if label in parallel else None for label in own))
        for x, own in zip(operands, (op.output, *op.inputs))
    )
    ranked = by_precedence(labelled)
    candidates = [assign_axes(mesh, [first, *ranked, result]) for first in (*ranked, result)]

    # Mesh axes that split a label which must be whole go to a parallel one, so the work stays divided.
    for assigned in candidates:
        idle = tuple(n for n in mesh.axis_names if n in splitting and not any(n in v for v in assigned.values()))
        if idle and parallel:
            longest = max(parallel, key=lambda label: sizes[label] / _parts(value, assigned.get(label, ())))
            assigned[longest] = assigned.get(longest, ()) + idle

    def with_halos(assigned: dict[p.Label, MeshAxes]) -> float:
        parts = [_parts(value, assigned.get(label, ())) for label in op.output]
        points = math.prod(-(-length // own) + halo for length, own, halo in zip(value.shape, parts, op.halo))
        messages = 2 * math.prod(parts) * (assigned is not best)
        return Work(points * cost, moved_bytes=_bytes_to_move(op, operands, assigned), messages=messages).cost(prices)

    best = min(candidates, key=lambda assigned: _bytes_to_move(op, operands, assigned))
    if any(op.halo) and splitting:  # thin shards would be mostly halo
        names = tuple(name for own in best.values() for name in own)
        best = min([best, *({label: names} for label in parallel)], key=with_halos)
    return tuple(best.get(label, ()) for label in labels)


def _splitting(operands: Sequence[Operand]) -> set[str]:
    mesh = operands[0].placement.mesh
    return {name for x in operands if x.placement.mesh == mesh for names in x.placement.axes for name in names}


def _parts(value: Operand, names: MeshAxes) -> int:
    return math.prod(value.placement.mesh.shape[name] for name in names)


def _bytes_to_move(op: p.Blockwise, operands: Sequence[Operand], assigned: dict[p.Label, MeshAxes]) -> int:
    """What one device receives if the labels are split like this."""
    (value, *inputs), moved = operands, 0.0
    for x, labels in zip(inputs, op.inputs):
        needed = x.nbytes / math.prod(_parts(value, assigned.get(label, ())) for label in labels)
        if x.placement.mesh != value.placement.mesh:
            moved += needed
        elif x.on_devices:
            elsewhere = [names for names, label in zip(x.placement.axes, labels) if names != assigned.get(label)]
            moved += needed * (1 - 1 / math.prod(_parts(value, names) for names in elsewhere))
        elif x.reads_file:  # a device reads for itself, and so waits for no other
            moved += needed / 2
    shard = value.nbytes / math.prod(value.placement.grid)
    if (parts := math.prod(_parts(value, assigned.get(label, ())) for label in op.reduced)) > 1:
        own = value.nbytes / math.prod(_parts(value, assigned.get(label, ())) for label in op.output)
        return round(moved + own * (1 - 1 / parts) + max(0, shard - own / parts))  # a reduce-scatter and an all-gather
    in_place = all(names == assigned.get(label, ()) for names, label in zip(value.placement.axes, op.output))
    return round(moved + (0 if in_place else shard / 2))
