"""Random bits as a keyed hash of each element's row-major index, in operations that fuse with their users."""

from __future__ import annotations

import hashlib
import math
import struct
from typing import Any

import numpy as np

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.graph import build
from sharded.kernels.elementwise import BITCAST, Kernel
from sharded.kernels.sampling import GOLDEN, ROUNDS, mix
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import converted, positions, stretched
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_node, as_shape, is_sharded, new_placement
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement

WORD = np.dtype(np.uint64)
DOUBLE = np.dtype(np.float64)
_BITS_OF_ONE = 0x3FF << 52


def parameter(value: ArrayLike, dtype: DTypeLike = DOUBLE) -> Any:
    """Host data stays on the host, where checking it costs nothing."""
    value = as_array(value) if is_sharded(value) else np.asarray(value)
    if dtype is None or value.dtype == dtype:
        return value
    if not np.can_cast(value.dtype, dtype, "same_kind") and value.size:
        raise TypeError(f"Cannot cast a parameter from {value.dtype} to {np.dtype(dtype)}")
    return value.astype(dtype)


def batch_shape(size: Any) -> Shape:
    return () if size is None else as_shape(size)


def refuse(bad: Any, message: str, error: type[Exception] = ValueError) -> None:
    """Raises if any of a condition holds. Inside `vmap` there are no values to look at."""
    if isinstance(bad, Array) and is_abstract(node_of(bad)):
        return
    if bad.any():
        raise error(message)


class Draw:
    """The randomness of one call. Each request gives an array of the call's shape, independent of the others."""

    def __init__(self, key: bytes, shape: Shape, dtype: np.dtype, placement: Placement) -> None:
        self.shape, self.dtype = shape, dtype
        self._key, self._placement = key, placement

    def _counter(self, offset: int) -> Array:
        """`offset + GOLDEN * index`, from one short range for each axis."""
        total, stride = as_array(np.uint64(offset)), GOLDEN
        for axis, length in reversed(list(enumerate(self.shape))):
            if length > 1:
                total = total + converted(positions(self.shape, axis, self._placement), WORD) * stride
            stride = stride * length % 2**64
        return stretched(total, self.shape)

    def bits(self) -> Array:
        """64 random bits for each element."""
        self._key = hashlib.blake2b(self._key).digest()
        offset, tweak = struct.unpack_from("<2Q", self._key)
        state = mix(self._counter(offset), *ROUNDS[0]) + tweak
        state = mix(mix(state, *ROUNDS[1]), *ROUNDS[2])
        return state ^ (state >> 32)

    def uniform(self, dtype: np.dtype = DOUBLE) -> Array:
        """In [0, 1)."""
        return _one_to_two(self.bits()) - 1 if dtype == DOUBLE else _single(self.bits())

    def open_uniform(self) -> Array:
        """Never 0 or 1, so it has a logarithm, and so has its complement."""
        return _open(self.bits())

    def exponential(self) -> Array:
        return -ufuncs.log(self.open_uniform())

    def normal(self) -> Array:
        """By Box and Muller's transform. One more round of the radius's bits gives the angle."""
        bits = self.bits()
        radius, turn = _open(bits), _one_to_two(mix(bits, *ROUNDS[0]))
        return ufuncs.sqrt(-2 * ufuncs.log(radius)) * ufuncs.cos(math.pi * turn)

    def sample(self, kernel: Kernel, dtype: DTypeLike, *parameters: ArrayLike) -> Array:
        return wrap(build.elementwise(kernel, [node_of(self.bits()), *map(as_node, parameters)], np.dtype(dtype)))

    def result(self, values: Array) -> Array:
        """In the dtype and the place that the call asked for."""
        return wrap(build.pin(as_node(values, self.dtype), self._placement))


def _one_to_two(bits: Array) -> Array:
    """Filling in a mantissa is much faster than converting a 64-bit integer."""
    return wrap(build.elementwise(BITCAST, [node_of((bits >> 12) | _BITS_OF_ONE)], DOUBLE))


def _open(bits: Array) -> Array:
    return _one_to_two(bits) - (1 - 2.0**-53)


def _single(bits: Array) -> Array:
    return converted(converted(bits >> 40, np.int32), np.float32) * 2.0**-24


class Stream:
    """A seed, and a count of the calls made so far."""

    def __init__(self, seed: Any = None) -> None:
        if isinstance(seed, np.random.Generator | np.random.BitGenerator | np.random.RandomState):
            seed = np.random.default_rng(seed).integers(2**63, size=4)
        elif isinstance(seed, Array):
            seed = seed.tolist()
        self._seed = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        self._key = self._seed.generate_state(8).astype("<u4").tobytes()
        self._calls = 0

    def _draw(self, size: Any, device: Any, *parameters: Any, dtype: DTypeLike = DOUBLE) -> Draw:
        """Starts a call. Its result has `size`, or else the shape and the sharding of its parameters."""
        shapes = [each.shape for each in parameters]
        shape = build.broadcast_shape(shapes) if size is None else as_shape(size)
        if build.broadcast_shape([shape, *shapes]) != shape:
            raise ValueError(f"Output size {shape} is not compatible with parameters of shapes {shapes}")
        nodes = [node_of(each) for each in parameters if isinstance(each, Array)]
        leader = max(nodes, key=lambda node: (node.placement.committed, node.size), default=None)
        if device is None and leader is not None and leader.shape == shape:
            placement = leader.placement
        elif device is None and leader is not None and leader.placement.committed:
            placement = new_placement(shape, np.dtype(dtype), leader.placement.mesh)
        else:
            placement = new_placement(shape, np.dtype(dtype), device)
        self._calls += 1
        return Draw(self._key + struct.pack("<Q", self._calls), shape, np.dtype(dtype), placement)
