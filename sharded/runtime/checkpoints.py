"""Copies of arrays that outlast a device: in a shared folder, or on the disks of two devices."""

from __future__ import annotations

import os
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sharded.runtime.dispatch import Dispatcher, Held
from sharded.runtime.recipes import Ledger, Recipe, Retained
from sharded.runtime.spill import SpillFolder
from sharded.runtime.vault import Copy, Place
from sharded.sharding.box import Box, fit_block
from sharded.stages.ir import Limits

_PIECE_BYTES = 1 << 20


@dataclass
class _Part:
    """The file of one shard."""

    file: str
    owners: Sequence[int]
    keepers: list[int] = field(default_factory=list)
    """The devices that have the whole file. In a shared folder, the one that wrote it."""
    writers: set[int] = field(default_factory=set)
    """The devices that may have begun one."""


class Checkpoint:
    def __init__(self, dispatcher: Dispatcher, recipe: Recipe, folder: str) -> None:
        self._dispatcher = dispatcher
        self.layout, self.block, self.dtype = recipe.layout, recipe.block, recipe.dtype
        prefix = os.path.join(folder, f"checkpoint-{next(dispatcher.serials)}")
        self.parts = [
            _Part(f"{prefix}-{owners[0]}", owners) for owners in self.layout.owners if all(self.layout.boxes[owners[0]])
        ]

    def __del__(self) -> None:
        for part in getattr(self, "parts", ()):
            self._dispatcher.discard([part.file], tuple(part.writers))


class Checkpoints:
    """Takes, restores and repairs them. None of this counts in `sh.stats()`."""

    def __init__(self, dispatcher: Dispatcher, limits: Limits, ledger: Ledger, checkpoint_dir: str | None) -> None:
        self._dispatcher, self._limits, self._ledger = dispatcher, limits, ledger
        self._folder = SpillFolder(checkpoint_dir) if checkpoint_dir else None
        self._on_devices: weakref.WeakSet[Checkpoint] = weakref.WeakSet()
        self.on_driver = not checkpoint_dir and len(limits.nodes) == 1
        """A lone device has no other to keep its checkpoints."""

    def open(self) -> None:
        """Makes the shared folder, and checks that every device can use it."""
        if self._folder is None:
            return
        self._folder.sweep_abandoned()
        path, backend = self._folder.path(), self._dispatcher.backend
        answers = [backend.submit(device, "can_write_in", path) for device in range(len(backend.hosts))]
        if blind := sorted({host.node for host, answer in zip(backend.hosts, answers) if not backend.result(answer)}):
            raise FileNotFoundError(
                f"node {', '.join(blind)} cannot write in checkpoint_dir {os.path.dirname(path)}: "
                "give a folder that every node mounts at that path, as the same user"
            )

    def close(self) -> None:
        if self._folder is not None:
            self._folder.remove()

    def take(self, arrays: Sequence[Held]) -> None:
        """Cuts the arrays' recipes."""
        if self.on_driver:
            for held in arrays:
                held.recipe.cut(self._retain(held))
            return
        folder = self._folder.path() if self._folder else ""
        checkpoints = [Checkpoint(self._dispatcher, held.recipe, folder) for held in arrays]
        writes = []
        for held, checkpoint in zip(arrays, checkpoints):
            for part in checkpoint.parts:
                owner = part.owners[0]
                for keeper in [owner] if folder else [owner, self._partner(owner, part.owners)]:
                    writes.append((checkpoint, part, keeper, keeper if keeper in part.owners else owner, held.name))
        self._write(writes)
        if not folder:
            self._on_devices.update(checkpoints)
        for held, checkpoint in zip(arrays, checkpoints):
            held.recipe.cut(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> Held:
        sources = []
        for part in checkpoint.parts:
            if not part.keepers:
                raise LookupError(
                    "both devices that kept its checkpoint were lost (a checkpoint_dir would outlast them all)"
                )
            sources.append((part.owners, part.owners if self._folder else part.keepers, part.file))
        return self._load(checkpoint, sources)

    def mend(self, held: Held) -> Held:
        """Makes an array whole again from its surviving replicas."""
        missing, layout = held.missing, held.layout
        cells = [owners for owners in layout.owners if all(layout.boxes[owners[0]])]
        return self._load(held.recipe, [(owners, sorted(set(owners) - missing), held.name) for owners in cells])

    def forget_keeper(self, device: int) -> None:
        for checkpoint in self._on_devices:
            for part in checkpoint.parts:
                part.keepers = [keeper for keeper in part.keepers if keeper != device]

    def repair(self) -> None:
        """Gives each file that has lost a keeper a second one, so that the next loss is survived too."""
        self._write(
            [
                (checkpoint, part, self._partner(part.keepers[0], part.owners), part.keepers[0], part.file)
                for checkpoint in self._on_devices
                for part in checkpoint.parts
                if len(part.keepers) == 1
            ]
        )

    def _partner(self, device: int, owners: Collection[int]) -> int:
        """A device that is unlikely to be lost with this one; if possible, one that needs no network to read."""
        hosts = self._dispatcher.backend.hosts
        others = [other for other, host in enumerate(hosts) if host.node != hosts[device].node]
        others = others or [other for other in range(len(hosts)) if other != device]
        others = [other for other in others if other in owners] or others
        return others[device % len(others)]

    def _retain(self, held: Held) -> Retained:
        def read(box: Box) -> np.ndarray:
            ((_, reply),) = self._dispatcher.replies([(0, "download", (held.name, box))], counted=False)
            return reply.fetched[0]

        return Retained(self._ledger, held.layout.shape, held.recipe.dtype, read)

    def _write(self, writes: Sequence[tuple[Checkpoint, _Part, int, int, Place]]) -> None:
        """Each write names a part, its new keeper, and the device and place to read from."""
        for _, part, keeper, _, _ in writes:
            part.writers.add(keeper)
        self._run(
            (keeper, self._copy(checkpoint, part.owners[0], holder, source, part.file))
            for checkpoint, part, keeper, holder, source in writes
        )
        for _, part, keeper, _, _ in writes:
            part.keepers.append(keeper)

    def _load(self, like: Checkpoint | Recipe, sources: Iterable[tuple[Sequence[int], Sequence[int], Place]]) -> Held:
        """`sources` has the owners of each shard, the devices that can read it, and where."""
        held = Held(self._dispatcher, (next(self._dispatcher.serials), 0), like.layout, like.block)
        self._run(
            (owner, self._copy(like, owner, owner if owner in holders else holders[0], source, held.name))
            for owners, holders, source in sources
            for owner in owners
        )
        return held

    def _copy(self, like: Checkpoint | Recipe, owner: int, holder: int, source: Place, target: Place) -> Copy:
        elements = min(_PIECE_BYTES, self._limits.transfer_bytes) // max(1, like.dtype.itemsize)
        piece = fit_block(like.layout.shape, elements, like.block)
        return Copy(holder, source, target, like.layout.boxes[owner], piece, like.block, like.dtype)

    def _run(self, copies: Iterable[tuple[int, Copy]]) -> None:
        by_device = defaultdict(list)
        for device, copy in copies:
            by_device[device].append(copy)
        run = next(self._dispatcher.serials)
        calls = [(device, "copy", (run, own)) for device, own in by_device.items()]
        for _ in self._dispatcher.replies(calls, run=run, counted=False):
            pass
