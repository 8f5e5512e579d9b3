"""A tree that is being saved. All its arrays take the place of the old ones in one step."""

from __future__ import annotations

import functools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from sharded.sharding.box import whole
from sharded.storage.draft import Destination, Receipts, Target, check_not_mounted, check_writable, saving_to
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.remote.uploads import REQUEST_BYTES, Uploads
from sharded.storage.resuming.claims import CLAIM_KEY, JOURNAL_KEY, Claim
from sharded.storage.resuming.journal import Journal
from sharded.storage.resuming.manifest import Manifest
from sharded.storage.trees.document import KEY, Contents, contents_of, documents, groups_of
from sharded.storage.workspace import DRAFT_NAME, Workspace, is_empty_folder
from sharded.storage.zarr.icechunk import SessionDraft
from sharded.storage.zarr.options import ZarrOptions
from sharded.storage.zarr.write import ZarrDraft, refresh_groups_above
from sharded.storage.zarr.writers import FolderWriter, StoreWriter

SAVE_FOLDER = re.compile(r"save-[0-9a-f]{8}")
"""Where nothing can be renamed, each save has its arrays in a folder of its own."""
_LITTER = re.compile(r"\.DS_Store|\._.*|\.nfs\w+")


@dataclass(frozen=True)
class TreeOptions:
    """What is to be saved. Arrays that are alike share their options, and then their metadata."""

    contents: Contents
    arrays: Sequence[ZarrOptions]
    attributes: Mapping[str, Any]
    memory: int | None
    manifest: Manifest | None = None
    """If it is resumable."""

    def in_folder(self, folder: str) -> TreeOptions:
        return replace(self, contents=self.contents._replace(names=[f"{folder}/{n}" for n in self.contents.names]))

    def create(self, label: str) -> tuple[list[Any], dict[str, bytes]]:
        """A `zarr.Array` for each, which has no store, and all the metadata by key."""
        from zarr.storage import MemoryStore

        made = {}
        for key, options in {id(each): each for each in self.arrays}.items():
            array = options.create_array(MemoryStore(stored := dict[str, Any]()), label, 3)
            made[key] = array, json.loads(stored[KEY].to_bytes())
        pairs = [made[id(each)] for each in self.arrays]
        return [array for array, _ in pairs], documents(self.contents, [own for _, own in pairs], self.attributes)


class TreeDraft(Protocol):
    """As a `Save`, with a target for each array."""

    @property
    def targets(self) -> Sequence[Target]: ...

    @property
    def destination(self) -> str: ...

    def commit(self, receipts: Receipts) -> None: ...

    def discard(self) -> None: ...


def _new_folder() -> str:
    return f"save-{secrets.token_hex(4)}"


def _not_replaced(label: str) -> FileExistsError:
    return FileExistsError(f"{label} exists and is not a saved tree; remove it or save elsewhere")


def _strays(folder: str, contents: Contents) -> list[str]:
    """What the groups of a saved tree hold besides its members, and besides what file systems leave there."""
    groups = [group for group in groups_of(contents.names) if os.path.isdir(os.path.join(folder, group))]
    found = {
        os.path.join(group, name)
        for group in ["", *groups]
        for name in os.listdir(os.path.join(folder, group))
        if name != KEY and not _LITTER.fullmatch(name) and not DRAFT_NAME.fullmatch(name)
    }
    return sorted(found.difference(groups, contents.names))


class FolderDraft:
    """In a file system: the whole group is written beside its target."""

    def __init__(self, target: str, tree: TreeOptions) -> None:
        self.destination = target
        self._check()
        arrays, metadata = tree.create(target)
        with saving_to(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            self._workspace = workspace = Workspace.create(target, target, tree.manifest)
        try:
            with saving_to(target):
                workspace.check_room(sum(array.nbytes for array in arrays if not array.compressors))
                for key, content in metadata.items():
                    (file := Path(workspace.new, key)).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
            is_large = tree.memory is not None and sum(array.nbytes for array in arrays) > tree.memory
            writer_of = functools.partial(FolderWriter.of, has_readers=False, outgrows_memory=is_large)
            self.targets = []
            for name, array, own in zip(tree.contents.names, arrays, tree.arrays):
                writer = writer_of(array, os.path.join(workspace.new, name), whole(own.shape), own.dtype, tree.memory)
                draft = functools.partial(ZarrDraft, workspace=workspace, name=None, group_attributes={})
                self.targets.append(draft(shape=own.shape, dtype=own.dtype, chunks=writer.chunks, writer=writer))
        except BaseException:
            self.discard()
            raise

    def _check(self) -> None:
        if not os.path.lexists(target := self.destination):
            return
        if not is_empty_folder(target):
            top = Path(target, KEY)
            if (old := contents_of(top.read_bytes() if top.is_file() else None, target)) is None:
                raise _not_replaced(target)
            if others := _strays(target, old):
                raise FileExistsError(f"{target} also holds {others[0]!r}, which a save would delete; move that out")
            check_not_mounted(target)
        check_writable(target)

    def commit(self, receipts: Receipts) -> None:
        self._check()  # again, since a save can take hours
        with saving_to(self.destination):
            self._workspace.swap(self._workspace.new, self.destination)
        self.discard()
        refresh_groups_above(self.destination)

    def discard(self) -> None:
        self._workspace.leave()


@dataclass(frozen=True)
class _Member:
    for_devices: Destination
    devices_reach: bool
    destination: str
    journal: Journal | None


class BucketDraft:
    """In an object store: the arrays go to a new folder, and one write of the top metadata switches readers over."""

    def __init__(self, place: Place, tree: TreeOptions, is_idle: Callable[[], bool]) -> None:
        self._place, self._is_idle, self.destination = place, is_idle, place.label
        self._read_top()
        self._claim, self._is_switching, self._is_over = Claim(place, ""), False, False
        try:
            self._claim.take()
            self._top, old = self._read_top()
            draft = tree.manifest and self._claim.resume(tree.manifest)
            tree = tree.in_folder(folder := draft["place"] if draft else _new_folder())
            arrays, self._metadata = tree.create(place.label)
            if tree.manifest and not draft:
                self._claim.begin_draft(tree.manifest, folder)
            self._claim.add(old.members if old else ())
            if self._claim.abandoned:
                self._sweep()
                self._put(dict.fromkeys(self._claim.abandoned))
            reach, witness = objects.devices_reach(place.store()), self._claim.key
            writers = (
                StoreWriter.of(array, name, whole(own.shape), own.dtype, tree.memory, place=place, witness=witness)
                for name, array, own in zip(tree.contents.names, arrays, tree.arrays)
            )
            self.targets = [_Member(writer, reach, place.label, self._claim.journal) for writer in writers]
        except BaseException:
            with suppress(OSError):
                self._claim.abandon() if self._claim.abandoned else self._claim.release()
            raise

    def _read_top(self) -> tuple[bytes | None, Contents | None]:
        """Refuses all but a saved tree, and what killed saves have left."""
        (top,) = objects.read(self._place, [KEY])
        if (contents := contents_of(top, self.destination)) is None:
            keys = objects.keys_under(self._place, "")
            keys = [key for key in keys if not CLAIM_KEY.fullmatch(key) and not JOURNAL_KEY.fullmatch(key)]
            is_left = all(SAVE_FOLDER.fullmatch(key.partition("/")[0]) for key in keys)
            if not is_left or objects.is_object(self._place, ""):
                raise _not_replaced(self.destination)
        return top, contents

    def _put(self, contents: Mapping[str, bytes | None]) -> None:
        with Uploads(objects.MOST_REQUESTS * REQUEST_BYTES, self._claim.check_lease) as requests:
            for key, content in contents.items():
                requests.start(self._place, functools.partial(objects.put, key=key, content=content))

    def _sweep(self) -> None:
        """Deletes the folders of saves that the top metadata does not refer to, and that are not to be resumed."""
        self._claim.check()
        self._claim.sweep_journals()
        keys, (_, current) = objects.keys_under(self._place, ""), self._read_top()
        folders = {key: key.partition("/")[0] for key in keys if "/" in key}
        stale = _replaced(set(folders.values()), self._claim.templates, current) - self._claim.kept
        doomed = [key for key, folder in folders.items() if folder in stale]
        # The metadata goes first: while that is there, a reader may take a missing chunk for zeros.
        self._put({key: None for key in doomed if key.endswith(KEY)})
        self._put({key: None for key in doomed if not key.endswith(KEY)})

    def commit(self, receipts: Receipts) -> None:
        self._put({key: content for key, content in self._metadata.items() if key != KEY})
        if objects.read(self._place, [KEY]) != [self._top]:
            raise FileExistsError(f"{self.destination} was changed by another program during the save, and is kept")
        self._claim.check()
        self._is_switching = True
        try:
            objects.write(self._place, KEY, self._metadata[KEY])
        except OSError as error:
            error.add_note(f"{self.destination} is whole, but may hold either the new tree or what it held before")
            raise
        self._is_switching = False
        self._claim.end_draft()

    def discard(self) -> None:
        """Deletes the tree that has lost, the old or the new, if that is certain, or leaves it to the next save."""
        if not self._is_over:
            self._is_over = True
            self._claim.clean_up(self._sweep, self._is_idle, is_switching=self._is_switching)


def _replaced(folders: Iterable[str], earlier: set[str], current: Contents | None) -> set[str]:
    """Those that some save has made. The `earlier` members may have any names, if they were copied from a disk."""
    made = {folder for folder in folders if folder in earlier or SAVE_FOLDER.fullmatch(folder)}
    return made - (current.members if current else set())


class IcechunkDraft:
    """In an Icechunk session, which its owner commits."""

    def __init__(self, place: Place, tree: TreeOptions) -> None:
        self._place, self._tree, self.destination = place, tree.in_folder(_new_folder()), place.label
        (top,) = objects.read(place, [KEY])
        self._old = contents_of(top, place.label)
        if self._old is None and top is not None:
            is_group = json.loads(top)["node_type"] == "group"
            if not is_group or not all(map(SAVE_FOLDER.fullmatch, self._group())):
                raise _not_replaced(place.label)
        pairs = zip(self._tree.contents.names, tree.arrays)
        self.targets = [SessionDraft(place, replace(own, name=name), tree.memory) for name, own in pairs]

    def _group(self) -> Any:
        import zarr

        return zarr.open_group(self._place.store(), mode="a", zarr_format=3)

    def commit(self, receipts: Receipts) -> None:
        for target in self.targets:
            target.commit(receipts)
        (group := self._group()).attrs.put({**self._tree.attributes, **self._tree.contents.attributes()})
        for folder in _replaced(group, self._old.members if self._old else set(), self._tree.contents):
            del group[folder]

    def discard(self) -> None:
        """The session has not seen the chunks."""
