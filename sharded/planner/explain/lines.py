"""The names of the user's lines in a plan."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sharded.graph.sites import Site


class Line(NamedTuple):
    """A site as a plan names it."""

    name: str
    backward: bool


def describe_site(site: Site | None, full: bool = False) -> str:
    return "an unknown line" if site is None else f"{site.file if full else os.path.basename(site.file)}:{site.line}"


def lines_of(computing: Iterable[Site | None], placing: Iterable[Site | None]) -> dict[Site | None, Line]:
    """For the sites of the nodes that compute, and of those that only place an array.

    A function of one line is a helper if it only places, or if several lines call it. Those say more than its own.
    """
    computing = set(computing)
    busy = {site[:2] for site in computing if site and not site.backward}
    distinct, callers = computing.union(placing), defaultdict(set)
    for site in distinct:
        if site and site.caller:
            callers[site[:2]].add(site.caller)
    lines: dict[Site | None, Line] = {None: Line(describe_site(None), False)}
    for site in filter(None, distinct):
        is_helper = len(callers[site[:2]]) > 1 or site[:2] not in busy
        named = Site(*site.caller) if site.caller and is_helper else site
        lines[site] = Line(describe_site(named), site.backward)
    return lines
