"""Putting arrays on devices."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded import trees
from sharded.array import Array, current_limits, fetch_nodes, wrap
from sharded.graph import build
from sharded.graph.primitives import Callback
from sharded.kernels.shipping import Shipped
from sharded.ops.operands import DTypeLike, as_dtype, as_shape, new_node, new_placement
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.placement import layout_of
from sharded.sharding.shardings import Index

__all__ = ["device_put", "make_array_from_callback"]

_DTYPE_BYTES = 1024


def device_put(x: Any, device: Any = None) -> Any:
    """A new array with the value of `x`, committed to a sharding, a `Device` or a `Mesh`.

    `x` may be nested lists, tuples and dicts of arrays, with one target for all or a matching tree of them.
    """
    return trees.map_leaves(lambda leaf, target: wrap(new_node(leaf, None, target), is_value=False), x, device)


def make_array_from_callback(
    shape: Any, sharding: Any, data_callback: Callable[[Index], Any], dtype: DTypeLike = None
) -> Array:
    """An array whose shards are made on their devices, by `data_callback(index)` with a tuple of slices.

    A shard too large for a device's memory is asked for block by block, on each pass over it.
    Without `dtype`, the callback is first asked, on a device, for a shard or a block of one, to learn it.
    """
    shape = as_shape(shape)
    callback = Shipped(data_callback)
    dtype = as_dtype(_returned_dtype(callback, shape, sharding) if dtype is None else dtype)
    return wrap(build.source(Callback(callback), shape, dtype, new_placement(shape, dtype, sharding)), is_value=False)


@dataclass(frozen=True)
class _PickledDtype:
    """A callback that answers with the dtype of what another returns for `index`."""

    callback: Shipped
    bounds: tuple[tuple[int | None, int | None], ...]

    def __call__(self, _: Index) -> np.ndarray:
        dtype = np.asarray(self.callback(tuple(slice(*each) for each in self.bounds))).dtype
        return np.frombuffer(pickle.dumps(dtype).ljust(_DTYPE_BYTES), np.uint8)


def _returned_dtype(callback: Shipped, shape: Shape, sharding: Any) -> np.dtype:
    placement = new_placement(shape, np.dtype(float), sharding)
    shard = layout_of(placement, shape).largest_shard
    part = shard if 8 * math.prod(shard) <= current_limits().scratch // 4 else fit_block(shard, 1024)
    probe = _PickledDtype(callback, tuple((None, None) if own == n else (0, own) for own, n in zip(part, shape)))
    alone = new_placement((_DTYPE_BYTES,), np.dtype(np.uint8), placement.mesh.devices.flat[0])
    return pickle.loads(fetch_nodes([build.source(Callback(probe), (_DTYPE_BYTES,), np.dtype(np.uint8), alone)])[0])
