"""The program that plays rounds on one cluster, and checks what each leaves."""

from __future__ import annotations

import faulthandler
import gc
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sharded as sh
from cluster.faults import workloads
from cluster.faults.draw import Round, Setup
from cluster.faults.haste import hasten
from cluster.faults.strikes import DISKS, Strike, Watch, device_processes, impossible_faults
from cluster.faults.verdict import Failure, documented, require
from cluster.faults.workloads import DEVICES, STORES, Files, Workload, bits_of, contents
from cluster.local_cluster import LocalCluster

HANG_SECONDS = 240
LEAK_SECONDS = 90
RIGHT_BITS = "the right bits"
_LASTING = 150_000


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[tuple[float, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.seen.append((record.created, record.getMessage()))


class _Rehearsal(NamedTuple):
    """What a workload does without faults."""

    bits: list[bytes]
    stores: dict[str, object]
    times: list[float]


class Driver:
    """Each round starts with device n on node n. A runtime is kept for as long as that and its setup hold."""

    def __init__(self, cluster: LocalCluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        for name in "sources", *DISKS.values():
            (folder / name).mkdir(exist_ok=True)
        self._files = Files(folder / "sources", folder / "targets")
        self._old: dict[str, object] = {}
        self._rehearsals: dict[Workload, _Rehearsal] = {}
        self._setup: Setup | None = None
        self._lasting: Any = None
        """An array that lives as long as the runtime, and so is recovered from checkpoints that have been repaired."""
        logging.getLogger("sharded").addHandler(warnings := _Warnings())
        self._warnings = warnings.seen

    def play(self, rounds: Iterable[Round]) -> Iterator[dict[str, Any]]:
        """A report on each. One that fails costs its runtime, and the others go on."""
        impossible, left = impossible_faults(self._cluster, self._folder), list(rounds)
        while left:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            round, began = left.pop(0).without(impossible), time.monotonic()
            report: dict[str, Any] = {"round": str(round), "workload": round.workload.__name__, "faults": []}
            try:
                self._prepare(round)
                self._play(round, report)
                if not left or not self._suits(left[0]):
                    self._stop()
            except Exception:
                seen = "".join(f"\n  warned: {text}" for _, text in self._warnings)
                report |= {"outcome": "FAILED", "failure": traceback.format_exc() + seen}
                self._setup = self._lasting = None
                sh.shutdown()
                self._revive_nodes()
            yield report | {"seconds": time.monotonic() - began}
        faulthandler.cancel_dump_traceback_later()

    def _suits(self, round: Round) -> bool:
        nodes = [self._cluster.node_of(device.pid) for device in sh.devices()]
        return round.setup == self._setup and round.workload is not workloads.grow and nodes == list(range(DEVICES))

    def _prepare(self, round: Round) -> None:
        if self._setup is None:
            self._start(round.setup, DEVICES - (round.workload is workloads.grow))
        if not self._old:
            self._files.create()
            self._old = contents(self._files.sources)
        if round.workload is workloads.grow:
            old, new = workloads.DATA * 2, workloads.DATA[::-1]
            bits = [(new + old).T.tobytes(), old.max(axis=0).tobytes()]
            self._rehearsals[round.workload] = _Rehearsal(bits, self._old, [])
        elif round.workload not in self._rehearsals:
            for _ in range(2):  # the first time is slow
                self._files.reset()
                self._watch.begin()
                bits = bits_of(round.workload, self._files)
            times = [*self._watch.calls, time.monotonic()]
            self._rehearsals[round.workload] = _Rehearsal(bits, contents(self._files.targets), times)
        self._files.reset()
        if self._lasting is None:
            self._lasting, self._expected = sh.zeros(_LASTING, int), np.zeros(_LASTING, int)
        for _ in range(3):
            self._lasting = (sh.arange(_LASTING) + self._lasting[::-1] * 3).block_until_ready()
            self._expected = np.arange(_LASTING) + self._expected[::-1] * 3

    def _start(self, setup: Setup, devices: int) -> None:
        hasten(setup.is_patient)
        checkpoints, began = self._folder / "checkpoints" if setup.has_checkpoint_dir else None, time.monotonic()
        sh.init(devices, spill_dir=self._folder / "spill", checkpoint_dir=checkpoints, **workloads.OPTIONS)
        self._setup, self._watch = setup, Watch((time.monotonic() - began) / 2)

    def _stop(self) -> None:
        self._setup = self._lasting = None
        sh.shutdown()
        self._require_only_devices(set())
        left = [path for disk in ("spill", "checkpoints") for path in (self._folder / disk).iterdir()]
        require(not left, f"files outlived the runtime: {left}")

    def _play(self, round: Round, report: dict[str, Any]) -> None:
        right, files, watch = self._rehearsals[round.workload], self._files, self._watch
        before, errors = sh.stats(), list[str]()
        # Or the faults of devices would strike nothing, and no actor would ever seem to be left.
        require(self._device_pids() >= {device.pid for device in sh.devices()}, "the devices' processes were not found")

        def under_faults(check: Callable[[], None]) -> bool:
            try:
                check()
            except Failure:
                raise
            except Exception as error:
                errors.append(documented(error, round))
                return False
            return True

        def work() -> None:
            require(bits_of(round.workload, files) == right.bits, "the work gave other bits")

        def check_lasting() -> None:
            require(np.array_equal(sh.device_get(self._lasting), self._expected), "an older array has changed")

        self._warnings.clear()
        watch.begin(right.times)
        strikes = [Strike(fault, self._cluster, self._folder, watch) for fault in round.faults]
        try:
            for strike in strikes:
                strike.start()
            with watch.inside("work"):
                is_done = under_faults(work)
                under_faults(check_lasting)
        finally:
            watch.end()
            for strike in strikes:
                strike.join()
        for strike in strikes:
            if strike.error:
                raise strike.error
            losses = [when - strike.time for when, text in self._warnings if "was lost" in text and when > strike.time]
            is_first = strike.time and all(strike.time <= other.time or not other.time for other in strikes)
            noticed = losses[0] if losses and is_first and round.setup.is_patient else None
            report["faults"].append({"kind": strike.fault.kind, "phase": strike.phase, "noticed": noticed})

        # The faults are over. Only an array that is lost for good may still raise.
        sh.stats()
        self._revive_nodes()
        self._require_only_devices({device.pid for device in sh.devices()})  # so no late write is yet to come
        for name, found in contents(files.targets).items():
            is_whole = found == right.stores[name] or (not is_done and found == self._old[name])
            require(is_whole, f"{name} has {'the old data' if found == self._old[name] else 'been damaged'}")
        files.reset()
        work()
        require(contents(files.targets) == right.stores, "a save after the faults stored other bits")
        require(sorted(os.listdir(files.targets)) == sorted(STORES), f"drafts are left: {os.listdir(files.targets)}")
        is_kept = under_faults(check_lasting)
        require(is_kept or errors[-1].startswith("DataLostError"), "an older array cannot be read after the faults")
        gc.collect()
        after = sh.stats()
        require(after.bytes_held == before.bytes_held or not is_kept, "blocks were left behind")
        self._lasting = self._lasting if is_kept else None
        report["outcome"] = errors[0] if errors else RIGHT_BITS
        report |= {name: after[name] - before[name] for name in ("recoveries", "blocks_taken")}

    def _revive_nodes(self) -> None:
        for node in range(1, DEVICES):
            if not any(process.name() == "raylet" for process in self._cluster.processes(node)):
                self._cluster.restart_node(node)

    def _device_pids(self) -> set[int]:
        return {each.pid for node in range(DEVICES) for each in device_processes(self._cluster, node)}

    def _require_only_devices(self, pids: set[int]) -> None:
        deadline = time.monotonic() + LEAK_SECONDS
        while left := self._device_pids() - pids:
            require(time.monotonic() < deadline, f"actors were left running, in processes {left}")
            time.sleep(0.2)
