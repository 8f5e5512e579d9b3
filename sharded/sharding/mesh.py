"""Devices, and their arrangement in a named grid."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.driver_memory import DriverMemory

DEFAULT_AXIS = "devices"


class Device:
    """One Ray actor or local thread, which holds shards and computes on them.

    `id` is its number in `sh.devices()`; `node` and `pid` say where it runs.
    """

    platform = "cpu"

    def __init__(self, id: int, node: str, pid: int, fleet: Fleet) -> None:
        self.id, self.node, self.pid = id, node, pid
        self._fleet = fleet

    def __repr__(self) -> str:
        return f"Device(id={self.id}, node={self.node!r}, pid={self.pid})"

    def __deepcopy__(self, memo: object) -> Device:
        return self


@dataclass(frozen=True)
class DeviceGroup:
    """The `.device` of an array on several devices: equal for all arrays on the same ones."""

    devices: frozenset[Device]

    def __repr__(self) -> str:
        return f"DeviceGroup({describe_devices(self.devices)})"


class Fleet:
    """All the devices of one runtime, and the size above which it splits an array."""

    driver = DriverMemory()
    """A pickled fleet has none of its own."""
    reproducible = False
    """Whether its sums of floats have the same bits in every layout."""
    default_meshes: tuple[Mesh, ...] = ()
    """Its `mesh`, and then those that it had before devices were added."""

    def __init__(self, hosts: Sequence[tuple[str, int]], split_above: int, driver: DriverMemory | None = None) -> None:
        self.devices: tuple[Device, ...] = ()
        self.split_above, self.driver = split_above, driver or DriverMemory()
        self.extend(hosts)

    def extend(self, hosts: Sequence[tuple[str, int]]) -> None:
        """Adds a device for each node and process. Arrays that exist keep the mesh that they have."""
        self.devices += tuple(Device(number, *host, self) for number, host in enumerate(hosts, len(self.devices)))
        self.default_meshes = flat_mesh(frozenset(self.devices)), *self.default_meshes
        self.mesh = self.default_meshes[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "driver"}


class Mesh:
    """A grid of devices with a name for each axis, as `jax.sharding.Mesh`."""

    def __init__(self, devices: Any, axis_names: str | Sequence[str], axis_types: object = None) -> None:
        grid = np.array(devices, dtype=object)
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        members = tuple(grid.flat)
        if not members or not all(isinstance(device, Device) for device in members):
            raise TypeError(f"a mesh needs an array of devices from sh.devices(), not {devices!r}")
        if grid.ndim != len(names):
            raise ValueError(f"a mesh of shape {grid.shape} needs {grid.ndim} axis names, not {names}")
        if len(set(names)) < len(names):
            raise ValueError(f"mesh axis names must differ, but they are {names}")
        if len(set(members)) < len(members):
            raise ValueError("a device appears more than once in the mesh")
        if any(device._fleet is not members[0]._fleet for device in members):
            raise ValueError("the devices of a mesh must come from one call of sh.init()")
        grid.flags.writeable = False
        self.devices = grid
        self.axis_names = names
        self.device_set = frozenset(members)
        self._key = (members, grid.shape, names)
        self._hash = hash(self._key)

    @property
    def shape(self) -> OrderedDict[str, int]:
        return OrderedDict(zip(self.axis_names, self.devices.shape))

    @property
    def axis_sizes(self) -> tuple[int, ...]:
        return self.devices.shape

    @property
    def size(self) -> int:
        return self.devices.size

    @property
    def device_ids(self) -> np.ndarray:
        return self._ids.copy()

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        return np.array([device.id for device in self.devices.flat]).reshape(self.devices.shape)

    @property
    def local_devices(self) -> list[Device]:
        return list(self.devices.flat)

    @property
    def empty(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __enter__(self) -> Mesh:
        return self

    def __exit__(self, *error: object) -> None:
        """Shardings name their mesh, so `with mesh:` in ported code has nothing to do."""

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name!r}: {size}' for name, size in self.shape.items())})"


def fleet_of(mesh: Mesh) -> Fleet:
    return mesh.devices.flat[0]._fleet


@functools.lru_cache(maxsize=4096)
def flat_mesh(devices: frozenset[Device]) -> Mesh:
    """The default mesh over some devices. That of a lone device has no axes."""
    if len(devices) == 1:
        return Mesh(next(iter(devices)), ())
    return Mesh(sorted(devices, key=lambda device: device.id), DEFAULT_AXIS)


def describe_devices(devices: Iterable[Device]) -> str:
    ids = sorted(device.id for device in devices)
    if len(ids) > 8 and ids[-1] - ids[0] == len(ids) - 1:
        return f"[{ids[0]}, ..., {ids[-1]}]"
    return str(ids)
