"""Index maps: which indices of an input the indices of an output need."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from sharded.sharding.box import Box, Shape

_UNKNOWN = 1 << 80


class Index(NamedTuple):
    """The index along one axis of an input: `start + step * i`, where `i` is the output's along `axis`.

    With no `axis`, it is the constant `start`. An irregular index has no such formula: it `varies` with some of the
    output's axes, its `step` is 0, and its `start` only tells it from others.
    """

    axis: int | None
    start: int = 0
    step: int = 1
    varies: tuple[int, ...] | None = None
    halo: int = 0
    """If not 0, the index is irregular only in that `i` needs all from `i` to `i + halo`."""

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of the output that it depends on."""
        return self.varies or (() if self.axis is None else (self.axis,))

    @property
    def is_identity(self) -> bool:
        return self.step == 1 and not self.start

    @property
    def moves(self) -> bool:
        """Whether its start has a term that only a run knows."""
        return abs(self.start) >= _UNKNOWN // 2

    def compose(self, outer: IndexMap) -> Index:
        """The same index, in terms of what the output's own indices are mapped from."""
        if self.varies:
            sources = [outer[axis] for axis in self.varies]
            axes = tuple(sorted({axis for index in sources for axis in index.axes}))
            return irregular(axes, (self, *sources)) if axes or WHOLE not in sources else WHOLE
        if self.axis is None:
            return self
        if (own := outer[self.axis]) == WHOLE:
            return own
        return Index(own.axis, self.start + self.step * own.start, self.step * own.step, own.varies)

    def of_box(self, box: Box, length: int) -> range:
        """The indices that a box of the output needs, ascending. An irregular index may need any."""
        axis, start, step, varies, halo = self
        if axis is None:
            return range(start, start + 1) if varies is None else range(length)
        span = box[axis]
        if not step:
            return range(span[0], span[-1] + 1 + halo) if halo else range(length)
        first = start + step * (span[0] if step > 0 else span[-1])
        stride = abs(step) * span.step if len(span) > 1 else 1
        return range(first, first + (len(span) - 1) * stride + 1, stride)


WHOLE = Index(None, 0, 0, ())
"""All of an axis, whatever the output's indices are."""


def irregular(axes: tuple[int, ...], key: object, along: int | None = None) -> Index:
    """An index that depends on `axes` by no formula. It may still run `along` one of them, in the same order."""
    return Index(along, zlib.crc32(repr(key).encode()), 0, axes)  # `hash` takes -1 for -2


def unknown_start(key: object) -> int:
    """A number beyond any index, for the start that `key` names. It adds and cancels as that start would."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=12).digest()) * _UNKNOWN + 1


class IndexMap(tuple[Index, ...]):
    """An `Index` for each axis of an input."""

    __slots__ = ()

    @classmethod
    def affine(cls, triples: Iterable[tuple]) -> IndexMap:
        """From an `Index`, or its `(axis, start, step)`, for each axis."""
        return cls([Index(own[0], own[1], 0 if own[0] is None else own[2]) for own in triples])

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def following(axes: tuple[int | None, ...]) -> IndexMap:
        """Each axis has the index of the output's axis that is given for it, or is needed whole if that is None."""
        return IndexMap([WHOLE if axis is None else Index(axis) for axis in axes])

    @staticmethod
    def identity(ndim: int) -> IndexMap:
        return IndexMap.following(tuple(range(ndim)))

    @property
    def follows(self) -> tuple[int | None, ...]:
        """For each axis of the input, the output's axis that it runs along, if there is one."""
        return tuple([index.axis for index in self])

    @property
    def axes(self) -> set[int]:
        """The axes of the output that it depends on."""
        return {axis for index in self for axis in index.axes}

    def compose(self, outer: IndexMap) -> IndexMap:
        return _composed(self, outer)

    def inverse(self, ndim: int) -> IndexMap:
        """For a map made by `following`, of an output with `ndim` axes: the one that leads the other way."""
        follows = self.follows
        return IndexMap.following(tuple(follows.index(axis) if axis in follows else None for axis in range(ndim)))

    def of_box(self, box: Box, shape: Shape) -> Box:
        """The box of an input of this shape that a non-empty box of the output needs."""
        # By position, since devices do this for each input of each block.
        return tuple([box[i[0]] if i[2] == 1 and not i[1] else i.of_box(box, n) for i, n in zip(self, shape)])  # type: ignore[index]

    def of_extent(self, extent: Shape, shape: Shape) -> Shape:
        """The shape of that box, for any box of the output with this extent."""
        return tuple(
            [
                extent[axis] + halo if axis is not None and (step or halo) else 1 if varies is None else length
                for (axis, _, step, varies, halo), length in zip(self, shape)
            ]
        )


@functools.lru_cache(maxsize=4096)
def _composed(inner: IndexMap, outer: IndexMap) -> IndexMap:
    return IndexMap([index.compose(outer) for index in inner])
