"""Turns a stage's work and flows into seconds on a model of a cluster."""

from __future__ import annotations

import numpy as np

from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.flows import Flows
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


class Estimator:
    """Times the stages of one plan. Fetching and computing are added up, even where a loop overlaps them."""

    def __init__(self, model: ClusterModel, devices: int) -> None:
        self.model = model
        self.hosts = np.arange(devices) // model.devices_per_node
        self.limits = Limits(model.memory_limit, model.block_bytes, tuple(map(str, self.hosts.tolist())))

    def compute_seconds(self, work: Work, spilled_bytes: float) -> float:
        model = self.model
        return (
            work.additions / model.additions
            + work.flops / model.flops
            + work.memory_bytes / model.memory_bandwidth
            + (work.file_bytes + spilled_bytes) / model.disk_bandwidth
            + work.blocks * model.block_overhead
        )

    def transfer_seconds(self, flows: Flows) -> float:
        """Set by the slowest of: a device that fetches, a device that serves its host, and a host's link."""
        model, hosts, sender = self.model, self.hosts, flows.senders(self.limits)
        crosses = hosts[sender] != hosts[flows.receiver]
        messages = np.ceil(flows.bytes / self.limits.block_bytes)
        delays = messages * np.where(crosses, model.latency, model.local_latency)
        seconds = flows.bytes / np.where(crosses, model.bandwidth, model.local_bandwidth)
        serving = np.bincount(sender, seconds * ~crosses).max()
        links = max(np.bincount(hosts[end], seconds * crosses).max() for end in (sender, flows.receiver))
        fetching = np.bincount(flows.receiver, delays + seconds).max()
        return float(max(fetching, flows.weight * max(serving, links)))
