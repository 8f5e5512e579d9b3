"""The rounds of cluster/fault_rounds.py on simulated devices, where a fault can come between any two messages.

`SHARDED_TEST_ROUNDS=200 pytest tests/runtime/recovery/test_double_faults.py` plays so many of each program.
"""

import errno
import gc
import itertools
import os
import sys

import numpy as np
import pytest
import zarr

import sharded as sh
from cluster.faults import workloads
from cluster.faults.draw import BRIEF, COST_A_NODE, Round
from cluster.faults.haste import Factory
from cluster.faults.verdict import Failure, documented
from cluster.faults.workloads import DEVICES, STORES, WORKLOADS, Files, bits_of, contents
from sharded.runtime import scheduler
from sharded.runtime.backend import DeviceLostError
from sharded.runtime.device.checkpoint_io import CheckpointFiles
from sharded.runtime.recovery import checkpoint_policy
from sharded.storage import begin_save
from sharded.storage.npy import NpyDraft
from sharded.storage.zarr.writers import FolderWriter
from tests.runtime.mortal_backend import MortalBackend

ROUNDS = int(os.environ.get("SHARDED_TEST_ROUNDS", "1"))
SEED = int(os.environ.get("SHARDED_TEST_SEED", "0"))


class Faulty(MortalBackend):
    """Every call, request and write is a moment at which a fault may strike."""

    per_node = 1

    def __init__(self, factory, devices):
        super().__init__(factory, devices)
        self.full = set()
        self.arm((), 0)

    def arm(self, faults, moments):
        self.moments, self._faults, self._due = itertools.count(), list(faults), {}
        self.full.clear()
        for fault in faults:
            if fault.moment.phase == "work":
                self._due.setdefault(int(fault.moment.fraction * moments), []).append(fault)

    def tick(self):
        for fault in self._due.pop(next(self.moments), ()):
            if fault.kind.startswith("fill"):
                self.full.add(fault.kind)
            elif fault.kind not in BRIEF and fault.node < len(self.devices):
                (self.lose_nodes_of if fault.kind in COST_A_NODE else self.lose)(fault.node)

    def _have_started(self):
        now, faults, self._faults = next(self.moments) + 1, self._faults, []
        for fault in faults:
            if fault.moment.phase != "work":
                delay = int(fault.moment.fraction * (8 if fault.moment.phase == "start" else 100))
                self._due.setdefault(now + delay, []).append(fault)

    def replace(self, devices):
        super().replace(devices)
        self._have_started()

    def resize(self, devices, factory, memory):
        super().resize(devices, factory, memory)
        self._have_started()

    def submit(self, device, sent):
        self.tick()
        ticket = super().submit(device, sent)
        ticket.device = device if sent.method != "close" else None
        return ticket

    def request(self, device, sent):
        self.tick()
        return super().request(device, sent)

    def result(self, ticket):
        """A device that was lost in a call goes on with it, as one that is cut off does, but is not heard."""
        if (device := getattr(ticket, "device", None)) in self._lost:
            ticket.error = None
            raise DeviceLostError(device, self._lost[device])
        return super().result(ticket)


@pytest.fixture
def start(stopped, monkeypatch, tmp_path):
    backends = []

    def start(setup, devices):
        sh.shutdown()
        monkeypatch.setattr(scheduler, "_start_backend", lambda s: Faulty(Factory(s), devices))
        checkpoints = tmp_path / "checkpoints" if setup.has_checkpoint_dir else None
        running = sh.init(devices, spill_dir=tmp_path / "spill", checkpoint_dir=checkpoints, **workloads.OPTIONS)
        backends[:] = [running._runtime.dispatcher.backend]
        return backends[0]

    def may_fill(owner, name, kind_of):
        def write(*args):
            if kind := kind_of(*args):
                backends[0].tick()
                if kind in backends[0].full:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*args)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, write)

    def disk_of_checkpoint(files, run, copy):
        return isinstance(copy.target, str) and ("fill_checkpoints" if os.path.isabs(copy.target) else "fill_spill")

    may_fill(os, "pwrite", lambda fd, *_: "sharded-spill" in os.readlink(f"/proc/self/fd/{fd}") and "fill_spill")
    may_fill(CheckpointFiles, "copy", disk_of_checkpoint)
    may_fill(NpyDraft, "_write", lambda *_: "fill_target")
    may_fill(FolderWriter, "_encode", lambda *_: "fill_target")
    monkeypatch.setattr(checkpoint_policy, "SHARE", 0.5)
    monkeypatch.setattr(checkpoint_policy, "ROUND_SECONDS", 0.005)
    return start


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it tells a spill file by its descriptor")
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)
def test_two_faults_end_in_the_right_bits_or_a_documented_error(start, tmp_path, workload):
    rounds = (Round.draw(SEED, number) for number in itertools.count(WORKLOADS.index(workload), len(WORKLOADS)))
    rounds = [*itertools.islice((own for own in rounds if BRIEF.isdisjoint(f.kind for f in own.faults)), ROUNDS)]
    files = Files(tmp_path / "sources", tmp_path / "targets")
    for folder in files:
        folder.mkdir()
    backend = start(rounds[0].setup, DEVICES)
    files.create()
    files.reset()
    backend.arm((), 0)
    right, moments = bits_of(workload, files), next(backend.moments)
    old, new = contents(files.sources), contents(files.targets)
    for round in rounds:
        print(round)
        backend = start(round.setup, DEVICES - (workload is workloads.grow))
        files.reset()
        lasting = (sh.arange(150_000)[::-1] * 3).block_until_ready()
        held, endings = sh.stats().bytes_held, [new]
        backend.arm(round.faults, moments)
        try:
            assert bits_of(workload, files) == right
        except (OSError, RuntimeError) as error:
            documented(error, round)
            endings.append(old)
        backend.arm((), 0)
        found = contents(files.targets)
        assert all(any(found[name] == ending[name] for ending in endings) for name in STORES)
        files.reset()
        assert bits_of(workload, files) == right
        assert contents(files.targets) == new and sorted(os.listdir(files.targets)) == sorted(STORES)
        try:
            np.testing.assert_array_equal(lasting, np.arange(150_000)[::-1] * 3)
        except sh.DataLostError as error:
            documented(error, round)
        else:
            assert sh.stats().bytes_held == held or (gc.collect() and sh.stats().bytes_held == held)
        sh.shutdown()
        assert not [*tmp_path.glob("spill/*"), *tmp_path.glob("checkpoints/*")]


def test_an_error_is_documented_only_after_the_faults_that_cause_it():
    rounds = [Round.draw(0, number) for number in range(40)]
    for round in rounds:
        error = OSError(errno.ENOSPC, "cannot spill to x")
        if any(fault.kind == "fill_spill" for fault in round.faults):
            assert documented(error, round) == "OSError: the spill disk is full"
            error = OSError(errno.EIO, "cannot spill to x")
        with pytest.raises(Failure):
            documented(error, round)
    assert rounds[::-1] == [Round.draw(0, number) for number in reversed(range(40))]


def test_a_late_writer_that_is_killed_takes_no_chunk_away(tmp_path, monkeypatch):
    value = np.array(["a", "b", "c"])
    draft = begin_save(tmp_path / "x.zarr", (3,), value.dtype, chunks=2, compressors=zarr.codecs.Crc32cCodec())
    assert draft.writer.needs_zarr
    draft.write((range(3),), value)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(zarr.Array, "__setitem__", lambda *args: sys.exit())
        draft.write((range(2, 3),), value[2:])
    draft.commit()
    np.testing.assert_array_equal(zarr.open(tmp_path / "x.zarr"), value)
