"""The flows of a transfer: which device sends how much to which, and so the mesh axes and links that it uses."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharded.planner.traffic.box_table import corners, holdings
from sharded.planner.traffic.transfers import Transfer
from sharded.sharding.layout import Layout
from sharded.sharding.mesh import Mesh
from sharded.stages.limits import Limits

MOST_FLOWS = 1 << 19
"""An all-to-all has a flow for every pair of devices. Above this many, some of the receivers stand for all."""


class Flows(NamedTuple):
    """Row `i`: `receiver[i]` fetches `bytes[i]` from one of the owners of a cell of `layout`."""

    layout: Layout
    receiver: np.ndarray
    cell: np.ndarray
    bytes: np.ndarray
    weight: float
    """How many receivers each of these stands for."""

    def senders(self, limits: Limits) -> np.ndarray:
        owners = self.layout.owners
        if len(owners) == len(self.layout.devices):  # no replicas, so nothing to choose
            return np.ravel(owners)[self.cell]
        return np.array([limits.sender(owners[c], r) for c, r in zip(self.cell.tolist(), self.receiver.tolist())])

    def mesh_axes(self, meshes: Sequence[Mesh]) -> tuple[str, ...]:
        """The axes along which some device is apart from all owners of its data, in the first mesh that has them."""
        held = holdings(self.layout)
        for mesh in meshes:
            ids = _device_ids(mesh)
            if np.isin(held.device, ids).all() and np.isin(self.receiver, ids).all():
                position = np.zeros(ids.max() + 1, np.int64)
                position[ids] = np.arange(mesh.size)
                crossed = []
                for axis, (name, size) in enumerate(mesh.shape.items()):
                    index = position // math.prod(mesh.axis_sizes[axis + 1 :]) % size
                    reached = np.zeros((len(self.layout.owners), size), bool)
                    reached[held.cell, index[held.device]] = True
                    if not reached[self.cell, index[self.receiver]].all():
                        crossed.append(name)
                return tuple(crossed)
        return ()


@functools.lru_cache(maxsize=16)
def _device_ids(mesh: Mesh) -> np.ndarray:
    return mesh.device_ids.ravel()


def flows_of(transfer: Transfer) -> Flows:
    layout, received = transfer.source.layout, transfer.received
    receivers = np.array(list(received))
    requests = transfer.requests.rows(np.isin(transfer.requests.device, receivers))
    if (total := int(requests.cells_met(layout)[1].prod(axis=1).sum())) > MOST_FLOWS:
        receivers = np.random.default_rng(0).permutation(receivers)[: 1 + len(receivers) * MOST_FLOWS // total]
        requests = requests.rows(np.isin(requests.device, receivers))

    first, spans = requests.cells_met(layout)
    counts = spans.prod(axis=1)
    row = np.repeat(np.arange(len(counts)), counts)
    rest, cell = np.arange(len(row)) - (np.cumsum(counts) - counts)[row], np.zeros_like(row)
    for axis, parts in enumerate(layout.grid):
        rest, offset = np.divmod(rest, spans[row, axis])
        cell = cell * parts + first[row, axis] + offset

    held, requests = holdings(layout), requests.rows(row)
    size = max(held.device[-1], *received) + 1
    own_cell, wanted = np.full(size, -1), np.zeros(size)
    own_cell[held.device], wanted[list(received)] = held.cell, list(received.values())
    elements = requests.overlap(*corners(layout, cell))
    used = (elements > 0) & (own_cell[requests.device] != cell)
    receiver, elements = requests.device[used], elements[used]
    nbytes = elements * wanted[receiver] / np.bincount(receiver, elements)[receiver]
    return Flows(layout, receiver, cell[used], nbytes, len(received) / len(receivers))
