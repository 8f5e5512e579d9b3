"""Copies of arrays that outlast a device: in a shared folder, or on the disks of two hosts."""

from __future__ import annotations

import os
import secrets
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from sharded.runtime.device.checkpoint_io import HostFolder
from sharded.runtime.driver.dispatcher import Dispatcher, Held
from sharded.runtime.memory.spill import SpillFolder
from sharded.runtime.protocol import Copy, FromDriver, Place, message
from sharded.runtime.recovery.lineage import Checkpoint, Ledger, Lineage, Retained, ShardCopies, one_of
from sharded.sharding.box import Box, fit_block
from sharded.stages.limits import Limits

_PIECE_BYTES = 1 << 20
_EVERY_HOST = ""
"""Stands for the host of a file in the shared folder."""


class Checkpoints:
    """The driver's side of checkpoints: it takes, restores and repairs them. None of this counts in `sh.stats()`."""

    def __init__(self, dispatcher: Dispatcher, limits: Limits, ledger: Ledger, checkpoint_dir: str | None) -> None:
        self._dispatcher, self._limits, self._ledger = dispatcher, limits, ledger
        self._folder = SpillFolder(checkpoint_dir) if checkpoint_dir else None
        self._on_hosts: weakref.WeakSet[Checkpoint] = weakref.WeakSet()
        self._host_folder = HostFolder(ledger.folder)
        self.host_folder_name: str | None = None
        """None until a checkpoint has needed it."""
        self._devices_on: dict[str, list[int]] = {}
        self.note_hosts()

    @property
    def on_driver(self) -> bool:
        """A lone device has no other host to keep its checkpoints."""
        return self._folder is None and len(self._dispatcher.devices) == 1

    def open(self) -> None:
        """Makes the shared folder, and checks that every device can use it."""
        if self._folder is None:
            return
        self._folder.sweep_abandoned()
        path, backend = self._folder.path(), self._dispatcher.backend
        answers = [
            backend.submit(device, message(FromDriver.can_write_in, path)) for device in self._dispatcher.devices
        ]
        if blind := sorted({info.host for info, answer in zip(backend.devices, answers) if not backend.result(answer)}):
            raise FileNotFoundError(
                f"node {', '.join(blind)} cannot write in checkpoint_dir {os.path.dirname(path)}: "
                "give a folder that every node mounts at that path, as the same user"
            )

    def close(self) -> None:
        self._host_folder.release()
        if self._folder is not None:
            self._folder.remove()

    def take(self, arrays: Sequence[Held]) -> None:
        """Copies the arrays, and cuts their lineages there."""
        if self.on_driver:
            for held in arrays:
                held.lineage.cut(self._retain(held))
            return
        checkpoints = [Checkpoint(self._dispatcher, held.lineage, self._devices_on) for held in arrays]
        writes = []
        for held, checkpoint in zip(arrays, checkpoints):
            for part in checkpoint.parts:
                owner = part.owners[0]
                for writer in [owner] if self._folder else [owner, *self._partner(owner, part.owners)]:
                    writes.append((checkpoint, part, writer, writer if writer in part.owners else owner, held.name))
        self._write(writes)
        if not self._folder:
            self._on_hosts.update(checkpoints)
        for held, checkpoint in zip(arrays, checkpoints):
            held.lineage.cut(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> Held:
        if not all(part.files for part in checkpoint.parts):
            raise LookupError("every node that kept its checkpoint was lost (a checkpoint_dir would outlast them all)")
        return self._load(checkpoint, [(part.owners, self._readers(part)) for part in checkpoint.parts])

    def mend(self, held: Held) -> Held:
        """Makes an array whole again from its surviving replicas."""
        missing, cells = held.missing, held.layout.filled_owners
        sources = [(owners, dict.fromkeys(sorted(set(owners) - missing), held.name)) for owners in cells]
        return self._load(held.lineage, sources)

    def note_hosts(self) -> None:
        """Finds where the devices are. The files of a host that has none left are out of reach."""
        devices_on = defaultdict(list)
        for device, info in enumerate(self._dispatcher.backend.devices):
            devices_on[_EVERY_HOST if self._folder else info.host].append(device)
        self._devices_on.clear()  # in place: each checkpoint has it
        self._devices_on.update(devices_on)
        for checkpoint in self._on_hosts:
            for part in checkpoint.parts:
                part.files = {host: file for host, file in part.files.items() if host in devices_on}

    def repair(self) -> None:
        """Gives each shard that is down to one host a copy on a second, so that the next loss is survived too."""
        writes = []
        for checkpoint in self._on_hosts:
            for part in checkpoint.parts:
                if len(part.files) == 1:
                    readers = self._readers(part)
                    reader = one_of(list(readers), part.owners[0])
                    for writer in self._partner(reader, part.owners):
                        writes.append((checkpoint, part, writer, reader, readers[reader]))
        self._write(writes)

    def _readers(self, part: ShardCopies) -> dict[int, str]:
        return {device: file for host, file in part.files.items() for device in self._devices_on[host]}

    def _partner(self, device: int, owners: Collection[int]) -> list[int]:
        """A device on another host, if there is any; if possible, one that needs no network to read."""
        infos = self._dispatcher.backend.devices
        others = [other for other, info in enumerate(infos) if info.host != infos[device].host]
        others = [other for other in others if other in owners] or others
        return others and [one_of(others, device)]

    def _retain(self, held: Held) -> Retained:
        def read(box: Box) -> np.ndarray:
            ((_, reply),) = self._dispatcher.replies([(0, message(FromDriver.download, held.name, box))], counted=False)
            return reply.fetched[0]

        return Retained(self._ledger, held.layout.shape, held.lineage.dtype, read)

    def _write(self, writes: Sequence[tuple[Checkpoint, ShardCopies, int, int, Place]]) -> None:
        """Each write names a part, the device that writes its new copy, and the device and place to read from."""
        if not writes:
            return
        folder, infos = self._folder_for_files(), self._dispatcher.backend.devices
        copies, begun = [], []
        for checkpoint, part, writer, holder, source in writes:
            host = _EVERY_HOST if self._folder else infos[writer].host
            file = os.path.join(folder, f"checkpoint-{next(self._dispatcher.serials)}")
            part.begun.append((host, file))
            begun.append((part, host, file))
            copies.append((writer, self._copy(checkpoint, part.owners[0], holder, source, file)))
        self._run(copies)
        for part, host, file in begun:
            part.files[host] = file

    def _folder_for_files(self) -> str:
        if self._folder:
            return self._folder.path()
        self.host_folder_name = self.host_folder_name or f"checkpoints-{secrets.token_hex(8)}"
        self._host_folder.hold(self.host_folder_name)  # so that on this host it is safe while no device is alive
        return self.host_folder_name

    def _load(self, like: Checkpoint | Lineage, sources: Iterable[tuple[Sequence[int], Mapping[int, Place]]]) -> Held:
        """`sources` has the owners of each shard, and where each device that can read it finds it."""
        held = Held(self._dispatcher, (next(self._dispatcher.serials), 0), like.layout, like.block)
        copies = []
        for owners, places in sources:
            for owner in owners:
                holder = one_of(list(places), owner)
                copies.append((owner, self._copy(like, owner, holder, places[holder], held.name)))
        self._run(copies)
        return held

    def _copy(self, like: Checkpoint | Lineage, owner: int, holder: int, source: Place, target: Place) -> Copy:
        elements = min(_PIECE_BYTES, self._limits.transfer_bytes) // max(1, like.dtype.itemsize)
        piece = fit_block(like.layout.shape, elements, like.block)
        return Copy(holder, source, target, like.layout.boxes[owner], piece, like.block, like.dtype)

    def _run(self, copies: Iterable[tuple[int, Copy]]) -> None:
        by_device = defaultdict(list)
        for device, copy in copies:
            by_device[device].append(copy)
        run = next(self._dispatcher.serials)
        calls = [(device, message(FromDriver.copy, run, own)) for device, own in by_device.items()]
        list(self._dispatcher.replies(calls, run=run, counted=False))
