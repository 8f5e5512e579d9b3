"""Chooses the shards that a picture shows, and their labels and colours."""

from __future__ import annotations

import colorsys
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sharded.sharding.box import Box
from sharded.sharding.layout import Layout

Colour = tuple[int, int, int]
_GOLDEN_ANGLE = 0.381966


class DrawnShard(NamedTuple):
    """A shard in a picture: its indices, and the devices that hold it."""

    box: Box
    owners: tuple[int, ...]

    @property
    def is_empty(self) -> bool:
        return not all(self.box)


class Panel(NamedTuple):
    """Shards along two axes. In `rows` and `columns`, None stands for those that are left out."""

    title: str
    rows: list[range | None]
    columns: list[range | None]
    shards: list[list[DrawnShard | None]]


def colour_of(device: int) -> Colour:
    """Light enough for black text, and far from those of the next few devices."""
    red, green, blue = colorsys.hls_to_rgb((0.58 + device * _GOLDEN_ANGLE) % 1, 0.76, 0.7)
    return round(255 * red), round(255 * green), round(255 * blue)


def name_devices(devices: Sequence[int]) -> str:
    """As "3", "0,1", "0-7", "0,8,..,56", or else the first two and a count."""
    if len(devices) <= 2:
        return ",".join(map(str, devices))
    steps = {b - a for a, b in itertools.pairwise(devices)}
    if steps == {1}:
        return f"{devices[0]}-{devices[-1]}"
    if len(devices) <= 4:
        return ",".join(map(str, devices))
    return f"{devices[0]},{devices[1]}" + (f",..,{devices[-1]}" if len(steps) == 1 else f" +{len(devices) - 2}")


def name_span(span: range) -> str:
    return f"{span.start}:{span.stop}"


def pictured_axes(layout: Layout) -> list[int]:
    """At most two, ascending: those that are split the most, and then the first."""
    return sorted(sorted(range(len(layout.grid)), key=lambda axis: -layout.grid[axis])[:2])


def _shown(count: int, most: int) -> list[int | None]:
    """The last one is always shown, since it differs if any does."""
    return list(range(count)) if count <= most else [*range(max(1, most - 2)), None, count - 1]


def panels(layout: Layout, most_rows: int, most_columns: int, most_panels: int) -> Iterator[Panel | None]:
    """One panel for each part of any further axes that are split; None for those that are left out."""
    drawn = pictured_axes(layout)
    down, across = ([None, None, *drawn])[-2:]
    others = [axis for axis, parts in enumerate(layout.grid) if parts > 1 and axis not in drawn]
    rows, columns = (
        _shown(1 if axis is None else layout.grid[axis], most)
        for axis, most in ((down, most_rows), (across, most_columns))
    )

    def spans(axis: int | None, parts: Sequence[int | None]) -> list[range | None]:
        cuts = (0, 1) if axis is None else layout.cuts[axis]
        return [None if part is None else range(cuts[part], cuts[part + 1]) for part in parts]

    def shard(parts: dict[int | None, int]) -> DrawnShard:
        place = [parts.get(axis, 0) for axis in range(len(layout.grid))]
        return DrawnShard(layout.cell_box(place), layout.cell_owners(place))

    choices = list(itertools.product(*(range(layout.grid[axis]) for axis in others)))
    for number in _shown(math.prod(layout.grid[axis] for axis in others), most_panels):
        if number is None:
            yield None
            continue
        fixed: dict[int | None, int] = dict(zip(others, choices[number]))
        box = shard(fixed).box
        title = ", ".join(name_span(span) if axis in others else ":" for axis, span in enumerate(box))
        shards = [
            [None if i is None or j is None else shard({**fixed, down: i, across: j}) for j in columns] for i in rows
        ]
        yield Panel(f"[{title}]" if others else "", spans(down, rows), spans(across, columns), shards)
