"""The entry points of the Array API standard."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from sharded.array import extends_array
from sharded.running import current_fleet
from sharded.sharding.mesh import Device, DeviceGroup

API_VERSION = "2024.12"
_VERSIONS = ("2021.12", "2022.12", "2023.12", API_VERSION)


class NamespaceInfo:
    """What the library supports, as the standard's inspection API asks. Every device has every dtype."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device | DeviceGroup:
        """The `.device` of a new array: all the devices together."""
        devices = current_fleet().devices
        return devices[0] if len(devices) == 1 else DeviceGroup(frozenset(devices))

    def devices(self) -> list[Device | DeviceGroup]:
        """The default, and then each device alone."""
        return list(dict.fromkeys([self.default_device(), *current_fleet().devices]))

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().dtypes(kind=kind))


def install(namespace: ModuleType) -> None:
    """Makes this the namespace of every array."""

    @extends_array
    class _Namespace:
        def __array_namespace__(self: Any, *, api_version: str | None = None) -> ModuleType:
            if api_version is not None and api_version not in _VERSIONS:
                raise ValueError(
                    f"version {api_version!r} of the Array API standard is not supported: only {_VERSIONS}"
                )
            return namespace
