"""The index space that a stored value is computed over, and which device takes which part of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from sharded.graph import primitives as p
from sharded.graph.placing import assign_axes, by_precedence
from sharded.planner.blocking.reblocking import MOST_VISITS
from sharded.planner.fusion.analysis import OWN_STAGE, Value, disk_grain, label_sizes_of
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout, even_cuts, spread
from sharded.sharding.placement import MeshAxes, layout_of
from sharded.sharding.reshape import axis_groups, count_runs
from sharded.stages.ir import Follows, Write

MOST_RUNS = 64
"""The most separate intervals in which one box of a reshape may be read."""


@dataclass(frozen=True)
class Space:
    layout: Layout
    operands: tuple[tuple[Value, Follows], ...]
    """What the loop evaluates for each block: the value itself, or what it is made from."""
    whole: frozenset[int] = frozenset()
    reduced: tuple[int, ...] = ()


def _over(layout: Layout, *operands: Value, whole: frozenset[int] = frozenset(), reduced: Shape = ()) -> Space:
    return Space(layout, tuple((x, tuple(range(x.ndim))) for x in operands), whole, reduced)


def spaces_of(value: Value) -> list[Space]:
    """One space, but for Scatter: it goes over the updates and then over the base."""
    spaces = _natural_spaces(value)
    if value.reads_file and not value.partial and not isinstance(value.op, OWN_STAGE):
        # One replica reads the file, and the others get the result from it.
        return [replace(space, layout=space.layout.without_replicas()) for space in spaces]
    return spaces


def _natural_spaces(value: Value) -> list[Space]:
    op, inputs = value.op, value.inputs
    if isinstance(op, p.Reduce):
        layout = inputs[0].layout if value.partial else _in_place(inputs[0])
        return [_over(layout, *inputs, reduced=op.axes)]
    if isinstance(op, p.Blockwise):
        return [_blockwise_space(value, op)]
    if isinstance(op, Write):
        return [_over(_writers(value, op), *inputs)]
    if isinstance(op, p.Scan):
        return [_over(value.layout, inputs[0])]
    if isinstance(op, p.Select):
        return [_over(_along(inputs[0], 0), *inputs)]
    if isinstance(op, p.Sort):
        return [_over(_along(inputs[0], op.axis), *inputs)]
    if isinstance(op, p.Scatter):
        leader = next((x for x in inputs[1:] if x.placement.is_split), inputs[1])
        layout = spread(inputs[1].shape, value.layout.devices, [0])
        if not leader.placement.is_split and not value.placement.is_split:
            layout = Layout([(0, length) for length in inputs[1].shape], [value.layout.devices])
        return [_over(layout, *inputs[1:]), _over(value.layout, inputs[0])]
    if isinstance(op, p.Reshape) and (layout := _contiguous(value)) != value.layout:
        return [_over(layout, value)]
    return [_over(_on_grain(value.layout, value.grain) if value.reblocked else value.layout, value)]


def _along(x: Value, axis: int) -> Layout:
    """Split along one axis alone and without replicas, unless the array is replicated throughout."""
    return spread(x.shape, x.layout.devices, [axis]) if x.placement.is_split else x.layout


def _in_place(x: Value) -> Layout:
    """The layout in which reading a value moves and decodes the least."""
    if x.stored:
        return x.layout
    return x.home or (x.layout if x.on_devices else _on_grain(x.layout, x.grain))


def _on_grain(layout: Layout, grain: Shape | None) -> Layout:
    """As near to `layout` as it can be while no cut goes through a grain."""
    if grain is None or len(layout.owners) == 1:
        return layout
    snapped = layout.with_cuts([even_cuts(*each) for each in zip(layout.shape, layout.grid, grain)])
    others = [spread(layout.shape, layout.devices, [axis], grain) for axis in range(len(grain))]
    best = min(others, key=lambda each: each.shard_size)
    return snapped if snapped.shard_size <= 1.25 * max(best.shard_size, layout.shard_size) else best


def _writers(value: Value, op: Write) -> Layout:
    """Each stored chunk has one writer, and so has each short run of a file without chunks."""
    grain = op.chunks or (value.inputs[0].grain if value.inputs and not value.on_devices else None)
    layout = _on_grain(value.layout, grain)
    if not op.chunks and value.size:
        run = disk_grain(value.shape, value.dtype, value.limits)
        if count_runs(tuple(map(min, run, layout.largest_shard)), value.shape) > MOST_VISITS:
            layout = _on_grain(value.layout, run)
    return layout.without_replicas()


def _contiguous(value: Value) -> Layout:
    groups = [outs for _, outs in axis_groups(value.inputs[0].shape, value.shape)]
    shard = value.layout.largest_shard
    runs = math.prod(count_runs(*zip(*((shard[a], value.shape[a]) for a in outs))) for outs in groups)
    return value.layout if runs <= MOST_RUNS else spread(value.shape, value.layout.devices, [g[0] for g in groups])


def _blockwise_space(value: Value, op: p.Blockwise) -> Space:
    labels = (*op.output, *op.reduced)
    sizes = label_sizes_of(value)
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
    layout = layout_of(value.placement.with_axes([best.get(label, ()) for label in labels]), shape)
    if splitting and not parallel:
        layout = layout.without_replicas()
    whole = frozenset(axis for axis, label in enumerate(labels) if label in op.whole)
    if not op.reduced:
        return _over(layout, value, whole=whole)
    axes = {label: axis for axis, label in enumerate(labels) if label not in op.whole}
    inputs = tuple((x, tuple(map(axes.get, own))) for x, own in zip(value.inputs, op.inputs))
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
    parts = math.prod(_parts(value, assigned.get(label, ())) for label in op.reduced)
    in_place = all(names == assigned.get(label, ()) for names, label in zip(value.placement.axes, op.output))
    return moved + value.shard_bytes * (parts - 1 if parts > 1 else 0 if in_place else 0.5)
