"""A device's threads and connections stay bounded, and every call gets through, on real sockets."""

import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sharded.runtime.backend import DeviceLostError
from sharded.runtime.device.state import RunAbortedError
from sharded.runtime.net import descriptors, liveness, peer_rpc, process_memory, server
from sharded.runtime.net.channel import Caller, Channel
from sharded.runtime.net.driver_rpc import Call, Connection, Switchboard
from sharded.runtime.protocol import Message, message
from tests.runtime.drivers import succeed
from tests.runtime.fake_worker import FakeWorker
from tests.runtime.net.wires import SECRET, Relay, WaitingWorker, eventually, start, wire

DATA = np.random.default_rng(0).random(300_000)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 100)
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.05)


def test_threads_and_descriptors_stay_bounded_from_16_to_128_peers():
    succeed(
        """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        from sharded.runtime.net import descriptors, liveness, peer_rpc
        from tests.runtime.net.wires import eventually, start, wire

        liveness.QUIET_SECONDS = 100

        def be_device(pipe):
            worker, process = start(0), psutil.Process()
            pipe.send((worker.peers.address, process.num_threads(), process.num_fds()))
            while addresses := pipe.recv():
                wire([worker], addresses)
                peers = range(1, len(addresses))
                assert [worker.ask(peer, "number") for peer in peers] == list(peers)
                eventually(lambda: worker.askers >= {(len(peers), peer) for peer in peers})
                pipe.send((process.num_threads(), process.num_fds()))
                worker.reach(len(peers))

        pipe, other_end = multiprocessing.Pipe()
        (device := multiprocessing.get_context("fork").Process(target=be_device, args=[other_end], daemon=True)).start()
        other_end.close()
        address, threads, files = pipe.recv()
        descriptors.make_room(1500, "the peers")
        crowd, seen = [], {}
        for count in 16, 64, 128:
            crowd += [start(number) for number in range(len(crowd) + 1, count + 1)]
            wire(crowd, addresses := [address, *(each.peers.address for each in crowd)])
            pipe.send(addresses)
            with ThreadPoolExecutor(count) as pool:  # all wait at once, and each has been called
                answers = pool.map(lambda each: each.ask(0, "after", count, (count, each.device), 1000), crowd)
                assert pipe.poll(60)
                seen[count] = pipe.recv()
                assert all(len(answer) == 1000 for answer in answers)
        assert {each for each, _ in seen.values()} == {threads}, seen
        assert seen[16][1] <= files + 32 and seen[128][1] <= files + 2 * peer_rpc.MOST_CONNECTIONS == files + 128, seen
        """
    )


def test_more_waiting_peers_than_the_cap_do_not_keep_out_the_one_that_frees_them():
    owner, *others = wire([start(device, most_connections=2) for device in range(8)])
    with ThreadPoolExecutor(7) as pool:
        answers = [pool.submit(each.ask, 0, "after", 1, each.device, 10) for each in others[1:]]
        eventually(lambda: len(owner.askers) == 6)
        assert len(owner.peers._server._peers) <= 2 and len(owner.state._waiting) <= 2
        others[0].ask(0, "reach", 1)
        assert [len(answer.result(60)) for answer in answers] == [10] * 6
    assert not owner.state._waiting


def test_devices_that_all_wait_for_one_another_finish():
    """Replies that nobody reads yet fill the sockets, and requests for the next stage come early."""
    workers = wire([start(device, most_connections=3) for device in range(5)])

    def work(worker):
        others = [(worker.device + step) % 5 for step in range(1, 5)]
        for stage in range(1, 5):
            worker.reach(stage)
            ask = message(WaitingWorker.after, stage, worker.device, 8 << 20 if stage == 2 else 9)
            waits = [worker.peers.begin(other, ask) for other in others]
            assert [wait()[-1] for wait in reversed(waits)] == others[::-1]
            assert len(worker.peers._idle) <= 3

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, workers, timeout=60))


def test_a_parked_request_takes_no_thread_and_ends_with_its_run_or_its_caller():
    caller, owner = wire([start(0), start(1)])
    threads = threading.active_count()
    waits = [caller.peers.begin(1, message(WaitingWorker.after, 1, number)) for number in range(20)]
    eventually(lambda: len(owner.state._waiting) == 20)
    assert caller.ask(1, "number") == 1 and threading.active_count() <= threads
    del waits[1:]
    eventually(lambda: len(owner.state._waiting) == 1)
    owner.state.abort(0)
    with pytest.raises(RunAbortedError):
        waits[0]()


def test_a_quick_message_passes_when_all_threads_are_busy():
    caller, owner = wire([start(0), start(1)])
    owner.progress = lambda: "here"
    waits = [caller.peers.begin(1, message(FakeWorker.block)) for _ in range(server.ANSWERING_THREADS + 2)]
    eventually(lambda: len(owner.peers._server._jobs) == 2)
    assert caller.ask(1, "progress") == "here"
    owner.release()
    assert all(wait() for wait in waits)


def test_connections_that_never_authenticate_are_limited_in_number_and_time(monkeypatch):
    monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 0.4)
    caller, owner = wire([start(0), start(1)])
    silent = [socket.create_connection(owner.peers.address, timeout=60) for _ in range(3 * server.MOST_STRANGERS)]
    assert caller.ask(1, "number") == 1 and len(owner.peers._server._strangers) <= server.MOST_STRANGERS
    for connection in silent:
        with connection:
            assert len(connection.makefile("rb").read()) == 32  # the challenge, then the end


def test_a_caller_that_stands_still_in_its_handshake_tries_again(monkeypatch):
    monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 0.2)
    caller, owner = wire([start(0), start(1)])
    introduce, attempts = Channel.introduce, []

    def late_at_first(channel, *args):
        attempts.append(channel)
        if len(attempts) == 1:
            eventually(lambda: owner.peers._server._strangers)
            eventually(lambda: not owner.peers._server._strangers)
        introduce(channel, *args)

    monkeypatch.setattr(Channel, "introduce", late_at_first)
    assert caller.ask(1, "number") == 1 and len(attempts) >= 2


@pytest.fixture
def relayed():
    caller, owner = start(0), start(1)
    relay = Relay(owner.peers.address)
    wire([caller], [caller.peers.address, relay.address])
    return caller, owner, relay


@pytest.mark.parametrize("after", [0, 40, 100, 1_000_000])
def test_a_cut_connection_costs_a_retry(relayed, after):
    caller, owner, relay = relayed
    owner.data, relay.cuts, relay.cut_after = lambda: DATA, 3, after
    np.testing.assert_array_equal(caller.ask(1, "data"), DATA)
    assert not relay.cuts and any(DATA[:9].tobytes() in stream for stream in relay.streams)


def test_a_device_whose_connections_are_always_cut_is_lost(relayed, monkeypatch):
    monkeypatch.setattr(liveness, "PATIENCE_SECONDS", 0.01)
    caller, owner, relay = relayed
    owner.data, relay.cuts, relay.cut_after = lambda: DATA, 1000, 100_000
    with pytest.raises(DeviceLostError, match="its connection"):
        caller.ask(1, "data")
    assert relay.cuts == 1000 - peer_rpc._MOST_FAILURES


def test_the_driver_does_not_call_a_device_again_that_hung_up_between_calls(relayed):
    """Its host may be gone, and each of the host's devices would then keep the driver waiting for a connection."""
    relay, board, opened, causes = relayed[2], Switchboard(), [], []

    def connect():
        opened.append(channel := Channel.to(relay.address, 1, None))
        channel.introduce(SECRET, Caller.DRIVER)
        return channel

    def ask():
        connection.send(call := Call(), peer_rpc.encode_call(Message("number", ())))
        eventually(lambda: board.exchange(0) or call.reply)

    connection = Connection(board, connect, causes.append)
    ask()
    relay.cut()
    eventually(lambda: board.exchange(0) or not board.selector.get_map())
    assert not causes
    ask()
    assert len(causes) == len(opened) == 1


def test_what_was_copied_under_a_loan_that_ended_is_copied_again(relayed, monkeypatch):
    caller, owner, relay = relayed
    lent, out = [], np.zeros_like(DATA)
    owner.data = lambda: lent.append(DATA.copy()) or [((...,), lent[-1])]
    ask, batches = Message("data", ()), process_memory._batches
    if not caller.peers.borrow(1, out, ask):
        pytest.skip("this machine keeps processes out of each other's memory")

    def cut_once(*args):
        monkeypatch.setattr(process_memory, "_batches", batches)
        relay.cut()
        assert recalled.wait(60)
        lent[-1][:] = -1  # as when the buffer is used again
        return batches(*args)

    recalled = threading.Event()
    monkeypatch.setattr(
        server, "recall", lambda kept: (process_memory.recall(kept), kept[0] is lent[0] or recalled.set())
    )
    monkeypatch.setattr(process_memory, "_batches", cut_once)
    assert caller.peers.borrow(1, out, ask) and len(lent) == 3
    np.testing.assert_array_equal(out, DATA)


def test_direct_copies_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("SHARDED_DIRECT_COPIES", "0")
    caller, _ = wire([start(0), start(1)])
    assert not caller.peers.borrow(1, np.empty_like(DATA), message(FakeWorker.echo, [((...,), DATA)]))


def test_devices_outlast_a_lack_of_descriptors():
    succeed(
        """
        import contextlib, resource, threading
        from sharded.runtime.net import liveness
        from tests.runtime.net.wires import start, wire

        liveness.QUIET_SECONDS = 100
        workers = wire([start(device) for device in range(3)])
        assert workers[0].ask(1, "number") == 1
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        with contextlib.suppress(OSError):
            while True:
                files.append(open(os.devnull))
        assert workers[0].ask(2, "number") == 2  # idle connections make way
        files.pop().close()
        threading.Timer(0.2, files.pop().close).start()  # until then, the caller has the last one
        assert workers[1].ask(0, "number") == 0
        """
    )


def test_the_file_limit_is_raised_or_named(monkeypatch):
    limits = [(100, 50_000)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    descriptors.make_room(2500, "500 devices")
    assert limits[-1][0] > 2500 and limits[-1][1] == 50_000
    with pytest.raises(RuntimeError, match=r"may open 50,000 files.* for 10,000 devices.*ulimit"):
        descriptors.make_room(50_000, "10,000 devices")


def test_the_driver_probes_a_hosts_processes_in_turns_without_threads(monkeypatch):
    ports = [socket.socket() for _ in range(20)]
    for port in ports:
        port.bind(("127.0.0.1", 0))  # and refuses
    suspects, watch, threads = (
        dict(enumerate(port.getsockname() for port in ports)),
        liveness.Watch(),
        threading.active_count(),
    )
    found = {}
    eventually(lambda: found.update(watch.look(suspects)) or len(found) == liveness.PROBES_PER_HOST)
    assert not watch.look(suspects) and threading.active_count() <= threads
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 0.01)
    eventually(lambda: found.update(watch.look(suspects)) or found == dict.fromkeys(suspects, liveness.ENDED))
    for port in ports:
        port.close()
