"""The smallest worker that a backend can host."""

import ctypes
import threading

import numpy as np

from sharded.runtime.protocol import Message


class FakeWorker:
    def __init__(self, device, infos, peers):
        self.device, self.devices, self.peers = device, infos, peers
        self.released = threading.Event()
        self.notes = []

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def run(self, function):
        return function(self)

    def echo(self, value=None):
        return value

    def number(self):
        return self.device

    def ask(self, device, method, *args):
        return self.peers.request(device, Message(method, args))

    def block(self):
        return self.released.wait(120)

    def release(self):
        self.released.set()

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)
        return "done"


def submit(backend, device, method, *args):
    return backend.submit(device, Message(method, args))


def call(backend, device, method, *args):
    return backend.result(submit(backend, device, method, *args))
