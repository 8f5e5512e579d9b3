"""Breaks a cluster of three nodes at random moments, and checks that no answer changes.

    python -m cluster.fault_rounds --rounds 100

One runtime lives through all the rounds. Each round prints a line; the first wrong bit, hang or leak ends the run.
"""

from __future__ import annotations

import argparse
import faulthandler
import logging
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil

import sharded as sh
from cluster import local_cluster
from cluster.local_cluster import LocalCluster

FAULTS = ("kill_device", "freeze_device", "kill_node", "cut_link")
HANG_SECONDS = 300
LEAK_SECONDS = 90
DATA = np.random.default_rng(0).normal(size=(300, 200))


def reduction(folder: Path) -> np.ndarray:
    x = sh.asarray(DATA) * sh.random.default_rng(1).random(DATA.shape)
    return np.asarray(((x - x.mean(axis=0)) / x.std(axis=0)).sum(axis=0))


def shuffle(folder: Path) -> np.ndarray:
    x = sh.asarray(DATA)
    return np.asarray(sh.sort((x.T + 1).reshape(-1)))


def save(folder: Path) -> np.ndarray:
    x = sh.load(folder / "data.npy")
    sh.save([folder / "out.zarr", folder / "out.npy"], [x - x.mean(axis=0), x.T * 2])
    return np.concatenate([np.asarray(sh.load(folder / "out.zarr")), np.load(folder / "out.npy").T])


def loop(folder: Path) -> np.ndarray:
    x, w = sh.asarray(DATA), sh.zeros(DATA.shape[1])
    for _ in range(20):
        w = (w - x.T @ (sh.tanh(x @ w) - 0.5) / len(DATA)).block_until_ready()
    return np.asarray(w)


WORKLOADS = (reduction, shuffle, save, loop)


class Losses(logging.Handler):
    """Notes when the runtime reports a loss."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


class Fault(threading.Thread):
    """Strikes a device, or its node, after a delay. The head is spared, since the driver runs there."""

    def __init__(self, cluster: LocalCluster, kind: str, rng: np.random.Generator, within: float) -> None:
        super().__init__()
        self.cluster, self.kind, self.delay = cluster, kind, rng.uniform(0, within)
        nodes = {device.pid: cluster.node_of(device.pid) for device in sh.devices()}
        pid = int(rng.choice([pid for pid, node in nodes.items() if node or kind.endswith("device")]))
        self.node = nodes[pid]
        struck = [pid] if kind.endswith("device") else [pid for pid, node in nodes.items() if node == self.node]
        self.victims = list(map(psutil.Process, struck))

    def run(self) -> None:
        time.sleep(self.delay)
        self.time = time.time()
        if self.kind == "kill_device":
            self.victims[0].kill()
        elif self.kind == "freeze_device":
            self.victims[0].suspend()
        else:
            getattr(self.cluster, self.kind)(self.node)

    def undo(self) -> None:
        if self.kind == "kill_node":
            self.cluster.restart_node(self.node)
        elif self.kind == "cut_link":
            self.cluster.restore_link(self.node)


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def require_ended(processes: Sequence[psutil.Process]) -> None:
    deadline = time.monotonic() + LEAK_SECONDS
    for process in processes:
        try:
            # The main thread is a zombie before the other threads have ended, and the locks have gone with them.
            while process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                require(time.monotonic() < deadline, f"the actor in process {process.pid} was left running")
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            continue


def timed(workload: Callable[[Path], np.ndarray], folder: Path) -> tuple[bytes, float]:
    workload(folder)
    began = time.monotonic()
    return workload(folder).tobytes(), time.monotonic() - began


def drive(cluster: LocalCluster, rounds: range, seed: int, folder: Path) -> None:
    logging.getLogger("sharded").addHandler(losses := Losses())
    np.save(folder / "data.npy", DATA)
    sh.init(3, spill_dir=folder / "spill", block_bytes="32KiB", split_above=4096)
    faultless = {workload: timed(workload, folder) for workload in WORKLOADS}
    # One array lives through all the rounds, so it is recovered from checkpoints that have themselves lost a copy.
    lasting, expected = sh.arange(30_000), np.arange(30_000)
    noticed, struck = defaultdict(list), []
    for number in rounds:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        kind, workload = FAULTS[number % 4], WORKLOADS[(number + number // 4) % 4]
        kind = kind if cluster.isolated else kind.replace("cut_link", "freeze_device")
        for _ in range(100):
            lasting, expected = (lasting[::-1] * 3 + number).block_until_ready(), expected[::-1] * 3 + number
        before, (bits, seconds) = sh.stats(), faultless[workload]
        losses.records.clear()
        fault = Fault(cluster, kind, np.random.default_rng([seed, number]), seconds)
        fault.start()
        is_last = False
        while not is_last:  # the work goes on until the fault has struck, and is then done once more
            is_last = not fault.is_alive()
            require(workload(folder).tobytes() == bits, f"round {number} gave other bits")
        require(np.array_equal(np.asarray(lasting), expected), f"round {number} changed an older array")
        after = sh.stats()
        require(after.recoveries > before.recoveries, f"round {number} lost no device")
        require(after.bytes_held == before.bytes_held, f"round {number} left blocks behind")
        fault.undo()
        struck += fault.victims
        noticed[kind].append(losses.records[0].created - fault.time)
        print(
            f"round {number}: {kind} in {workload.__name__}, noticed in {noticed[kind][-1]:.2f} s, "
            f"{after.recoveries - before.recoveries} recovery: {losses.records[0].getMessage()}",
            flush=True,
        )
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    require_ended(struck)
    last = [psutil.Process(device.pid) for device in sh.devices()]
    sh.shutdown()
    require_ended(last)
    left = {path.name for path in (*folder.iterdir(), *folder.glob("spill/*"))}
    require(left <= {"data.npy", "out.npy", "out.zarr", "spill"}, f"files were left behind: {left}")
    for kind, times in noticed.items():
        print(f"{kind}: {len(times)} rounds, noticed in {statistics.median(times):.2f} s, at most {max(times):.2f} s")
    print(f"{len(rounds)} rounds with no wrong bit, no hang and no leak")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=16, help="16 rounds try every fault in every workload")
    parser.add_argument("--first", type=int, default=0, help="the number of the first round")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if local_cluster.FOLDER_VARIABLE not in os.environ:
        with local_cluster.running(nodes=3) as cluster:
            return cluster.run([sys.executable, "-m", "cluster.fault_rounds", *sys.argv[1:]]).returncode
    with tempfile.TemporaryDirectory() as folder:
        drive(LocalCluster.attach(), range(args.first, args.first + args.rounds), args.seed, Path(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
