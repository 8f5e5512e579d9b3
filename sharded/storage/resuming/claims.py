"""The object by which a save keeps others out of an array's folder, and names what it may leave behind there."""

from __future__ import annotations

import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.remote.uploads import REQUEST_BYTES, Uploads
from sharded.storage.resuming.in_store import journal_in
from sharded.storage.resuming.journal import Journal
from sharded.storage.resuming.manifest import KEPT_S, Manifest

VERSION = 1
FOLDER = ".sharded-saves"
CLAIM_KEY = re.compile(rf"(?P<folder>(.*/)?){re.escape(FOLDER)}/[0-9a-f]{{16}}", re.DOTALL)
JOURNAL = "journal-"
JOURNAL_KEY = re.compile(rf"{re.escape(FOLDER)}/{JOURNAL}.*")
LEASE_S = 300.0
"""How long a claim stands after it was last written. Its owner gives it up after half of that, as clocks differ."""

_live: set[str] = set()
"""The keys of this process's claims."""


def _host() -> str:
    """The start of the first process tells apart containers that share a name but not their process ids."""
    return f"{socket.gethostname()} {psutil.Process(min(psutil.pids())).create_time()}"


class Claim:
    """One save's claim. Each save writes its own and then looks for others, so two never both go ahead.

    That of a resumable save has its `draft`, and outlives a failure, with the journal beside it.
    """

    def __init__(self, place: Place, folder: str) -> None:
        self._place, self._folder = place, objects.key_of(folder, FOLDER)
        self._label = objects.key_of(place.label, folder)
        self.key = f"{self._folder}/{secrets.token_hex(8)}"
        self.templates: set[str] = set()
        """Those of the chunk keys that may be deleted once no metadata refers to them."""
        self.abandoned: list[str] = []
        """The keys of the claims whose templates this one has taken over."""
        self.draft: dict[str, Any] | None = None
        """The `manifest`, the folder of the `journal`, and the `place` of the chunks: a template or a folder."""
        self.spared: dict[str, dict[str, Any]] = {}
        """By key, the claims of the resumable drafts that this one has not taken over."""
        self._has_journals = False
        self._renewed = time.time()
        self._lock, self._is_over = threading.Lock(), threading.Event()

    def take(self) -> None:
        """Raises if another save is at work. The caller must `release` or `abandon` it in any case."""
        _live.add(self.key)
        self._write()
        keys = [f"{self._folder}/{name}" for name in objects.keys_under(self._place, self._folder)]
        has_journals = any(key.startswith(f"{self._folder}/{JOURNAL}") for key in keys)
        keys = [key for key in keys if key != self.key and CLAIM_KEY.fullmatch(key)]
        found = {key: content for key, content in zip(keys, objects.read(self._place, keys)) if content is not None}
        for key, other in [(key, self._left_by(key, content)) for key, content in found.items()]:
            self.spared[key] = other
            if not other.get("draft") or other.get("written", 0) < time.time() - KEPT_S:
                self.take_over([key])
        self._has_journals = has_journals  # only now is it certain that none is a live save's
        threading.Thread(target=self._renew, name="sharded-claim", daemon=True).start()

    def take_over(self, keys: Iterable[str]) -> None:
        """Spares these claims no longer."""
        for key in list(keys):
            self.templates = self.templates | set(self.spared.pop(key)["templates"])
            self.abandoned.append(key)

    def resume(self, manifest: Manifest) -> dict[str, Any] | None:
        """Takes over all drafts, and returns the one that has this manifest, if any."""
        drafts = [
            other["draft"]
            for key, other in self.spared.items()
            if manifest.matches(other["draft"]["manifest"], self._label, objects.key_of(self._place.label, key))
        ]
        self.take_over(self.spared)
        self.draft = drafts[0] if drafts else None  # in any case, a failure from here on keeps it
        return self.draft

    def begin_draft(self, manifest: Manifest, place: str) -> None:
        self.draft = {"manifest": manifest.document, "journal": JOURNAL + secrets.token_hex(8), "place": place}

    @property
    def journal(self) -> Journal | None:
        return journal_in(self._place, f"{self._folder}/{self.draft['journal']}" if self.draft else None)

    @property
    def _drafts(self) -> list[dict[str, Any]]:
        return [each for each in (self.draft, *(other["draft"] for other in self.spared.values())) if each]

    @property
    def kept(self) -> set[str]:
        """The places of the drafts that are to be resumed."""
        return {draft["place"] for draft in self._drafts}

    def end_draft(self) -> None:
        """Lets its chunks be deleted, unless metadata refers to them, and its journal."""
        self._has_journals |= self.draft is not None
        self.draft = None

    def sweep_journals(self) -> None:
        if not self._has_journals:
            return
        kept = tuple(draft["journal"] for draft in self._drafts)
        with Uploads(objects.MOST_REQUESTS * REQUEST_BYTES) as deletions:
            for name in objects.keys_under(self._place, self._folder):
                if name.startswith(JOURNAL) and not name.startswith(kept):
                    deletions.start(self._place, partial(objects.put, key=f"{self._folder}/{name}", content=None))
        self._has_journals = False

    def _left_by(self, key: str, content: bytes) -> dict[str, Any]:
        remedy = f"If it is known to be over, delete {objects.key_of(self._place.label, key)}"
        try:
            other = json.loads(content)
            if other["version"] != VERSION:
                raise ValueError
            if not _stands(key, other):
                return other | {"templates": list(map(str, other["templates"]))}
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

    def clean_up(self, sweep: Callable[[], None], is_idle: Callable[[], bool], *, is_switching: bool) -> None:
        """Ends it after a `sweep`, unless its draft is to be resumed or a switch of the metadata may yet land."""
        try:
            with suppress(OSError):
                if self.draft or is_switching:
                    self.abandon()
                    return
                is_last = is_idle()  # or a request may yet land
                sweep()
                self.release() if is_last else self.abandon()
        finally:
            self.stop()

    def release(self) -> None:
        """For when nothing is left behind."""
        self.stop()
        self.sweep_journals()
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
            owner |= {"draft": self.draft, "written": now} if self.draft else {}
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
