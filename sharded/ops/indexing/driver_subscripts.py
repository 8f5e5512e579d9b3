"""`x[key]` and `x[key] = value` as NumPy's own views and writes, where the driver has the elements."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from sharded.array import Array, base_of, data_of, is_plain, lenses_of, parents_below
from sharded.graph.handles import NO_DESCENT
from sharded.graph.node import SERIALS
from sharded.graph.sharding_rules import place_result
from sharded.graph.sites import at_one_site
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import CAST
from sharded.ops.base import subscripts
from sharded.ops.base.driver.ownership import own_data
from sharded.ops.base.driver.primitives import SCALARS, handle_on
from sharded.ops.base.index_keys import parse_key
from sharded.ops.base.strides import c_strides, is_transposed, strides_of
from sharded.ops.base.views import Derived, deferred
from sharded.ops.indexing.excerpts import Excerpt
from sharded.running import DRY_RUN, QUIET, evaluate
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement

_INTEGERS = frozenset([int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])])
_BOUNDS = _INTEGERS | {type(None)}
_ITEMS = _BOUNDS | {type(...)}


def _basic(key: Any) -> tuple | None:
    """The key as a tuple of things that cannot change, if it has only integers, slices, None and an ellipsis."""
    if type(key) is not tuple:
        key = (key,)
    for item in key:
        if (kind := type(item)) is slice:
            if type(item.start) not in _BOUNDS or type(item.stop) not in _BOUNDS or type(item.step) not in _BOUNDS:
                return _with_integers(key)
        elif kind not in _ITEMS:
            return _with_integers(key)
    return key


def _with_integers(key: tuple) -> tuple | None:
    """The same, once scalars that the driver has are read."""

    def read(item: Any) -> Any:
        if type(item) is Array and item._is_value and (data := _data(item)) is not None and data.dtype.kind in "iu":
            return int(data)
        if type(item) is slice:
            return slice(read(item.start), read(item.stop), read(item.step))
        if type(item) not in _ITEMS:
            raise LookupError
        return item

    try:
        return tuple(map(read, key))
    except LookupError:
        return None


def _data(x: Array) -> Any:
    return data_of(x) if x._data is None else x._data


def _writable_data(x: Array) -> Any:
    """For a handle without `_data`: that, once a small constant such as `zeros` has been made."""
    if (node := base_of(x)._node) is not None and not node.is_known:
        evaluate(node)
    data_of(x)
    return x._data


def _resolve(frame: tuple, keys: tuple[tuple, ...], view: Array) -> None:
    lenses, shape, strides = frame[0], frame[1], frame[2] or c_strides(frame[1], view.itemsize)
    for key in keys:
        if type(key) is Derived:
            lens, strides = key
        else:
            lens = parse_key(shape, key).slicing
            strides = lens.strides(strides)
        lenses, shape = lens.following(lenses), lens.shape
    view._strides, view._lenses = strides, lenses


@functools.lru_cache(maxsize=1024)
def _sliced(placement: Placement, kinds: tuple[type, ...], shape: Shape = (), itemsize: int = 0) -> Placement:
    """Of a slice by a key with these types of items. Only that of a large one depends on its shape."""
    key = tuple(slice(None) if kind is slice else 0 if kind in _INTEGERS else kind() for kind in kinds)
    slicing = parse_key((1,) * len(placement.axes), key).slicing
    operand = placement, 1 << 62, tuple(own[0] for own in slicing.axes)
    return place_result((operand,), tuple(range(len(slicing.shape))), shape or slicing.shape, itemsize)


def _excerpted(x: Array, key: tuple) -> tuple[Any, Excerpt | None]:
    """The part for a key of a handle without `_data`, if the driver has it or now fetches it."""
    excerpt: Any = x._excerpt
    if excerpt is None or excerpt.frame.lenses:
        if x._placement is None or x._placement.committed or x._placement.fleet.driver.small_bytes < 0:
            return None, None
        base, small = base_of(x), x._placement.fleet.driver.small_bytes
        if base._excerpt is None and math.prod(parse_key(x.shape, key).slicing.shape) * x.dtype.itemsize > small:
            return None, None
        if (data := _writable_data(x)) is not None:
            return data[key], None
        if (excerpt := Excerpt.following(x)) is None:
            return None, None
    if (data := excerpt.whole) is None:
        return excerpt.part(x, key), excerpt
    excerpt.credit += excerpt.earned
    return data[key], excerpt


def get_item(x: Array, key: Any) -> Array:
    """`x[key]`: a view for slices, a copy for arrays, and a value for one element."""
    if x._is_value or DRY_RUN.get():
        return subscripts.getitem(x, key)
    if (basic := _basic(key)) is None:
        picked = _picked(x, key)
        return subscripts.getitem(x, key) if picked is None else picked
    excerpt: Any = None
    try:
        if (data := x._data) is None:
            part, excerpt = _excerpted(x, basic)
        else:
            part = data[basic]
    except (IndexError, ValueError):
        part = None
    if part is None:
        if excerpt is not None and excerpt.missed_from is None:
            excerpt.missed_from = next(SERIALS)
        return at_one_site(subscripts.getitem, x, key)
    placement = x._placement
    if not placement.is_split:
        placement = placement.replicated[part.ndim]
    elif part.nbytes <= placement.fleet.split_above:
        placement = _sliced(placement, tuple(map(type, basic)))
    else:
        placement = _sliced(placement, tuple(map(type, basic)), part.shape, part.itemsize)
    if type(part) is not np.ndarray:
        return handle_on(part, placement, base_of(x)._descent, NO_DESCENT, 2)
    if (base := x._base) is None:
        view = handle_on(part, placement, x._descent, NO_DESCENT, 2, x)
        frame = ((), x._data.shape, x._strides) if x._data is not None else excerpt.frame
        view._lenses = functools.partial(_resolve, frame, (basic,))
    else:
        view = handle_on(part, placement, base._descent if excerpt else x._descent, NO_DESCENT, 2, base)
        if (path := deferred(x, basic)) is None or excerpt:
            frame = excerpt.frame if excerpt else (lenses_of(x), x.shape, strides_of(x))
            path = functools.partial(_resolve, frame, (basic,))
        view._lenses, view._parents = path, parents_below(x)
    view._writeable = x._writeable
    if x._strides is not None and is_transposed(x._strides):
        lenses_of(view)
    return view


def _index_and_table(x: Array, key: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """For a key that is one mask, or one array of indices for the first axis, and that selects little."""
    if type(key) is Array:
        index = _data(key)
    elif type(key) is np.ndarray or (type(key) is list and {*map(type, key)} == {int}):
        index = np.asarray(key)
    else:
        return None
    if index is None or not index.ndim or index.dtype.kind not in "bi" or x._placement is None:
        return None
    if (table := x._data) is None and (table := _writable_data(x)) is None:
        excerpt: Any = x._excerpt
        if excerpt is None or excerpt.frame.lenses or (table := excerpt.whole) is None:
            return None
    if type(key) is Array and (key._placement.is_split or key._placement.fleet is not x._placement.fleet):
        return None
    is_mask = index.dtype.kind == "b"
    if not table.ndim or not table.size or any(x._placement.axes[0 if is_mask else 1 :]):
        return None
    nbytes = table.nbytes if is_mask else index.size * table.nbytes // len(table)
    return (index, table) if nbytes <= x._placement.fleet.driver.room and index.size else None


def _picked(x: Array, key: Any) -> Array | None:
    if (found := _index_and_table(x, key)) is None:
        return None
    try:
        value = found[1][found[0]]
    except IndexError:
        return None
    x._placement.fleet.driver.count(value)
    descents = base_of(x)._descent, key._descent if type(key) is Array else NO_DESCENT
    result = handle_on(value, x._placement.replicated[value.ndim], *descents)
    result._is_shared = True  # it may be a view of a temporary
    return result


def set_item(x: Array, key: Any, value: Any) -> None:
    """`x[key] = value`. Where an index repeats, the last value stays."""
    if x._is_value or not x._writeable or x._placement is None or DRY_RUN.get():
        return subscripts.setitem(x, key, value)
    basic, base = _basic(key), x if x._base is None else x._base
    descent, driver = NO_DESCENT, x._placement.fleet.driver
    if (kind := type(value)) is Array:
        data = data_of(value) if value._data is None else value._data
        if data is None and basic is not None and isinstance(base._excerpt, Excerpt):
            data = base._excerpt.pay_for(value)
        if data is not None:
            data, descent = data if value._placement.fleet.driver is driver else None, value._descent
    else:
        data = value if kind in SCALARS or (kind is np.ndarray and kind_of(value.dtype) in "biufc") else None
    try:
        if data is not None and _assigned(x, key, basic, data, descent):
            return None
        excerpt = base._excerpt
        is_small = isinstance(excerpt, Excerpt) and basic is not None and excerpt.locate(basic)[2] <= driver.small_bytes
    except (IndexError, TypeError, ValueError, OverflowError):  # NumPy raises these before it writes
        excerpt, is_small = None, False
    at_one_site(subscripts.setitem, x, key, value)
    if is_small and (base._node is None or is_plain(base._node)):  # the loop goes on
        base._excerpt = excerpt
    return None


def _assigned(x: Array, key: Any, basic: tuple | None, data: Any, descent: Any) -> bool:
    if type(data) is np.ndarray or isinstance(data, np.generic):
        if data.nbytes > x._placement.fleet.driver.small_bytes:
            return False
        if data.dtype != (dtype := x.dtype):
            QUIET.copy().run(CAST.function, data, out=(data := np.empty(data.shape, dtype)))
    if basic is None:
        if _index_and_table(x, key) is None or np.ndim(data) > 1:
            return False
        if not own_data(x, descent) or (found := _index_and_table(x, key)) is None:
            return False
        target, key = found[1], found[0].copy()
    else:
        if x._data is None:
            part, _ = _excerpted(x, basic if ... in basic else (*basic, ...))
            if part is None or part.nbytes > x._placement.fleet.driver.small_bytes:
                return False
            if x._data is None:
                target, key = part, () if not part.ndim else ...
            del part
        if not own_data(x, descent):
            return False
        if x._data is not None:
            target, key = x._data, basic
        elif base_of(x)._excerpt is None:
            return False
    if type(data) is np.ndarray and data.ndim and basic is not None:
        target[key][...] = data  # which an element refuses
    else:
        QUIET.copy().run(target.__setitem__, key, data)
    return True
