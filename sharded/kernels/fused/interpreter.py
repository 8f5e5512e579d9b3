"""The NumPy tier: runs a program on one tile, an instruction at a time, in reused scratch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import CAST, Kernel
from sharded.kernels.monoids import State
from sharded.kernels.program import Program
from sharded.kernels.tiles import Scratch, broadcast
from sharded.sharding.box import Box, Shape, shape_of

_EXACT = frozenset(
    """cast where real imag complex bitcast add subtract negative positive conjugate equal not_equal
    logical_and logical_or logical_xor logical_not isnan isinf isfinite""".split()  # noqa: SIM905
)
_NEEDS_CONTIGUOUS_OUT = frozenset({"negative", "signbit", "isnan", "isinf", "isfinite"})
"""NumPy 2.4 gives wrong values when these write to a strided array."""

Arrays = Sequence[np.ndarray]
Call = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[np.ndarray]], int]
"""A function, what picks its arguments from the registers, and the register that it writes."""


def _ignores_strides(kernel: Kernel, dtypes: Sequence[np.dtype]) -> bool:
    """Whether every loop that NumPy may choose for the kernel rounds alike."""
    kinds = {dtype.kind for dtype in dtypes}
    if kernel.vector or kernel.name in _EXACT or kinds.isdisjoint("fc"):
        return True
    return kernel.cost == 1 and "c" not in kinds and kernel.name != "clip"


def _on_flat_operands(function: Callable[..., Any], *operands: np.ndarray, out: np.ndarray) -> None:
    """Holds NumPy to one loop: it has others, which round differently, for scalars and odd strides."""
    flat = []
    for x in operands:
        if x.shape != out.shape or x.size == 1 or not (x.flags.c_contiguous and x.flags.aligned):
            x, original = np.empty(out.shape, x.dtype), x
            x[...] = original
        flat.append(x.reshape(-1))
    function(*flat, out=out.reshape(-1))


def _skipping_nan(extremum: np.ufunc, x: np.ndarray, y: np.ndarray, *, out: np.ndarray) -> None:
    """NumPy's `fmax` and `fmin` choose between 0.0 and -0.0 by the element's position; this does not."""
    extremum(x, y, out=out)
    np.copyto(out, y, where=np.isnan(x))
    np.copyto(out, x, where=np.isnan(y))


_NAN_SKIPPING = {"fmax": partial(_skipping_nan, np.maximum), "fmin": partial(_skipping_nan, np.minimum)}


@lru_cache(maxsize=1024)
def repeatable(kernel: Kernel, dtype: np.dtype, operands: tuple[np.dtype, ...]) -> Callable[..., Any]:
    """A kernel's function, in a form that gives an element the same bits wherever it is. Its `out` is contiguous."""
    function = _NAN_SKIPPING.get(kernel.name, kernel.function) if kind_of(dtype) == "f" else kernel.function
    return function if _ignores_strides(kernel, [dtype, *operands]) else partial(_on_flat_operands, function)


def picker(registers: Sequence[int]) -> Callable[[list[Any]], Sequence[np.ndarray]]:
    """What takes these items of a list, as a sequence however few they are."""
    if len(registers) > 1:
        return itemgetter(*registers)
    return itemgetter(slice(registers[0], registers[0] + 1) if registers else slice(0))


class RegisterCode:
    """A program's values assigned to registers: the operands, the outs, then slots of scratch."""

    def __init__(self, program: Program) -> None:
        count = len(program.operands)
        self.slots: list[np.dtype] = []
        self.calls: list[Call] = []
        first_slot = count + len(program.stores)
        last_use = {value: at for at, step in enumerate(program.instructions) for value in step.arguments}
        results = {*program.stores, *(value for fold in program.folds for value in fold.arguments)}
        outs = {value: count + position for position, value in enumerate(program.stores)}
        register = list(range(count))
        free: defaultdict[np.dtype, list[int]] = defaultdict(list)
        for at, instruction in enumerate(program.instructions):
            kernel, arguments, dtype = instruction.kernel, instruction.arguments, instruction.dtype
            any_strides = _ignores_strides(kernel, [dtype, *map(program.dtype_of, arguments)])
            if any_strides and count + at in outs and kernel.name not in _NEEDS_CONTIGUOUS_OUT:
                register.append(outs[count + at])
            elif free[dtype]:
                register.append(free[dtype].pop())
            else:
                register.append(first_slot + len(self.slots))
                self.slots.append(dtype)
            function = repeatable(kernel, dtype, tuple(map(program.dtype_of, arguments)))
            self.calls.append((function, picker([register[value] for value in arguments]), register[-1]))
            for value in dict.fromkeys(arguments):
                if value >= count and last_use[value] == at and value not in results:
                    free[program.dtype_of(value)].append(register[value])
        for out, value in enumerate(program.stores, count):
            if register[value] != out:
                self.calls.append((CAST.function, picker([register[value]]), out))
        self.folds = [(fold, picker([register[value] for value in fold.arguments])) for fold in program.folds]

    def run(
        self, tile: Shape, box: Box, shape: Shape, operands: Arrays, outs: Arrays, scratch: Arrays | None = None
    ) -> list[State]:
        """On one tile. Without `scratch`, it takes arrays of its own."""
        registers = [*operands, *outs]
        if self.slots:
            registers += scratch or [np.empty(tile, dtype) for dtype in self.slots]
        for function, pick, target in self.calls:
            function(*pick(registers), out=registers[target])
        states = []
        for fold, pick in self.folds:
            values = [x if x.shape == tile else broadcast(tile, x) for x in pick(registers)]
            states.append(fold.monoid.lift(values, fold.axes, box, shape))
        return states


class Interpreter:
    """Runs register code on tiles, with scratch of its own."""

    def __init__(self, code: RegisterCode) -> None:
        self._code = code
        self._scratch = Scratch(code.slots)

    def run(self, operands: Arrays, outs: Arrays, box: Box, shape: Shape) -> list[State]:
        tile = shape_of(box)
        return self._code.run(tile, box, shape, operands, outs, self._scratch.shaped(tile))
