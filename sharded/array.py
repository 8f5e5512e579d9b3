"""The array that users hold: a mutable handle on an immutable node.

Its NumPy methods and operators are the public functions of `sharded.ops`, which `ops.methods` attaches.
"""

from __future__ import annotations

import math
import operator
import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sharded.attached import AttachedMembers
from sharded.graph import build
from sharded.graph.node import Node, Site, user_site
from sharded.graph.sharding_rules import StaleArrayError
from sharded.runtime import session
from sharded.runtime.pacing import pace
from sharded.runtime.settings import DRY_RUN as DRY_RUN
from sharded.sharding.box import Shape
from sharded.sharding.mesh import Device, DeviceGroup, Fleet, flat_mesh
from sharded.sharding.placement import Placement, place
from sharded.sharding.shardings import Index, Sharding, sharding_of
from sharded.sizes import format_bytes
from sharded.stages.limits import Limits

if TYPE_CHECKING:
    from sharded.runtime.memory.spill import SpillFolder

LITERAL_BYTES = 4096
"""A host array up to this size that needs no particular place travels with the programs that use it."""

LIVE: dict[int, weakref.ref[Array]] = {}
"""Every handle that has not been deleted, oldest first."""
OPEN_SCOPE: ContextVar[Any] = ContextVar("sharded_scope", default=None)


class Lens(Protocol):
    """How a view is derived from its parent, and how a new value of the view changes the parent."""

    def __call__(self, parent: Node) -> Node: ...

    def write(self, parent: Node, value: Node) -> Node: ...


@dataclass(frozen=True, eq=False)
class Shard:
    """The part of an array that one device has."""

    device: Device
    index: Index
    replica_id: int
    _node: Node

    @property
    def data(self) -> Array:
        """The part itself, as an array on that one device."""
        node = self._node
        session.runtime_of(node).compute([node])
        part = build.take_box(node, [range(length)[own] for length, own in zip(node.shape, self.index)])
        alone = place(flat_mesh(frozenset([self.device])), ((),) * node.ndim, committed=True)
        return wrap(build.pin(part, alone))

    def __repr__(self) -> str:
        return f"Shard(device={self.device}, index={self.index}, replica_id={self.replica_id})"


class Array(AttachedMembers):
    """A global array, split into shards over devices. Make one with `sh.asarray`, `sh.zeros`, `sh.load`, ...

    Operations are recorded, and run when a value is needed.
    """

    __slots__ = (
        "__weakref__", "_base", "_is_value", "_leaf", "_lenses", "_node", "_parents", "_scope", "_site", "_strides",
        "_views", "_writeable", "name",
    )  # fmt: skip
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 20  # above NumPy's own subclasses, and below containers such as xarray's

    _node: Node | None
    """For a view, None until it is next needed after a write to its base. Otherwise None once deleted."""
    _base: Array | None
    _lenses: tuple[Lens, ...]
    _parents: tuple[weakref.ref[Array], ...]
    """The views between its base and itself, whose deletion ends it too."""
    _views: weakref.WeakValueDictionary[int, Array] | None
    _strides: tuple[int, ...] | None
    """In bytes, as NumPy would have them, to decide between view and copy as it does. None means C order."""
    _writeable: bool
    _is_value: bool
    """Stands for a NumPy scalar, which has no views and which `+=` replaces."""
    _leaf: Any
    """What `requires_grad` records."""
    _scope: Any
    _site: Site
    name: str | None
    """A label of the user's choice."""

    def __del__(self, live: dict[int, Any] = LIVE) -> None:  # bound here, since globals go first at exit
        live.pop(id(self), None)
        if self._node is not None:
            self._node.references -= 1

    @property
    def shape(self) -> Shape:
        """The length of each axis of the global array. It can be set wherever `reshape` would give a view."""
        return node_of(self).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._set_shape(shape)

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return node_of(self).dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements, not counting replicas."""
        return node_of(self).nbytes

    @property
    def created_at(self) -> str:
        """The file and line of the call that made it."""
        return "{}:{}".format(*self._site)

    @property
    def sharding(self) -> Sharding:
        """How it is laid over the devices."""
        return sharding_of(node_of(self).placement)

    @property
    def committed(self) -> bool:
        """Whether the user placed it, or an array that it was made from."""
        return node_of(self).placement.committed

    @property
    def device(self) -> Device | DeviceGroup:
        """Its one device, or else a value that is equal for all arrays on the same devices."""
        devices = node_of(self).placement.mesh.device_set
        return next(iter(devices)) if len(devices) == 1 else DeviceGroup(devices)

    def devices(self) -> set[Device]:
        """The devices that hold it."""
        return self.sharding.device_set

    @property
    def is_fully_replicated(self) -> bool:
        """Whether each of its devices has all of it."""
        return not node_of(self).placement.is_split

    @property
    def is_fully_addressable(self) -> bool:
        """Always true, since the driver addresses every device."""
        return True

    @property
    def addressable_shards(self) -> list[Shard]:
        """A shard for each device, in the mesh's order."""
        node = node_of(self)
        replicas = {device: replica for owners in node.placement.owners for replica, device in enumerate(owners)}
        indices = self.sharding.devices_indices_map(node.shape)
        return [Shard(device, index, replicas[device.id], node) for device, index in indices.items()]

    global_shards = addressable_shards

    def addressable_data(self, index: int) -> Array:
        """The data of one of `addressable_shards`."""
        return self.addressable_shards[index].data

    def block_until_ready(self) -> Array:
        """Computes the array and keeps it on the devices."""
        compute_nodes([node_of(self)])
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a sharded array cannot become a NumPy array without a copy")
        node = node_of(self)
        if node.value is None and node.nbytes > (limit := gather_limit(node)):
            raise MemoryError(
                f"an array of shape {node.shape} takes {format_bytes(node.nbytes)}, above the gather_limit of "
                f"{format_bytes(limit)}: write it with sh.save, or fetch it all the same with sh.device_get"
            )
        return np.asarray(fetch_nodes([node])[0], dtype)

    def _scalar(self) -> np.ndarray:
        if self.shape:
            raise TypeError(f"only 0-dimensional arrays can be converted to Python scalars, not shape {self.shape}")
        return fetch_nodes([node_of(self)])[0]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"The truth value of an array of shape {self.shape} is ambiguous. Use a.any() or a.all()")
        return bool(fetch_nodes([node_of(self)])[0])

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._scalar())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]


def extends_array(members: type) -> type:
    """Adds the methods and properties of a class to `Array`."""
    for name, member in vars(members).items():
        if callable(member) or isinstance(member, property):
            setattr(Array, name, member)
            if callable(member):
                member.__qualname__ = f"Array.{name}"
    return members


def wrap(node: Node, *, is_value: bool = True) -> Array:
    """A new handle. A 0-d one stands for a NumPy scalar, unless `is_value` is False."""
    x = object.__new__(Array)
    x._node = x._leaf = x._base = x._views = x._strides = x._scope = x.name = None
    x._lenses, x._parents, x._writeable, x._is_value = (), (), True, is_value and not node.shape
    x._site = (node.handles is None and node.site) or user_site()
    LIVE[id(x)] = weakref.ref(x)
    if (scope := OPEN_SCOPE.get()) is not None:
        scope._adopt(x)
    _bind(x, node)
    return x


def _bind(x: Array, node: Node | None) -> None:
    if x._node is not None:
        x._node.references -= 1
    x._node = node
    if node is not None:
        node.add_handle(x)
        if node.value is None and node.held is None:
            pace(node)


def is_abstract(node: Node) -> bool:
    """Whether it stands for many values, as inside `vmap`."""
    return any(trace.abstract for trace in node.traces)


def node_of(x: Array) -> Node:
    if (node := x._node) is None:
        if x._base is None:
            raise RuntimeError(
                f"the array made at {x.created_at} has been deleted, by delete(), delete_inputs() or the end of a "
                "`with` block: to use an array after its scope, pass it to the scope's keep()"
            )
        node = read_through(x, node_of(x._base))
        _bind(x, node)
    return node


def base_of(x: Array) -> Array:
    return x if x._base is None else x._base


def views_of(base: Array) -> list[Array]:
    return list(base._views.values()) if base._views else []


def view_of(x: Array, lens: Lens, path: tuple[Lens, ...], strides: tuple[int, ...], writeable: bool) -> Array:
    """A handle that writes through to `x`, and sees what is written to it. `path` leads to it from the base."""
    parent = node_of(x)
    view = wrap(node := lens(parent), is_value=False)
    if node is not parent and parent not in node.inputs:  # two views became one
        node.descend_from([parent])
    if not x._is_value:
        view._strides, view._writeable = strides, writeable and x._writeable
        view._base = base = base_of(x)
        view._lenses = path
        if x is not base:
            view._parents = (*(parent for parent in x._parents if parent() is not None), weakref.ref(x))
        if base._views is None:
            base._views = weakref.WeakValueDictionary()
        base._views[id(view)] = view
    return view


def read_through(x: Array, base: Node) -> Node:
    """What `x` would be if its base had this value."""
    for lens in x._lenses:
        base = lens(base)
    return base


def write_through(x: Array, base: Node, node: Node) -> Node:
    """What a value of its base would become if `node` were written to `x`."""
    parents = [base]
    for lens in x._lenses[:-1]:
        parents.append(lens(parents[-1]))
    for lens in reversed(x._lenses):
        node = lens.write(parents.pop(), node)
    return build.overwrite(base, tuple(map(range, node.shape)), node)


def rebind(x: Array, node: Node) -> None:
    """Gives `x` a new value of its own shape and dtype, which its base and their views then see."""
    if not x._writeable:
        raise ValueError("assignment destination is read-only")
    base = base_of(x)
    node = write_through(x, before := node_of(base), node)
    if before.chunks:
        node = build.declare(node, before.chunks)
    for view in views_of(base):
        _bind(view, None)
    _bind(base, node if base._leaf is None else base._leaf.track(node))


def reinterpret(x: Array, lens: Lens, inverse: Lens, strides: tuple[int, ...]) -> None:
    """Makes `x` show its data through a lens that loses none of it. Its base and its views see no change."""
    node = lens(node_of(x))
    if x._base is not None:
        x._lenses = (*x._lenses, lens)
    for view in views_of(x):
        view._lenses = (inverse, *view._lenses)
    x._strides = strides
    _bind(x, node if x._leaf is None else x._leaf.track(node))


def end(x: Array) -> None:
    """Deletes this one handle. Its views, if it has any left, go on sharing their data."""
    if views := views_of(x):
        heir = wrap(node_of(x), is_value=False)
        _unlist(heir)
        heir._views, heir._strides, heir._writeable = x._views, x._strides, x._writeable
        for view in views:
            view._base = heir
    if x._base is not None and x._base._views:
        del x._base._views[id(x)]
    _unlist(x)
    _bind(x, None)
    x._base, x._views, x._leaf, x._lenses = None, None, None, ()


def _unlist(x: Array) -> None:
    LIVE.pop(id(x), None)
    if x._scope is not None:
        x._scope.detach(x)


# What the public functions may ask of the runtime.


def current_fleet() -> Fleet:
    return session.current().fleet


def current_limits() -> Limits:
    return session.current().limits


def driver_folder() -> SpillFolder:
    return session.current().folder


def gather_limit(node: Node) -> int:
    return session.runtime_of(node).settings.gather_limit


def is_stale(node: Node) -> bool:
    """Whether its runtime has been shut down."""
    try:
        session.runtime_of(node)
    except StaleArrayError:
        return True
    return False


def compute_nodes(nodes: list[Node]) -> None:
    if nodes:
        session.runtime_of(nodes[0]).compute(nodes)


def fetch_nodes(nodes: list[Node]) -> list[np.ndarray]:
    for node in nodes:
        for trace in node.traces:
            trace.note_fetch(node)
    return session.runtime_of(nodes[0]).fetch(nodes) if nodes else []


def put(value: np.ndarray, placement: Placement) -> Node:
    """A node with a copy of a host array."""
    if not value.size or not (placement.is_split or placement.committed or value.nbytes > LITERAL_BYTES):
        return build.literal(value.copy(), placement)
    return session.current().upload(value, placement)
