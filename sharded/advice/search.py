"""Decides which candidates to plan, and in what order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from sharded.advice.candidates import Candidate
from sharded.advice.rough import Rough
from sharded.planner.explain.report import Plan

_HANDICAP = 1.25
"""On a rough estimate, for each plan of the same family, so that the tries go to different ideas."""


def search(
    rough: Mapping[Candidate, Rough], plan_of: Callable[[Candidate], Plan | None], limit: int, tries: int
) -> dict[Candidate, Plan | None]:
    """The plans that were made, and None for candidates that were next in turn but whose arguments do not fit.

    Plans correct the rough estimates of memory as they come, and of time within each family.
    """
    found: dict[Candidate, Plan | None] = {}
    waiting, planned = dict(rough), Counter[Hashable]()
    memory: dict[Hashable, float] = {}
    time: dict[Hashable, float] = {}

    def prospect(candidate: Candidate) -> tuple[float, float]:
        own, family = rough[candidate], candidate.family
        is_hopeful = any(plan and plan.fits for plan in found.values())
        ratio = memory.get(family, (min if is_hopeful else max)(memory.values(), default=0))
        excess = own.argument_bytes + ratio * own.made_bytes - limit if own.argument_bytes <= limit else 0
        slowness = time.get(family, min(time.values(), default=1))
        return max(0, excess), own.seconds * slowness * _HANDICAP ** planned[family]

    while waiting and planned.total() < tries:
        for candidate in sorted(waiting, key=prospect):
            if (own := waiting.pop(candidate)).argument_bytes <= limit:
                break
            found[candidate] = None
        else:
            break
        planned[candidate.family] += 1
        if plan := plan_of(candidate):
            found[candidate] = plan
            besides = max(0, plan.needed_bytes_per_device - own.argument_bytes)
            memory[candidate.family] = besides / max(1, own.made_bytes)
            time[candidate.family] = sum(each.seconds or 0 for each in plan.stages) / (own.seconds or 1)
    return found
