import errno
import pickle
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sharded.runtime.backend import DeviceLostError
from sharded.runtime.net import liveness, process_memory, server
from sharded.runtime.net.peer_rpc import Endpoint, TcpPeers
from sharded.runtime.net.serialization import RemoteTraceback, encode
from sharded.runtime.protocol import message
from tests.runtime.fake_worker import FakeWorker


@pytest.fixture
def silent_port():
    """Takes connections and says nothing, as a frozen process does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()


def connect(ray_address, secrets=(b"secret", b"secret")):
    ends = [TcpPeers("127.0.0.1", secret) for secret in secrets]
    workers = [FakeWorker(device, [], peers) for device, peers in enumerate(ends)]
    for peers, worker in zip(ends, workers):
        peers.set_endpoints([Endpoint(end.address, ray_address) for end in ends])
        peers.serve(worker)
    return workers


@pytest.fixture
def workers(silent_port):
    return connect(silent_port)


CUBE = np.random.default_rng(0).random((3, 400, 500))
ARRAYS = {
    "contiguous": CUBE,
    "column-major": np.asfortranarray(CUBE),
    "strided": CUBE[::-1, 1::2, ::3],
    "long strided rows": CUBE.reshape(2, -1)[:, ::2],
    "transposed": CUBE.transpose(1, 0, 2),
    "broadcast": np.broadcast_to(np.float32(7), (300, 1000)),
    "datetime": np.arange(50_000).astype("M8[s]"),
    "big-endian": CUBE.astype(">f4"),
    "structured": np.ones(9000, [("a", "i1"), ("b", "f8")]),
    "text": np.arange(9000).astype("U5"),
    "small": np.arange(5).astype("m8[D]"),
    "0-d": np.array(2.5),
    "empty": np.empty((0, 3)),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_arrays_go_there_and_back_outside_the_pickle(workers, array):
    assert len(encode(array).pickled) < 1000
    back = workers[0].ask(1, "echo", {"small": np.arange(3), "x": [array, array]})
    np.testing.assert_array_equal(back["x"][1], array, strict=True)
    np.testing.assert_array_equal(back["small"], np.arange(3))


@pytest.mark.parametrize("name", [name for name in ARRAYS if name != "empty"])
def test_a_neighbours_arrays_are_copied_into_place(workers, name):
    array = ARRAYS[name]
    out = np.zeros((3, *array.shape), array.dtype, order="F" if name == "contiguous" else "C")
    parts = [((0, ...), array), ((2, ...), array[::-1] if array.ndim else array)]
    if not workers[0].peers.borrow(1, out, message(FakeWorker.echo, parts)):
        pytest.skip("this machine keeps processes out of each other's memory")
    np.testing.assert_array_equal(out[0], array)
    np.testing.assert_array_equal(out[2], array[::-1] if array.ndim else array)
    assert not any(out[1].tobytes())
    assert workers[0].ask(1, "number") == 1


@pytest.mark.parametrize("view", [lambda x: x[::-1, ::-1], np.transpose, lambda x: x[:, 5:105]])
def test_a_neighbours_rows_reach_a_place_with_any_strides_in_batches(workers, view):
    out = view(np.zeros((2500, 300)))
    wider = np.random.default_rng(0).random((len(out), out.shape[1] + 7))
    if not workers[0].peers.borrow(1, out, message(FakeWorker.run, lambda worker: [((...,), wider[:, 7:])])):
        pytest.skip("this machine keeps processes out of each other's memory")
    np.testing.assert_array_equal(out, wider[:, 7:])


def test_the_memory_of_another_process_with_the_same_number_is_not_taken(workers, monkeypatch):
    def stranger(*args):
        loan, kept = process_memory.lend(*args)
        return loan._replace(token=(loan.token[0], b"not what is there")), kept

    monkeypatch.setattr(server, "lend", stranger)
    out = np.zeros_like(CUBE)
    assert not workers[0].peers.borrow(1, out, message(FakeWorker.echo, [((...,), CUBE)]))
    assert not out.any()
    np.testing.assert_array_equal(workers[0].ask(1, "echo", CUBE), CUBE)


def test_arrays_land_in_the_workers_buffers(workers):
    buffer = np.empty(CUBE.nbytes, np.uint8)
    workers[0].allocate = lambda nbytes: buffer
    assert np.shares_memory(workers[0].ask(1, "echo", CUBE), buffer)


def test_a_sent_array_is_let_go(workers):
    freed = threading.Event()

    def make():
        array = np.ones(100_000)
        weakref.finalize(array, freed.set)
        return array

    workers[1].make = make
    assert workers[0].ask(1, "make").sum() == 100_000
    assert freed.wait(30)


@pytest.mark.parametrize("side", [0, 1])
def test_a_failure_to_allocate_is_no_loss(workers, side):
    def disk_full(nbytes):
        raise OSError(28, "No space left on device")

    workers[side].allocate = disk_full
    with pytest.raises(OSError, match="No space"):
        workers[0].ask(1, "echo", [CUBE, CUBE + 1])
    assert workers[0].ask(1, "number") == 1


def test_a_blocked_request_holds_up_no_other(workers):
    with ThreadPoolExecutor(9) as pool:
        blocked = pool.submit(workers[0].ask, 1, "block")
        assert list(pool.map(lambda i: workers[0].ask(1, "echo", i), range(200))) == list(range(200))
        workers[0].ask(1, "release")
        assert blocked.result()


class Particular(ValueError):
    def __init__(self, index, size):
        super().__init__(f"{index} is not below {size}")
        self.index = index


class Slotted(IndexError):
    __slots__ = ("size",)

    def __init__(self, *, size):
        self.size = size

    def __str__(self):
        return f"not below {self.size}"


class Rewording(KeyError):
    def __init__(self, name):
        super().__init__(f"no {name}")


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(2, "No such file", "x.npy"),
        np.exceptions.AxisError(3, 2),
        DeviceLostError(5, "gone"),
        Particular(7, 3),
        Rewording("x"),
        Slotted(size=3),
        SystemExit(3),
    ],
    ids=repr,
)
def test_exceptions_arrive_as_themselves(workers, error):
    def explode():
        raise error

    workers[1].explode = explode
    with pytest.raises(type(error)) as caught:
        workers[0].ask(1, "explode")
    found = caught.value
    assert (type(found), found.args, str(found)) == (type(error), error.args, str(error))
    assert vars(found) == vars(error)
    assert isinstance(found.__cause__, RemoteTraceback) and "in explode" in str(found.__cause__)


def test_what_cannot_be_pickled_degrades(workers):
    def locked_argument(worker):
        raise IndexError("out of range", threading.Lock())

    def locked_class(worker):
        raise type("Locked", (ZeroDivisionError,), {"lock": threading.Lock()})("by zero")

    with pytest.raises(IndexError, match="out of range"):
        workers[0].ask(1, "run", locked_argument)
    with pytest.raises(ZeroDivisionError, match="Locked: by zero"):
        workers[0].ask(1, "run", locked_class)
    with pytest.raises((TypeError, pickle.PicklingError), match="pickle"):
        workers[0].ask(1, "run", lambda worker: threading.Lock())


def test_a_peer_with_another_secret_is_refused(silent_port):
    stranger, worker = connect(silent_port, (b"one", b"other"))
    with pytest.raises(DeviceLostError, match="secret"):
        stranger.ask(1, "release")
    assert not worker.released.is_set()


def test_a_caller_without_the_secret_is_hung_up_on(workers):
    with socket.create_connection(workers[1].peers.address, timeout=30) as connection:
        connection.sendall(bytes(64))
        assert len(connection.makefile("rb").read()) == 64  # its challenge and proof, then the end


def test_a_silent_peer_is_lost(workers, monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(liveness, "PATIENCE_SECONDS", 0.3)
    with pytest.raises(DeviceLostError, match="device 1 was lost: no answer"):
        workers[0].ask(1, "block")
    workers[1].release()


def test_a_closed_port_is_a_loss(workers):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        workers[0].peers.set_endpoints([Endpoint(closed.getsockname(), closed.getsockname())] * 2)
        with pytest.raises(DeviceLostError, match="cannot be reached"):
            workers[0].ask(1, "number")


def test_moving_a_device_wakes_its_callers_and_redirects_them(workers, silent_port):
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(workers[0].ask, 1, "run", lambda w: w.notes.append(1) or w.block())
        while not workers[1].notes:
            time.sleep(0.01)
        workers[0].peers.set_endpoints([Endpoint(workers[0].peers.address, silent_port)] * 2)
        with pytest.raises(DeviceLostError):
            blocked.result()
    assert workers[0].ask(1, "number") == 0
    workers[1].release()


def test_a_listener_outlasts_failed_accepts(silent_port, monkeypatch):
    accept, failures = socket.socket.accept, [errno.EMFILE, errno.ENOBUFS, errno.ENFILE, errno.EPROTO]

    def failing(listener):
        if failures:
            raise OSError(failures.pop(), "no room")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing)
    assert connect(silent_port)[0].ask(1, "echo", 7) == 7 and not failures


def test_requests_that_have_begun_end_in_any_order_or_are_dropped(workers):
    peers = workers[0].peers
    blocked, dropped = (peers.begin(1, message(FakeWorker.block)) for _ in range(2))
    del dropped
    assert peers.begin(1, message(FakeWorker.echo, 7))() == 7
    workers[1].release()
    assert blocked() is True
    assert not peers._peers[1].busy
