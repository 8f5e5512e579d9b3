"""Saves a Zarr array in an object store, which can replace one object in one step but rename nothing.

Zarr has several ways to spell the key of a chunk, and an array's metadata says which it uses. So the new chunks go
beside the old ones in another spelling, one write of the metadata switches readers over, and the old chunks go last.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from sharded.sharding.box import whole
from sharded.storage.draft import Receipts
from sharded.storage.remote import objects
from sharded.storage.remote.objects import key_of
from sharded.storage.remote.place import Place
from sharded.storage.remote.uploads import REQUEST_BYTES, Uploads
from sharded.storage.resuming.claims import CLAIM_KEY, Claim
from sharded.storage.resuming.manifest import Manifest
from sharded.storage.zarr import documents
from sharded.storage.zarr.documents import Documents, key_template, matching
from sharded.storage.zarr.options import ZarrOptions, groups_above
from sharded.storage.zarr.writers import StoreWriter

SPELLINGS = {3: [("default", "/"), ("default", "."), ("v2", "."), ("v2", "/")], 2: [("v2", "."), ("v2", "/")]}
"""The chunk key encodings and separators of each version of Zarr, with its usual one first."""


def _clash(template: str, other: str) -> bool:
    """Also where one's key is a folder of the other's, which a store of files does not allow."""
    return template.replace("{}", "0").split("/")[0] == other.replace("{}", "0").split("/")[0]


class StoreDraft:
    """A Zarr array that is being saved in a store. It is a `Save`."""

    def __init__(
        self,
        place: Place,
        options: ZarrOptions,
        memory: int | None,
        is_idle: Callable[[], bool],
        manifest: Manifest | None = None,
    ) -> None:
        """`is_idle` tells whether the devices have stopped writing."""
        self._place, self._options, self._is_idle = place, options, is_idle
        self._folder = options.name or ""
        self.destination = key_of(place.label, self._folder)
        self.devices_reach = objects.devices_reach(place.store())
        self._format = self._check_target()
        self._create("v2", ".")  # for its errors, before anything is written
        manifest = manifest and manifest.with_chunks(options.encoding(self.destination, self._format))
        self._claim = Claim(place, self._folder)
        self._is_switching = self._is_over = False
        self._made_top = False
        try:
            self._claim.take()
            self._old = Documents.read(place, self._folder)
            self._check_kind(self._old)
            resumed = manifest and self._resumed_spelling(manifest)
            array = self._create(*resumed or self._free_spelling())
            self._check_one_step()
            self._take_over(documents.template_of(array.metadata.to_dict()), None if resumed else manifest)
        except BaseException:
            with suppress(OSError):
                self._claim.abandon() if self._claim.abandoned else self._claim.release()
            raise
        self.journal = self._claim.journal
        part, witness = whole(options.shape), self._claim.key
        self.for_devices = StoreWriter.of(
            array, self._folder, part, options.dtype, memory, place=place, witness=witness
        )

    def _check_target(self) -> int:
        """Refuses what is not to be replaced, and returns the version of Zarr to write."""
        place, group_format = self._place, None
        for folder in [*groups_above(self._options.name), self._folder]:
            there = Documents.read(place, folder)
            if there.kind is None:
                self._check_vacant(folder)
                break
            if folder == self._folder:
                self._check_kind(there)
            else:
                self._check_group(folder, there)
                group_format = there.zarr_format
        return self._options.format_in(place.label, group_format)

    def _check_vacant(self, folder: str) -> None:
        """It may hold only what saves have claimed."""
        keys = objects.keys_under(self._place, folder)
        claimed = tuple(claim["folder"] for key in keys if (claim := CLAIM_KEY.fullmatch(key)))
        if not all(key.startswith(claimed) for key in keys) or objects.is_object(self._place, folder):
            label = key_of(self._place.label, folder)
            raise FileExistsError(f"{label} exists and is not a Zarr array or group; remove it or save elsewhere")

    def _check_kind(self, there: Documents) -> None:
        if there.kind == "group":
            raise FileExistsError(
                f"{self.destination} is a Zarr group, which is never replaced; pass name= to save an array in it"
            )
        if there.kind == "other":
            raise FileExistsError(
                f"{self.destination} has metadata that is not understood; remove it or save elsewhere"
            )

    def _check_group(self, folder: str, there: Documents) -> None:
        if there.kind not in ("group", None):
            label = key_of(self._place.label, folder)
            raise FileExistsError(f"{label} is not a Zarr group, and so cannot hold {self._folder!r}")

    def _create(self, encoding: str, separator: str) -> Any:
        """The new array, whose metadata stays in memory until the commit."""
        from zarr.storage import MemoryStore

        spelling = {"name": encoding, "separator": separator}
        store = MemoryStore(stored := dict[str, Any]())
        array = self._options.create_array(store, self.destination, self._format, chunk_key_encoding=spelling)
        self._new = {name: stored[name].to_bytes() for name in reversed(documents.NAMES) if name in stored}
        return array

    def _resumed_spelling(self, manifest: Manifest) -> tuple[str, str] | None:
        """That of a draft of the same. Readers may have been switched to it, but by nothing other than its save."""
        if draft := self._claim.resume(manifest):
            is_free = not any(_clash(draft["place"], each) for each in self._old.templates)
            for spelling in SPELLINGS[self._format]:
                if key_template(*spelling, len(self._options.shape)) == draft["place"]:
                    self._create(*spelling)
                    if is_free or (draft.get("switches") and self._old.contents.items() <= self._new.items()):
                        return spelling
            self._claim.end_draft()
        return None

    def _free_spelling(self) -> tuple[str, str]:
        """One that touches nothing that is there, and if possible not that of a killed save, which may yet write."""
        keys, left = objects.keys_under(self._place, self._folder), self._claim.templates
        others = set(keys) - matching(keys, left | self._old.templates)
        kept = self._old.templates | self._claim.kept
        for taken in (kept | left, kept):
            for spelling in SPELLINGS[self._format]:
                template = key_template(*spelling, len(self._options.shape))
                if not any(_clash(template, each) for each in taken) and not matching(others, [template]):
                    return spelling
        if self._claim.spared:
            self._claim.take_over(self._claim.spared)
            return self._free_spelling()
        raise self._unsafe("the new chunks would take the keys of what is there")

    def _check_one_step(self) -> None:
        if ".zarray" in self._old.contents and self._format == 2:
            old, new = (json.loads(each.get(".zattrs", "{}")) for each in (self._old.contents, self._new))
            if old != new:
                raise self._unsafe("its attributes, which would change, are an object of their own")

    def _unsafe(self, cause: str) -> FileExistsError:
        remedy = ", or use Zarr v3" if self._format == 2 else ""
        return FileExistsError(
            f"{self.destination} cannot be replaced safely, since in Zarr v{self._format} {cause}. "
            f"Save under another name, remove it first{remedy}"
        )

    def _take_over(self, template: str, manifest: Manifest | None) -> None:
        """With a `manifest` it begins a resumable draft, once nothing of another's is left."""
        claim = self._claim
        if claim.abandoned and self._old.kind:  # it may have switched the array, but not yet its groups
            self._consolidate(set())
        claim.add({template, *self._old.templates})
        if claim.abandoned:
            self._sweep()
            for key in claim.abandoned:
                objects.write(self._place, key, None)
        if manifest:
            claim.begin_draft(manifest, template)
            claim.add(())

    def _sweep(self) -> None:
        """Deletes the claimed chunks that no metadata refers to, and that are not to be resumed."""
        self._claim.check()
        self._claim.sweep_journals()
        keys, there = objects.keys_under(self._place, self._folder), Documents.read(self._place, self._folder)
        self._check_kind(there)
        with Uploads(objects.MOST_REQUESTS * REQUEST_BYTES, self._claim.check_lease) as deletions:
            for key in sorted(
                matching(keys, self._claim.templates) - matching(keys, there.templates | self._claim.kept)
            ):
                deletions.start(self._place, partial(objects.put, key=key_of(self._folder, key), content=None))

    def commit(self, receipts: Receipts = ()) -> None:
        place = self._place
        groups = {folder: Documents.read(place, folder) for folder in groups_above(self._options.name)}
        for folder, there in groups.items():
            self._check_group(folder, there)
        if Documents.read(place, self._folder) != self._old:
            raise FileExistsError(f"{self.destination} was changed by another program during the save, and is kept")
        self._claim.check()
        for folder in (folder for folder, there in groups.items() if there.kind is None):
            documents.put_group(place, folder, self._format, {}, groups[folder])
            self._made_top |= not folder
        if self._claim.draft:
            self._claim.draft["switches"] = True
            self._claim.add(())
        self._is_switching = True
        try:
            for name, content in self._new.items():
                objects.write(place, key_of(self._folder, name), content)
            for name in (name for name in self._old.contents if name not in self._new):
                objects.write(place, key_of(self._folder, name), None)
        except OSError as error:
            error.add_note(f"{self.destination} is whole, but may hold either the new array or what it held before")
            raise
        for folder, attributes in self._options.group_attributes.items():
            documents.put_group(place, folder, self._format, attributes, Documents.read(place, folder))

    def finish(self, refreshed: set[str]) -> None:
        """The old chunks stay until no group's copy of the metadata refers to them."""
        try:
            self._consolidate(refreshed)
        except (ValueError, TypeError, KeyError) as error:  # zarr cannot parse another member
            self._warn("its group's consolidated metadata is stale", error)
            return
        except OSError as error:
            error.add_note(f"{self.destination} holds the new array, but through its group a reader may find the old")
            raise
        try:
            if self._old.kind:
                self._sweep()
            self._claim.end_draft()
            self._claim.release()
            self._is_over = True
        except OSError as error:
            self._warn("what it replaces is left for the next save to delete", error)

    def _warn(self, what: str, error: Exception) -> None:
        warnings.warn(f"{self.destination} is saved, but {what}: {error}", UserWarning, stacklevel=4)

    def _consolidate(self, refreshed: set[str]) -> None:
        for place, folder in self._folders_above():
            if (label := key_of(place.label, folder)) in refreshed:
                continue
            try:
                group = Documents.read(place, folder)
            except PermissionError:
                if place is self._place:
                    raise
                return  # the keys are for this folder alone
            if group.kind != "group":
                return
            is_new = self._made_top and place is self._place and not folder
            if is_new or documents.is_consolidated(place, folder, group):
                documents.consolidate(place, folder, group.zarr_format)
            refreshed.add(label)

    def _folders_above(self) -> Iterator[tuple[Place, str]]:
        yield from ((self._place, folder) for folder in reversed(groups_above(self._options.name)))
        place: Place | None = self._place
        while place and (place := objects.folder_above(place)):
            yield place, ""

    def discard(self) -> None:
        """Deletes what was written, unless that may be unsafe or it is to be resumed: then the next save sees to it."""
        if not self._is_over:
            self._is_over = True
            self._claim.clean_up(self._sweep, self._is_idle, is_switching=self._is_switching)
