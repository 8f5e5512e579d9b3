"""The shardings that users see, with JAX's attributes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sharded.sharding.box import Shape
from sharded.sharding.mesh import Device, DeviceGroup, Mesh, flat_mesh
from sharded.sharding.placement import MeshAxes, Placement, default_placement, layout_of, place

Index = tuple[slice, ...]


def _mesh_axes(entry: Any) -> MeshAxes:
    if entry is None:
        return ()
    names = tuple(entry) if isinstance(entry, tuple | list) else (entry,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"a PartitionSpec entry is None, a mesh axis name or a tuple of names, not {entry!r}")
    return names


def _significant(entries: Iterable[Any]) -> tuple[MeshAxes, ...]:
    axes = list(map(_mesh_axes, entries))
    while axes and not axes[-1]:
        axes.pop()
    return tuple(axes)


class PartitionSpec(tuple):
    """For each axis of an array, the mesh axis or axes that split it, or None.

    Axes beyond the last entry are not split, so `P("x") == P("x", None)`.
    """

    def __new__(cls, *partitions: str | Sequence[str] | None) -> PartitionSpec:
        entries = (names[0] if len(names) == 1 else names or None for names in map(_mesh_axes, partitions))
        return super().__new__(cls, entries)

    def __getnewargs__(self) -> tuple:
        return tuple(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PartitionSpec):
            return _significant(self) == _significant(other)
        return tuple(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_significant(self))

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self))})"


class Sharding:
    """How a global array is laid over devices."""

    _mesh: Mesh
    _spec: PartitionSpec
    memory_kind = None
    is_fully_addressable = True

    if TYPE_CHECKING:  # only a NamedSharding has them, but programs read `x.sharding.spec` without asking which it is

        @property
        def mesh(self) -> Mesh: ...
        @property
        def spec(self) -> PartitionSpec: ...

    @property
    def device_set(self) -> set[Device]:
        return set(self._mesh.device_set)

    @property
    def addressable_devices(self) -> set[Device]:
        return self.device_set

    @property
    def num_devices(self) -> int:
        return self._mesh.size

    @property
    def is_fully_replicated(self) -> bool:
        return not placement_of(self, len(self._spec)).is_split

    def devices_indices_map(self, global_shape: Sequence[int]) -> dict[Device, Index]:
        """The index of each device's shard. An axis splits as `np.array_split` does."""
        placement = placement_of(self, len(global_shape))
        boxes = layout_of(placement, tuple(global_shape)).boxes
        return {
            device: tuple(
                slice(span.start, span.stop) if parts > 1 else slice(None)
                for span, parts in zip(boxes[device.id], placement.grid)
            )
            for device in self._mesh.devices.flat
        }

    addressable_devices_indices_map = devices_indices_map

    def shard_shape(self, global_shape: Sequence[int]) -> Shape:
        """The shape of a shard; of the largest one, where they are uneven."""
        grid = placement_of(self, len(global_shape)).grid
        return tuple(-(-length // parts) for length, parts in zip(global_shape, grid))

    def is_equivalent_to(self, other: Sharding, ndim: int) -> bool:
        """Whether both put the same shards of an array of this rank on the same devices."""
        mine, theirs = placement_of(self, ndim), placement_of(other, ndim)
        return mine.grid == theirs.grid and list(map(set, mine.owners)) == list(map(set, theirs.owners))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and (self._mesh, self._spec) == (other._mesh, other._spec)

    def __hash__(self) -> int:
        return hash((self._mesh, self._spec))


class NamedSharding(Sharding):
    """Splits each axis of an array over the mesh axes that `spec` names, and replicates over the rest."""

    def __init__(self, mesh: Mesh, spec: PartitionSpec) -> None:
        if not isinstance(mesh, Mesh) or not isinstance(spec, PartitionSpec):
            raise TypeError(f"NamedSharding takes a Mesh and a PartitionSpec, not {mesh!r} and {spec!r}")
        used = [name for names in _significant(spec) for name in names]
        for name in used:
            if name not in mesh.axis_names:
                raise ValueError(f"unknown mesh axis {name!r} in {spec}: the mesh has {mesh.axis_names}")
            if used.count(name) > 1:
                raise ValueError(f"mesh axis {name!r} appears more than once in {spec}")
        self._mesh, self._spec = mesh, spec

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def spec(self) -> PartitionSpec:
        return self._spec

    def __repr__(self) -> str:
        return f"NamedSharding(mesh={self._mesh}, spec={self._spec})"


class SingleDeviceSharding(Sharding):
    """Keeps the whole array on one device."""

    def __init__(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"SingleDeviceSharding takes one of sh.devices(), not {device!r}")
        self._mesh, self._spec = flat_mesh(frozenset([device])), PartitionSpec()

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self._mesh.devices.item()})"


def placement_of(sharding: Sharding, ndim: int) -> Placement:
    if len(sharding._spec) > ndim:
        raise ValueError(
            f"{sharding._spec} has {len(sharding._spec)} entries, but the array has only {ndim} dimensions"
        )
    axes = _significant(sharding._spec)
    return place(sharding._mesh, axes + ((),) * (ndim - len(axes)), committed=True)


def sharding_of(placement: Placement) -> Sharding:
    if not placement.mesh.axis_names:
        return SingleDeviceSharding(placement.mesh.devices.item())
    return NamedSharding(placement.mesh, PartitionSpec(*placement.axes))


_program_settings: list[MeshSetting] = []
"""The latest is in force. A few earlier ones are kept, since one is withdrawn if it turns out to open a block."""
_block_setting: ContextVar[MeshSetting | None] = ContextVar("sharded_mesh", default=None)


class MeshSetting:
    """What `sh.set_mesh` returns: the mesh of the whole program, or, once entered, of one thread's `with` block."""

    def __init__(self, mesh: Mesh | None, opens_block: bool) -> None:
        """If it is known to open a block, other threads do not see it even for the instant before that begins."""
        self.mesh, self._outer = mesh, _block_setting.get()
        if opens_block or self._outer:
            _block_setting.set(self)
        else:
            _program_settings.append(self)
            del _program_settings[:-64]

    def __enter__(self) -> Mesh | None:
        with contextlib.suppress(ValueError):
            _program_settings.remove(self)
        _block_setting.set(self)
        return self.mesh

    def __exit__(self, *error: object) -> None:
        _block_setting.set(self._outer)


def current_mesh() -> Mesh | None:
    settings = [_block_setting.get(), *_program_settings[-1:]]
    return next((setting.mesh for setting in settings if setting), None)


def forget_mesh() -> None:
    _program_settings.clear()
    _block_setting.set(None)


def required_mesh(purpose: str) -> Mesh:
    if (mesh := current_mesh()) is None:
        raise ValueError(f"{purpose} needs a mesh: call sh.set_mesh(mesh) first, or name the mesh")
    return mesh


def requested_placement(target: object, shape: Shape, itemsize: int) -> Placement:
    """The meaning of a `device=` argument."""
    if isinstance(target, Device):
        target = SingleDeviceSharding(target)
    elif isinstance(target, PartitionSpec):
        target = NamedSharding(required_mesh(f"a bare {target}"), target)
    elif isinstance(target, DeviceGroup):
        target = flat_mesh(target.devices)
    if isinstance(target, Sharding):
        return placement_of(target, len(shape))
    if isinstance(target, Mesh):
        return default_placement(target, shape, itemsize, committed=True)
    raise TypeError(f"expected a Device, a Mesh, a sharding or an array's .device, not {target!r}")
