"""Reads what stands between square brackets, by NumPy's rules."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.kernels.indexing import check_range
from sharded.ops.base.operands import INDEX, as_array, is_sharded
from sharded.ops.base.views import Slicing
from sharded.sharding.box import Shape

Index = np.ndarray | Array

_PLAIN = frozenset([int, type(None), type(...)])
_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean arrays "
    "are valid indices"
)


@dataclass(frozen=True, eq=False)
class Pick:
    """An array of integers for one axis, or a mask over as many axes as it has."""

    index: Index
    axis: int
    """Where it starts to apply, once the slices have been."""
    named_axis: int
    """The same axis as the user counts it."""

    @property
    def is_mask(self) -> bool:
        return self.index.dtype.kind == "b"

    @property
    def axes(self) -> range:
        return range(self.axis, self.axis + (self.index.ndim if self.is_mask else 1))


@dataclass(frozen=True, eq=False)
class Key:
    """First the slices, integers and new axes; then the arrays, on the axes that the slicing left whole."""

    slicing: Slicing
    picks: tuple[Pick, ...]
    position: int
    """Where the axes of the index arrays go among the others."""
    names_element: bool
    """There is an integer for every axis, so NumPy gives a scalar."""
    gives_view: bool

    @property
    def sole_mask(self) -> Pick | None:
        return self.picks[0] if len(self.picks) == 1 and self.picks[0].is_mask else None

    @property
    def axes(self) -> list[int]:
        return [axis for pick in self.picks for axis in pick.axes]


def as_index(item: Any) -> Index:
    """An array of any dtype. It is NumPy's if the driver has it anyway, since that is cheaper to check and to use."""
    if is_sharded(item):
        node = node_of(as_array(item))
        return wrap(node) if node.value is None or node.traces or node.placement.committed else node.value
    index = np.asarray(item)
    return index if index.size or isinstance(item, np.ndarray) else index.astype(INDEX)


def _entry(item: Any) -> Any:
    """One of None, Ellipsis, a slice, an int, or an array of integers or booleans."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    is_array = isinstance(item, np.ndarray | Array) or hasattr(type(item), "__dlpack__")
    if not is_array and not isinstance(item, bool | np.bool_) and hasattr(item, "__index__"):
        return operator.index(item)
    index = as_index(item)
    if index.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type" if is_array else _INVALID)
    return int(index) if isinstance(index, np.ndarray) and not index.ndim and index.dtype.kind != "b" else index


def _axes_used(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if isinstance(entry, Index) and entry.dtype.kind == "b" else 1


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, int) or (isinstance(entry, Array) and not entry.ndim and entry.dtype.kind != "b")


def _mask_picks(mask: Index, shape: Shape, axis: int, named_axis: int) -> list[Pick]:
    """A host mask with few true elements becomes their indices, which touch only the blocks that they lie in."""
    for offset, (own, length) in enumerate(zip(mask.shape, shape[named_axis:])):
        if own and own != length:
            raise IndexError(
                f"boolean index did not match indexed array along axis {named_axis + offset}; "
                f"size of axis is {length} but size of corresponding boolean axis is {own}"
            )
    if not mask.size:
        mask = np.zeros(mask.shape, bool)
    if isinstance(mask, Array) or np.count_nonzero(mask) * mask.ndim * INDEX.itemsize > mask.size:
        return [Pick(mask, axis, named_axis)]
    return [Pick(index, axis + offset, named_axis + offset) for offset, index in enumerate(np.nonzero(mask))]


def parse_key(shape: Shape, key: Any, check_integers: bool = True) -> Key:
    """Without `check_integers`, an integer that is out of bounds becomes a pick for the caller to deal with."""
    items = key if isinstance(key, tuple) else (key,)
    plain: list[Any] = []
    for item in items:
        if type(item) is slice and _PLAIN.issuperset(map(type, own := (item.start, item.stop, item.step))):
            plain.append(own)  # a slice cannot be hashed before Python 3.12
        elif type(item) in _PLAIN:
            plain.append(item)
        else:
            return _parse(shape, items, check_integers)
    return _parse_plain(shape, tuple(plain), check_integers)


@functools.lru_cache(maxsize=512)
def _parse_plain(shape: Shape, items: tuple, check_integers: bool) -> Key:
    return _parse(shape, tuple([slice(*item) if type(item) is tuple else item for item in items]), check_integers)


def _parse(shape: Shape, items: tuple, check_integers: bool) -> Key:
    entries = list(map(_entry, items))
    if (ellipses := sum(entry is ... for entry in entries)) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if (used := sum(map(_axes_used, entries))) > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {used} were indexed")

    axes: list[tuple] = []
    lengths: list[int] = []
    picks: list[Pick] = []
    advanced: dict[int, int] = {}

    def keep(count: int) -> None:
        for length in shape[len(axes) : len(axes) + count]:
            axes.append((len(lengths), 0, 1))
            lengths.append(length)

    for place, entry in enumerate(entries):
        axis = len(axes)
        if entry is None:
            lengths.append(1)
        elif entry is ...:
            keep(len(shape) - used)
        elif isinstance(entry, slice):
            span = range(shape[axis])[entry]
            axes.append((len(lengths), span.start if span else 0, span.step if len(span) > 1 else 1))
            lengths.append(len(span))
        else:
            advanced[place] = len(lengths)
            if isinstance(entry, int) and (check_integers or -shape[axis] <= entry < shape[axis]):
                check_range(entry, entry, shape[axis], axis)
                axes.append((None, entry % shape[axis], 0))
            elif isinstance(entry, int) or entry.dtype.kind != "b":
                picks.append(Pick(as_index(entry), len(lengths), axis))
                keep(1)
            elif entry.ndim:
                picks += _mask_picks(entry, shape, len(lengths), axis)
                keep(entry.ndim)
            else:
                picks.append(Pick(entry[None], len(lengths), axis))
                lengths.append(1)
    keep(len(shape))

    adjacent = bool(advanced) and max(advanced) - min(advanced) + 1 == len(advanced)
    return Key(
        Slicing(tuple(axes), tuple(lengths)),
        tuple(picks),
        position=min(advanced.values()) if adjacent else 0,
        names_element=used == len(shape) and not ellipses and all(map(_is_integer, entries)),
        gives_view=all(_is_integer(entries[place]) and _is_scalar(items[place]) for place in advanced),
    )


def _is_scalar(item: Any) -> bool:
    """NumPy copies for an index that is a 0-d array, but not for a scalar."""
    return item._is_value if isinstance(item, Array) else not isinstance(item, np.ndarray)
