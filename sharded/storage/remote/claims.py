"""The object by which a save keeps others out of an array's folder, and names what it may leave behind there."""

from __future__ import annotations

import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from sharded.storage.remote import objects
from sharded.storage.remote.place import Place

VERSION = 1
FOLDER = ".sharded-saves"
CLAIM_KEY = re.compile(rf"(?P<folder>(.*/)?){re.escape(FOLDER)}/[0-9a-f]{{16}}", re.DOTALL)
LEASE_S = 300.0
"""How long a claim stands after it was last written. Its owner gives it up after half of that, as clocks differ."""

_live: set[str] = set()
"""The keys of this process's claims."""


def _host() -> str:
    """The start of the first process tells apart containers that share a name but not their process ids."""
    return f"{socket.gethostname()} {psutil.Process(min(psutil.pids())).create_time()}"


class Claim:
    """One save's claim. Each save writes its own and then looks for others, so two never both go ahead."""

    def __init__(self, place: Place, folder: str) -> None:
        self._place, self._folder = place, objects.key_of(folder, FOLDER)
        self._label = objects.key_of(place.label, folder)
        self.key = f"{self._folder}/{secrets.token_hex(8)}"
        self.templates: set[str] = set()
        """Those of the chunk keys that may be deleted once no metadata refers to them."""
        self.abandoned: list[str] = []
        """The keys of the claims whose templates this one has taken over."""
        self._renewed = time.time()
        self._lock, self._is_over = threading.Lock(), threading.Event()

    def take(self) -> None:
        """Raises if another save is at work. The caller must `release` or `abandon` it in any case."""
        _live.add(self.key)
        self._write()
        keys = [f"{self._folder}/{name}" for name in objects.keys_under(self._place, self._folder)]
        keys = [key for key in keys if key != self.key and CLAIM_KEY.fullmatch(key)]
        found = {key: content for key, content in zip(keys, objects.read(self._place, keys)) if content is not None}
        self.templates = {each for key in found for each in self._left_by(key, found[key])}
        self.abandoned = list(found)
        threading.Thread(target=self._renew, name="sharded-claim", daemon=True).start()

    def _left_by(self, key: str, content: bytes) -> list[str]:
        remedy = f"If it is known to be over, delete {objects.key_of(self._place.label, key)}"
        try:
            other = json.loads(content)
            if other["version"] != VERSION:
                raise ValueError
            if not _stands(key, other):
                return list(map(str, other["templates"]))
            who, left = f"process {other['pid']} of {other['host'].split()[0]}", other["expires"] - time.time()
        except (ValueError, KeyError, TypeError):
            raise FileExistsError(f"{self._label} is claimed by a save of another release. {remedy}") from None
        raise FileExistsError(
            f"{self._label} is being saved by {who}. If that was killed, its claim ends in {left:.0f} s. {remedy}"
        )

    def add(self, templates: Iterable[str]) -> None:
        self.templates = self.templates | set(templates)
        self._write()

    def check(self) -> None:
        """Raises unless it has stood all along."""
        self.check_lease()
        if objects.read(self._place, [self.key]) == [None]:
            raise OSError(f"the save to {self._label} has stopped, since its claim {self.key} was deleted")

    def check_lease(self) -> None:
        if self._has_lapsed():
            raise OSError(f"the save to {self._label} has stopped, since it could not renew its claim in time")

    def release(self) -> None:
        """For when nothing is left behind."""
        self.stop()
        with self._lock:
            objects.write(self._place, self.key, None)

    def abandon(self) -> None:
        """Leaves it for the next save to clean up after."""
        self.stop()
        self._write()

    def stop(self) -> None:
        """Lets it run out."""
        self._is_over.set()
        _live.discard(self.key)

    def _has_lapsed(self) -> bool:
        return time.time() - self._renewed > LEASE_S / 2

    def _write(self, only_renews: bool = False) -> None:
        with self._lock:
            if only_renews and self._is_over.is_set():
                return
            now = time.time()
            expires = 0 if self._is_over.is_set() else now + LEASE_S
            owner = {"version": VERSION, "host": _host(), "pid": os.getpid(), "expires": expires}
            objects.write(self._place, self.key, json.dumps(owner | {"templates": sorted(self.templates)}).encode())
            if not self._has_lapsed():
                self._renewed = now

    def _renew(self) -> None:
        while not self._is_over.wait(LEASE_S / 10):
            with suppress(OSError):  # the next round tries again
                self.check()  # so that one that was deleted stays so
                self._write(only_renews=True)


def _stands(key: str, claim: dict[str, Any]) -> bool:
    if claim["expires"] < time.time():
        return False
    if claim["host"] != _host():
        return True
    if claim["pid"] == os.getpid():
        return any(each.endswith(key[-16:]) for each in _live.copy())  # it may have come by another folder's store
    return psutil.pid_exists(claim["pid"])
