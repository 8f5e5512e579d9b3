"""Decides which values are stored, and groups them so that each group takes one pass over its inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from graphlib import TopologicalSorter

from sharded.graph import primitives as p
from sharded.planner.fusion.access import WHOLE, Access, Track, coverage, follow, identity, input_accesses, loop_axes
from sharded.planner.fusion.analysis import HEAVY, OWN_STAGE, Value, lane_limit
from sharded.planner.fusion.iteration_space import Space, spaces_of
from sharded.planner.fusion.row_fusion import row_axis, shared_rows, state_bytes
from sharded.planner.snapshot import Structure
from sharded.sharding.layout import Layout
from sharded.stages.ir import Argument, Follows, Limits, Read, Write

# Costs are in additions per element, as in `Kernel.cost`.
RECOMPUTE_IN_MEMORY = 8
RECOMPUTE_ON_DISK = 64
KEEP_ON_FIRST_USE = 24
KEEP_ON_SECOND_USE = 4
MOST_USES = 64
MOST_SINKS = 16


class Group:
    """Values that one loop computes and stores, with everything fused into them."""

    def __init__(self, space: Space, first: Value) -> None:
        self.layout, self.shape = space.layout, space.layout.shape
        self.sinks = {first: space}
        self.guests: dict[Value, tuple[Space, Follows]] = {}
        """Reductions over other spaces, each with the axis of ours that its rows follow."""
        self.whole = set(space.whole)
        self.sources = first.sources
        self.members: dict[Value, list[Access]] = {}
        """Every value that the loop evaluates or reads, with the ways in which it does."""
        self.downstream: set[Group] = set()
        self.prelude: Group | None = None
        """The loop over a Scatter's updates, which is part of the same stage."""

    @property
    def first(self) -> Value:
        return next(iter(self.sinks))

    @property
    def folded_bytes(self) -> int:
        return sum(map(state_bytes, [*self.guests, *(x for x, space in self.sinks.items() if space.reduced)]))

    def take(self, value: Value, users: set[Group]) -> None:
        self.sources |= value.sources
        self.downstream |= _stages_of(users) - {self}
        value.group = self

    def normalised(self, access: Access, shape: tuple[int, ...]) -> Access:
        """Following an axis that is never cut is the same as taking all of it."""
        return tuple(
            WHOLE if length == 1 or (track.axes and self._spans(track, length)) else track
            for track, length in zip(access, shape)
        )

    def _spans(self, track: Track, length: int) -> bool:
        axis = track.axes[0]
        return axis in self.whole and track == ((axis,), 0, 1) and self.shape[axis] == length

    def layout_read(self, access: Access, shape: tuple[int, ...]) -> Layout | None:
        """The layout in which each device has just what it reads of an array, unless the access shifts or strides."""
        if any(track != WHOLE and (not track.axes or track[1:] != (0, 1)) for track in access):
            return None
        axes = [track.axes[0] if track.axes else None for track in access]
        if any(axis is not None and self.shape[axis] != length for axis, length in zip(axes, shape)):
            return None
        return self.layout.select_axes(axes, shape)

    def repeated_axes(self, access: Access) -> set[int]:
        """The axes along which blocks would ask for the same box again."""
        return {axis for axis, n in enumerate(self.shape) if n > 1} - loop_axes(access) - self.whole


def form_groups(values: list[Value], structure: Structure, limits: Limits) -> list[Group]:
    """The groups, in an order in which they can run."""
    fusion = _Fusion(structure, limits)
    for value in reversed(values):  # users first, so that every use of a value is known when its turn comes
        fusion.visit(value)
    order = TopologicalSorter(dict.fromkeys(reversed(fusion.groups), ()))
    for group in reversed(fusion.groups):
        for later in sorted(group.downstream, key=lambda each: each.first.index):
            order.add(later, group)
    return list(order.static_order())


class _Fusion:
    def __init__(self, structure: Structure, limits: Limits) -> None:
        self.structure, self.limits = structure, limits
        self.saving = not structure.roots
        self.groups: list[Group] = []
        self.open: dict[object, list[Group]] = defaultdict(list)

    def visit(self, value: Value) -> None:
        value.uses = {(group, group.normalised(access, value.shape)): None for group, access in value.uses}
        is_root = value.index in self.structure.roots and not value.partial
        if not (value.uses or is_root or value.partial or isinstance(value.op, Write)):
            return
        value.wanted |= value.index in self.structure.wanted and not value.partial
        if isinstance(value.op, Read | Argument):
            self._record_uses(value)
            return
        stored = value.stored or is_root or self._worth_keeping(value) or not self._fuses(value)
        value.kept = is_root or (stored and value.wanted and self._may_keep(value))
        self._record_uses(value)
        if stored:
            self._store(value)
        else:
            for group, access in value.uses:
                if isinstance(value.op, HEAVY) and not value.is_view and self._share(value) > 0.5:
                    group.whole |= _must_be_whole(value, group, access)
                self._use_inputs(value, group, access)
        if value.wanted and not value.kept:
            for x in value.inputs:
                x.wanted = not x.partial

    def _record_uses(self, value: Value) -> None:
        for group, access in value.uses:
            group.members.setdefault(value, []).append(access)

    def _use_inputs(self, value: Value, group: Group, access: Access) -> None:
        for x, own in zip(value.inputs, input_accesses(value, access)):
            x.uses[group, own] = None

    def _share(self, value: Value) -> float:
        """How many times over its uses together would evaluate it."""
        return sum(coverage(access, value.shape, group.shape) for group, access in value.uses)

    def _may_keep(self, value: Value) -> bool:
        if value.reblocked and not self.limits.fits(value.shard_bytes):
            return False
        return not self.saving or value.shard_bytes <= self.limits.block_bytes

    def _worth_keeping(self, value: Value) -> bool:
        """Whether a value that is needed after this run should be stored rather than streamed again."""
        if not value.wanted or not self._may_keep(value) or value.is_view:
            return False
        fits = self.limits.fits(value.shard_bytes)
        if isinstance(value.op, HEAVY):
            return self._share(value) > 0.5 or all(self.limits.fits(x.shard_bytes) for x in (value, *value.inputs))
        if self._share(value) <= 0.5:
            return False
        if not fits:
            return value.cost > RECOMPUTE_ON_DISK
        return value.cost >= (KEEP_ON_SECOND_USE if value.index in self.structure.streamed else KEEP_ON_FIRST_USE)

    def _fuses(self, value: Value) -> bool:
        """Whether each user should evaluate the boxes that it needs, rather than read them."""
        if not value.inputs or value.is_view:
            return True
        share = self._share(value)
        if len(value.uses) > MOST_USES:
            return False
        if isinstance(value.op, HEAVY) and share > 0.5:
            return len(value.uses) == 1 and self._runs_in_place(value, *next(iter(value.uses)))
        moved = any(_is_reshard(group.first) and group.first.inputs[0] is value for group, _ in value.uses)
        if moved and value.on_devices and isinstance(value.op, p.Elementwise):
            return False  # send the result, not each of its operands
        fits = self.limits.fits(value.shard_bytes)
        return value.cost * (share - 1) <= (RECOMPUTE_IN_MEMORY if fits else RECOMPUTE_ON_DISK)

    def _runs_in_place(self, value: Value, group: Group, access: Access) -> bool:
        """Whether the loop can evaluate a heavy value once, on the devices that have its inputs."""
        whole = _must_be_whole(value, group, access)
        lane = math.prod(group.shape[axis] for axis in whole | group.whole)
        if whole and (lane * 8 > lane_limit(self.limits) or any(group.layout.grid[axis] > 1 for axis in whole)):
            return False
        if whole and isinstance(group.first.op, OWN_STAGE):
            return False
        is_large = any(x.nbytes > self.limits.block_bytes for x in value.inputs)
        if is_large and _takes_all_lanes(value, access, whole | group.whole):
            return False
        if not value.on_devices or not any(x.placement.is_split for x in value.inputs):
            return True
        axes = [track.axes[0] if track.step > 0 else None for track in access]
        needed = group.layout.select_axes(axes, value.shape)
        return (needed.grid, needed.owners) == (value.layout.grid, value.layout.owners)

    def _store(self, value: Value) -> None:
        users = {group for group, _ in value.uses}
        *preludes, space = spaces_of(value)
        group = self._sibling(value, space, users)
        if group is None and self._lodge(value, space, users):
            return
        if group is None:
            group = Group(space, value)
            self.groups.append(group)
            if _shares_passes(value):
                self.open[space.layout].append(group)
        group.sinks[value] = space
        group.take(value, users)
        self._use_operands(value, space, group)
        for prelude in preludes:
            group.prelude = Group(prelude, value)
            self._use_operands(value, prelude, group.prelude)
        if isinstance(value.op, p.Scan) and len(value.inputs) > 1:
            value.inputs[1].uses[group, ()] = None

    def _use_operands(self, value: Value, space: Space, group: Group) -> None:
        for x, follows in space.operands:
            access = follow(follows, identity(len(group.shape)))
            if x is value:
                group.members.setdefault(value, [access])
                self._use_inputs(value, group, access)
            else:
                x.uses[group, access] = None

    def _sibling(self, value: Value, space: Space, users: set[Group]) -> Group | None:
        """A group over the same space and inputs that can compute this value too."""
        if not _shares_passes(value):
            return None
        for group in reversed(self.open[space.layout][-8:]):
            if len(group.sinks) >= MOST_SINKS or not self._same_order(group, value, space):
                continue
            if group in users:
                own = group.normalised(identity(value.ndim), value.shape)
                accesses = [access for user, access in value.uses if user is group]
                if space.operands[0][0] is not value or accesses != [own]:
                    continue
            elif not group.sources & value.sources:
                continue
            if not _reaches(_stages_of(users) - {group}, group):
                return group
        return None

    def _lodge(self, value: Value, space: Space, users: set[Group]) -> bool:
        """Adds a reduction along the rows of a tall array to a pass that goes over the same rows anyway."""
        if row_axis(value, space) is None:
            return False
        for host in reversed(self.groups[-8:]):
            if len(host.sinks) + len(host.guests) >= MOST_SINKS or not host.sources & value.sources:
                continue
            if host.folded_bytes + state_bytes(value) > self.limits.scratch // 16:
                continue
            shared = shared_rows(value, space, host.sinks)
            if shared is None or not host.whole.isdisjoint(shared[1]) or _reaches(_stages_of(users), host):
                continue
            host.guests[value] = space, rows = shared
            host.whole |= set(range(len(host.shape))).difference(rows)
            host.take(value, users)
            for x, follows in space.operands:
                x.uses[host, follow(follows, follow(rows, identity(len(host.shape))))] = None
            return True
        return False

    def _same_order(self, group: Group, value: Value, space: Space) -> bool:
        """Large reductions dictate the order of the blocks, and chunks dictate their shape."""
        sinks = {**group.sinks, value: space}
        if len({x.op.chunks for x in sinks if isinstance(x.op, Write)}) > 1:
            return False
        folds = {x: own.reduced for x, own in sinks.items() if own.reduced}
        return len(set(folds.values())) <= 1 or all(16 * x.nbytes <= self.limits.block_bytes for x in folds)


def _stages_of(users: set[Group]) -> set[Group]:
    return {user.first.group or user for user in users}


def _is_reshard(value: Value) -> bool:
    return isinstance(value.op, p.Pin) and value.stored


def _shares_passes(value: Value) -> bool:
    return not isinstance(value.op, (*OWN_STAGE, p.Blockwise, p.Callback, p.Reshape)) and not value.reblocked


def _must_be_whole(value: Value, group: Group, access: Access) -> set[int]:
    """The loop's axes that, if cut, would make it compute the same part of a heavy value again."""
    whole = group.repeated_axes(access)
    if isinstance(op := value.op, p.Blockwise):
        whole |= loop_axes(tuple(track for track, label in zip(access, op.output) if label in op.whole))
    return whole


def _takes_all_lanes(value: Value, access: Access, uncut: set[int]) -> bool:
    """Whether one block of the loop would need a kernel on whole lanes all along one of its parallel axes."""
    if not isinstance(op := value.op, p.Blockwise) or not op.whole:
        return False
    parallel = [track for track, label, n in zip(access, op.output, value.shape) if label not in op.whole and n > 1]
    return any(track == WHOLE or (track.axes and uncut.issuperset(track.axes)) for track in parallel)


def _reaches(starts: set[Group], goal: Group) -> bool:
    seen, stack = set(starts), list(starts)
    while stack:
        for later in stack.pop().downstream - seen:
            seen.add(later)
            stack.append(later)
    return goal in seen
