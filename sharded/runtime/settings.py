"""The options of `sh.init`, with their environment variables and defaults."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from sharded.driver_memory import DriverMemory
from sharded.machine import usable_memory
from sharded.runtime.backend import DeviceInfo
from sharded.sizes import format_bytes, parse_bytes
from sharded.stages.limits import BLOCK_BYTES, Limits

BACKENDS = ("ray", "local")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}
SMALLEST_DEFAULT_BLOCK = 8 << 10
SPLIT_ABOVE = 1 << 20
MEMORY_SHARE = 0.5
"""Of a host's memory, unless a limit is given. The rest is for the driver, Ray and the page cache."""
DRY_RUN: ContextVar[bool | Literal["tracing"]] = ContextVar("sharded_dry_run", default=False)
"""Whether operations are only recorded. While a function is traced, a value that is asked for is still computed."""
TRACING: ContextVar[Callable[[Any], None] | None] = ContextVar("sharded_tracing", default=None)
"""While a function is traced: what checks an array before a write to it."""


@dataclass(frozen=True)
class Settings:
    """The checked options of one runtime. None stands for a default that depends on the devices."""

    devices: int | None
    backend: str
    address: str | None
    memory_limit: int | None
    spill_dir: str | None
    checkpoint_dir: str | None
    block_bytes: int | None
    split_above: int
    gather_limit: int
    compile_above: int
    reproducible: bool = False

    def limits(self, infos: Sequence[DeviceInfo]) -> Limits:
        memory = self.memory_limit or int(MEMORY_SHARE * min(info.memory for info in infos))
        return Limits(memory, self.block_bytes or BLOCK_BYTES, tuple(info.host for info in infos), self.compile_above)

    def driver_memory(self, limits: Limits) -> DriverMemory:
        budget = min(limits.memory // 4, limits.tuning.driver_bytes, self.gather_limit)
        small = min(self.split_above, SPLIT_ABOVE, limits.block_bytes)
        return DriverMemory(small, budget) if small else DriverMemory()


def _given(options: dict[str, Any], name: str) -> tuple[Any, str]:
    """An option's value, and what to call it in an error."""
    if (value := options.get(name)) is not None:
        return value, name
    variable = f"SHARDED_{name.upper()}"
    return os.environ.get(variable) or None, variable


def read_settings(options: dict[str, Any], default_backend: str) -> Settings:
    def size(name: str, least: int, default: Any = None) -> Any:
        value, label = _given(options, name)
        if value is None:
            return default
        if (count := parse_bytes(value, label)) < least:
            raise ValueError(f"{label} must be at least {least}, not {value!r}")
        return count

    def folder(name: str) -> str | None:
        value, label = _given(options, name)
        if value is not None and os.path.isfile(value):
            raise NotADirectoryError(f"{label} must be a folder, but {value} is a file")
        return value and os.path.abspath(os.path.expanduser(value))

    def flag(name: str) -> bool:
        value, label = _given(options, name)
        if (found := _FLAGS.get(str(value).strip().lower())) is None and value is not None:
            raise ValueError(f"{label} must be true or false (1 or 0), not {value!r}")
        return bool(found)

    devices, label = _given(options, "devices")
    is_count = isinstance(devices, numbers.Integral) or (isinstance(devices, str) and devices.strip().isdecimal())
    if devices is not None and not (is_count and int(devices) > 0):
        raise ValueError(f"{label} must be a whole number from 1, not {devices!r}")
    address = _given(options, "address")[0]
    backend, label = _given(options, "backend")
    backend = backend or ("ray" if address else default_backend)
    if backend not in BACKENDS:
        raise ValueError(f"{label} must be 'ray' or 'local', not {backend!r}")
    if backend == "local" and options.get("address"):
        raise ValueError(f"address={address!r} names a Ray cluster, which backend='local' cannot use")

    memory_limit, block_bytes = size("memory_limit", 0), size("block_bytes", 1)
    if memory_limit is not None and memory_limit < (block := block_bytes or SMALLEST_DEFAULT_BLOCK):
        raise ValueError(
            f"a memory_limit of {format_bytes(memory_limit)} is too small for one block of {format_bytes(block)}: "
            f"{format_bytes(16 * block, round_up=True)} would do"
        )
    return Settings(
        devices=devices and int(devices),
        backend=backend,
        address=address,
        memory_limit=memory_limit,
        spill_dir=folder("spill_dir"),
        checkpoint_dir=folder("checkpoint_dir"),
        block_bytes=block_bytes,
        split_above=size("split_above", 0, SPLIT_ABOVE),
        gather_limit=size("gather_limit", 0, usable_memory() // 4),
        compile_above=size("compile_above", 0, Limits.compile_above),
        reproducible=flag("reproducible"),
    )
