"""A traced function of two elements, which the devices can reduce by as by a NumPy ufunc."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.kernels.elementwise import Kernel


@dataclass(frozen=True)
class Formula:
    """Stands in for a ufunc. Values are numbered: the two operands, the constants, then the result of each step."""

    constants: tuple[tuple[bytes, np.dtype], ...]
    steps: tuple[tuple[Kernel, tuple[int, ...], np.dtype], ...]
    result: int
    dtype: np.dtype
    """Of the operands, and of the result as it is stored."""

    __name__ = "formula"
    nout = 1

    def resolve_dtypes(self, dtypes: tuple[Any, ...], casting: Any = None) -> tuple[np.dtype, ...]:
        return (self.dtype,) * 3

    def _scratch(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        constants = [np.frombuffer(data, dtype).reshape(()) for data, dtype in self.constants]
        return constants + [np.empty(shape, dtype) for _, _, dtype in self.steps]

    def _evaluate(self, *values: np.ndarray) -> np.ndarray:
        for slot, (kernel, operands, _) in enumerate(self.steps, 2 + len(self.constants)):
            kernel.function(*[values[operand] for operand in operands], out=values[slot])
        return values[self.result]

    def __call__(self, a: np.ndarray, b: np.ndarray, *, out: np.ndarray, casting: Any = "unsafe") -> None:
        np.copyto(out, self._evaluate(np.asarray(a), np.asarray(b), *self._scratch(out.shape)), casting)

    def accumulate(self, x: np.ndarray, axis: int, dtype: np.dtype | None, *, out: np.ndarray) -> None:
        rows, results = np.moveaxis(x, axis, 0), np.moveaxis(out, axis, 0)
        scratch = self._scratch(rows.shape[1:])
        results[0] = rows[0]
        for row in range(1, len(rows)):
            results[row] = self._evaluate(results[row - 1, ...], rows[row, ...], *scratch)

    def at(self, x: np.ndarray, indices: Sequence[np.ndarray], updates: np.ndarray) -> None:
        """Works in rounds: each applies the earliest remaining update of every element."""
        flat = np.ravel_multi_index(tuple(indices), x.shape[: len(indices)])
        order = np.argsort(flat, kind="stable")
        targets = flat[order]
        turns = np.flatnonzero(np.diff(targets, prepend=-1))
        ends = np.append(turns[1:], len(targets))
        while len(turns):
            chosen = order[turns]
            key = tuple(index[chosen] for index in indices)
            old = x[key]
            x[key] = self._evaluate(old, updates[chosen], *self._scratch(old.shape))
            has_more = turns + 1 < ends
            turns, ends = turns[has_more] + 1, ends[has_more]
