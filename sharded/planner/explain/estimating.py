"""Turns a stage's work and flows into seconds on a model of a cluster."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.flows import Flows
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.tuning import Tuning

_UNLIMITED = 1 << 56
_NO_STOPS = 1 << 20
"""Accelerators' own libraries route each collective, so a plan for them has it in one hop."""


def _prices(model: ClusterModel, usual: Tuning) -> Work:
    """The nanoseconds that the model's devices take for each kind of work."""
    is_local, memory, disk = model.nodes == 1, 1e9 / model.memory_bandwidth, 1e9 / model.disk_bandwidth
    return usual.prices._replace(
        additions=1e9 / model.additions,
        flops=1e9 / model.flops,
        memory_bytes=memory,
        assembled_bytes=2 * memory,
        misses=usual.line_bytes * memory,
        file_bytes=disk,
        spilled_bytes=disk,
        moved_bytes=1e9 / (model.local_bandwidth if is_local else model.bandwidth / model.devices_per_node),
        messages=1e9 * (model.local_latency if is_local else model.latency),
        pieces=0,
        blocks=1e9 * model.block_overhead,
    )


class Estimator:
    """Times the stages of one plan. Fetching and computing are added up, even where a loop overlaps them."""

    def __init__(self, model: ClusterModel, devices: int) -> None:
        self.model = model
        self.hosts = np.arange(devices) // model.devices_per_node
        self.limits = Limits(model.memory_limit, model.block_bytes, tuple(map(str, self.hosts.tolist())))
        if not model.spills:  # with room for anything, a block is a whole shard
            tuning = replace(self.limits.tuning, prices=_prices(model, self.limits.tuning), serial_loops=False)
            tuning = replace(tuning, hop_messages=_NO_STOPS)
            self.limits = replace(self.limits, memory=_UNLIMITED, block_bytes=_UNLIMITED, tuning=tuning)

    def compute_seconds(self, work: Work, spilled_bytes: float, dtype: np.dtype | None) -> float:
        """`dtype` is that of the operands of its products."""
        model, rates = self.model, self.model.flops_by_dtype
        flops = rates.get(dtype.name, model.flops) if rates and dtype is not None else model.flops
        arithmetic = work.additions / model.additions + work.flops / flops
        memory = work.memory_bytes / model.memory_bandwidth
        disk = (work.file_bytes + spilled_bytes) / model.disk_bandwidth
        if model.spills:
            return arithmetic + memory + disk + work.blocks * model.block_overhead
        return max(arithmetic, memory) + disk + model.block_overhead

    def transfer_seconds(self, flows: Flows) -> float:
        """The latency of the device that waits most often, plus the time that the busiest link takes for its bytes."""
        model, hosts, sender = self.model, self.hosts, flows.senders(self.limits)
        crosses = hosts[sender] != hosts[flows.receiver]
        waiting = sum(
            latency * self._waits(flows, crosses != is_near, is_near)
            for is_near, latency in ((True, model.local_latency), (False, model.latency))
        )
        seconds = flows.bytes / np.where(crosses, model.bandwidth, model.local_bandwidth)
        serving = np.bincount(sender, seconds * ~crosses).max()
        leaving, entering = (np.bincount(hosts[end], seconds * crosses) for end in (sender, flows.receiver))
        sampled = np.bincount(hosts[np.flatnonzero(np.bincount(flows.receiver))]).clip(1)
        entering = entering * np.minimum(flows.weight, model.devices_per_node / sampled)
        fetching = np.bincount(flows.receiver, seconds).max()
        return float(np.max(waiting) + max(fetching, entering.max(), flows.weight * max(serving, leaving.max())))

    def _waits(self, flows: Flows, chosen: np.ndarray, is_near: bool) -> np.ndarray:
        """For each device: one for each block of a large piece, and one for each window of small ones."""
        limits = self.limits
        is_small = chosen & (flows.bytes < limits.small_piece_bytes(is_near))
        count, nbytes = (np.bincount(flows.receiver, is_small * weight) for weight in (1.0, flows.bytes))
        windows = np.ceil(np.maximum(count / limits.tuning.fetches, nbytes / limits.block_bytes))
        return windows + np.bincount(flows.receiver, (chosen & ~is_small) * np.ceil(flows.bytes / limits.block_bytes))
