"""Putting arrays on devices."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded import trees
from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import KNOWN, Callback, File
from sharded.kernels.user_functions import Shipped
from sharded.ops.base.caller import enters_result
from sharded.ops.base.operands import DTypeLike, as_dtype, as_node, as_shape, new_node, new_placement
from sharded.ops.base.out_sharding import resolved
from sharded.ops.base.strides import laid_out_like
from sharded.running import current_limits, fetch_nodes
from sharded.sharding.box import Shape, fit_block, shape_of
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import Placement, layout_of
from sharded.sharding.shardings import Index, MeshSetting, Sharding, placement_of
from sharded.storage.foreign.sliceable import as_chunks, from_callback

__all__ = [
    "device_put",
    "make_array_from_callback",
    "make_array_from_single_device_arrays",
    "reshard",
    "set_mesh",
    "with_sharding_constraint",
]

_DTYPE_BYTES = 1024
_Bounds = tuple[tuple[int | None, int | None], ...]


def device_put(x: Any, device: Any = None) -> Any:
    """A new array with the value of `x`, committed to a sharding, a `Device` or a `Mesh`.

    `x` may be a tree of arrays, with one target for all or a matching tree of them.
    """

    def put_leaf(leaf: Any, target: Any) -> Array:
        return laid_out_like(wrap(new_node(leaf, None, target), is_value=False), [leaf])

    return trees.map_leaves(put_leaf, x, device)


def reshard(xs: Any, out_shardings: Any) -> Any:
    """The same arrays with other shardings. A bare `PartitionSpec` is on the mesh of `set_mesh`, or else their own."""
    return trees.map_leaves(lambda x, target: device_put(x, resolved(target, x)), xs, out_shardings)


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """As `reshard`: shardings are always explicit here, so a constraint is met at once."""
    return reshard(x, shardings)


def set_mesh(mesh: Mesh | None) -> MeshSetting:
    """Sets the mesh for `shard_map` and for bare `PartitionSpec`s.

    A plain call sets it for the whole program. A `with` block sets it for its own thread until it ends, and so does
    a plain call inside the block.
    """
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"set_mesh takes a Mesh, as from sh.make_mesh, or None, not {mesh!r}")
    return MeshSetting(mesh, enters_result(sys._getframe(1)))


def make_array_from_single_device_arrays(
    shape: Any, sharding: Sharding, arrays: Sequence[Array], *, dtype: DTypeLike = None
) -> Array:
    """A global array whose shards are `arrays`: one on each device of `sharding`, in any order.

    Where a shard is replicated, the copy on the first of its devices stands for all.
    """
    shape = as_shape(shape)
    placement = placement_of(sharding, len(shape))
    nodes = [as_node(x, dtype) for x in arrays]
    shards = {x.placement.mesh.devices.item().id: x for x in nodes if x.placement.mesh.size == 1}
    boxes = layout_of(placement, shape).boxes
    if len(nodes) != len(boxes) or shards.keys() != boxes.keys():
        raise ValueError(
            f"expected one array on each of the devices {sorted(boxes)}, but got {len(nodes)}, with single-device "
            f"ones on {sorted(shards)}: place each with sh.device_put(part, device)"
        )
    for device, box in boxes.items():
        if (x := shards[device]).shape != shape_of(box) or x.dtype != nodes[0].dtype:
            raise ValueError(
                f"the shard on device {device} must have shape {shape_of(box)} and dtype {nodes[0].dtype}, "
                f"not {x.shape} and {x.dtype}: see sharding.devices_indices_map(shape)"
            )
    parts = [shards[owners[0]] for owners in placement.owners]
    for axis in reversed(range(len(shape))):
        count = placement.grid[axis]
        parts = [_adjoined(parts[start : start + count], axis, placement) for start in range(0, len(parts), count)]
    return wrap(build.pin(parts[0], placement), is_value=False)


def _adjoined(parts: Sequence[Node], axis: int, placement: Placement) -> Node:
    """A concatenation of parts that are committed to different devices."""
    if len(parts) == 1:
        return parts[0]
    joined = build.concatenate([build.source(KNOWN, x.shape, x.dtype, placement) for x in parts], axis)
    return Node(
        joined.op, tuple([x for x in parts if x.shape[axis]] or parts[:1]), joined.shape, joined.dtype, placement
    )


def make_array_from_callback(
    shape: Any, sharding: Any, data_callback: Callable[[Index], Any], dtype: DTypeLike = None, *, chunks: Any = None
) -> Array:
    """An array whose shards are made on their devices, by `data_callback(index)` with a tuple of slices.

    A shard too large for a device's memory is asked for block by block, on each pass over it.
    With `chunks`, it is read as a file is: the callback is asked for one whole chunk at a time, and only for those that
    are needed. An axis takes a length, -1 or None for all of it, or the lengths of its chunks.
    Without `dtype`, the callback is first asked, on a device, for a shard, a block or a chunk, to learn it.
    """
    shape = as_shape(shape)
    callback, grid = Shipped(data_callback), None if chunks is None else as_chunks(chunks, shape)
    first = tuple((0, own.cuts[0] if own.cuts else length) for own, length in zip(grid or (), shape))
    dtype = as_dtype(_returned_dtype(callback, shape, sharding, first) if dtype is None else dtype)
    op = File(from_callback(callback, shape, dtype, grid)) if grid else Callback(callback)
    node = build.source(op, shape, dtype, new_placement(shape, dtype, sharding))
    node.chunks = grid or None
    return wrap(node, is_value=False)


@dataclass(frozen=True)
class _PickledDtype:
    """A callback that answers with the dtype of what another returns for `index`."""

    callback: Shipped
    bounds: _Bounds

    @property
    def nbytes(self) -> int:
        return self.callback.nbytes

    def __call__(self, _: Index) -> np.ndarray:
        dtype = np.asarray(self.callback(tuple(slice(*each) for each in self.bounds))).dtype
        return np.frombuffer(pickle.dumps(dtype).ljust(_DTYPE_BYTES), np.uint8)


def _returned_dtype(callback: Shipped, shape: Shape, sharding: Any, first_chunk: _Bounds) -> np.dtype:
    placement = new_placement(shape, np.dtype(float), sharding)
    shard = layout_of(placement, shape).largest_shard
    part = shard if 8 * math.prod(shard) <= current_limits().scratch // 4 else fit_block(shard, 1024)
    bounds = tuple((None, None) if own == n else (0, own) for own, n in zip(part, shape))
    probe = _PickledDtype(callback, first_chunk or bounds)
    alone = new_placement((_DTYPE_BYTES,), np.dtype(np.uint8), placement.mesh.devices.flat[0])
    (answer,) = fetch_nodes([build.source(Callback(probe), (_DTYPE_BYTES,), np.dtype(np.uint8), alone)])
    return pickle.loads(answer.tobytes())
