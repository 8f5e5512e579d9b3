"""The trees along which notes and waits pass, so that no device has many peers to ask or to answer."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class Branch(NamedTuple):
    """A device's place among some trees, whose few roots ask each other."""

    children: list[int]
    parent: int | None
    roots: Sequence[int]
    """None but the roots need these."""


def branch_of(device: int, members: Sequence[int], width: int) -> Branch:
    """At each level, the first of `width` neighbours among the ascending `members` stands for them all."""
    place, stride, children = bisect_left(members, device), 1, list[int]()
    while len(members) > stride * width:
        if offset := place % (stride * width):
            return Branch(children, members[place - offset], ())
        children += members[place + stride : place + stride * width : stride]
        stride *= width
    return Branch(children, None, members[::stride])
