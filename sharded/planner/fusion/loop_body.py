"""Turns a group's values into steps, fusing each connected run of elementwise ones into one program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from sharded.graph import primitives as p
from sharded.graph.build import broadcast_axes
from sharded.kernels.fused.runner import saving
from sharded.kernels.program import Fold, Instruction, Program
from sharded.planner.fusion.blame import causes_of
from sharded.planner.fusion.group import Group
from sharded.planner.values import Value, rules_of
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.kinds import KernelCall
from sharded.stages.loop import Fused, Read
from sharded.stages.needs import Step

Operand = tuple[Value, IndexMap]


class _Kernel(NamedTuple):
    """Some sinks that one call makes. It is a program, unless it is the `contraction` of its one sink."""

    sinks: list[Value]
    operands: list[Operand]
    layout: Layout
    at: IndexMap
    contraction: p.Blockwise | None = None


class LoopBody:
    """What a group's loop does for each block: steps, and then kernels over some of them."""

    def __init__(self, group: Group, reads: Mapping[Value, Read]) -> None:
        self.group, self.limits = group, group.first.limits
        self.steps: list[Step] = []
        self.values: list[Value] = []
        """The value behind each step."""
        self.calls: list[tuple[KernelCall, list[Value]]] = []
        """Each with the sinks that it makes, for which it has no targets yet."""
        self.causes = causes_of(group)
        self._numbers: dict[Value, int] = {}
        self._reads = {x: reads[x] for x in group.members if x in reads}
        kernels = _kernels_of(group)
        members = sorted((x for x in group.members if not x.partial), key=lambda x: x.index)
        self._regions = self._find_regions(members, kernels)
        for value in members:
            if value not in self._regions:
                self._add_step(value)
        operands = [] if kernels else list(group.space.operands)
        for number, kernel in enumerate(kernels):
            op, own = self._compile(number, kernel)
            self.calls.append((KernelCall(op, len(own), kernel.layout.shape, kernel.at), kernel.sinks))
            operands += [(x, access.compose(kernel.at)) for x, access in own]
        self.operands = tuple((self._numbers[x], access) for x, access in operands)

    @cached_property
    def reads_tables(self) -> bool:
        return any(step.needs.tables for step in self.steps)

    @property
    def contracts(self) -> bool:
        """Whether the loop is over the index space of a kernel that reduces by itself, such as a product."""
        return self.is_contraction(self.group.first)

    def is_contraction(self, sink: Value) -> bool:
        return any(call.kernel is sink.op for call, _ in self.calls)

    @property
    def only_copies(self) -> bool:
        return len(self.calls) == 1 and self.calls[0][0].is_copy

    def _compile(self, number: int, kernel: _Kernel) -> tuple[Fused | p.Blockwise, list[Operand]]:
        if kernel.contraction:
            return kernel.contraction, kernel.operands
        folds = [x for x in kernel.sinks if x.monoid and _program_space(x) is not None]
        stores = [x.inputs[0] if x not in self.group.members else x for x in kernel.sinks if x not in folds]
        return self._fuse(number, stores, folds, kernel.layout.shape, kernel.layout.shard_size)

    def _find_regions(self, members: list[Value], kernels: list[_Kernel]) -> dict[Value, Value | int]:
        """For each elementwise value that is never a block of its own: the step or kernel whose program has it."""
        regions: dict[Value, Value | int] = {}
        users: dict[Value, set[tuple[Value | int, Shape | None]]] = defaultdict(set)
        for x, _ in () if kernels else self.group.space.operands:
            users[x].add((0, None))
        for number, kernel in enumerate(kernels):
            for x, _ in kernel.operands:
                users[x].add((number, None if kernel.contraction else kernel.layout.shape))
        operands: dict[Value | int, set[Value]] = defaultdict(set)
        for value in reversed(members):
            if value in self._reads:
                continue
            home: Value | int = value
            space = _program_space(value)
            if len(users[value]) == 1 and not value.monoid and space is not None:
                ((user, own),) = users[value]
                if own == space and len(operands[user]) < self.limits.tuning.most_operands:
                    home = regions[value] = user
            operands[home].discard(value)
            operands[home].update(x for x in value.inputs if x.size > 1)
            for x in value.inputs:
                users[x].add((home, space))
        return regions

    def _add_step(self, value: Value) -> None:
        op, operands, origin = value.op, list(zip(value.inputs, value.maps)), value.origin
        if value in self._reads:
            op, operands, origin = self._reads[value], [], self.causes.get(value, self.group.first.origin)
        elif value.monoid and (space := _program_space(value)) is not None:
            op, operands = self._fuse(value, [], [value], space, self._share_of(value.inputs[0]))
            operands = [(x, own.compose(value.maps[0])) for x, own in operands]
        elif _program_space(value) is not None:
            op, operands = self._fuse(value, [value], [], value.shape, self._share_of(value))
        inputs, maps = tuple(self._numbers[x] for x, _ in operands), tuple(own for _, own in operands)
        self._numbers[value], accesses = len(self.steps), len(self.group.members[value])
        self.steps.append(Step(op, inputs, maps, rules_of(op).needs, value.shape, value.dtype, origin, accesses))
        self.values.append(value)

    def _share_of(self, value: Value) -> int:
        """About how many elements of a value one device evaluates."""
        return min(value.size // math.prod(value.placement.grid), 4096 * self.group.layout.shard_size)

    def _fuse(
        self, home: Value | int, stores: Sequence[Value], folds: Sequence[Value], space: Shape, elements: int
    ) -> tuple[Fused, list[Operand]]:
        results = [*stores, *(x for fold in folds for x in fold.inputs)]
        computed: set[Value] = set()
        operands: dict[Value, None] = {}
        stack = results[::-1]
        while stack:
            x = stack.pop()
            if x is not home and self._regions.get(x) != home:
                operands[x] = None
            elif x not in computed:
                computed.add(x)
                stack += reversed(x.inputs)
        ordered = sorted(computed, key=lambda x: x.index)
        numbers = {x: number for number, x in enumerate([*operands, *ordered])}

        def arguments(x: Value) -> tuple[int, ...]:
            return tuple(numbers[each] for each in x.inputs)

        program = Program(
            tuple(x.dtype for x in operands),
            tuple(Instruction(x.op.kernel, arguments(x), x.dtype) for x in ordered),  # type: ignore[attr-defined]
            tuple(numbers[x] for x in stores),
            tuple(Fold(x.op.monoid, arguments(x), x.op.axes) for x in folds),  # type: ignore[attr-defined]
        )
        weights = (self.limits.tuning.complex_cost if x.dtype.kind == "c" else 1 for x in ordered)
        work = elements * max(1, sum(weights) + sum(fold.monoid.cost for fold in program.folds))
        if self.limits.runs > 1:
            work = max(work, self.limits.runs * saving(program, elements))
        return Fused(program, space, work > self.limits.compile_above), [
            (x, IndexMap.following(broadcast_axes(x.shape, space))) for x in operands
        ]


def _program_space(value: Value) -> Shape | None:
    """The shape that it is computed over, if it is one of the two primitives that programs are made of."""
    if isinstance(value.op, p.Elementwise):
        return value.shape
    return value.inputs[0].shape if isinstance(value.op, p.Reduce) else None


def _kernels_of(group: Group) -> list[_Kernel]:
    """One for all the sinks over the loop's own space, and one for each other sink or result."""
    if group.first.has_own_stage:
        return []
    if group.results:
        maps = [(x, x.maps[0].inverse(x.ndim)) for x in group.results]
        return [
            _Kernel([x], [(x, IndexMap.identity(x.ndim))], group.layout.select_axes(at.follows, x.shape), at)
            for x, at in maps
        ]
    kernels: list[_Kernel] = []
    for value, space in group.sinks.items():
        if space.at is None and kernels:
            kernels[0].sinks.append(value)
            kernels[0].operands.extend(space.operands)
        else:
            contraction = value.op if space.reduced and isinstance(value.op, p.Blockwise) else None
            kernels.append(_Kernel([value], [*space.operands], space.layout, space.at or group.identity, contraction))
    return kernels
