"""A model of a cluster, to estimate a plan for."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np

from sharded.sizes import parse_bytes
from sharded.stages.limits import BLOCK_BYTES

_SIZES = ("bandwidth", "memory_limit", "block_bytes", "local_bandwidth", "memory_bandwidth", "disk_bandwidth")
_COUNTS = ("nodes", "devices_per_node")
_DELAYS = ("latency", "local_latency", "block_overhead", "run_overhead")
_ACCELERATOR: dict[str, Any] = dict(  # noqa: C408
    bandwidth="400GB", latency=5e-6, memory_limit="80GiB", local_bandwidth="400GB", local_latency=2e-6, flops=5e14,
    additions=3e13, memory_bandwidth="3000GB", disk_bandwidth="2GB", block_overhead=5e-6, run_overhead=0, spills=False,
)  # fmt: skip


@dataclass(frozen=True)
class ClusterModel:
    """A cluster to estimate a plan for, as in `sh.explain(x, cluster=model)`. Device `i` is on node
    `i // devices_per_node`. Times are in seconds. Sizes and bytes per second may be given as text, such as "12GB".

    Args:
        bandwidth: Of one node's link to the others, in each direction. Its devices share it.
        latency: What one fetch from another node takes besides its bytes.
        memory_limit: For each device, as in `sh.init`. So is `block_bytes`.
        local_bandwidth: Between two devices of a node. So is `local_latency`.
        flops: Of one device in matrix products, per second.
        additions: The elementwise additions that one device does in a second, on data in its cache.
        memory_bandwidth: Of one device.
        disk_bandwidth: Of one device, for files and for spilling.
        block_overhead: What a device spends on each block besides its data.
        run_overhead: What the driver spends on each device in a run.
        spills: False for accelerators. They work on whole shards and overlap arithmetic with memory traffic, and their
            plan is the same whatever the `memory_limit`, which it may exceed. `block_bytes` plays no part.
        flops_by_dtype: The rates that differ from `flops`, by the dtype of a product's operands: `{"float32": 5e13}`.
    """

    nodes: int
    devices_per_node: int
    bandwidth: float | Any = 1.25e9  # with Any, checkers accept text, which becomes a number
    latency: float = 5e-4
    _: KW_ONLY
    memory_limit: int | Any = 4 << 30
    block_bytes: int | Any = BLOCK_BYTES
    local_bandwidth: float | Any = 2e9
    local_latency: float = 2e-4
    flops: float = 4e10
    additions: float = 2e9
    memory_bandwidth: float | Any = 8e9
    disk_bandwidth: float | Any = 5e8
    block_overhead: float = 1e-4
    run_overhead: float = 5e-4
    spills: bool = True
    flops_by_dtype: Mapping[Any, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.spills, bool | np.bool_):
            raise ValueError(f"spills must be True or False, not {self.spills!r}")
        for name in (each.name for each in fields(self) if each.name not in ("spills", "flops_by_dtype")):
            value = getattr(self, name)
            if name in _SIZES:
                object.__setattr__(self, name, value := parse_bytes(value, name))
            if name in _COUNTS and not (isinstance(value, numbers.Integral) and int(value) > 0):
                raise ValueError(f"{name} must be a whole number from 1, not {value!r}")
            _check_number(value, name)
        if (rates := self.flops_by_dtype) is not None:
            if not isinstance(rates, Mapping):
                raise ValueError(f"flops_by_dtype must be a dict such as {{'float32': 5e13}}, not {rates!r}")
            for dtype, rate in rates.items():
                _check_number(rate, f"flops_by_dtype[{dtype!r}]")
            object.__setattr__(self, "flops_by_dtype", {np.dtype(dtype).name: rate for dtype, rate in rates.items()})

    @classmethod
    def accelerators(cls, nodes: int, devices_per_node: int = 8, **parameters: Any) -> ClusterModel:
        """Nodes of accelerators, with round figures that describe no one product: 80 GiB, 500 TFLOP/s and 3 TB/s of
        memory for each device, and 400 GB/s between devices and out of each node. Any parameter may be given instead.
        """
        return cls(nodes, devices_per_node, **_ACCELERATOR | parameters)

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node


def check_cluster(cluster: object) -> None:
    if cluster is not None and not isinstance(cluster, ClusterModel):
        raise TypeError(f"cluster must be a sh.ClusterModel(nodes, devices_per_node, ...), not {cluster!r}")


def _check_number(value: Any, name: str) -> None:
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if not is_number or value < 0 or (value == 0 and name not in _DELAYS):
        wanted = "a number of seconds, 0 or more" if name in _DELAYS else "a number above 0"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
