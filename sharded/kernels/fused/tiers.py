"""Divides a large program between the tiers: NumPy for what cannot be compiled, then compiled loops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sharded.kernels.compiled.arithmetic import can_apply, has_lanes
from sharded.kernels.compiled.folds import lane_fold
from sharded.kernels.program import Program

_LONGEST_COMPILED = 400
"""In units of `Kernel.cost`. Beyond it, compiling takes longer than it saves."""


@dataclass(frozen=True)
class Subprogram:
    """Part of a program. Its arrays are numbered: the whole program's operands, its outs, then scratch."""

    program: Program
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    folds: tuple[int, ...]
    """Which of the whole program's folds these are."""


@dataclass(frozen=True)
class Division:
    """A program as subprograms, which run one after another on each tile."""

    interpreted: Subprogram | None
    compiled: tuple[Subprogram, ...]
    """One for each set of reduced axes."""
    scratch: tuple[np.dtype, ...]
    """The values that go from the interpreted subprogram to the compiled ones."""


def _ancestors(program: Program, values: Iterable[int], given: Collection[int] = ()) -> set[int]:
    """The values and all that they need, looking no further back than those that are `given`."""
    needed = set(values)
    for value, instruction in reversed(list(enumerate(program.instructions, len(program.operands)))):
        if value in needed and value not in given:
            needed.update(instruction.arguments)
    return needed


def _fold_arguments(program: Program, folds: Iterable[int]) -> list[int]:
    return [value for at in folds for value in program.folds[at].arguments]


def _extract(program: Program, given: dict[int, int], stores: dict[int, int], folds: Sequence[int]) -> Subprogram:
    """`given` maps a value to the array that holds it, and `stores` an array to the value that it gets."""
    needed = sorted(_ancestors(program, [*stores.values(), *_fold_arguments(program, folds)], given))
    inputs, computed = [v for v in needed if v in given], [v for v in needed if v not in given]
    number = {value: at for at, value in enumerate(inputs + computed)}

    def renumbered(values: Iterable[int]) -> tuple[int, ...]:
        return tuple(number[value] for value in values)

    instructions = [program.instructions[value - len(program.operands)] for value in computed]
    part = Program(
        tuple(map(program.dtype_of, inputs)),
        tuple(replace(step, arguments=renumbered(step.arguments)) for step in instructions),
        renumbered(stores.values()),
        tuple(replace(program.folds[at], arguments=renumbered(program.folds[at].arguments)) for at in folds),
    )
    return Subprogram(part, tuple(given[value] for value in inputs), tuple(stores), tuple(folds))


def divide(program: Program) -> Division | None:
    """Returns None if compiling would gain nothing."""
    count = len(program.operands)
    if sum(instruction.kernel.cost for instruction in program.instructions) > _LONGEST_COMPILED:
        return None
    by_axes: dict[tuple[int, ...], list[int]] = {}
    numpy_folds: list[int] = []
    for at, fold in enumerate(program.folds):
        compilable = lane_fold(fold.monoid, [program.dtype_of(value) for value in fold.arguments]) is not None
        (by_axes.setdefault(fold.axes, []) if compilable else numpy_folds).append(at)
    unsupported = [
        value
        for value, step in enumerate(program.instructions, count)
        if not can_apply(step.kernel, [program.dtype_of(argument) for argument in step.arguments], step.dtype)
    ]
    interpreted = _ancestors(program, unsupported + _fold_arguments(program, numpy_folds)) - set(range(count))
    remaining = len(program.instructions) - len(interpreted)
    if not by_axes and remaining < (2 if interpreted else 1):
        return None

    operands = {value: value for value in range(count)}
    numpy_stores: dict[int, int] = {}
    stores: dict[int, int] = {}
    for out, value in enumerate(program.stores, count):
        by_numpy = value in interpreted or not has_lanes(program.dtype_of(value))
        (numpy_stores if by_numpy else stores)[out] = value
    folded = _fold_arguments(program, (at for folds in by_axes.values() for at in folds))
    wanted = _ancestors(program, [*stores.values(), *folded], interpreted) & interpreted
    handed_over = sorted(wanted - set(numpy_stores.values()))
    numpy_stores |= enumerate(handed_over, count + len(program.stores))
    given = operands | {value: array for array, value in numpy_stores.items()}
    groups = list(by_axes.values()) or [[]] * bool(stores)
    return Division(
        _extract(program, operands, numpy_stores, numpy_folds) if numpy_stores or numpy_folds else None,
        tuple(_extract(program, given, {} if at else stores, folds) for at, folds in enumerate(groups)),
        tuple(map(program.dtype_of, handed_over)),
    )
