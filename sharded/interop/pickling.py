"""Pickle by value. The sharding is restored where the same devices exist."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array, extends_array, node_of, wrap
from sharded.ops.base.operands import host_array, new_placement
from sharded.running import current_fleet, put
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import Placement, place

FORMAT_VERSION = 1


def _restored_placement(state: dict[str, Any], value: np.ndarray) -> Placement:
    devices, ids = current_fleet().devices, np.array(state["device_ids"])
    fits = ids.max() < len(devices) if state["committed"] else ids.size == len(devices) == ids.max() + 1
    if not fits:
        return new_placement(value.shape, value.dtype)
    return place(Mesh(np.array(devices, object)[ids], state["axis_names"]), state["axes"], state["committed"])


def restore(version: int, state: dict[str, Any]) -> Array:
    """The array that a pickle holds."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this array was pickled in format {version}, but this version of sharded reads format "
            f"{FORMAT_VERSION}: upgrade sharded"
        )
    value = host_array(state["value"])
    x = wrap(put(value, _restored_placement(state, value)), is_value=state["is_value"])
    x.name = state["name"]
    return x


@extends_array
class _Pickling:
    def __reduce__(self: Any) -> tuple[Any, ...]:
        placement = node_of(self).placement
        state = {
            "value": np.asarray(self),
            "is_value": self._is_value,
            "name": self.name,
            "device_ids": placement.mesh.device_ids.tolist(),
            "axis_names": placement.mesh.axis_names,
            "axes": placement.axes,
            "committed": placement.committed,
        }
        return restore, (FORMAT_VERSION, state)
