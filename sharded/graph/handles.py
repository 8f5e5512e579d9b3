"""The list of living handles, and of each base's views.

A handle on the driver's data is at first only noted. It is listed, and gets its ancestry, with a batch of others, by
when most of them have died.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from sharded.driver_memory import WeakKey
from sharded.graph.ancestors import NOTHING, Ancestry, joined

Listing = dict[WeakKey, Any]
Descent = list[Any]
"""An `Ancestry`; or until that is worked out, None, a weak handle if any, and the descents of its two operands."""

BATCH = 256
NO_DESCENT: Descent = [NOTHING]
NOTED: list[Descent] = []
_live: Listing = {}
"""With a serial for each."""
_serials = itertools.count()
_settling = threading.RLock()


def descent_from(first: Descent, second: Descent) -> Descent:
    if len(NOTED) > BATCH:
        settle()
    NOTED.append(descent := [None, None, first, second])
    return descent


def ancestry_of(descent: Descent) -> Ancestry:
    if descent[0] is None:
        settle()
    return descent[0]


def settle() -> None:
    with _settling:
        batch = NOTED[:]
        unions: dict[tuple[Ancestry, Ancestry], Ancestry] = {}
        for descent in batch:
            if descent[0] is None:  # or Ctrl-C came in the midst of this batch
                _, reference, (ancestry,), (other,) = descent
                if reference is not None and (handle := reference()) is not None:
                    ancestry = joined((ancestry, other), [reference])
                    _live[WeakKey(handle, _live.pop)] = next(_serials)
                    if handle._base is not None:
                        list_view(handle)
                elif other and other is not ancestry:
                    ancestry = unions.get(pair := (ancestry, other)) or unions.setdefault(pair, joined(pair))
                descent[:] = (ancestry,)
        del NOTED[: len(batch)]


def list_handle(handle: object) -> None:
    if NOTED:
        settle()
    _live[WeakKey(handle, _live.pop)] = next(_serials)


def list_view(view: Any) -> None:
    if (views := view._base._views) is None:
        views = view._base._views = {}
    views[WeakKey(view, views.pop)] = None


def strike_off(handle: object, listing: Listing | None = _live) -> None:
    for reference in weakref.getweakrefs(handle):
        if listing and type(reference) is WeakKey:
            listing.pop(reference, None)


def living_handles() -> list[Any]:
    """Oldest first."""
    settle()
    return [handle for reference in list(_live) if (handle := reference()) is not None]


def newer_handles() -> Callable[[object], bool]:
    """A test of whether a handle has been made since this call."""
    settle()
    now = next(_serials)

    def is_newer(handle: object) -> bool:
        settle()
        return any(type(key) is WeakKey and _live.get(key, -1) > now for key in weakref.getweakrefs(handle))

    return is_newer


def views_of(base: Any) -> list[Any]:
    if NOTED:
        settle()
    return [view for reference in list(base._views) if (view := reference()) is not None] if base._views else []
