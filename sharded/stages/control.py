"""The stages that run a loop or a branch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.direct import Type, function_of
from sharded.graph.sites import Site
from sharded.kernels.libraries import resources
from sharded.sharding.layout import Layout
from sharded.stages.cost import Work
from sharded.stages.loop import Argument, Read
from sharded.stages.schedule import Halo, Schedule
from sharded.stages.stage import Stage

Source = tuple[Read | Argument, np.dtype]


class Body(NamedTuple):
    """The schedule of a subgraph."""

    schedule: Schedule
    reads: tuple[int, ...]
    """The parameter that each of its first slots has."""
    arguments: tuple[int, ...]
    """The parameter that each of its arguments has."""
    outputs: tuple[Read, ...]
    shared: frozenset[int]
    """The slots that devices read from each other."""
    readers: frozenset[int]
    halos: tuple[Halo, ...] = ()
    """For those of the shared parameters that they read no more of."""
    sites: tuple[Site | None, ...] = ()
    """Of each entry that its stages name as their origin."""


class _GivenUp(NamedTuple):
    """Passes an array that nothing else needs to a function that would write to a copy of it."""

    array: np.ndarray
    shape: tuple[int, ...]

    def copy(self) -> np.ndarray:
        return self.array


def _laid_out(x: np.ndarray, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.asarray(np.broadcast_to(x, shape), order=order)


@dataclass(frozen=True, eq=False)
class Code:
    """The source of `run(steps, check, *inputs)`, with what it calls `f0`, `f1`, ... and `k0`, `k1`, ..."""

    source: str
    primitives: tuple[tuple[p.Primitive, Type, tuple[Type, ...]], ...]
    constants: tuple[Any, ...]

    @cached_property
    def run(self) -> Callable[..., tuple[np.ndarray, ...]]:
        scope: dict[str, Any] = {
            "asarray": np.asarray,
            "empty": resources.empty,
            "given_up": _GivenUp,
            "laid_out": _laid_out,
        }
        scope.update((f"f{number}", function_of(*each)) for number, each in enumerate(self.primitives))
        scope.update((f"k{number}", each) for number, each in enumerate(self.constants))
        exec(self.source, scope)
        return scope["run"]

    def __reduce__(self) -> Any:
        return Code, (self.source, self.primitives, self.constants)


@dataclass(frozen=True, kw_only=True)
class ControlStage(Stage):
    """For a loop, the `sources` begin with its carries and its stacks, and the `results` with its carries."""

    sources: tuple[Source, ...]
    results: tuple[tuple[Read, np.dtype], ...]
    fetches: tuple[tuple[int, Layout], ...]
    """The sources that it copies, each with the layout in which it wants them."""
    work: Work
    """Of all its steps, of which a `while_loop` is taken to have some."""
    is_loop: bool = False
    carries: int = 0
    stacks: int = 0
    length: int | None = 1
    reverse: bool = False
    segment: int = 1
    """For how many steps at a time rows are read from stacks, and written to them."""
    bodies: tuple[Body, ...] = ()

    _takes_long = True

    @property
    def calls_users_code(self) -> bool:
        return any(stage.calls_users_code for body in self.bodies for stage in body.schedule.stages)

    @property
    def inputs(self) -> tuple[Read, ...]:
        return tuple(source for source, _ in self.sources if isinstance(source, Read))

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return self.results

    @cached_property
    def devices(self) -> frozenset[int]:
        layouts = [read.layout for read, _ in self.results] + [layout for _, layout in self.fetches]
        return frozenset[int]().union(
            *(each.devices for each in layouts), *(body.schedule.devices for body in self.bodies)
        )


@dataclass(frozen=True, kw_only=True)
class SerialStage(ControlStage):
    """A loop or a branch on whole arrays, which one device runs as a function."""

    code: Code

    @property
    def calls_users_code(self) -> bool:
        return any(p.calls_users_code(op) for op, _, _ in self.code.primitives)

    names: tuple[str, ...]
    """Of the operations in it."""


@dataclass(frozen=True, kw_only=True)
class RepeatStage(ControlStage):
    """The devices run its body once for each step."""

    parameters: tuple[Read, ...]
    """How the body has its carries and rows."""
    unrolled: int = 1
    """How many of the user's steps each of its own makes."""
    buffers: int
    """The part of the scratch that it keeps during the body."""


@dataclass(frozen=True, kw_only=True)
class BranchStage(ControlStage):
    """The devices run the body that its last source names."""
