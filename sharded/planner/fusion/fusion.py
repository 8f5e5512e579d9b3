"""Puts the stored values in groups, so that each group takes one pass over its inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter

from sharded.graph import primitives as p
from sharded.planner.fusion.group import Group
from sharded.planner.fusion.iteration_space import spaces_of
from sharded.planner.fusion.row_fusion import along_rows, row_axis
from sharded.planner.fusion.storing import (
    Uses,
    common_layout,
    is_worth_decoding_once,
    is_worth_fusing,
    is_worth_keeping,
    share_of,
    uncut_axes,
)
from sharded.planner.snapshot import Structure
from sharded.planner.values import Space, Value
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.loop import Argument, Read, Write


class Fusion:
    """The groups of a run, and the values that it keeps for later runs. Only the `keepable` entries can be kept."""

    def __init__(
        self, values: Sequence[Value], structure: Structure, keepable: Collection[int], stores_files: bool
    ) -> None:
        self.kept: set[Value] = set()
        self._structure, self._keepable, self._stores_files = structure, keepable, stores_files
        self._wanted = {values[index] for index in structure.wanted}
        self._uses: dict[Value, list[tuple[Group, IndexMap]]] = defaultdict(list)
        self._results: dict[Value, list[Value]] = defaultdict(list)
        self._waiting: dict[Value, set[Group]] = defaultdict(set)
        self._stored_by: dict[Value, Group] = {}
        self._groups: list[Group] = []
        self._open: dict[Layout, list[Group]] = defaultdict(list)
        self._of_size: dict[int, int] = defaultdict(int)
        """The bits of the values that have each size."""
        for value in values:
            self._of_size[value.size] |= value.bit
        for value in reversed(values):  # users first, so that every use of a value is known when its turn comes
            self._visit(value)

    def groups(self) -> list[Group]:
        """In an order in which they can run."""
        order = TopologicalSorter(dict.fromkeys(reversed(self._groups), ()))
        for group in reversed(self._groups):
            for later in sorted(group.downstream, key=lambda each: each.first.index):
                order.add(later, group)
        return list(order.static_order())

    def _visit(self, value: Value) -> None:
        accesses = self._uses[value]
        uses = self._uses[value] = list(dict.fromkeys((g, g.normalised(own, value.shape)) for g, own in accesses))
        results = self._results.pop(value, [])[::-1]
        if isinstance(value.op, p.Result):  # it is stored if its call is, which is decided for all the results
            self._results[value.inputs[0]].append(value)
            self._fuse(value, uses)
        elif isinstance(value.op, Read | Argument):
            self._record_uses(value, uses)
        elif uses or self._is_asked_for(value) or any(map(self._is_asked_for, results)):
            if self._should_store(value, uses, results):
                self._store(value, uses, results)
            else:
                self._fuse(value, uses)
        if value in self._wanted and self.kept.isdisjoint(results or [value]):
            self._wanted.update(x for x in value.inputs if not x.partial)

    def _is_asked_for(self, value: Value) -> bool:
        return value.index in self._structure.roots or isinstance(value.op, Write)

    def _keeps(self, value: Value) -> bool:
        """Whether it is kept, given that it is stored."""
        if value.index in self._structure.roots:
            return True
        if value not in self._wanted or value.index not in self._keepable or value.decoded_once:
            return False
        if value.reblocked and not value.limits.fits(value.shard_bytes):
            return False
        return bool(self._structure.roots) or value.shard_bytes <= value.limits.block_bytes  # a save keeps little

    def _should_store(self, value: Value, uses: Uses, results: list[Value]) -> bool:
        if any(x.stored or self._is_asked_for(x) for x in (value, *results)):
            return True
        if value.phase and value.rules.is_costly(value.op) and any(g.first.phase > value.phase for g, _ in uses):
            return True
        was_streamed = value.index in self._structure.streamed
        if any(map(self._keeps, results or [value])) and is_worth_keeping(value, uses, was_streamed):
            return True
        value.decoded_once = self._stores_files and is_worth_decoding_once(value, uses)
        return value.decoded_once or not is_worth_fusing(value, uses)

    def _fuse(self, value: Value, uses: Uses) -> None:
        self._record_uses(value, uses)
        runs_once = value.rules.is_heavy and not value.is_view and share_of(value, uses) > 0.5
        for group, access in uses:
            if runs_once:
                group.whole |= uncut_axes(value, group, access) - {axis for axis, _ in group.layers.get(value, ())}
            self._use_inputs(value, group, access)

    def _record_uses(self, value: Value, uses: Uses) -> None:
        for group, access in uses:
            group.members.setdefault(value, []).append(access)

    def _use_inputs(self, value: Value, group: Group, access: IndexMap) -> None:
        for x in value.awaited:
            self._waiting[x].add(self._stored_by[group.first])
        layers, axis = group.layers.get(value, frozenset()), _stacking_axis(value, access)
        if isinstance(value.op, p.Reshape):
            group.note_regrouping(value, access)
        for number, (x, own) in enumerate(zip(value.inputs, value.maps)):
            self._uses[x].append((group, own.compose(access)))
            group.note_use(x, layers if axis is None else layers | {(axis, number)})

    def _store(self, value: Value, uses: Uses, results: list[Value]) -> None:
        if not results:
            self._record_uses(value, uses)
        self.kept.update(filter(self._keeps, results or [value]))
        users = {self._stored_by[group.first] for group, _ in uses}  # a prelude is in the stage that it prepares
        for x in results or [value]:
            for later in self._waiting.pop(x, ()):
                later.awaited.add(x)
                users.add(later)
        value.is_read_once = len(uses) == 1 and _reads_once(value, *uses[0])
        if not (results or value.partial or value in self.kept) and len(users) > 1:
            value.read_in = common_layout(value, uses)
        *preludes, space = spaces_of(value)
        group, space = self._sibling(value, space, uses, users) or self._along_rows(value, space, users)
        if group is None:
            self._groups.append(group := Group(value, space))
            group.results = [x for x in results if self._uses[x] or x in self.kept]
            if _shares_loops(value):
                self._open[space.layout].append(group)
        group.sinks[value], self._stored_by[value] = space, group
        group.sources |= value.sources
        group.precede(users - {group})
        for x in results or [value]:
            for user, _ in self._uses[x]:
                if user is not group:
                    user.stored_inputs.add(x)
        self._use_operands(value, space, group)
        for prelude in preludes:
            group.prelude = Group(value, prelude)
            self._use_operands(value, prelude, group.prelude)
        for x in value.inputs:
            if x.partial:
                self._uses[x].append((group, IndexMap()))

    def _use_operands(self, value: Value, space: Space, group: Group) -> None:
        for x, access in group.operands(space):
            if x is value:
                group.members.setdefault(value, [access])
                group.members.update((each, [each.maps[0].inverse(each.ndim)]) for each in group.results)
                self._use_inputs(value, group, access)
            else:
                self._uses[x].append((group, access))
                group.note_use(x)

    def _sibling(self, value: Value, space: Space, uses: Uses, users: set[Group]) -> tuple[Group, Space] | None:
        """A group over the same space and inputs that can compute this value too."""
        tuning = value.limits.tuning
        for group in self._candidates(value, space, users) if _shares_loops(value) else ():
            if group.first.phase != value.phase:
                continue
            if group in users:
                if value.is_start:
                    continue
                own = group.normalised(group.identity, value.shape)
                if space.operands[0][0] is not value or [access for user, access in uses if user is group] != [own]:
                    continue
            elif not (shared := group.sources & value.sources) or (
                value.size > 1 and not shared & ~self._of_size[1] and not _is_worth_joining(value, group)
            ):
                continue
            if len(spaces := group.spaces) >= tuning.most_sinks or not _suit_one_loop({**spaces, value: space}):
                continue
            if not group.comes_after(users - {group}):
                return group, space
        return None

    def _candidates(self, value: Value, space: Space, users: set[Group]) -> Collection[Group]:
        """The latest groups, after older ones that are kin.

        Those are the value's one user, or for a final result the groups that read an array as large as itself.
        """
        groups, tuning = self._open[space.layout], value.limits.tuning
        if users:
            kin = [user for user in users if len(users) == 1 and user in groups[-tuning.kin_groups :]]
        else:
            large = value.sources & self._of_size[value.size]
            kin = [group for group in groups[-tuning.kin_groups :] if group.sources & large]
        return dict.fromkeys(reversed(groups[-tuning.recent_groups :] + kin[-tuning.recent_groups :]))

    def _along_rows(self, value: Value, space: Space, users: set[Group]) -> tuple[Group | None, Space]:
        """A group that goes over the same rows anyway, for a reduction along those of a tall array."""
        tuning = value.limits.tuning
        for group in reversed(self._groups[-tuning.recent_groups :] if row_axis(value, space) is not None else ()):
            is_kin = group.sources & value.sources and group.first.phase == value.phase
            if len(group.sinks) >= tuning.most_sinks or not is_kin:
                continue
            if (shared := along_rows(value, space, group)) and shared.at and not group.comes_after(users):
                group.whole |= group.identity.axes - shared.at.axes
                return group, shared
        return None, space


def _stacking_axis(value: Value, access: IndexMap) -> int | None:
    """The loop's axis along which a value is a stack of more layers than a block should hold at once."""
    op, count = value.op, len(value.inputs)
    if not isinstance(op, p.Assemble) or count <= value.limits.tuning.most_operands or value.shape[op.axis] != count:
        return None
    return access[op.axis].axis if access[op.axis].step else None


def _is_worth_joining(value: Value, group: Group) -> bool:
    """With only a scalar in common. That saves a call, but a loop over many arrays at once reads them slowly."""
    limits, tuning = value.limits, value.limits.tuning
    is_small = limits.cost(limits.storing(value.shard_bytes)) < tuning.prices.pieces
    return is_small and len(group.spaces) < tuning.most_sinks // 4  # the rest is for closer kin


def _reads_once(value: Value, group: Group, access: IndexMap) -> bool:
    """Whether a loop has the value's layout and takes each element for itself, or can take all it needs in a block."""
    if group.first.has_own_stage or any(index.axes for index in access if index.varies):
        return False
    if group.layout == value.layout and access == group.normalised(group.identity, value.shape):
        return True
    return group.layout.shard_size <= value.limits.elements(value.dtype.itemsize) and value.limits.fits(value.nbytes)


def _shares_loops(value: Value) -> bool:
    return value.rules.shares_loops and not value.reblocked


def _suit_one_loop(sinks: dict[Value, Space]) -> bool:
    """Large reductions dictate the order of the blocks, and the chunks of a file dictate their shape."""
    if len({space.grain for space in sinks.values() if space.grain or space.preferred_grain}) > 1:
        return False
    for x in sinks:
        if isinstance(x.op, Write) and x.op.chunks:  # a block holds that much of every sink while this one is encoded
            held = math.prod(x.op.chunks) * sum(each.dtype.itemsize for each in sinks)
            if held + x.op.scratch > x.limits.scratch * 4 // 5:
                return False
    folds = {x: space.reduced for x, space in sinks.items() if space.reduced}
    return len(set(folds.values())) <= 1 or all(16 * x.nbytes <= x.limits.block_bytes for x in folds)
