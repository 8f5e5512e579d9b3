"""A layout as inline SVG: a rectangle for each shard, coloured by its devices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sharded.display.grid import DrawnShard, Panel, colour_of, name_devices, name_span, panels
from sharded.sharding.layout import Layout

LETTER = 6.7
"""The width of a character at the pictures' font size."""
LINE = 16
CHIP = 7
MOST_CHIPS = 7
"""A shard has the colour of its first device, and in a corner a chip for each replica."""


def picture(layout: Layout) -> str:
    """With the indices and the devices of each shard."""
    shown = panels(layout, most_rows=8, most_columns=8, most_panels=4)
    ndim, copies = len(layout.grid), len(layout.owners[0])
    return "".join(_labelled(panel, ndim, copies) if panel else "<span>&#8943;</span>" for panel in shown)


def thumbnail(layout: Layout) -> str:
    """Small and without words, of the first panel alone."""
    panel = next(panels(layout, most_rows=8, most_columns=8, most_panels=4))
    assert panel is not None
    xs, ys = _edges(panel.columns, 64, 4), _edges(panel.rows, 36, 4)
    return _svg(xs[-1], ys[-1], _shards(panel, xs, ys, labelled=False))


def _labelled(panel: Panel, ndim: int, copies: int) -> str:
    heads = [name_span(span) for span in panel.columns if span is not None]
    words = heads + [name_devices(shard.owners) for row in panel.shards for shard in row if shard]
    left = LETTER * max(len(name_span(span)) for span in panel.rows if span is not None) + 8 if ndim > 1 else 0
    top = LINE * (bool(ndim) + bool(panel.title))
    xs = [left + x for x in _edges(panel.columns, 220 if ndim else 0, LETTER * max(map(len, words)) + 12)]
    ys = [top + y for y in _edges(panel.rows, 130 if ndim > 1 else 36, 20 if copies == 1 else 30)]
    parts = [_text((left + xs[-1]) / 2, LINE / 2, panel.title)] if panel.title else []
    for span, (start, stop) in zip(panel.columns, itertools.pairwise(xs)):
        if span is not None and ndim:
            parts.append(_text((start + stop) / 2, top - LINE / 2, name_span(span)))
    for span, (start, stop) in zip(panel.rows, itertools.pairwise(ys)):
        if span is not None and ndim > 1:
            parts.append(_text(left - 5, (start + stop) / 2, name_span(span), anchor="end"))
    return _svg(xs[-1], ys[-1], "".join(parts) + _shards(panel, xs, ys, labelled=True))


def _edges(spans: Sequence[range | None], size: float, least: float) -> list[float]:
    """In proportion to the spans, but leaving each the room for its label."""
    total = max(1, sum(len(span) for span in spans if span))
    sizes = [min(least, 22) if span is None else max(least, size * len(span) / total) for span in spans]
    return [0, *itertools.accumulate(sizes)]


def _shards(panel: Panel, xs: Sequence[float], ys: Sequence[float], labelled: bool) -> str:
    parts = []
    for row, (top, bottom) in zip(panel.shards, itertools.pairwise(ys)):
        for shard, (left, right) in zip(row, itertools.pairwise(xs)):
            if shard is not None:
                parts.append(_shard(shard, left, top, right - left, bottom - top, labelled))
            elif labelled:
                parts.append(_text((left + right) / 2, (top + bottom) / 2, "&#8943;"))
    return "".join(parts)


def _shard(shard: DrawnShard, x: float, y: float, width: float, height: float, labelled: bool) -> str:
    fill = "none" if shard.is_empty else _colour(shard.owners[0])
    dashes = ' stroke-dasharray="3"' * shard.is_empty
    parts = [_rectangle(x, y, width, height, f'fill="{fill}"{dashes}')]
    if not labelled:
        return "".join(parts)
    devices = name_devices(shard.owners)
    for number, replica in enumerate(shard.owners[1 : 1 + min(MOST_CHIPS, int(width / CHIP) - 1)]):
        left = x + width - CHIP * (number + 1)
        parts.append(_rectangle(left, y + height - CHIP, CHIP, CHIP, f'fill="{_colour(replica)}"'))
    parts.append(_text(x + width / 2, y + height / 2, devices, "currentColor" if shard.is_empty else "#000"))
    hint = f"[{', '.join(map(name_span, shard.box))}] on device{'s' * (len(shard.owners) > 1)} {devices}"
    return f"<g><title>{hint}</title>{''.join(parts)}</g>"


def _colour(device: int) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour_of(device))


def _rectangle(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" stroke="#666" {paint}/>'


def _text(x: float, y: float, words: str, fill: str = "currentColor", anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" fill="{fill}" text-anchor="{anchor}">{words}</text>'


def _svg(width: float, height: float, content: str) -> str:
    width, height = round(width) + 2, round(height) + 2
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="shards by device" width="{width}" '
        f'height="{height}" viewBox="-1 -1 {width} {height}" font-family="monospace" font-size="11" '
        f'style="max-width:100%">{content}</svg>'
    )
