"""Random bits as a keyed hash of each element's row-major index, in operations that fuse with their users."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from typing import Any

import numpy as np

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.autodiff.bodies import STEP_NUMBERS
from sharded.graph import build
from sharded.graph.identity.unseeded import noted_as_unseeded
from sharded.graph.node import Node
from sharded.graph.primitives import Iota
from sharded.kernels.dtypes import finfo
from sharded.kernels.elementwise import BITCAST, Kernel, ufunc_kernel
from sharded.kernels.sampling import GOLDEN, ROUNDS, mix
from sharded.kernels.seeding import key_of, words_of
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import converted
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_node, as_shape, is_sharded, new_placement
from sharded.random.seeds import TracedSeed, sequence_of, traced_words
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement

WORD = np.dtype(np.uint64)
DOUBLE = np.dtype(np.float64)
_ADD, _MULTIPLY = ufunc_kernel(np.add), ufunc_kernel(np.multiply)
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


def _at_steps(steps: Sequence[Node], offset: Any, tweak: Any) -> tuple[Any, Any]:
    """Other words for each step of the loops that are being traced."""
    for step in steps:
        tweak = mix(mix(converted(wrap(step), WORD) * GOLDEN + tweak, *ROUNDS[0]), *ROUNDS[1])
        offset = mix(tweak, *ROUNDS[2]) + offset
    return offset, tweak


class Draw:
    """The randomness of one call. Each request gives an array of the call's shape, independent of the others."""

    def __init__(self, words: Iterator[tuple[Any, Any]], shape: Shape, dtype: np.dtype, placement: Placement) -> None:
        self.shape, self.dtype = shape, dtype
        self._words, self._placement = words, placement

    def _counter(self, offset: Any) -> Array:
        """`offset + GOLDEN * index`, from one short range for each axis.

        The ranges get no handles, or the driver would compute them, and devices could not make any box by themselves.
        """
        total, stride, placement = as_node(offset, WORD), GOLDEN, self._placement
        for axis, length in reversed(list(enumerate(self.shape))):
            if length > 1:
                line = build.source(Iota(), (length,), build.INDEX, placement.with_axes([placement.axes[axis]]))
                line = build.expand_dims(line, [other for other in range(len(self.shape)) if other != axis])
                factors = [build.cast(line, WORD), build.scalar(stride, WORD, placement.fleet)]
                total = build.elementwise(_ADD, [total, build.elementwise(_MULTIPLY, factors, WORD)], WORD)
            stride = stride * length % 2**64
        return wrap(build.broadcast(total, self.shape))

    def bits(self) -> Array:
        """64 random bits for each element."""
        offset, tweak = next(self._words)
        state = mix(self._counter(offset), *ROUNDS[0]) + tweak
        state = mix(mix(state, *ROUNDS[1]), *ROUNDS[2])
        return state ^ (state >> 32)

    def uniform(self, dtype: np.dtype = DOUBLE) -> Array:
        """In [0, 1)."""
        return _one_to_two(self.bits()) - 1 if dtype == DOUBLE else _leading(self.bits(), dtype)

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


def _leading(bits: Array, dtype: np.dtype) -> Array:
    """As float32, with only as many bits as the dtype holds, so that nothing is rounded up to 1."""
    count = finfo(dtype).nmant + 1
    return converted(converted(bits >> 64 - count, np.int32), np.float32) * 2.0**-count


class Stream:
    """A seed, and a count of the calls made so far."""

    _seeded_at = 0
    """If the body of a loop seeded it, and so would again at each step: the serial of that loop's step number."""
    _is_unseeded = False  # for the pickles of releases

    def __init__(self, seed: Any = None) -> None:
        is_drawn = isinstance(seed, np.random.Generator | np.random.BitGenerator | np.random.RandomState)
        if is_drawn:
            seed = np.random.default_rng(seed).integers(2**63, size=4)
        self._seed = sequence_of(seed)
        self._key: Any = self._seed.key() if isinstance(self._seed, TracedSeed) else key_of(self._seed)
        self._calls, self._is_unseeded = 0, seed is None
        if STEP_NUMBERS.get() and not (seed is None or is_drawn or self._seed.spawn_key):
            self._seeded_at = STEP_NUMBERS.get()[-1].serial
        if seed is not None and not is_drawn and (traced := _TRACED.get()):
            traced.seeded.append(self._key)

    def _traced_draws(self) -> TracedDraws | None:
        """Those of the function that is being traced, if this is to give other numbers at each replay of that."""
        traced = _TRACED.get()
        return traced if traced and not any(key is self._key for key in traced.seeded) else None

    def _before_change(self) -> None:
        if (states := _REWOUND.get()) is not None and self not in states:
            states[self] = dict(vars(self))
            self._seed = copy.copy(self._seed)  # which counts its children

    def _next_words(self) -> Iterator[tuple[Any, Any]]:
        self._before_change()
        self._calls += 1
        words = (traced_words if isinstance(self._key, Node) else words_of)(self._key, self._calls)
        return noted_as_unseeded(words) if self._is_unseeded else words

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
        words = traced.words(self) if (traced := self._traced_draws()) else self._next_words()
        if steps := [step for step in STEP_NUMBERS.get() if step.serial > self._seeded_at]:
            words = (_at_steps(steps, *each) for each in words)
        for block in _SAME.get():
            words = block.passing(words)
        return Draw(words, shape, np.dtype(dtype), placement)


class TracedDraws:
    """A `with` block in which draws take stand-ins for their words, and leave their generators where they are."""

    def __init__(self, stand_in: Callable[[np.dtype], Array]) -> None:
        self._stand_in = stand_in
        self.seeded: list[bytes | Node] = []
        """The keys of the generators that the block has seeded, and so would seed alike at each call."""
        self._streams: list[Stream] = []
        """Of each call."""
        self._requests: list[int] = []
        """The call of each. Those of two calls may alternate."""

    def __enter__(self) -> None:
        self._token = _TRACED.set(self)

    def __exit__(self, *error: object) -> None:
        _TRACED.reset(self._token)
        del self._stand_in  # and with it the function's arguments

    def words(self, stream: Stream) -> Iterator[tuple[Array, Array]]:
        self._streams.append(stream)
        return map(self._request, itertools.repeat(len(self._streams) - 1))

    def _request(self, call: int) -> tuple[Array, Array]:
        self._requests.append(call)
        return self._stand_in(WORD), self._stand_in(WORD)

    def advance(self, replaced: Mapping[Stream, Stream]) -> list[np.ndarray]:
        """Makes the calls, some on other generators, and returns a value for each stand-in."""
        calls = [replaced.get(stream, stream)._next_words() for stream in self._streams]
        return [np.array(word, WORD) for call in self._requests for word in next(calls[call])]


class SameDraws:
    """A `with` block that notes the words of its draws. Given those of another block, it draws the same numbers."""

    def __init__(self, given: Sequence[Node] = ()) -> None:
        self._given = zip(map(wrap, given[::2]), map(wrap, given[1::2]))
        self.words: list[Node] = []

    def __enter__(self) -> SameDraws:
        self._token = _SAME.set((*_SAME.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _SAME.reset(self._token)

    def passing(self, words: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        for pair in itertools.chain(self._given, words):
            self.words += [as_node(word, WORD) for word in pair]
            yield pair


@contextlib.contextmanager
def rewinding() -> Iterator[None]:
    """A `with` block whose draws leave no trace: at its end, each generator is back where it was."""
    states: dict[Stream, dict[str, Any]] = {}
    tokens: list[Token[Any]] = [_REWOUND.set(states), _TRACED.set(None), _SAME.set(())]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)
        for stream, state in states.items():
            stream.__dict__ = state


_REWOUND: ContextVar[dict[Stream, dict[str, Any]] | None] = ContextVar("rewound", default=None)
_SAME: ContextVar[tuple[SameDraws, ...]] = ContextVar("same_draws", default=())
_TRACED: ContextVar[TracedDraws | None] = ContextVar("traced_draws", default=None)
