"""What this process may use of its machine."""

from __future__ import annotations

import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that affinity and container quotas leave to this process, at least 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(cores, 1)


def usable_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


@functools.cache
def cpu_type() -> tuple[str, ...]:
    """The processor's model, by which libraries choose their kernels."""
    names = {"vendor_id", "cpu family", "model", "CPU implementer", "CPU part"}
    first = _text(Path("/proc/cpuinfo")).partition("\n\n")[0]
    return platform.machine(), *(line for line in first.splitlines() if line.partition(":")[0].strip() in names)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups (v1 and v2) and of their ancestors, whose limits bind too."""
    for line in _text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield _CGROUP_ROOT / (controller if controllers else "") / ancestor


def _numbers(path: Path) -> list[int]:
    """The limits in a cgroup file. "max" and -1 both mean that there is none."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
