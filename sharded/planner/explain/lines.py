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


def lines_of(sites: Iterable[Site | None]) -> dict[Site | None, Line]:
    """A function of one line that several lines call is a helper, and those lines say more than its own does."""
    distinct, callers = set(sites), defaultdict(set)
    for site in distinct:
        if site and site.caller:
            callers[site[:2]].add(site.caller)
    lines: dict[Site | None, Line] = {None: Line(describe_site(None), False)}
    for site in filter(None, distinct):
        named = Site(*site.caller) if site.caller and len(callers[site[:2]]) > 1 else site
        lines[site] = Line(describe_site(named), site.backward)
    return lines
