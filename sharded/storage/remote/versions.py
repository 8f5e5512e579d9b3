"""Tells whether the objects under a folder are still those that it had when it was opened."""

from __future__ import annotations

import functools
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from sharded.storage import errors
from sharded.storage.remote import clients
from sharded.storage.remote.clients import Listing, Reply, Version
from sharded.storage.remote.objects import key_of
from sharded.storage.remote.place import Place

MOST_REMEMBERED = 4096


class Anchor(NamedTuple):
    """An object that goes with all the others of a folder, and says how to read them."""

    key: str
    is_valid: Callable[[bytes], bool] = bool
    """Whether this content leads to the objects that the reader asks for. It may have come by an older copy."""
    may_change: bool = False


class Folder:
    """The objects under a prefix, as of one moment. Getting one that has changed since is an error.

    An object is compared with the listing of that moment. If that lacks it, it must be no later than the moment,
    and the same as when this process first got it.
    """

    def __init__(
        self, place: Place, prefix: str, anchor: Anchor, known: Listing | Future[Listing], moment: Any = None
    ) -> None:
        self.place, self.prefix, self.anchor, self._known = place, prefix, anchor, known
        self._moment: tuple[float, str] = moment or (time.time(), uuid.uuid4().hex)

    @classmethod
    def of_object(cls, place: Place, version: Version) -> Folder:
        """For a place that is one object, whose key is then empty."""
        return cls(place, "", Anchor(""), Listing({"": version}, True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Folder) and self._moment == other._moment

    def __hash__(self) -> int:
        return hash(self._moment)

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.place, self.prefix, self.anchor, self.known, self._moment)

    @property
    def known(self) -> Listing:
        return self._known.result() if isinstance(self._known, Future) else self._known

    def get(self, key: str, span: range | None = None) -> Reply | None:
        """As `clients.get`."""
        reply = clients.get(self.place, key_of(self.prefix, key), span)
        if self._has_changed(key, reply and reply.version):
            raise self.changed()
        if reply is None and not self.known.is_complete:  # it may have gone with the whole array
            self.check_anchor()
        return reply

    def check_anchor(self) -> None:
        key, is_valid, may_change = self.anchor
        reply = clients.get(self.place, key_of(self.prefix, key))
        if reply is None or (not may_change and self._has_changed(key, reply.version)):
            raise self.changed()
        if not is_valid(bytes(reply.data)):
            raise OSError(f"{errors.changed(self.place.label)}, or else its group's consolidated metadata is stale")

    def changed(self) -> OSError:
        if clients.head(self.place, key_of(self.prefix, self.anchor.key)) is not None:
            return errors.changed(self.place.label)
        return FileNotFoundError(
            f"{self.place.label} has changed since it was opened: it was removed, "
            f"or else host {socket.gethostname()} does not see the same store"
        )

    def _has_changed(self, key: str, found: Version | None) -> bool:
        if key in self.known.versions:
            return found is None or found.differs(self.known.versions[key])
        if self.known.is_complete:
            return found is not None
        seen = _seen(self._moment)
        first = seen.setdefault(key, found) if len(seen) < MOST_REMEMBERED else seen.get(key, found)
        if found is None or first is None:
            return found is not first
        return found.differs(first) or (found.modified or 0) > self._latest

    @functools.cached_property
    def _latest(self) -> float:
        """The moment by the store's clock, as far as that is known to be ahead of ours."""
        return max([self._moment[0], *(each.modified or 0 for each in self.known.versions.values())])


@functools.lru_cache(maxsize=8)
def _seen(moment: tuple[float, str]) -> dict[str, Version | None]:
    return {}
