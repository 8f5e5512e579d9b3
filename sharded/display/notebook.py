"""The views that a notebook shows of an array, a plan and advice: HTML with no scripts. They compute nothing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from html import escape

from sharded.advice import report as advice_report
from sharded.advice.report import Advice, Suggestion, headline, sections, specs
from sharded.array import Array, extends_array, node_of
from sharded.display.facts import facts_of
from sharded.display.svg import picture, thumbnail
from sharded.planner.explain.amounts import Table
from sharded.planner.explain.report import MOST_LINES, Plan, PlanStage, folded, is_listed, summary, tables
from sharded.sharding.placement import layout_of
from sharded.sizes import format_bytes

_BAR = "display:inline-block;height:8px;background:#d9822b"
_CELL = 'style="text-align:left;vertical-align:middle;padding:3px 8px"'


def _table(rows: list[list[str]]) -> str:
    """Its cells are HTML already."""
    cells = ("".join(f"<td {_CELL}>{cell}</td>" for cell in row) for row in rows)
    return f'<table style="border-collapse:collapse">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'


@extends_array
class _ArrayView:
    def _repr_html_(self: Array) -> str:  # type: ignore[misc]
        node = node_of(self)
        facts = ({} if self.name is None else {"name": str(self.name)}) | facts_of(node)
        facts["state"] = f"{'computed' if node.is_known else 'not computed yet'}, from {self.created_at}"
        if node.value is not None and not node.shape:
            facts["value"] = str(node.value)
        table = _table([[f"<b>{name}</b>", escape(fact)] for name, fact in facts.items()])
        style = "display:flex;flex-wrap:wrap;align-items:center;gap:12px"
        return f'<div style="{style}">{table}{picture(layout_of(node.placement, node.shape))}</div>'

    def _repr_mimebundle_(self: Array, **options: object) -> dict[str, str] | None:  # type: ignore[misc]
        """A notebook also stores text, and would get it from `repr`, which computes. A terminal shows only text."""
        if "ipykernel" not in sys.modules:
            return None
        return {"text/plain": f"Array({'; '.join(facts_of(node_of(self)).values())})"}


def _stage_row(label: str, stage: PlanStage, most_bytes: int) -> list[str]:
    bars = [
        f"<div><b>{escape(str(each))}</b> "
        f'<span style="{_BAR};width:{max(1, 100 * each.bytes // most_bytes)}px"></span></div>'
        for each in stage.collectives[:MOST_LINES]
    ]
    note = f'<div style="opacity:.7">{escape(stage.line)}, {format_bytes(stage.bytes_per_device)} per device</div>'
    return [label, thumbnail(stage.layout), escape(str(stage)) + note + "".join(bars)]


def _totals(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        styles = ["left;white-space:pre", *["right"] * len(cells)]
        tags = (f'<{tag} style="padding:1px 8px;text-align:{a}">{escape(b)}</{tag}>' for a, b in zip(styles, cells))
        return f"<tr>{''.join(tags)}</tr>"

    rows = [row("th", table.header), *(row("td", cells) for cells in table.rows)]
    return f'<table style="border-collapse:collapse">{"".join(rows)}</table>'


def _plan_html(plan: Plan) -> str:
    most_bytes = max((each.bytes for each in plan.collectives), default=1)
    if is_listed(plan):
        heading, labelled = "", [(str(number), stage) for number, stage in enumerate(plan.stages, 1)]
    else:
        heading, groups = folded(plan)
        labelled = [(f"{count}&nbsp;x", stage) for count, stage in groups]
    style = "display:flex;flex-wrap:wrap;align-items:flex-start;gap:8px 24px;margin:8px 0"
    totals = f'<div style="{style}">{"".join(map(_totals, tables(plan)))}</div>'
    stages = _table([_stage_row(label, stage, most_bytes) for label, stage in labelled])
    return f"<div><b>{escape(summary(plan))}</b>{totals}{escape(heading)}{stages}</div>"


def _suggestion_html(suggestion: Suggestion, is_open: bool = True) -> str:
    reasons = "".join(f"<div>{escape(reason)}</div>" for reason in suggestion.reasons)
    details = f"<details{' open' * is_open}><summary>Shardings</summary>{_totals(specs(suggestion))}</details>"
    return f"<div><b>{escape(headline(suggestion))}</b>{reasons}{details}</div>"


def _advice_html(advice: Advice) -> str:
    parts = [f"<b>{escape(advice_report.summary(advice))}</b>"]
    for heading, shown, note in sections(advice):
        rows = [[label, _suggestion_html(each, label == "1.")] for label, each in shown]
        parts.append(f'<div style="margin-top:8px"><b>{heading}</b>{_table(rows)}{note}</div>')
    return f"<div>{''.join(parts)}</div>"


Advice._repr_html_ = _advice_html  # type: ignore[attr-defined]
Suggestion._repr_html_ = _suggestion_html  # type: ignore[attr-defined]
Plan._repr_html_ = _plan_html  # type: ignore[attr-defined]
