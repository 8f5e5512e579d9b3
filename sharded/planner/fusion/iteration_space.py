"""Chooses which device takes which part of the index space that a stored value is computed over."""

from __future__ import annotations

import math
from dataclasses import replace

from sharded.graph import primitives as p
from sharded.graph.build import label_sizes
from sharded.graph.sharding_rules import assign_axes, by_precedence
from sharded.planner.cost.kernels import opaque_cost
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout, even_cuts, spread
from sharded.sharding.placement import MeshAxes, layout_of
from sharded.stages.cost import Work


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


def blockwise_space(value: Value, op: p.Blockwise) -> Space:
    """Over the labels of the result and the reduced ones, split so that the least has to move."""
    labels = (*op.output, *op.reduced)
    sizes = label_sizes(op, [x.shape for x in value.inputs]) | dict(zip(op.output, value.shape))
    shape = tuple(sizes[label] for label in labels)
    parallel = [label for label in labels if label not in op.whole]
    operands = [
        (x.placement, x.nbytes, tuple(label if label in parallel else None for label in own))
        for x, own in zip(value.inputs, op.inputs)
    ]
    result = (
        value.placement,
        value.nbytes,
        tuple(label if label in parallel else None for label in op.output),
    )
    mesh = value.placement.mesh
    ranked = by_precedence(operands)
    candidates = [assign_axes(mesh, [first, *ranked, result]) for first in (*ranked, result)]

    # Mesh axes that split a label which must be whole go to a parallel one, so the work stays divided.
    splitting = {
        name
        for placement, _, _ in (*operands, result)
        if placement.mesh == mesh
        for names in placement.axes
        for name in names
    }
    for assigned in candidates:
        idle = tuple(n for n in mesh.axis_names if n in splitting and not any(n in v for v in assigned.values()))
        if idle and parallel:
            longest = max(parallel, key=lambda label: sizes[label] / _parts(value, assigned.get(label, ())))
            assigned[longest] = assigned.get(longest, ()) + idle

    best = min(candidates, key=lambda assigned: _bytes_to_move(value, op, assigned))
    if any(op.halo) and splitting:  # thin shards would be mostly halo
        names = tuple(name for own in best.values() for name in own)
        others = [{label: names} for label in parallel]
        best = min([best, *others], key=lambda assigned: _cost_with_halos(value, op, assigned, assigned is not best))
    layout = layout_of(value.placement.with_axes([best.get(label, ()) for label in labels]), shape)
    if splitting and not parallel:
        layout = layout.without_replicas()
    whole = frozenset(axis for axis, label in enumerate(labels) if label in op.whole)
    if not op.reduced:
        return Space.over(layout, value, whole=whole)
    axes = {label: axis for axis, label in enumerate(labels) if label not in op.whole}
    inputs = tuple((x, IndexMap.following(tuple(map(axes.get, own)))) for x, own in zip(value.inputs, op.inputs))
    return Space(layout, inputs, whole, tuple(range(len(op.output), len(labels))))


def _parts(value: Value, names: MeshAxes) -> int:
    return math.prod(value.placement.mesh.shape[name] for name in names)


def _bytes_to_move(value: Value, op: p.Blockwise, assigned: dict[p.Label, MeshAxes]) -> float:
    """What one device receives if the labels are split like this."""
    moved = 0.0
    for x, labels in zip(value.inputs, op.inputs):
        needed = x.nbytes / math.prod(_parts(value, assigned.get(label, ())) for label in labels)
        if x.placement.mesh != value.placement.mesh:
            moved += needed
        elif x.on_devices or x.stored:
            elsewhere = [names for names, label in zip(x.placement.axes, labels) if names != assigned.get(label)]
            moved += needed * (1 - 1 / math.prod(_parts(value, names) for names in elsewhere))
        elif x.reads_file:  # a device reads for itself, and so waits for no other
            moved += needed / 2
    parts = math.prod(_parts(value, assigned.get(label, ())) for label in op.reduced)
    in_place = all(names == assigned.get(label, ()) for names, label in zip(value.placement.axes, op.output))
    return moved + value.shard_bytes * (parts - 1 if parts > 1 else 0 if in_place else 0.5)


def _cost_with_halos(value: Value, op: p.Blockwise, assigned: dict[p.Label, MeshAxes], is_resharded: bool) -> float:
    parts = [_parts(value, assigned.get(label, ())) for label in op.output]
    points = math.prod(-(-length // own) + halo for length, own, halo in zip(value.shape, parts, op.halo))
    work = Work(
        additions=points * opaque_cost(op, value.limits.tuning),
        moved_bytes=_bytes_to_move(value, op, assigned),
        messages=2 * math.prod(parts) * is_resharded,
    )
    return value.limits.cost(work)
