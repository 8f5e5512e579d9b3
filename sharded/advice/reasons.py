"""A candidate and its plan, in words."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sharded.advice.candidates import Candidate, Others
from sharded.advice.roles import Argument
from sharded.planner.explain.amounts import counted, format_seconds
from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.report import MOST_ROWS, Plan
from sharded.sharding.shardings import NamedSharding
from sharded.sizes import format_bytes

_TOKEN = re.compile(r"\['[^']*'\]|\[[^]]*\]|\.?\w+|.")
_OTHERS = {
    Others.REPLICATED: "",
    Others.STATE_SHARDED: ", and shards the large arguments that no product reads (as ZeRO-1)",
    Others.SHARDED: ", and shards all other large arguments (as FSDP)",
}


def spec_rows(
    names: Mapping[Argument, Sequence[str]], shardings: Mapping[Argument, NamedSharding]
) -> tuple[tuple[str, str, str], ...]:
    """Names, a shape and a spec in each. Where there are many shapes, those of one spec share a row."""
    is_brief = len({x.shape for x in names}) > 2 * MOST_ROWS
    groups = defaultdict(list)
    for x in names:
        groups[str(shardings[x].spec), None if is_brief else x.shape].append(x)
    return tuple(
        (pattern, str(own[0].shape) if len({x.shape for x in own}) == 1 else "various", spec)
        for (spec, _), own in groups.items()
        for pattern in _patterns([name for x in own for name in names[x]])
    )


def _patterns(names: Sequence[str]) -> list[str]:
    """Fewer names for the same arguments. Those of one parameter and depth share one, with their differences listed."""
    groups = defaultdict(list)
    for name in names:
        tokens = _TOKEN.findall(name)
        groups[tokens[0], len(tokens)].append(tokens)
    return ["".join(_either(sorted(set(column))) for column in zip(*group)) for group in groups.values()]


def _either(steps: Sequence[str]) -> str:
    if len(steps) == 1:
        return steps[0]
    keys = [own.strip("[].") for own in steps]
    if all(map(str.isdigit, keys)):
        first, second, *_ = numbers = sorted(map(int, keys))
        if numbers != list(range(first, numbers[-1] + 1, second - first)):
            return f"[{'|'.join(map(str, numbers))}]"
        return f"[{first}:{numbers[-1] + 1}{f':{second - first}' * (second - first > 1)}]"
    listed = "*" if len(keys) > 3 else "|".join(keys)
    return f"[{listed}]" if steps[0].startswith("[") else f".({listed})"


def what_is_split(
    candidate: Candidate, axis_names: Sequence[str], names: Mapping[Argument, Sequence[str]], model: ClusterModel
) -> Iterator[str]:
    sizes = [each.size for each in candidate.axes]
    for position, (mesh_axis, axis_name) in enumerate(zip(candidate.axes, axis_names)):
        split = [(x, axis) for x in names if (axis := mesh_axis.split_axis(x)) is not None]
        if not split:
            continue
        x, axis = max(split, key=lambda pair: (pair[0].is_multiplied, pair[0].nbytes * len(names[pair[0]])))
        more = sum(len(names[other]) for other, _ in split) - 1
        along = f", with {counted(more, 'other argument')}" * bool(more)
        is_within = model.devices_per_node % math.prod(sizes[position:]) == 0
        where = "" if model.nodes == 1 else ", within a node," if is_within else ", across nodes,"
        yield f"{axis_name!r}{where} splits axis {axis} of {names[x][0]}{along}{_OTHERS[mesh_axis.others]}"


def _times(plan: Plan) -> dict[str, float]:
    times = {"computing": plan.compute_seconds or 0}
    for axes, own in list(plan.traffic("axes").items())[:2]:
        times[f"collectives over {' and '.join(map(repr, axes)) or 'several meshes'}"] = own.seconds or 0
    return times


def why_ranked(plan: Plan, best: Plan) -> Iterator[str]:
    times = _times(plan)
    yield ", ".join(f"{format_seconds(seconds)} in {name}" for name, seconds in times.items())
    if plan is not best:
        compute, collectives = (
            (getattr(plan, name) or 0) - (getattr(best, name) or 0)
            for name in ("compute_seconds", "collective_seconds")
        )
        ratio = (plan.seconds or 0) / (best.seconds or 1)
        cause = "it computes for longer"
        if collectives > compute and plan.collectives:
            line, costliest = next(iter(plan.traffic("line").items()))
            cause = f"its collectives take longer, most of all at {line} ({format_seconds(costliest.seconds or 0)})"
        yield f"{ratio:.2f} times the first's time: {cause}" if ratio >= 1.005 else "as fast as the first"


def why_dropped(plan: Plan | None, argument_bytes: int, limit: int) -> str:
    if plan is None:
        return f"its arguments alone take {format_bytes(argument_bytes)} of {format_bytes(limit)} per device"
    parts = ", ".join(f"{format_bytes(nbytes)} {role}" for role, nbytes in plan.memory().items())
    spills = ", and would spill" * bool(plan.spill_bytes_per_device)
    return f"it needs {format_bytes(plan.needed_bytes_per_device)} of {format_bytes(limit)} per device{spills}: {parts}"
