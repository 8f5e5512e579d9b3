"""A fused program: elementwise instructions over one block, ending in stores and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sharded.kernels.elementwise import Kernel
from sharded.kernels.monoids import Monoid


@dataclass(frozen=True)
class Instruction:
    """A kernel applied to the values of these numbers."""

    kernel: Kernel
    arguments: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Fold:
    """A reduction of some values along `axes`."""

    monoid: Monoid
    arguments: tuple[int, ...]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    """One fused kernel. Values are numbered: first the operands, then the result of each instruction."""

    operands: tuple[np.dtype, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...] = ()
    folds: tuple[Fold, ...] = ()

    def dtype_of(self, value: int) -> np.dtype:
        count = len(self.operands)
        return self.operands[value] if value < count else self.instructions[value - count].dtype

    @property
    def used(self) -> set[int]:
        """The values that an instruction or a fold takes."""
        return set().union(*[each.arguments for each in self.instructions], *[each.arguments for each in self.folds])

    def with_stores(self, stores: Sequence[int]) -> tuple[Program, list[int]]:
        """The same with only these stores, and without the operands that it then ignores; and those that it keeps."""
        count = len(self.operands)
        used = self.used.union(stores)
        kept = [value for value in range(count) if value in used]
        numbers = {value: at for at, value in enumerate([*kept, *range(count, count + len(self.instructions))])}

        def renumbered(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(numbers[value] for value in values)

        instructions = tuple(replace(each, arguments=renumbered(each.arguments)) for each in self.instructions)
        folds = tuple(replace(each, arguments=renumbered(each.arguments)) for each in self.folds)
        return Program(tuple(map(self.dtype_of, kept)), instructions, renumbered(stores), folds), kept
