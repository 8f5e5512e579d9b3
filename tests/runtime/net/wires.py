"""Devices' ends of the network on real sockets, a relay to put between them, and certificates."""

import contextlib
import datetime
import ipaddress
import socket
import threading
import time

import numpy as np

from sharded.runtime.device.state import DeviceState
from sharded.runtime.net.peer_rpc import Endpoint, TcpPeers
from sharded.stages.limits import Limits
from tests.runtime.fake_worker import FakeWorker

SECRET = b"secret"
UNPROBED = ("127.0.0.1", 0)
"""Stands for Ray's port where `liveness.QUIET_SECONDS` outlasts the test."""


class WaitingWorker(FakeWorker):
    """Its `after` waits as a read of an array does that is not made yet."""

    def __init__(self, device, peers):
        super().__init__(device, [], peers)
        self.state = DeviceState(device, Limits(1 << 30, 1 << 20, ("here",)), peers, None)
        self.askers = set()

    def after(self, stage, asker, nbytes=0):
        self.askers.add(asker)
        self.state.wait_until_passed((0, stage))
        return np.full(nbytes, self.device, np.uint8)

    def reach(self, stage):
        self.state.pass_to((0, stage))


def start(device, **options):
    worker = WaitingWorker(device, TcpPeers("127.0.0.1", SECRET, **options))
    worker.peers.serve(worker)
    return worker


def wire(workers, addresses=None):
    endpoints = [Endpoint(address, UNPROBED) for address in addresses or [each.peers.address for each in workers]]
    for worker in workers:
        worker.peers.set_endpoints(endpoints)
    return workers


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Relay:
    """Passes connections on to an address, and records what crosses. It can cut them."""

    def __init__(self, target):
        self.target, self.streams, self.sockets = target, [], []
        self.cuts, self.cut_after = 0, 0
        """So many more connections are cut once they have carried so many bytes one way."""
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def cut(self, sockets=None):
        for each in sockets or list(self.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        while True:
            pair = [listener.accept()[0]]
            try:
                pair.append(socket.create_connection(self.target))
            except OSError:
                return listener.close(), self.cut(pair)
            self.sockets += pair
            for ends in pair, pair[::-1]:
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        self.streams.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                stream += data
                if self.cuts and len(stream) > self.cut_after:
                    self.cuts -= 1
                    break
                target.sendall(data)
        self.cut([source, target])
        source.close()


def certificates(folder, name="127.0.0.1", as_dns=False, trusts=None):
    """The environment of a node with Ray's TLS, whose certificate a new authority has signed."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def issue(subject, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
        issuer, owner = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (folder.name, subject))
        builder = x509.CertificateBuilder(
            issuer, owner, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return builder.add_extension(extension, False).sign(authority, hashes.SHA256()).public_bytes(pem)

    pem, (authority, key) = serialization.Encoding.PEM, (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = [x509.DNSName(each) if as_dns else x509.IPAddress(ipaddress.ip_address(each)) for each in name.split()]
    files = {
        "RAY_TLS_CA_CERT": issue(folder.name, authority, x509.BasicConstraints(True, None)),
        "RAY_TLS_SERVER_CERT": issue("node", key, x509.SubjectAlternativeName(names)),
        "RAY_TLS_SERVER_KEY": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }
    if trusts:
        with open(trusts["RAY_TLS_CA_CERT"], "rb") as file:
            files["RAY_TLS_CA_CERT"] += file.read()
    folder.mkdir(exist_ok=True)
    for variable, content in files.items():
        (folder / variable).write_bytes(content)
    return {"RAY_USE_TLS": "1"} | {variable: str(folder / variable) for variable in files}
