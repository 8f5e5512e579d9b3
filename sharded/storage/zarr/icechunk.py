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
    """A copy of a session for the devices to write to. The session itself is unchanged until `merge`."""

    def __init__(self, store: Any) -> None:
        self._session = store.session
        with Place.of(store).explaining():
            self.place = Place.of(self._session.fork().store)

    def merge(self, receipts: Receipts) -> None:
        own = self.place.store()
        copies = [store for identity, store in receipts if identity == self.place.identity and store is not own]
        with self.place.explaining():
            self._session.merge(*(store.session for store in (own, *copies)))


class SessionDraft:
    """A Zarr array that is being saved in an Icechunk session, which its owner commits. It is a `Save`."""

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
        self._outer, witness = Fork(place.store()), objects.key_of(folder, "zarr.json")
        if old is not None:
            self._outer.place.request(lambda store: store.delete(witness))
        objects.write(self._outer.place, witness, stored["zarr.json"].to_bytes())
        self._inner = Fork(self._outer.place.store())
        self.devices_reach = objects.devices_reach(self._inner.place.store())
        self.for_devices = StoreWriter.of(
            array, folder, whole(options.shape), options.dtype, memory, place=self._inner.place, witness=witness
        )

    def _member(self, path: str) -> Any:
        import zarr

        with suppress(FileNotFoundError):
            return zarr.open(self._place.store(), mode="r+", path=path, zarr_format=3)

    def commit(self, receipts: Receipts = ()) -> None:
        self._inner.merge(receipts)
        self._outer.merge(())
        for path, attributes in self._options.group_attributes.items():
            self._member(path).update_attributes(attributes)

    def finish(self, refreshed: set[str]) -> None:
        """Icechunk has no consolidated metadata, and collects its own garbage."""

    def discard(self) -> None:
        """The session has not seen the chunks."""
