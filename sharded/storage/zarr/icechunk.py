"""Writes to an Icechunk session, which must be told of the chunks that other processes have stored for it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from sharded.sharding.box import whole
from sharded.storage.draft import Receipts
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.zarr.options import ZarrOptions, groups_above
from sharded.storage.zarr.writers import StoreWriter


class Fork:
    """A copy of a session for the devices to write to. The session itself is unchanged until `merge_into`."""

    def __init__(self, store: Any) -> None:
        with Place.of(store).explaining():
            self.place = Place.of(store.session.fork().store)

    def merge_into(self, store: Any, receipts: Receipts) -> None:
        own = self.place.store()
        copies = [each for identity, each in receipts if identity == self.place.identity and each is not own]
        with self.place.explaining():
            store.session.merge(*(each.session for each in (own, *copies)))


class SessionDraft:
    """A Zarr array that is being saved in an Icechunk session, which its owner commits. It is a `Save`."""

    journal = None
    """A lost device takes its fork's record of the chunks with it."""

    def __init__(self, place: Place, options: ZarrOptions, memory: int | None) -> None:
        import zarr

        self._place, self._options = place, options
        folder = options.name or ""
        self.destination = objects.key_of(place.label, folder)
        stored = dict[str, Any]()
        zarr_format = options.format_in(place.label, 3)
        array = options.create_array(zarr.storage.MemoryStore(stored), self.destination, zarr_format)
        if isinstance(old := self._member(folder), zarr.Group):
            raise FileExistsError(
                f"{self.destination} is a Zarr group, which is never replaced; pass name= to save an array in it"
            )
        for path in groups_above(options.name):  # in the session, since the forks of several arrays would each make one
            if isinstance(group := self._member(path), zarr.Array):
                raise FileExistsError(
                    f"{objects.key_of(place.label, path)} is a Zarr array, and so cannot hold {folder!r}"
                )
            if group is None:
                zarr.create_group(place.store(), path=path)
        # The devices get a fork of a fork, so that they bring back nothing but their chunks.
        self._metadata, self._replaces = stored["zarr.json"].to_bytes(), old is not None
        self._outer = Fork(place.store())
        self._outer.place.request(self._make_empty)
        self._inner, witness = Fork(self._outer.place.store()), objects.key_of(folder, "zarr.json")
        self.devices_reach = objects.devices_reach(self._inner.place.store())
        self.for_devices = StoreWriter.of(
            array, folder, whole(options.shape), options.dtype, memory, place=self._inner.place, witness=witness
        )

    async def _make_empty(self, store: Any) -> None:
        """Gives the array its new metadata, and no chunks."""
        folder = self._options.name or ""
        old = [key async for key in store.list_prefix(folder)] if self._replaces else []
        for key in (key for key in old if not key.endswith("zarr.json")):
            await store.delete(key)
        await objects.put(store, objects.key_of(folder, "zarr.json"), self._metadata)

    def _member(self, path: str) -> Any:
        import zarr

        with suppress(FileNotFoundError):
            return zarr.open(self._place.store(), mode="r+", path=path, zarr_format=3)

    def commit(self, receipts: Receipts = ()) -> None:
        if self._replaces:  # Icechunk would refuse to merge a change to an array that the session has changed too
            self._place.request(self._make_empty)
        else:
            self._outer.merge_into(self._place.store(), ())
        self._inner.merge_into(self._place.store(), receipts)
        for path, attributes in self._options.group_attributes.items():
            self._member(path).update_attributes(attributes)

    def finish(self, refreshed: set[str]) -> None:
        """Icechunk has no consolidated metadata, and collects its own garbage."""

    def discard(self) -> None:
        """The session has not seen the chunks."""
