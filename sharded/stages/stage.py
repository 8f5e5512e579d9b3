"""What all kinds of stage have in common."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.contraction import Contraction
from sharded.sharding.layout import united
from sharded.stages.loop import Loop, Read, Write, count_blocks
from sharded.stages.tuning import Tuning

T = TypeVar("T")


class Duration(enum.Enum):
    """How long a stage takes, as far as can be told from its blocks."""

    BRIEF = enum.auto()
    """Its kernels are so short that threads gain nothing by running them side by side."""
    SHORT = enum.auto()
    """It has one block."""
    LONG = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One part of a schedule. Each device finishes its share before it starts on the next."""

    scratch: int = 0
    """A bound on the bytes that a device needs for it, besides stored blocks."""
    origin: int = 0
    idle: frozenset[int] = frozenset()
    """The devices of its mesh that have no work in it, and whose cores its kernels may use."""
    loose: frozenset[int] = frozenset()
    """The slots among its inputs and outputs whose one block the run holds itself, outside the store."""
    lengths: tuple[tuple[int, int], ...] = ()
    """The lengths in its shapes that are only bounds, each with the argument that has a run's own."""
    model: Stage | None = field(default=None, compare=False, repr=False)
    """An earlier stage that does the same work and makes the same transfers, on other slots and for other lines."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return ()

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return ()

    @property
    def inputs(self) -> tuple[Read, ...]:
        return tuple(read for loop in self.loops for read in loop.reads.values())

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether a device must bind its starts or its lengths before it can run it."""
        return bool(self.lengths) or any(loop.dynamic for loop in self.loops)

    @cached_property
    def devices(self) -> frozenset[int]:
        if self.model:
            return self.model.devices
        layouts = [loop.layout for loop in self.loops] + [read.layout for read, _ in self.outputs]
        return united({layout.device_set for layout in layouts})

    @cached_property
    def members(self) -> tuple[int, ...]:
        """Its devices in order."""
        return self.model.members if self.model else tuple(sorted(self.devices))

    def duration(self, tuning: Tuning) -> Duration:
        if self._takes_long:
            return Duration.LONG
        return Duration.BRIEF if self.scratch <= tuning.brief_bytes else self._duration_of_blocks

    @cached_property
    def _takes_long(self) -> bool:
        return any(map(_may_take_long, self._ops))

    @property
    def calls_users_code(self) -> bool:
        return any(map(p.calls_users_code, self._ops))

    @cached_property
    def _duration_of_blocks(self) -> Duration:
        arrays: tuple[Loop | Read, ...] = (*self.loops, *(read for read, _ in self.outputs))
        return Duration.SHORT if all(count_blocks(each) == 1 for each in arrays) else Duration.LONG

    @property
    def _ops(self) -> list[p.Primitive]:
        return [step.op for loop in self.loops for step in loop.steps]


def once_for_each_model(function: Callable[[Stage], T]) -> Callable[[Stage], T]:
    """The same function of a stage, for one that ignores slots and lines. The repeats of a model share its answer."""
    answers: dict[int, tuple[Stage, T]] = {}  # with the stage, so that no other gets its id

    def answer(stage: Stage) -> T:
        if id(model := stage.model or stage) not in answers:
            answers[id(model)] = model, function(model)
        return answers[id(model)][1]

    return answer


def _may_take_long(op: p.Primitive) -> bool:
    """However small its blocks are."""
    if isinstance(op, p.Blockwise):
        return not (op.is_view or op.cost is not None or isinstance(op.kernel, Contraction))
    return isinstance(op, p.File | p.Callback | Write)
