"""`suggest_shardings`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from sharded.advice.candidates import Candidate, candidates_for
from sharded.advice.reasons import what_is_split, why_dropped, why_ranked
from sharded.advice.report import Advice, Suggestion
from sharded.advice.rough import rough_estimate
from sharded.advice.search import search
from sharded.advice.trials import Trials
from sharded.planner.explain.cost_model import ClusterModel, check_cluster
from sharded.planner.explain.report import Plan
from sharded.runtime import session
from sharded.transforms.boundary import check_callable

__all__ = ["suggest_shardings"]


def suggest_shardings(
    fun: Callable[..., Any], /, *args: Any, cluster: ClusterModel | None = None, tries: int = 12
) -> Advice:
    """Meshes and shardings for the arguments of `fun(*args)`, ranked by their estimated time. Nothing is computed.

    `fun` is called under `dry_run`, once and then for each try, with a mesh set that has the axes "data" and "model".
    Random generators stay where they are.

    Args:
        args: Trees of arrays or of `ShapeDtypeStruct`s. Only shapes and dtypes count. Other leaves are passed on.
        cluster: What to plan for, on all of its devices. By default, this runtime's devices at the default rates.
        tries: How many layouts are planned in full. A rough estimate picks them.
    """
    check_callable(fun, "suggest_shardings")
    if operator.index(tries) < 1:
        raise ValueError(f"tries must be at least 1, not {tries}")
    model = _checked(cluster)
    trials = Trials(fun, args, model)
    candidates = candidates_for(trials.roles, model.devices, session.current().fleet.split_above)
    rough = {each: rough_estimate(each, trials.roles, model) for each in candidates}
    errors: dict[Candidate, Exception] = {}

    def plan_of(candidate: Candidate) -> Plan | None:
        try:
            return trials.plan(candidate)
        except (ValueError, MemoryError) as error:  # as when `shard_map` cannot divide an axis
            errors[candidate] = error.with_traceback(None)
            return None

    def suggestion(candidate: Candidate, *reasons: str) -> Suggestion:
        splits = what_is_split(candidate, trials.axis_names(candidate), trials.names, model)
        return trials.suggestion(candidate, plans.get(candidate), [*splits, *reasons])

    plans = search(rough, plan_of, model.memory_limit, tries)
    fitting = sorted(((plan, each) for each, plan in plans.items() if plan and plan.fits), key=_time_then_memory)
    ranked = [suggestion(each, *why_ranked(plan, fitting[0][0])) for plan, each in fitting]
    needs = {each: plan.needed_bytes_per_device for each, plan in plans.items() if plan and not plan.fits}
    unplanned = {each.family: each for each, plan in reversed(plans.items()) if plan is None}
    dropped = [
        suggestion(each, why_dropped(plans[each], rough[each].argument_bytes, model.memory_limit))
        for each in (*sorted(needs, key=needs.__getitem__), *reversed(unplanned.values()))
    ]
    dropped += [suggestion(each, f"{type(error).__name__}: {error}") for each, error in errors.items()]
    return Advice(tuple(ranked), tuple(dropped), len(candidates))


def _time_then_memory(pair: tuple[Plan, Candidate]) -> tuple[float, int]:
    return pair[0].seconds or 0, pair[0].needed_bytes_per_device


def _checked(cluster: ClusterModel | None) -> ClusterModel:
    runtime = session.current()
    limits, devices = runtime.limits, len(runtime.fleet.devices)
    if cluster is None:
        per_node = limits.devices_per_host if devices % limits.devices_per_host == 0 else 1
        return ClusterModel(devices // per_node, per_node, memory_limit=limits.memory, block_bytes=limits.block_bytes)
    check_cluster(cluster)
    if cluster.devices > devices:
        raise ValueError(
            f"the cluster has {cluster.devices} devices, but this runtime has {devices}: start with "
            f"sh.init(devices={cluster.devices}, backend='local'), which costs nothing until they have work"
        )
    return cluster
