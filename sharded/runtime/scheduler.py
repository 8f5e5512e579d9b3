"""The runtime on the driver: plans a graph, sends each device one call, and records what they now hold."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

import numpy as np

from sharded.graph.node import Node
from sharded.graph.placing import StaleArrayError
from sharded.graph.primitives import KNOWN
from sharded.planner.plan import Plan, describe, describe_site
from sharded.planner.planning import CACHED_BLUEPRINTS, Blueprint, Planner
from sharded.planner.snapshot import Snapshot
from sharded.planner.stages import Write
from sharded.runtime import uploads
from sharded.runtime.backend import COMPUTE_THREAD_PREFIX, Backend, Host, Peers
from sharded.runtime.dispatch import Call, Dispatcher, Held
from sharded.runtime.execution import Order
from sharded.runtime.local_backend import LocalBackend
from sharded.runtime.progress import watching
from sharded.runtime.settings import Settings
from sharded.runtime.worker import Worker
from sharded.sharding.box import Box, as_slices
from sharded.sharding.mesh import Fleet
from sharded.sharding.placement import Placement, layout_of
from sharded.storage import Draft

RIDES_ON_REPLY = 64 << 10
"""A result up to this size that the user asks for comes back with the run, and the driver remembers it."""


def _make_worker(settings: Settings, device: int, hosts: Sequence[Host], peers: Peers) -> Worker:
    return Worker(device, settings.limits(hosts), peers, settings.spill_dir)


def _start_backend(settings: Settings) -> Backend:
    factory = functools.partial(_make_worker, settings)
    if settings.backend == "local":
        return LocalBackend(factory, settings.devices)
    from sharded.runtime.ray_backend import RayBackend

    return RayBackend(factory, settings.devices, settings.address, settings.memory_limit)


class Runtime:
    def __init__(self, settings: Settings) -> None:
        backend = _start_backend(settings)
        self.settings, self.limits = settings, settings.limits(backend.hosts)
        self.fleet = Fleet([(host.node, host.pid) for host in backend.hosts], settings.split_above)
        self.dispatcher = Dispatcher(backend)
        self._planner = Planner(self.limits)
        self._sent: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        """The blueprints that each device remembers."""

    def close(self) -> None:
        self.dispatcher.close()

    def upload(self, value: np.ndarray, placement: Placement) -> Node:
        node = Node(KNOWN, (), value.shape, value.dtype, placement)
        self._check([node])
        node.held = uploads.upload(self.dispatcher, self.limits, value, layout_of(placement, value.shape))
        return node

    def explain(self, nodes: Sequence[Node]) -> Plan:
        self._check(nodes)
        with self.dispatcher.lock:
            snapshot = Snapshot(nodes)
            return describe(self._planner.blueprint(snapshot.structure), snapshot, self.limits)

    def compute(self, nodes: Sequence[Node], fetch: bool = False) -> None:
        """Makes the nodes known. With `fetch`, small ones come home as well."""
        self._check(nodes)
        with self.dispatcher.lock:
            if pending := [node for node in nodes if not node.is_known]:
                self._run(Snapshot(pending), fetch=fetch)

    def fetch(self, nodes: Sequence[Node]) -> list[np.ndarray]:
        """Arrays that the caller may keep and change."""
        if any(node.value is None for node in nodes):
            self.compute(nodes, fetch=True)
        values = []
        for node in nodes:
            if node.value is None:
                value = uploads.download(self.dispatcher, self.limits, node.held, node.dtype)
                if value.nbytes > RIDES_ON_REPLY:
                    values.append(value)
                    continue
                node.value = value
            values.append(node.value.copy())
        return values

    def write(self, nodes: Sequence[Node], drafts: Sequence[Draft]) -> None:
        self._check(nodes)
        writes = [Write(number, draft.chunks, draft.scratch_bytes) for number, draft in enumerate(drafts)]
        with self.dispatcher.lock:
            self._run(Snapshot([], [pair for pair in zip(nodes, writes) if pair[0].size]), drafts)

    def _check(self, nodes: Sequence[Node]) -> None:
        if self.dispatcher.closed or any(node.placement.fleet is not self.fleet for node in nodes):
            raise StaleArrayError
        if threading.current_thread().name.startswith(COMPUTE_THREAD_PREFIX):
            raise RuntimeError("a function that runs on a device must use NumPy, not sharded arrays")

    def _run(self, snapshot: Snapshot, drafts: Sequence[Draft] = (), fetch: bool = False) -> None:
        dispatcher, structure = self.dispatcher, snapshot.structure
        blueprint = self._planner.blueprint(structure)
        run = next(dispatcher.serials)
        held = {
            entry: Held(dispatcher, (run, read.slot), read.layout, read.block) for entry, read in blueprint.kept.items()
        }
        values: dict[int, np.ndarray] = {}
        riding: dict[int, list[tuple[int, Box]]] = defaultdict(list)
        for entry in structure.roots if fetch else ():
            node, read = snapshot.nodes[entry][0], blueprint.kept[entry]
            if node.nbytes <= RIDES_ON_REPLY:
                values[read.slot] = np.empty(node.shape, node.dtype)
                for device, box in uploads.first_owners(read.layout).items():
                    riding[device].append((read.slot, box))

        inputs = [each.name for each in snapshot.held]
        calls: list[Call] = []
        for device, free in dispatcher.take_frees(blueprint.devices).items():
            order = Order(run, blueprint.number, None, inputs, snapshot.arguments, drafts, riding[device], free)
            self._attach_schedule(order, device, blueprint)
            calls.append((device, "run", (order,)))
        try:
            with watching(dispatcher.backend, blueprint) as watch:
                for (device, _, _), reply in dispatcher.replies(calls, run=run, watch=watch):
                    for (slot, box), data in zip(riding[device], reply.fetched):
                        values[slot][(*as_slices(box), ...)] = data
        except BaseException as error:
            self._clean_up(run, blueprint, calls)
            _name_users_line(error, snapshot)
            raise
        if blueprint.leftovers:
            dispatcher.discard([(run, slot) for slot in blueprint.leftovers], blueprint.devices)

        for entry, nodes in enumerate(snapshot.nodes):
            for node in nodes:
                node.streamed = True
                if entry in held:
                    node.resolve(held[entry], KNOWN)
                    node.value = values.get(held[entry].name[1])

    def _attach_schedule(self, order: Order, device: int, blueprint: Blueprint) -> None:
        sent = self._sent[device]
        if blueprint.number not in sent:
            order.schedule, sent[blueprint.number] = blueprint.schedule, None
        sent.move_to_end(blueprint.number)
        if len(sent) > CACHED_BLUEPRINTS:
            order.forget = [sent.popitem(last=False)[0]]

    def _clean_up(self, run: int, blueprint: Blueprint, calls: Sequence[Call]) -> None:
        """It is not known which devices got their order, or how far they came."""
        made = [(run, read.slot) for stage in blueprint.schedule.stages for read, _ in stage.outputs]
        for device, _, (order,) in calls:
            self._sent[device].pop(blueprint.number, None)
            self.dispatcher.discard([*made, *order.free], [device])


def _name_users_line(error: BaseException, snapshot: Snapshot) -> None:
    """An error on a device surfaces long after the call that caused it."""
    origin = vars(error).pop("sharded_origin", None)
    if origin is None:
        return
    where = f"in the operation at {describe_site(snapshot.nodes[origin][0].site, full=True)}"
    if len(error.args) == 1 and str(error) == error.args[0]:
        with contextlib.suppress(Exception):
            error.args = (f"{error} ({where})",)
    if where not in str(error):
        error.add_note(f"Raised on a device, {where}")
