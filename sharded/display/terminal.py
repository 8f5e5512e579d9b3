"""`sh.visualize_sharding`: a grid of shards in text."""

from __future__ import annotations

import os
import shutil
import sys
from typing import TextIO

from sharded.array import Array, node_of
from sharded.display.facts import facts_of
from sharded.display.grid import DrawnShard, Panel, colour_of, name_devices, name_span, panels
from sharded.sharding.layout import Layout
from sharded.sharding.placement import layout_of

__all__ = ["visualize_sharding"]

MOST_ROWS = 8
MOST_COLUMNS = 16
MOST_PANELS = 4


def visualize_sharding(x: Array, *, use_color: bool | None = None, file: TextIO | None = None) -> None:
    """Prints which devices hold which part of an array. Nothing is computed.

    Where shards are too many to show, the first ones and the last stand for all. By default there is colour only
    on a terminal, and not if `NO_COLOR` is set.
    """
    if not isinstance(x, Array):
        raise TypeError(f"visualize_sharding takes a sharded array, not {type(x).__name__}: use sh.device_put first")
    node, file = node_of(x), file or sys.stdout
    if use_color is None:
        use_color = file.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [f"{name + ':':<12}{fact}" for name, fact in facts_of(node).items()]
    lines += _picture(layout_of(node.placement, node.shape), shutil.get_terminal_size().columns, use_color)
    print("\n".join(lines), file=file)


def _picture(layout: Layout, width: int, coloured: bool) -> list[str]:
    def draw(columns: int, coloured: bool) -> list[str]:
        shown = panels(layout, MOST_ROWS, columns, MOST_PANELS)
        return [line for panel in shown for line in (_lines(panel, len(layout.grid), coloured) if panel else ["..."])]

    fitting = (count for count in range(MOST_COLUMNS, 3, -1) if max(map(len, draw(count, False))) <= width)
    return draw(next(fitting, 3), coloured)


def _label(shard: DrawnShard | None) -> str:
    if shard is None:
        return "..."
    return f"({name_devices(shard.owners)})" if shard.is_empty else name_devices(shard.owners)


def _painted(shard: DrawnShard | None, width: int, coloured: bool) -> str:
    text = _label(shard).center(width)
    if not coloured or shard is None or shard.is_empty:
        return text
    red, green, blue = (round(5 * (part / 255) ** 2) for part in colour_of(shard.owners[0]))
    return f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"  # not every terminal has 24 bits


def _lines(panel: Panel, ndim: int, coloured: bool) -> list[str]:
    heads = [name_span(span) if span is not None and ndim else "" for span in panel.columns]
    sides = [name_span(span) if span is not None and ndim > 1 else "" for span in panel.rows]
    widths = [
        max(len(head), *(len(_label(shard)) + 2 for shard in own)) for head, own in zip(heads, zip(*panel.shards))
    ]
    margin = max(map(len, sides)) + (ndim > 1)
    rule = " " * margin + "+" + "".join("-" * width + "+" for width in widths)
    lines = [panel.title, " " * margin + "".join(f" {head.center(width)}" for head, width in zip(heads, widths)), rule]
    for side, row in zip(sides, panel.shards):
        shards = "".join(_painted(shard, width, coloured) + "|" for shard, width in zip(row, widths))
        lines += [f"{side} ".rjust(margin)[:margin] + "|" + shards, rule]
    return [line.rstrip() for line in lines if line.strip()]
