"""A model of a cluster, to estimate a plan for."""

from __future__ import annotations

import math
import numbers
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from sharded.sizes import parse_bytes
from sharded.stages.limits import BLOCK_BYTES

_SIZES = ("bandwidth", "memory_limit", "block_bytes", "local_bandwidth", "memory_bandwidth", "disk_bandwidth")
_COUNTS = ("nodes", "devices_per_node")
_DELAYS = ("latency", "local_latency", "block_overhead", "run_overhead")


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

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name in _SIZES:
                object.__setattr__(self, name, value := parse_bytes(value, name))
            if name in _COUNTS and not (isinstance(value, numbers.Integral) and int(value) > 0):
                raise ValueError(f"{name} must be a whole number from 1, not {value!r}")
            is_number = isinstance(value, numbers.Real) and math.isfinite(value)
            if not is_number or value < 0 or (value == 0 and name not in _DELAYS):
                wanted = "a number of seconds, 0 or more" if name in _DELAYS else "a number above 0"
                raise ValueError(f"{name} must be {wanted}, not {value!r}")

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node
