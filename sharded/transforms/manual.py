"""`shard_map`: a function of one device's shards as a function of global arrays.

It is `vmap` over a leading axis for each axis of the mesh, with one row on each device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sharded import trees
from sharded.array import wrap
from sharded.autodiff import axes
from sharded.autodiff.axes import Axis
from sharded.autodiff.batching import batch
from sharded.graph import build
from sharded.graph.build import placed
from sharded.graph.node import Node
from sharded.ops.base.operands import as_node, new_node
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import Placement
from sharded.sharding.shardings import NamedSharding, PartitionSpec, placement_of, required_mesh
from sharded.transforms.boundary import arrays_like, check_callable, nodes_of

__all__ = ["shard_map"]


def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    mesh: Mesh | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    *,
    axis_names: Collection[str] = (),
    check_vma: bool = True,
    check_rep: bool | None = None,
) -> Callable[..., Any]:
    """A function that applies `f` to each device's shards, and joins the results. Without `f`, a decorator.

    Args:
        mesh: By default, the one of `sh.set_mesh`.
        in_specs: How the arguments are split: a `PartitionSpec` for all, or a tuple with one or a tree for each.
            By default, as they already are. An entry of None passes its argument on unchanged.
        out_specs: How the results are joined. A result must be the same along mesh axes that its spec omits.
        axis_names: The mesh axes to map; by default all. Along the others, `f` sees global arrays.
        check_vma: Whether to prove that results are the same where `out_specs` says so, and to sum gradients
            taken inside `f` over the axes on which their argument is shared. `check_rep` is another name for it.
    """
    if f is None:
        options = {"axis_names": axis_names, "check_vma": check_vma, "check_rep": check_rep}
        return lambda f: shard_map(f, mesh, in_specs, out_specs, **options)  # type: ignore[arg-type]
    check_callable(f, "shard_map")
    if out_specs is None:
        raise TypeError("shard_map needs out_specs: a PartitionSpec, or a tree of them like the function's result")

    @functools.wraps(f)
    def mapped(*args: Any) -> Any:
        grid = mesh or required_mesh("shard_map without mesh=")
        manual = _manual_axes(grid, axis_names, check_vma if check_rep is None else check_rep)
        if type(in_specs) in (tuple, list) and len(in_specs) != len(args):
            raise ValueError(f"in_specs has {len(in_specs)} entries, but there are {len(args)} arguments")
        leaves = trees.leaves(args)
        specs = [_own_spec(x, grid) for x in leaves] if in_specs is None else trees.spread_prefix(in_specs, args)
        local = [
            x if spec is None else wrap(_local(x, _sharding(grid, spec), manual), is_value=False)
            for x, spec in zip(leaves, specs)
        ]
        with axes.opened(manual):
            result = f(*trees.with_leaves(args, local))
        shardings = [_sharding(grid, spec) for spec in trees.spread_prefix(out_specs, result)]
        return arrays_like(result, _joined(nodes_of(result), shardings, manual))

    return mapped


def _manual_axes(mesh: Mesh, names: Collection[str], checked: bool) -> list[Axis]:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, as from sh.make_mesh, not {mesh!r}")
    names = [names] if isinstance(names, str) else names
    if unknown := set(names) - set(mesh.axis_names):
        raise ValueError(f"unknown mesh axes {sorted(unknown)} in axis_names: the mesh has {mesh.axis_names}")
    taken = {axis.name for axis in axes.open_axes() if axis.mesh is not None}
    chosen = [name for name in mesh.axis_names if (name in names if names else name not in taken)]
    if not taken.isdisjoint(chosen):
        raise ValueError(f"an enclosing shard_map already maps {sorted(taken.intersection(chosen), key=str)}")
    return [Axis(name, mesh.shape[name], mesh, checked) for name in chosen]


def _own_spec(x: Any, mesh: Mesh) -> PartitionSpec:
    placement = as_node(x).placement
    return PartitionSpec(*placement.axes) if placement.mesh == mesh else PartitionSpec()


def _sharding(mesh: Mesh, spec: Any) -> NamedSharding:
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"the specs of shard_map are PartitionSpecs such as sh.P('x') or sh.P(), not {spec!r}")
    return NamedSharding(mesh, spec)


class _Shards:
    """An array seen with an axis for each mesh axis that splits it, in front of the axis that it splits."""

    def __init__(self, placement: Placement, manual: Sequence[Axis]) -> None:
        sizes = {axis.name: axis.size for axis in manual}
        self.names = [[name for name in names if name in sizes] for names in placement.axes]
        self.counts = [math.prod(sizes[name] for name in names) for names in self.names]
        self.labels: list[Any] = [label for axis, names in enumerate(self.names) for label in (*names, axis)]
        self.used = [axis for axis in manual if axis.name in self.labels]
        self.stacked_labels = [*(axis.name for axis in self.used), *range(len(self.names))]
        rest = [tuple(name for name in names if name not in sizes) for names in placement.axes]
        self.placement = placement.with_axes([(n,) if isinstance(n, str) else rest[n] for n in self.labels])
        self._sizes = sizes

    def shape(self, local: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._sizes[label] if isinstance(label, str) else local[label] for label in self.labels)


def _local(value: Any, sharding: NamedSharding, manual: Sequence[Axis]) -> Node:
    x = new_node(value, None, sharding)
    shards = _Shards(x.placement, manual)
    for axis, (length, count) in enumerate(zip(x.shape, shards.counts)):
        if length % count:
            raise ValueError(
                f"shard_map needs even shards, but axis {axis} of shape {x.shape} does not divide over the {count} "
                f"devices of {sharding.spec[axis]!r}: pad it to {length + -length % count}, or change in_specs"
            )
    local = [length // count for length, count in zip(x.shape, shards.counts)]
    x = placed(build.reshape(x, shards.shape(local)), shards.placement)
    x = build.transpose(x, [shards.labels.index(label) for label in shards.stacked_labels])
    for each in shards.used:
        x = axes.spread(each, x)
    return x


def _joined(results: list[Node], shardings: Sequence[NamedSharding], manual: Sequence[Axis]) -> list[Node]:
    placements = [placement_of(sharding, x.ndim) for sharding, x in zip(shardings, results)]
    layouts = [_Shards(placement, manual) for placement in placements]
    for x, sharding, shards in zip(results, shardings, layouts):
        if wrong := [axis.name for axis in manual if axis.checked and axis.varies(x) and axis not in shards.used]:
            raise ValueError(
                f"out_specs {sharding.spec} says that a result is replicated over {wrong}, but it may vary there: "
                "name those axes in out_specs, reduce over them with psum or pmean, or pass check_vma=False"
            )
    for axis in reversed(manual):
        batches = batch(axis, results)
        results = [each.rows if axis in shards.used else each.first for each, shards in zip(batches, layouts)]
    return list(map(_global, results, layouts, placements))


def _global(x: Node, shards: _Shards, placement: Placement) -> Node:
    shape = tuple(length * count for length, count in zip(x.shape[len(shards.used) :], shards.counts))
    x = build.pin(build.transpose(x, [shards.stacked_labels.index(label) for label in shards.labels]), shards.placement)
    return placed(build.reshape(x, shape), placement)
