"""The words that go with a picture of an array."""

from __future__ import annotations

import math

from sharded.display.grid import pictured_axes
from sharded.graph.node import Node
from sharded.sharding.placement import layout_of
from sharded.sharding.shardings import PartitionSpec
from sharded.sizes import format_bytes


def facts_of(node: Node) -> dict[str, str]:
    placement, layout = node.placement, layout_of(node.placement, node.shape)
    mesh, shards, copies = placement.mesh, len(layout.owners), len(layout.owners[0])
    smallest = tuple(length // parts for length, parts in zip(node.shape, layout.grid))
    sizes = f"{smallest} to " * (smallest != layout.largest_shard) + str(layout.largest_shard)
    empty = shards - math.prod(map(min, node.shape, layout.grid))
    facts = {
        "array": f"{node.dtype}{list(node.shape)}, {format_bytes(node.nbytes)}",
        "sharding": f"{PartitionSpec(*placement.axes)} on {mesh}" if mesh.axis_names else "one device",
        "shards": f"{shards} of shape {sizes}"
        + f", {empty} empty" * (empty > 0)
        + f", {copies} copies of each" * (copies > 1),
        "per device": f"{'up to ' * (smallest != layout.largest_shard)}"
        f"{format_bytes(layout.shard_size * node.dtype.itemsize)}",
    }
    if node.ndim > 2:
        facts["shown"] = "axis {} down, axis {} across".format(*pictured_axes(layout))
    return facts
