"""A textbook estimate of a candidate, which takes no planning. It only decides which candidates are planned."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from sharded.advice.candidates import Candidate
from sharded.advice.roles import Roles
from sharded.planner.explain.cost_model import ClusterModel


class Rough(NamedTuple):
    """For one device."""

    seconds: float
    argument_bytes: int
    """No plan needs less."""
    made_bytes: float
    """Of the products and of the arguments' next values. What a plan needs besides is about proportional to it."""


class _Ring:
    """The devices along one mesh axis."""

    def __init__(self, size: int, stride: int, model: ClusterModel) -> None:
        local = max(1, min(size, model.devices_per_node // stride))
        nodes, sharing = size / local, min(model.devices_per_node / local, model.devices / size)
        self._per_byte = (1 - 1 / local) / model.local_bandwidth + (1 - 1 / nodes) * sharing / model.bandwidth
        self._latency = math.log2(local) * model.local_latency + math.log2(nodes) * model.latency

    def seconds(self, nbytes: float) -> float:
        """Of an all-gather or a reduce-scatter."""
        return self._latency + nbytes * self._per_byte


def rough_estimate(candidate: Candidate, roles: Roles, model: ClusterModel) -> Rough:
    sizes = [each.size for each in candidate.axes]
    rings = [_Ring(size, math.prod(sizes[position + 1 :]), model) for position, size in enumerate(sizes)]
    stored = [{x.roles for x in candidate.arguments if candidate.stores_in_parts(each, x)} for each in candidate.axes]
    seconds = made_bytes = 0.0
    for operation, times in roles.operations.items():
        own = tuple(axis.role for axis in operation.axes)
        lengths, spread, crossings = [axis.length for axis in operation.axes], 1, []
        kept = {axis.role for axis in operation.axes if not axis.is_reduced}
        for mesh_axis, ring, kinds in zip(candidate.axes, rings, stored):
            if (at := next((at for at, role in enumerate(own) if role in mesh_axis.roles), None)) is not None:
                lengths[at] = -(-lengths[at] // mesh_axis.size)
                axis = operation.axes[at]
                crossings.append((ring, 2 if axis.is_reduced and axis.role not in kept else axis.moved))
            elif own in kinds and not operation.is_product:
                spread *= mesh_axis.size
        size = math.prod(lengths) / spread
        nbytes = operation.itemsize * math.prod(n for n, axis in zip(lengths, operation.axes) if not axis.is_reduced)
        seconds += times * sum(ring.seconds(share * nbytes) for ring, share in crossings if share)
        if operation.is_product:
            read = operation.itemsize * sum(math.prod(lengths[at] for at in own) for own in operation.factors)
            seconds += times * max(2 * size / model.flops, (read + nbytes) / model.memory_bandwidth)
            made_bytes += times * nbytes
        elif not operation.is_free:
            seconds += times * size * max(1 / model.additions, operation.itemsize / model.memory_bandwidth)
    counts = Counter(roles.arguments)
    for x, count in counts.items():
        for mesh_axis, ring in zip(candidate.axes, rings):
            if x.is_multiplied and candidate.stores_in_parts(mesh_axis, x):  # gathered once more than it is reduced
                seconds += count * ring.seconds(candidate.shard_bytes(x) * mesh_axis.size)
    made_bytes += sum(candidate.shard_bytes(roles.arguments[own]) for own in roles.successors if own is not None)
    return Rough(seconds, sum(count * candidate.shard_bytes(x) for x, count in counts.items()), made_bytes)
