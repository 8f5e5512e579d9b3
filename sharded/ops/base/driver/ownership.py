"""Copy on write, for the data of the driver's handles."""

from __future__ import annotations

import sys

import numpy as np

from sharded.array import Array, bind, data_of, release
from sharded.graph.handles import NO_DESCENT, Descent, descent_from, views_of


def own_data(x: Array, written: Descent) -> bool:
    """Makes ready for a write to the data of `x`: nodes that have it keep it, and its base may get a copy.

    False if the driver has no room for that.
    """
    base = x if x._base is None else x._base
    if written is not NO_DESCENT:
        base._descent = descent_from(base._descent, written)
    if not base._is_shared:
        return True
    views = views_of(base)
    for each in (base, *views):
        bind(each, None)
    aliases = [view for view in views if view._data is not None]
    if base._data is not None and not _is_alone(base, len(aliases)):
        (driver := base._placement.fleet.driver).recount()
        if base._data.nbytes > driver.room:
            return False
        base._data = np.array(base._data, order="C")
        driver.count(base._data)
        for view in aliases:
            release(view)
            data_of(view)
    base._is_shared = False
    return True


def _is_alone(base: Array, aliases: int) -> bool:
    """Whether only a handle and its views refer to its data. NumPy's views all refer to the array that owns it."""
    data, other = base._data, [np.empty(0)]
    unshared = other[0]
    is_owner = type(data) is np.ndarray and data.base is None and data.flags.writeable
    return is_owner and sys.getrefcount(data) == sys.getrefcount(unshared) + aliases
