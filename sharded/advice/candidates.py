"""The ways to shard a function's arguments over a mesh of two axes that are worth considering."""

from __future__ import annotations

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sharded.advice.roles import Argument, Role, Roles

Spec = tuple[tuple[int, ...], ...]
"""For each axis of an array, the positions of the mesh axes that split it."""

_LEADING_ROLES = 6


class Others(enum.IntEnum):
    """What a mesh axis does with the arguments that have none of the roles that it splits."""

    REPLICATED = 0
    STATE_SHARDED = 1
    """It shards those that no product reads, as ZeRO's first stage does."""
    SHARDED = 2
    """As in FSDP."""


class MeshAxis(NamedTuple):
    """One axis of a candidate's mesh, and what it splits."""

    size: int
    roles: frozenset[Role] = frozenset()
    others: Others = Others.REPLICATED

    def split_axis(self, x: Argument) -> int | None:
        """The axis of an argument that it splits for its role."""
        return next((axis for axis, role in enumerate(x.roles) if role in self.roles), None)


@dataclass(frozen=True)
class Candidate:
    """A mesh, whose last axis varies within a node, and the sharding of each argument on it."""

    axes: tuple[MeshAxis, ...]
    arguments: tuple[Argument, ...]
    """One of each kind."""
    split_above: int

    @cached_property
    def specs(self) -> dict[Argument, Spec]:
        return {x: self._spec(x) for x in self.arguments}

    def stores_in_parts(self, mesh_axis: MeshAxis, x: Argument) -> bool:
        """Whether the mesh axis shards this argument only to save memory."""
        needed = Others.SHARDED if x.is_multiplied else Others.STATE_SHARDED
        return mesh_axis.others >= needed and x.nbytes > self.split_above and mesh_axis.split_axis(x) is None

    def _spec(self, x: Argument) -> Spec:
        spec: list[tuple[int, ...]] = [()] * len(x.shape)
        for position, mesh_axis in enumerate(self.axes):
            if (axis := mesh_axis.split_axis(x)) is not None:
                spec[axis] += (position,)
        for position, mesh_axis in enumerate(self.axes):
            if x.shape and self.stores_in_parts(mesh_axis, x):
                # A split of an axis that is summed over does not spread to the results.
                lengths = [length / self.parts(own) / mesh_axis.size for length, own in zip(x.shape, spec)]
                ranks = [(length >= 1, axis in x.summed, length) for axis, length in enumerate(lengths)]
                spec[ranks.index(max(ranks))] += (position,)
        return tuple(spec)

    def parts(self, positions: tuple[int, ...]) -> int:
        return math.prod(self.axes[position].size for position in positions)

    def shard_bytes(self, x: Argument) -> int:
        return x.itemsize * math.prod(-(-length // self.parts(own)) for length, own in zip(x.shape, self.specs[x]))

    @property
    def family(self) -> frozenset[tuple[frozenset[Role], Others]]:
        """What it has in common with the same idea on meshes of other shapes."""
        return frozenset((each.roles, each.others) for each in self.axes if each.size > 1)


def _costly(roles: Roles) -> set[Role | None]:
    """Those whose split divides no product and moves most of some array, as a split of stacked layers does."""
    moving = {axis.role for operation in roles.operations for axis in operation.axes if axis.moved >= 0.5}
    return moving - {axis.role for operation in roles.operations if operation.is_product for axis in operation.axes}


def _role_sets(roles: Roles) -> list[frozenset[Role]]:
    """For each of the roles with the most work: that one, and all that gain from sharing a mesh axis with it."""
    work: Counter[Role] = Counter(dict.fromkeys(roles.conflicts, 0))
    for operation, times in roles.operations.items():
        if not operation.is_free:
            size = times * math.prod(axis.length for axis in operation.axes)
            work.update({axis.role: size for axis in operation.axes if axis.role is not None})
    ranked, found = [role for role, _ in work.most_common()], []
    costly = _costly(roles)
    for leader in ranked:
        chosen, excluded = set(), costly - {leader}
        for role in (leader, *ranked):
            if role not in excluded:
                chosen.add(role)
                excluded |= roles.conflicts[role]
        if chosen not in found:
            found.append(chosen)
        if len(found) == _LEADING_ROLES:
            break
    return list(map(frozenset, found))


def _meshes(role_sets: list[frozenset[Role]], devices: int) -> Iterator[tuple[MeshAxis, ...]]:
    if devices == 1 or not role_sets:
        yield (MeshAxis(devices),)
        return
    for own, others in itertools.product(role_sets, Others):
        yield (MeshAxis(devices, own, others),)
    inner_sizes = [size for size in range(2, devices) if devices % size == 0]
    for size, outer, inner in itertools.product(inner_sizes, role_sets, role_sets):
        for first, second in itertools.product(Others, Others):
            if not (first and second) and (outer, first) != (inner, second):
                yield MeshAxis(devices // size, outer, first), MeshAxis(size, inner, second)


def candidates_for(roles: Roles, devices: int, split_above: int) -> list[Candidate]:
    """Each differs from the others in the sharding of some argument."""
    arguments = tuple(dict.fromkeys(roles.arguments))
    found: dict[tuple, Candidate] = {}
    for axes in _meshes(_role_sets(roles), devices):
        candidate = Candidate(axes, arguments, split_above)
        if all(each.others is Others.REPLICATED or _stores_any(candidate, each) for each in axes):
            found.setdefault((tuple(each.size for each in axes), tuple(candidate.specs.values())), candidate)
    return list(found.values())


def _stores_any(candidate: Candidate, mesh_axis: MeshAxis) -> bool:
    return any(candidate.stores_in_parts(mesh_axis, x) for x in candidate.arguments)
