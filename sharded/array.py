"""The array that users hold: a mutable handle on an immutable node.

Its NumPy methods and operators are the public functions of `sharded.ops`, which `ops.methods` attaches.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

import numpy as np

from sharded.attached import AttachedMembers
from sharded.driver_memory import trimmed
from sharded.graph import build
from sharded.graph.ancestors import Claim
from sharded.graph.handles import Descent, Listing, ancestry_of, list_handle, list_view, strike_off, views_of
from sharded.graph.node import Node
from sharded.graph.primitives import UNASKED
from sharded.graph.sites import Site, user_site
from sharded.kernels.dtypes import kind_of
from sharded.running import compute_nodes, fetch_nodes, gather_limit, is_stale
from sharded.runtime import session
from sharded.runtime.eager import evaluate, is_fill, is_small
from sharded.runtime.pacing import pace
from sharded.runtime.settings import TRACING
from sharded.sharding.box import Shape
from sharded.sharding.mesh import Device, DeviceGroup, flat_mesh
from sharded.sharding.placement import Placement, place
from sharded.sharding.shardings import Index, Sharding, sharding_of
from sharded.sizes import format_bytes

OPEN_SCOPE: ContextVar[Any] = ContextVar("sharded_scope", default=None)
READS: dict[object, set[int]] = {}
"""For each function that is being traced for a replay: the ids of the handles whose values have been used."""


class Lens(Protocol):
    """How a view is derived from its parent, and how a new value of the view changes the parent."""

    def __call__(self, parent: Node) -> Node: ...

    def write(self, parent: Node, value: Node) -> Node: ...

    def alias(self, parent: np.ndarray) -> np.ndarray | None:
        """The view as one of NumPy's, if it can be."""


class Excerpt(Protocol):
    """The part of a large array that the driver has, for a loop over its slices."""

    def alias(self, view: Array) -> np.ndarray | None: ...

    def close(self, base: Array) -> None:
        """Gives the base what has been written, and lets go of the data."""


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
        "__weakref__", "_base", "_claim", "_data", "_descent", "_dtype", "_excerpt", "_is_shared", "_is_value", "_leaf",
        "_lenses", "_node", "_parents", "_placement", "_scope", "_shape", "_site", "_strides", "_views", "_writeable",
        "name",
    )  # fmt: skip
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 20  # above NumPy's own subclasses, and below containers such as xarray's

    _node: Node | None
    """None until it is next needed, if it has `_data` or its base has been written to."""
    _claim: Claim | None
    _data: Any
    """Its elements, while the driver has them. Those of a view lie in its base's, and are written to in place."""
    _descent: Descent
    """Of `_data`."""
    _is_shared: bool
    """For a base: whether a node, its own or a view's, may have been made of the present data."""
    _excerpt: Excerpt | None
    _shape: Shape
    _dtype: np.dtype
    """Both are set unless it has `_data`."""
    _placement: Placement
    """None once deleted."""
    _base: Array | None
    _lenses: tuple[Lens, ...] | Callable[[Array], None]
    """The path from its base, or what will set that and `_strides`. Read it by `lenses_of`."""
    _parents: tuple[weakref.ref[Array], ...]
    """The views between its base and itself, whose deletion ends it too."""
    _views: Listing | None
    _strides: tuple[int, ...] | None
    """In bytes, as NumPy would have them, to decide between view and copy as it does. None means C order."""
    _writeable: bool
    _is_value: bool
    """Stands for a NumPy scalar, which has no views and which `+=` replaces."""
    _leaf: Any
    """What `requires_grad` records."""
    _scope: Any
    _site: Site | tuple[CodeType, int]
    """A file and a line, or else an instruction, which is quicker to note."""
    name: str | None
    """A label of the user's choice."""

    @property
    def shape(self) -> Shape:
        """The length of each axis of the global array. It can be set wherever `reshape` would give a view."""
        if (data := self._data) is not None:
            return data.shape
        return node_of(self).shape if self._placement is None else self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._set_shape(shape)

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        if (data := self._data) is not None:
            return data.dtype
        return node_of(self).dtype if self._placement is None else self._dtype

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
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def created_at(self) -> str:
        """The file and line of the call that made it."""
        where, at = self._site[:2]
        if isinstance(where, CodeType):
            return f"{where.co_filename}:{next(line for _, end, line in where.co_lines() if at < end)}"
        return f"{where}:{at}"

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

    def _element(self) -> Any:
        data = self._data
        return fetch_nodes([node_of(self)])[0] if data is None or READS or is_stale(self._placement) else data

    def _scalar(self) -> Any:
        if self.shape:
            raise TypeError(f"only 0-dimensional arrays can be converted to Python scalars, not shape {self.shape}")
        return self._element()

    def __bool__(self) -> bool:
        if math.prod(self.shape) != 1:
            raise ValueError(f"The truth value of an array of shape {self.shape} is ambiguous. Use a.any() or a.all()")
        return bool(self._element())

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
    x._node = x._data = x._excerpt = x._leaf = x._base = x._views = x._strides = x._scope = x.name = None
    x._lenses, x._parents, x._writeable, x._is_value = (), (), True, is_value and not node.shape
    x._site = (node.handles is None and node.site) or user_site()
    list_handle(x)
    if (scope := OPEN_SCOPE.get()) is not None:
        scope._adopt(x)
    bind(x, node)
    return x


def bind(x: Array, node: Node | None) -> None:
    x._node, x._claim = node, None
    if node is not None:
        x._shape, x._dtype, x._placement, x._is_shared = node.shape, node.dtype, node.placement, True
        x._claim = node.add_handle(x)
        if node.value is None and node.held is None and (not is_small(node) or is_fill(node) or not evaluate(node)):
            pace(node)


def is_abstract(node: Node) -> bool:
    """Whether it stands for many values, as inside `vmap`."""
    return any(trace.abstract for trace in node.traces)


def _note_read(x: Array) -> None:
    for noted in list(READS.values()):
        noted.add(id(x))


def node_of(x: Array) -> Node:
    if READS:
        _note_read(x)
    if (node := x._node) is not None:
        return node
    if x._placement is None:
        raise RuntimeError(
            f"the array made at {x.created_at} has been deleted, by delete(), delete_inputs() or the end of a "
            "`with` block: to use an array after its scope, pass it to the scope's keep()"
        )
    base, driver = base_of(x), x._placement.fleet.driver
    base._is_shared = True
    if (data := x._data) is not None and data.nbytes <= driver.small_bytes:
        # An excerpt is written to without regard to nodes.
        value = trimmed(np.asarray(data).view()) if base._excerpt is None else np.array(data)
        driver.count(value)
        bind(x, node := Node(UNASKED, (), value.shape, value.dtype, x._placement, value))
        node.descend_from([ancestry_of(x._descent)])
    elif x is base:
        assert x._excerpt is not None
        x._excerpt.close(x)
        return node_of(x)
    else:
        bind(x, node := read_through(x, node_of(base)))
    return node


def data_of(x: Array) -> Any:
    """The elements of a handle without `_data`, if the driver has them. It gets them as `_data` if it can."""
    base, node = x if x._base is None else x._base, x._node
    if x is not base and (base._data is not None or base._excerpt is not None or data_of(base) is not None):
        data = aliased(base._data, lenses_of(x)) if base._excerpt is None else base._excerpt.alias(x)
        if data is not None:
            x._descent, x._data = base._descent if node is None else [node.ancestry()], data
            return data
    if node is None or node.value is None or not is_plain(node):
        return None
    x._descent = [node.ancestry()]
    if x is base:
        x._data, x._excerpt = node.value, None
    return node.value


def is_plain(node: Node) -> bool:
    """Whether it is just numbers, with nothing that an operation on the driver's data would lose."""
    placement, fleet = node.placement, node.placement.fleet
    is_free = not (node.traces or node.chunks or placement.committed) and placement.mesh in fleet.default_meshes
    fits = node.value is None or node.nbytes <= fleet.driver.small_bytes
    return is_free and fits and not build.is_weak(node) and kind_of(node.dtype) in "biufc"


def aliased(data: Any, lenses: tuple[Lens, ...]) -> np.ndarray | None:
    for lens in lenses:
        if type(data) is not np.ndarray:
            return None
        data = lens.alias(data)
    return data


def release(x: Array) -> None:
    """Takes its `_data` from a handle, which can then be derived from its base's node."""
    if (data := x._data) is not None:
        x._shape, x._dtype, x._data = data.shape, data.dtype, None


def lenses_of(x: Array) -> tuple[Lens, ...]:
    if callable(resolve := x._lenses):
        resolve(x)
    return x._lenses  # type: ignore[return-value]


def base_of(x: Array) -> Array:
    return x if x._base is None else x._base


def view_of(x: Array, lens: Lens, path: tuple[Lens, ...], strides: tuple[int, ...], writeable: bool) -> Array:
    """A handle that writes through to `x`, and sees what is written to it. `path` leads to it from the base."""
    parent = node_of(x)
    is_merged = (node := lens(parent)) is not parent and parent not in node.inputs
    view = wrap(node, is_value=False)
    if is_merged:  # two views became one
        node.descend_from([parent.ancestry()])
    if not x._is_value:
        view._strides, view._writeable = strides, writeable and x._writeable
        view._lenses = path
        view._base, view._parents = base_of(x), parents_below(x)
        list_view(view)
    return view


def parents_below(parent: Array) -> tuple[weakref.ref[Array], ...]:
    """The `_parents` of a view of this handle."""
    return (
        () if parent._base is None else (*[each for each in parent._parents if each() is not None], weakref.ref(parent))
    )


def read_through(x: Array, base: Node) -> Node:
    """What `x` would be if its base had this value."""
    for lens in lenses_of(x):
        base = lens(base)
    return base


def write_through(lenses: tuple[Lens, ...], base: Node, node: Node) -> Node:
    """What a base would become if `node` were written to the view that these lenses give."""
    parents = [base]
    for lens in lenses[:-1]:
        parents.append(lens(parents[-1]))
    for lens in reversed(lenses):
        node = lens.write(parents.pop(), node)
    return build.overwrite(base, tuple(map(range, node.shape)), node)


def rebind(x: Array, node: Node) -> None:
    """Gives `x` a new value of its own shape and dtype, which its base and their views then see."""
    if not x._writeable:
        raise ValueError("assignment destination is read-only")
    base = base_of(x)
    if check_write := TRACING.get():
        check_write(base)
    node = write_through(lenses_of(x), before := node_of(base), node)
    if before.chunks:
        node = build.declare(node, before.chunks)
    node = node if base._leaf is None else base._leaf.track(node)
    _leave_driver(base)
    if x is base or node.placement.fleet.driver.small_bytes < x.nbytes or not is_plain(node):
        base._excerpt = None  # any loop over its slices has ended, or must stay on the devices
    for view in views_of(base):
        bind(view, None)
    bind(base, node)


def _leave_driver(base: Array) -> None:
    """Afterwards the base has a node, and neither it nor its views have `_data`."""
    if base._excerpt is not None:
        base._excerpt.close(base)
    if base._data is not None:
        node_of(base)
        for each in (base, *views_of(base)):
            release(each)


def reinterpret(x: Array, lens: Lens, inverse: Lens, strides: tuple[int, ...]) -> None:
    """Makes `x` show its data through a lens that loses none of it. Its base and its views see no change."""
    node = lens(node_of(x))
    _leave_driver(base_of(x))
    base_of(x)._excerpt = None
    if x._base is not None:
        x._lenses = (*lenses_of(x), lens)
    for view in views_of(x):
        view._lenses = (inverse, *lenses_of(view))
    x._strides = strides
    bind(x, node if x._leaf is None else x._leaf.track(node))


def end(x: Array) -> None:
    """Deletes this one handle. Its views, if it has any left, go on sharing their data."""
    if views := views_of(x):
        _leave_driver(x)
        heir = wrap(node_of(x), is_value=False)
        strike_off(heir)
        if heir._scope is not None:
            heir._scope.detach(heir)
        heir._views, heir._strides, heir._writeable = x._views, x._strides, x._writeable
        for view in views:
            lenses_of(view)
            view._base = heir
    if x._base is not None:
        strike_off(x, x._base._views)
    if x._scope is not None:
        x._scope.detach(x)
    bind(x, None)
    x._base = x._views = x._leaf = x._data = x._excerpt = x._placement = None  # type: ignore[assignment]
    x._lenses = ()
