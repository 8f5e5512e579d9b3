"""The flows of a transfer: which device sends how much to which, and so the mesh axes and links that it uses."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharded.planner.traffic.box_table import BoxTable, holdings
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
        """`limits.sender` for each."""
        held, hosts = holdings(self.layout), limits.host_numbers
        if len(held.device) == len(self.layout.owners):  # no replicas, so nothing to choose
            return held.device[np.argsort(held.cell)][self.cell]
        counts = np.array(list(map(len, self.layout.owners)))
        owners, cells = np.concatenate(self.layout.owners), np.repeat(np.arange(len(counts)), counts)
        anywhere = owners[(np.cumsum(counts) - counts)[self.cell] + limits.turns[self.receiver] % counts[self.cell]]
        places = cells * len(hosts) + hosts[owners]
        order, wanted = np.argsort(places, kind="stable"), self.cell * len(hosts) + hosts[self.receiver]
        first, stop = (np.searchsorted(places[order], wanted, side) for side in ("left", "right"))
        near = order.take(first + self.receiver % np.maximum(1, stop - first), mode="clip")
        return np.where(first < stop, owners[near], anywhere)

    def mesh_axes(self, meshes: Sequence[Mesh]) -> tuple[str, ...]:
        """The axes along which some device is apart from all owners of its data, in the first mesh that has them."""
        held = holdings(self.layout)
        for mesh in meshes:
            ids = _device_ids(mesh)
            position = np.full(max(ids.max(), held.device[-1], self.receiver.max(initial=0)) + 1, -1)
            position[ids] = np.arange(mesh.size)
            if position[held.device].min() >= 0 and position[self.receiver].min(initial=0) >= 0:
                crossed = []
                for axis, (name, size) in enumerate(mesh.shape.items()):
                    index = position // math.prod(mesh.axis_sizes[axis + 1 :]) % size
                    reached = np.zeros((len(self.layout.owners), size), bool)
                    reached[held.cell, index[held.device]] = True
                    if not reached.take(self.cell * size + index[self.receiver]).all():
                        crossed.append(name)
                return tuple(crossed)
        return ()


@functools.lru_cache(maxsize=16)
def _device_ids(mesh: Mesh) -> np.ndarray:
    return mesh.device_ids.ravel()


def flows_of(transfer: Transfer) -> Flows:
    layout, received = transfer.source.layout, transfer.received
    held, receivers = holdings(layout), np.fromiter(received, np.int64)
    size = max(held.device[-1], transfer.requests.device.max()) + 1
    own_cell, wanted = np.full(size, -1), np.zeros(size)
    own_cell[held.device], wanted[receivers] = held.cell, np.fromiter(received.values(), float)
    requests = transfer.requests.rows(wanted[transfer.requests.device] > 0)
    first, spans = requests.cells_met(layout)
    if (total := int(spans.prod(axis=1).sum())) > MOST_FLOWS:
        receivers = np.random.default_rng(0).permutation(receivers)[: 1 + len(receivers) * MOST_FLOWS // total]
        chosen = np.isin(requests.device, receivers)
        requests, first, spans = requests.rows(chosen), first[chosen], spans[chosen]

    # Each axis that is cut multiplies the rows by the cells that they meet along it.
    row, cell = np.arange(len(spans)), np.zeros(len(spans), np.int64)
    elements = requests.length[:, np.array(layout.grid, np.int64) == 1].prod(axis=1)
    for axis, cuts in enumerate(layout.cuts):
        if len(cuts) == 2:
            continue
        counts, ends = spans[:, axis][row], np.array(cuts)
        position = np.arange(counts.sum()) + np.repeat(first[:, axis][row] + counts - np.cumsum(counts), counts)
        row, cell, elements = (np.repeat(own, counts) for own in (row, cell * (len(cuts) - 1), elements))
        along = BoxTable(row, *(column[:, axis][row, None] for column in requests[1:]))
        cell, elements = cell + position, elements * along.overlap(ends[position, None], ends[position + 1, None])

    receiver = requests.device[row]
    used = np.flatnonzero((elements > 0) & (own_cell[receiver] != cell))
    receiver, elements = receiver[used], elements[used]
    nbytes = elements * wanted[receiver] / np.bincount(receiver, elements)[receiver]
    return Flows(layout, receiver, cell[used], nbytes, len(received) / len(receivers))
