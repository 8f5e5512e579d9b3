"""Turns a group's values into steps, fusing each connected run of elementwise ones into one program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sharded.graph import primitives as p
from sharded.graph.build import broadcast_axes
from sharded.kernels.program import Fold, Instruction, Program
from sharded.planner.fusion.analysis import OWN_STAGE, Value
from sharded.planner.fusion.blame import causes_of
from sharded.planner.fusion.groups import Group
from sharded.planner.fusion.iteration_space import Space
from sharded.sharding.box import Shape
from sharded.stages.ir import Follows, Fused, Guest, Limits, Read, Step, composed


class LoopBody:
    """What a group's loop does for each block: steps, and a kernel over some of them."""

    def __init__(self, group: Group, limits: Limits, reads: Mapping[Value, Read]) -> None:
        self.group, self.limits = group, limits
        self.steps: list[Step] = []
        self.values: list[Value] = []
        """The value behind each step."""
        self.causes = causes_of(group)
        self._numbers: dict[Value, int] = {}
        self._reads = {x: reads[x] for x in group.members if x in reads and not self._is_made_here(x)}
        operands = [operand for space in group.sinks.values() for operand in space.operands]
        first = group.first.op
        contracts = isinstance(first, p.Blockwise) and bool(first.reduced)
        has_program = not contracts and not isinstance(first, OWN_STAGE)

        members = sorted((x for x in group.members if not x.partial), key=lambda x: x.index)
        self._regions = self._find_regions(members, [x for x, _ in operands], has_program)
        for value in members:
            if self._regions.get(value, value) is value:
                self._add_step(value)

        self.kernel: Fused | p.Blockwise | None = first if contracts else None  # type: ignore[assignment]
        if has_program:
            stores = [space.operands[0][0] for x, space in group.sinks.items() if not isinstance(x.op, p.Reduce)]
            folds = [x for x in group.sinks if isinstance(x.op, p.Reduce)]
            self.kernel, inputs = self._fuse(None, stores, folds, group.shape, group.layout.shard_size)
            operands = [(x, broadcast_axes(x.shape, group.shape)) for x in inputs]
        self.guests: list[Guest] = []
        for value, (space, rows) in group.guests.items():
            kernel, own = self._guest_kernel(value, space)
            self.guests.append(Guest(kernel, len(own), space.layout.shape, rows))
            operands += [(x, composed(follows, rows)) for x, follows in own]
        self.operands: tuple[tuple[int, Follows], ...] = tuple((self._numbers[x], axes) for x, axes in operands)

    def _guest_kernel(self, value: Value, space: Space) -> tuple[Fused | p.Blockwise, Sequence[tuple[Value, Follows]]]:
        if isinstance(value.op, p.Blockwise):
            return value.op, space.operands
        kernel, inputs = self._fuse(value, [], [value], space.layout.shape, space.layout.shard_size)
        return kernel, [(x, broadcast_axes(x.shape, kernel.space)) for x in inputs]

    def _is_made_here(self, value: Value) -> bool:
        return value.group is self.group and any(x is value for x, _ in self.group.sinks[value].operands)

    def _find_regions(
        self, members: list[Value], operands: list[Value], has_program: bool
    ) -> dict[Value, Value | None]:
        """For each elementwise value that is never a block of its own, the value whose program computes it.

        None stands for the program of the group itself.
        """
        regions: dict[Value, Value | None] = {}
        users: dict[Value, set[tuple[Value | None, Shape | None]]] = defaultdict(set)
        for x in operands:
            users[x].add((None, self.group.shape if has_program else None))
        for guest, (own, _) in self.group.guests.items():
            for x, _ in own.operands:
                users[x].add((guest, own.layout.shape if isinstance(guest.op, p.Reduce) else None))
        for value in reversed(members):
            if value in self._reads:
                continue
            home, space = value, None
            if isinstance(value.op, p.Elementwise):
                space = value.shape
                if len(users[value]) == 1 and (only := next(iter(users[value])))[1] == space:
                    home = regions[value] = only[0]  # type: ignore[assignment]
            elif isinstance(value.op, p.Reduce):
                space = value.inputs[0].shape
            for x in value.inputs:
                users[x].add((home, space))
        return regions

    def _add_step(self, value: Value) -> None:
        op, inputs, follows, origin = value.op, value.inputs, value.follows, value.index
        if value in self._reads:
            op, inputs, follows, origin = self._reads[value], [], None, self.causes.get(value, self.group.first.index)
        elif isinstance(op, p.Elementwise):
            op, inputs = self._fuse(value, [value], [], value.shape, self._share_of(value))
            follows = tuple(broadcast_axes(x.shape, value.shape) for x in inputs)
        elif isinstance(op, p.Reduce):
            assert follows is not None
            space, kept = inputs[0].shape, follows[0]
            op, inputs = self._fuse(value, [], [value], space, self._share_of(inputs[0]))
            follows = tuple(composed(broadcast_axes(x.shape, space), kept) for x in inputs)
        numbers = tuple(self._numbers[x] for x in inputs)
        self._numbers[value] = len(self.steps)
        accesses = len(self.group.members[value])
        self.steps.append(Step(op, numbers, follows, value.shape, value.dtype, origin, accesses))
        self.values.append(value)

    def _share_of(self, value: Value) -> int:
        """About how many elements of a value one device evaluates."""
        return min(value.size // math.prod(value.placement.grid), 4096 * self.group.layout.shard_size)

    def _fuse(
        self, home: Value | None, stores: Sequence[Value], folds: Sequence[Value], space: Shape, elements: int
    ) -> tuple[Fused, list[Value]]:
        results = [*stores, *(x for fold in folds for x in fold.inputs)]
        computed: set[Value] = set()
        operands: dict[Value, None] = {}
        stack = results[::-1]
        while stack:
            x = stack.pop()
            if x is not home and (x not in self._regions or self._regions[x] is not home):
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
        work = elements * max(1, len(program.instructions) + len(program.folds))
        return Fused(program, space, work > self.limits.compile_above), list(operands)
