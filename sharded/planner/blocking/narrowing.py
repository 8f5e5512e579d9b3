"""What to store in place of a source that a loop uses only slices of."""

from __future__ import annotations

from collections import defaultdict

from sharded.graph import primitives as p
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.values import rules_of

_THROUGH_OTHERS = 2
"""A slice of something made from the source must be this much smaller, since its other inputs are stored with it."""


class Narrowing:
    """For each step of a loop, the slices of it that the loop uses."""

    def __init__(self, body: LoopBody) -> None:
        self._body, steps = body, body.steps
        users: dict[int, set[int]] = defaultdict(set)
        for index, step in enumerate(steps):
            for source in step.inputs:
                users[source].add(index)
        self._slices = [{index} for index in range(len(steps))]
        used = [rules_of(step.op).share_used for step in steps]
        shares, direct = [1.0] * len(steps), [True] * len(steps)
        for index in sorted(users.keys() - {index for index, _ in body.operands}, reverse=True):
            share = sum(shares[user] * used[user](steps[user], steps[index]) for user in users[index])
            is_direct = all(
                direct[user] and isinstance(steps[user].op, p.View | p.DynamicSlice) for user in users[index]
            )
            if share * (1 if is_direct else _THROUGH_OTHERS) < 1:
                shares[index], direct[index] = share, is_direct
                self._slices[index] = set().union(*(self._slices[user] for user in users[index]))

    def in_place_of(self, index: int) -> set[int]:
        """The smallest steps that give the loop all that it needs of a step: slices of it, or else itself."""
        steps, values = self._body.steps, self._body.values
        for chosen in self._slices[index]:
            is_plain_slice = not steps[index].inputs and index in steps[chosen].inputs
            if values[chosen].reblocked and not is_plain_slice:  # storing that one has been tried, and did not help
                return {index}
        return self._slices[index]
