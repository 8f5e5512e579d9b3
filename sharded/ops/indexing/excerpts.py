"""The part of a large array that the driver fetches, works on and writes back, for a loop over its small slices.

Each slice that the devices are spared earns credit, in bytes, from which fetches are paid. So an excerpt costs at most
about what the same slices would have cost without one.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from sharded.array import (
    Array,
    Lens,
    aliased,
    base_of,
    bind,
    data_of,
    is_plain,
    lenses_of,
    node_of,
    release,
    write_through,
)
from sharded.driver_memory import DriverMemory
from sharded.graph import build
from sharded.graph.handles import ancestry_of, living_handles, views_of
from sharded.graph.node import SERIALS, Node
from sharded.graph.primitives import Placeholder
from sharded.graph.sites import INTERNAL
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.strides import Strides, strides_of
from sharded.ops.indexing.excerpt_boxes import Bounds, box_ahead, ends_of, layers_of, spread_of
from sharded.running import compute_nodes, current_limits, fetch_box, fetch_nodes, is_small, is_stale, put
from sharded.sharding.box import Box, Shape, index_within, part_of, shape_of, size_of, whole
from sharded.sharding.placement import default_placement

VISITS_IF_HELD, VISITS_IF_PENDING = 4, 8
"""How often one instruction must slice an array to be taken for a loop. A pending array would need a run."""
_REMEMBERED = 32
_EXCERPTS_AT_ONCE = 8
_MOST_WASTED = 3
"""Boxes in a row that did not pay, or whose slices went back to the devices. The first of a loop may be such."""
_RECENT_NODES = 2000
"""About the most that a loop records before it gets an excerpt."""
_DEVICES_FASTER = 16
"""How many elements the devices are taken to compute while one is planned for, computed and fetched."""


class Frame(NamedTuple):
    """The handle that a key is applied to."""

    lenses: tuple[Lens, ...]
    shape: Shape
    strides: Strides | None


class Excerpt:
    """Follows the small slices of one handle, and has a box of it once they turn out to be a loop's.

    It belongs to the handle's base, which has no node while the box has changes that are not written back.
    """

    def __init__(self, x: Array) -> None:
        self.frame = Frame(lenses_of(x), x.shape, strides_of(x))
        self._itemsize = x.itemsize
        self._driver, self._tuning = x._placement.fleet.driver, current_limits().tuning
        self._axes = whole(x.shape)
        self.whole: np.ndarray | None = None
        """The data, if the box is all of the handle."""
        self._fetched: tuple[np.ndarray, Box] | None = None
        self._nodes: tuple[Node, Node] | None = None
        """Those of the base and of the handle, when the box was fetched."""
        self.credit: float = 0
        self._credit_before: float = 0
        self.earned = self._tuning.slice_bytes
        self._sent = self._planned = self._wasted = self._pauses = self._asked = 0
        self._source: weakref.ref[Node] | None = None
        """What lies under the writes to the base."""
        self._has_fetched = False
        self._visits: Counter[Any] = Counter()
        self._recent: deque[Bounds] = deque(maxlen=_REMEMBERED)
        self.missed_from: int | None = None
        """The serial number of the first slice that was left to the devices since the last fetch."""
        self._lock = threading.RLock()

    @classmethod
    def following(cls, x: Array) -> Excerpt | None:
        base = base_of(x)
        if isinstance(excerpt := base._excerpt, Excerpt):
            if excerpt.frame.lenses == lenses_of(x):
                return excerpt
            if excerpt._fetched is not None:
                return None
        if base._node is None or base._node.value is not None or not is_plain(base._node) or not x.ndim:
            return None
        if is_stale(x._placement) or kind_of(x.dtype) not in "biufc":
            return None
        base._excerpt = excerpt = cls(x)
        return excerpt

    def locate(self, key: tuple) -> tuple[list[Any], Bounds, int]:
        """A key with its slices as ranges and no negative index; its bounds; and the bytes that it selects."""
        items: list[Any] = []
        bounds: Bounds = []
        nbytes, axes = self._itemsize, self._axes
        for item in key:
            if item is ...:
                for axis in axes[len(bounds) : len(bounds) + len(axes) - len(key) + 1 + key.count(None)]:
                    items.append(axis)
                    bounds.append((0, len(axis)))
                    nbytes *= len(axis)
                items.append(item)
            elif item is None:
                items.append(item)
            elif type(own := axes[len(bounds)][item]) is int:
                items.append(own)
                bounds.append((own, own + 1))
            else:
                items.append(own)
                bounds.append((own.start, own.stop) if own.step == 1 else ends_of(own))
                nbytes *= len(own)
        for axis in axes[len(bounds) :]:
            bounds.append((0, len(axis)))
            nbytes *= len(axis)
        return items, bounds, nbytes

    def part(self, x: Array, key: tuple, may_fetch: bool = True) -> Any:
        """What NumPy gives for the key, as a view of the excerpt; or None, to leave it to the devices."""
        items, bounds, nbytes = self.locate(key)
        if not nbytes:
            return np.broadcast_to(np.empty((), x.dtype), self.frame.shape)[key].copy() if self._fetched else None
        if not may_fetch:
            return self._within(items, bounds)
        if is_small := nbytes <= self._driver.small_bytes:
            self._recent.append(bounds)
        elif self._fetched is None:
            return None
        self.credit += self.earned + 2 * nbytes
        self._asked += nbytes
        if (part := self._within(items, bounds)) is not None or not self._is_due(x):
            return part
        with self._lock:
            self._move(x, only_whole=not is_small)
        return self._within(items, bounds) if x._data is None else x._data[key]

    def _within(self, items: Sequence[Any], bounds: Bounds) -> Any:
        if (fetched := self._fetched) is None:
            return None
        data, box = fetched
        for (low, high), span in zip(bounds, box):
            if low < span.start or high > span.stop:
                return None
        key, axis = [], 0
        for item in items:
            if item is not None and item is not ...:
                start, axis = box[axis].start, axis + 1
                if type(item) is int:
                    item -= start
                else:
                    item = slice(item.start - start, item.stop - start if item.stop >= start else None, item.step)
            key.append(item)
        return data[tuple(key)]

    def _is_due(self, x: Array) -> bool:
        if self.credit < 0:
            return False
        frame: Any = sys._getframe(3)
        while frame.f_code.co_filename.startswith(INTERNAL):
            if frame.f_code.co_name not in _ON_USERS_BEHALF:  # such as `split`, whose loop is not the user's
                return False
            frame = frame.f_back
        self._visits[key := (frame.f_code, frame.f_lasti)] += 1
        node = base_of(x)._node
        is_soon = node is None or node.is_known or frame.f_code is _open.code
        if is_due := self._has_fetched or self._visits[key] >= (VISITS_IF_HELD if is_soon else VISITS_IF_PENDING):
            _open.code = frame.f_code
        return is_due

    def _move(self, x: Array, only_whole: bool) -> None:
        """Fetches the box that the next slices are likely to lie in, if that pays."""
        base, driver = base_of(x), self._driver
        if base.nbytes <= driver.small_bytes:
            if base.nbytes <= driver.room:
                self._bring_home([node_of(base)])
                data_of(base)
                data_of(x)
            return
        if self._fetched is not None and len(views_of(base)) > 2 * _REMEMBERED:
            self._pause()  # they are being collected, as to be stacked, which the devices can do
            return
        largest = driver.budget // _EXCERPTS_AT_ONCE
        recent = list(self._recent)[-2 * len(self._visits) :]
        if spread_of(list(self._recent)[-_REMEMBERED // 2 :]) * self._itemsize > largest:  # they jump about
            return
        if spread_of(recent) * self._itemsize > largest:  # the older ones are another loop's
            recent = recent[-_REMEMBERED // 2 :]
        self.credit = min(self.credit, driver.budget)
        most, latency = min(self.credit, largest), self._tuning.fetch_bytes
        if self._is_vast(base):  # its elements may cost anything, so make few that the loop has no use for
            most = min(most, _DEVICES_FASTER * self._asked - self._planned * self._itemsize)
        box = box_ahead(recent, self._axes, most / self._itemsize, latency / self._itemsize)
        if box is None or (only_whole and box != self._axes):
            return
        aliases = [view for view in views_of(base) if view._data is not None]
        self.close(base)
        _open.bases.pop(id(base), None)
        if self.credit <= -driver.budget or not _make_room(driver, size_of(box) * self._itemsize):
            return
        node = node_of(x)
        self._credit_before = self.credit
        self.credit -= self._tuning.fetch_bytes + size_of(box) * self._itemsize
        try:
            data = self._read(node, box)
        except Exception:  # it may come from elements that the loop will never ask for
            self.credit = -math.inf
            return
        driver.count(data)
        self._has_fetched, _open.bases[id(base)] = True, base
        self._nodes, self._sent, base._descent = (node_of(base), node), driver.sent, [node.ancestry()]
        self._fetched, self.whole = (data, box), data if box == self._axes else None
        for view in aliases:
            view._data = self.alias(view)

    def _pause(self) -> None:
        """Twice as long each time. A later loop over the same array may do better."""
        self.credit, self._wasted = -self._driver.budget * 2**self._pauses, 0
        self._pauses += 1

    def _is_vast(self, base: Array) -> bool:
        """Whether it has yet to be computed, and the credit is far from paying for all of that."""
        if self._source is None:
            self._source = weakref.ref(layers_of(node_of(base), whole(base.shape))[0][0])
        source = self._source()
        return source is not None and not source.is_known and source.nbytes > _DEVICES_FASTER * self.credit

    def _read(self, node: Node, box: Box) -> np.ndarray:
        """With no run, as far as the box is made of constants and of held arrays, such as earlier excerpts."""
        layers = layers_of(node, box)
        pending = [(x, own) for x, own, _ in layers if not x.is_known]
        self._planned += sum(size_of(own) for _, own in pending)
        # The devices would have made all of it by now, for what the parts have cost.
        compute_nodes(
            [
                x
                for x, _ in pending
                if x.size <= _DEVICES_FASTER * self._planned and current_limits().fits(x.shard_bytes)
            ]
        )
        pending = [(x, own) for x, own in pending if not x.is_known]
        computed = dict(zip(pending, self._bring_home([], [build.take_box(*each) for each in pending])))
        out = None
        for x, own, place in layers:
            if (x, own) in computed:
                part = computed[x, own]
            else:
                part = fetch_box(x, own) if x.value is None else part_of(x.value, own)
            if out is None and part.shape == shape_of(box) and x.value is None:
                out = part
            else:
                out = np.empty(shape_of(box), node.dtype) if out is None else out
                out[index_within(place, box)] = part
        assert out is not None
        return out

    def _bring_home(self, small: Sequence[Node], others: Sequence[Node] = ()) -> list[np.ndarray]:
        """What has been made since a slice was missed comes too, if it is small, or the loop would stay lazy."""
        first, self.missed_from = self.missed_from, None
        first = first and max(first, next(SERIALS) - _RECENT_NODES)
        made = [x._node for x in living_handles() if x._node and x._node.serial > first] if first else []
        made = [x for x in made if x.value is None and is_small(x) and is_plain(x) and _is_real(x)]
        try:
            values = fetch_nodes([*(nodes := [*small, *made]), *others])
        except Exception:
            if not made:
                raise
            values = fetch_nodes([*(nodes := [*small]), *others])  # the error may be that of one of those
        self._driver.receive(zip(nodes, values))
        return values[len(nodes) :]

    def pay_for(self, value: Array) -> Any:
        """The data of a small value that is to be written, fetched rather than give up the excerpt for it."""
        node = node_of(value)
        if self._fetched is None or self.credit < 0 or node.nbytes > self._driver.room or not is_plain(node):
            return None
        self.credit -= self._tuning.fetch_bytes + node.nbytes
        self._bring_home([node])
        return data_of(value)

    def alias(self, view: Array) -> np.ndarray | None:
        if self._fetched is None:
            return None
        frame, keys = getattr(view._lenses, "args", (None, []))
        if frame is self.frame and all(type(key) is tuple for key in keys):
            part = self.part(view, keys[0], may_fetch=False)
            return None if part is None else functools.reduce(operator.getitem, keys[1:], part)
        lenses, own = lenses_of(view), self.frame.lenses
        is_derived = len(lenses) > len(own) and lenses[: len(own)] == own
        return aliased(self.whole, lenses[len(own) :]) if is_derived else None

    def close(self, base: Array) -> None:
        with self._lock:
            if self._fetched is None or self._nodes is None:
                return
            (data, box), (before, node) = self._fetched, self._nodes
            if base._node is None:
                is_whole = self.whole is not None
                piece = put(
                    data,
                    node.placement if is_whole else default_placement(node.placement.mesh, data.shape, data.itemsize),
                )
                piece.descend_from([ancestry_of(base._descent)])
                self.credit -= self._tuning.fetch_bytes + data.nbytes
                bind(base, write_through(self.frame.lenses, before, build.overwrite(node, box, piece)))
            for view in views_of(base):  # in this order, Ctrl-C loses nothing
                release(view)
            self._fetched = self._nodes = self.whole = None
            is_sent_back = 2 * (self._driver.sent - self._sent) > data.nbytes
            self._wasted = self._wasted + 1 if is_sent_back or self.credit < self._credit_before else 0
            if self._wasted == _MOST_WASTED:
                self._pause()


class _Open(threading.local):
    def __init__(self) -> None:
        self.bases: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        """Those of which this thread has fetched excerpts, oldest first."""
        self.code: CodeType | None = None
        """The function that last had one fetched. Its other arrays should follow soon."""


_open = _Open()


def _make_room(driver: DriverMemory, nbytes: int) -> bool:
    """Closes the oldest excerpts, until a new one would leave a quarter of the budget to small arrays."""
    while 4 * (driver.used + nbytes) > 3 * driver.budget:
        if (key := next(iter(_open.bases), None)) is None:
            return False
        base = _open.bases.pop(key, None)
        if base is not None and base._excerpt is not None and base._placement.fleet.driver is driver:
            base._excerpt.close(base)
    return True


_ON_USERS_BEHALF = {"get_item", "set_item", "_items", "_assigned"}


def _is_real(node: Node) -> bool:
    return not is_stale(node.placement) and not isinstance(node.op, Placeholder)
