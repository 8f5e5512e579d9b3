"""A fused program: elementwise instructions over one block, ending in stores and reductions."""

from __future__ import annotations

from dataclasses import dataclass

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
