"""What `sh.suggest_shardings` returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sharded.planner.explain.amounts import Table, counted, format_seconds
from sharded.planner.explain.report import MOST_ROWS, Plan
from sharded.sharding.mesh import Mesh
from sharded.sizes import format_bytes


@dataclass(frozen=True, repr=False)
class Suggestion:
    """One way to shard a function's arguments, with its plan."""

    mesh: Mesh
    in_shardings: tuple[Any, ...]
    """A tree for each argument, as `sh.jit` and `sh.device_put` take it. A leaf that is no array has None."""
    out_shardings: Any
    """For `sh.jit`. A result that is the next value of an argument has its sharding, and any other has None."""
    plan: Plan | None
    """None if it was dropped before it had one."""
    reasons: tuple[str, ...]
    """What each mesh axis splits, and then why it ranks where it does or was dropped."""
    _specs: tuple[tuple[str, str, str], ...] = field(compare=False)

    def __repr__(self) -> str:
        return "\n".join([headline(self), *(f"  {reason}" for reason in self.reasons), *specs(self).lines()])


@dataclass(frozen=True, repr=False)
class Advice:
    """Shardings for a function's arguments: those that fit, fastest first, and some that were dropped."""

    ranked: tuple[Suggestion, ...]
    dropped: tuple[Suggestion, ...]
    considered: int
    """How many layouts there were to choose from. Only the most promising were planned."""

    @property
    def best(self) -> Suggestion:
        """The first of `ranked`. Raises ValueError if nothing fits."""
        if not self.ranked:
            nearest = "".join(f"; on {each.mesh}, {each.reasons[-1]}" for each in self.dropped[:1])
            remedy = "Use more devices, a smaller batch, sh.checkpoint or more tries"
            raise ValueError(f"no layout that was tried fits{nearest}. {remedy}")
        return self.ranked[0]

    def __repr__(self) -> str:
        return "\n".join(_lines(self))


def summary(advice: Advice) -> str:
    planned = sum(each.plan is not None for each in (*advice.ranked, *advice.dropped))
    return f"Advice: of {counted(advice.considered, 'layout')}, {planned} planned and {len(advice.ranked)} found to fit"


def headline(suggestion: Suggestion) -> str:
    if (plan := suggestion.plan) is None or not plan.fits:
        return str(suggestion.mesh)
    time, memory = format_seconds(plan.seconds or 0), format_bytes(plan.needed_bytes_per_device)
    return f"{suggestion.mesh}: about {time}, needs {memory} per device"


def specs(suggestion: Suggestion) -> Table:
    return Table(("Arguments", "shape", "sharding"), suggestion._specs)


def sections(advice: Advice) -> Iterator[tuple[str, list[tuple[str, Suggestion]], str]]:
    """A heading, the labelled suggestions that are shown under it, and a note on the others."""
    for heading, own, most in (("ranked", advice.ranked, MOST_ROWS), ("dropped", advice.dropped, MOST_ROWS // 2)):
        if own:
            shown = [(f"{n}." if own is advice.ranked else "-", each) for n, each in enumerate(own[:most], 1)]
            yield heading.title(), shown, f"and {len(own) - most} more in .{heading}" * (len(own) > most)


def _lines(advice: Advice) -> Iterator[str]:
    yield summary(advice)
    for heading, shown, note in sections(advice):
        yield from ("", heading)
        for label, each in shown:
            yield f"{label:>4} {headline(each)}"
            yield from (f"       {reason}" for reason in each.reasons)
        yield from [f"     {note}"] * bool(note)
    if advice.ranked:
        yield from ("", *specs(advice.best)._replace(header=("Arguments in the first", "shape", "sharding")).lines())
