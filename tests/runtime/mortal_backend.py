"""Local devices that can be lost, so that recovery is tested in milliseconds."""

import dataclasses
import os

from sharded.runtime.backend import DeviceLostError
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.protocol import FromDriver, message


class OnNodesOfTwo(LocalBackend):
    """Plans and transfers are those of a cluster."""

    per_node = 2

    def __init__(self, factory, devices):
        def worker(device, infos, peers):
            infos[:] = [dataclasses.replace(info, host=f"node-{i // self.per_node}") for i, info in enumerate(infos)]
            return factory(device, infos, peers)

        super().__init__(worker, devices)


class MortalBackend(OnNodesOfTwo):
    def __init__(self, factory, devices):
        super().__init__(factory, devices)
        self._factory, self._lost = factory, {}
        self._dead_nodes = set()
        self.calls = []
        self.fuses = {}
        """For a device: after how many more calls to any device it is lost."""

    def lose(self, *devices):
        self._lost.update(dict.fromkeys(devices, "it was unplugged"))

    def lose_nodes_of(self, *devices):
        """Their successors go to new hosts, whose disks have nothing."""
        self._dead_nodes |= {self.devices[device].host for device in devices}
        self.lose(*(device for device, info in enumerate(self.devices) if info.host in self._dead_nodes))

    def resize(self, devices, factory, memory):
        added = range(len(self.devices), devices)
        self.devices = self.devices[:devices] + [
            dataclasses.replace(self.devices[0], host=f"node-{i // self.per_node}") for i in added
        ]
        self._workers[devices:], self._factory = [], factory
        self._workers += [factory(device, self.devices, self) for device in added]

    def lost_devices(self):
        return dict(self._lost)

    def replace(self, devices):
        for device in {*devices, *self._lost}:
            self.result(super().submit(device, message(FromDriver.close)))
            info = self.devices[device]
            host = f"{info.host}+" if info.host in self._dead_nodes else info.host
            self.devices[device] = dataclasses.replace(info, host=host, pid=info.pid + os.getpid())
            self._workers[device] = self._factory(device, self.devices, self)
        self._lost.clear()

    def submit(self, device, sent):
        self.calls.append(sent.method)
        self.lose(*(each for each, calls in self.fuses.items() if not calls))
        self.fuses = {each: calls - 1 for each, calls in self.fuses.items() if calls}
        if device not in self._lost or sent.method == "close":
            return super().submit(device, sent)
        failed = self.interject(device, message(FromDriver.progress))
        failed.error = DeviceLostError(device, self._lost[device])
        return failed

    def request(self, device, sent):
        if device in self._lost:
            raise DeviceLostError(device, "it was unplugged")
        return super().request(device, sent)
