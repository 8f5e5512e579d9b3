"""The views that a notebook shows of an array and of a plan: HTML with no scripts. They compute nothing."""

from __future__ import annotations

import sys
from html import escape

from sharded.array import Array, extends_array, node_of
from sharded.display.facts import facts_of
from sharded.display.svg import picture, thumbnail
from sharded.planner.explain.report import Plan, PlanStage, summary
from sharded.sharding.placement import layout_of
from sharded.sizes import format_bytes

MOST_STAGES = 100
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


def _stage_row(number: int, stage: PlanStage, most_bytes: int) -> list[str]:
    bars = [
        f"<div><b>{escape(str(each))}</b> "
        f'<span style="{_BAR};width:{max(1, 100 * each.bytes // most_bytes)}px"></span></div>'
        for each in stage.collectives
    ]
    note = f'<div style="opacity:.7">{escape(stage.line)}, {format_bytes(stage.bytes_per_device)} per device</div>'
    return [str(number), thumbnail(stage.layout), escape(str(stage)) + note + "".join(bars)]


def _plan_html(plan: Plan) -> str:
    most_bytes = max((each.bytes for each in plan.collectives), default=1)
    rows = [_stage_row(number, stage, most_bytes) for number, stage in enumerate(plan.stages[:MOST_STAGES], 1)]
    if (more := len(plan.stages) - MOST_STAGES) > 0:
        rows.append(["", "", f"and {more} more stages: print the plan to see them all"])
    return f"<div><b>{escape(summary(plan))}</b>{_table(rows)}</div>"


Plan._repr_html_ = _plan_html  # type: ignore[attr-defined]
