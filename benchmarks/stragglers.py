"""File-to-file jobs on three devices of which one is ten times slower, beside the ideal time.

    python benchmarks/stragglers.py [--backend local] [--blocks 60] [job ...]

The ideal is the work divided by the sum of the speeds: the time on three equal devices, times 3 / 2.1. Each job's
function sleeps for each block, so that the devices need no core each. On the slow device it sleeps until the block has
taken ten times as long. With `--pause`, that device's process is instead stopped for nine tenths of the time, and the
function waits in short steps that stop with it.
"""

import argparse
import contextlib
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import sharded as sh

DEVICES, SLOWER = 3, 10
CHUNK = 64, 512
STEP_S, PAUSE_S = 0.002, 0.045


def working(seconds, slow):
    """A function that takes this long for each chunk, but on the device with this process and thread."""

    def work(block):
        is_slow = slow is not None and slow[0] == os.getpid() and threading.current_thread().name.endswith(slow[1])
        end = time.monotonic() + seconds * len(block) / CHUNK[0] * (SLOWER if is_slow else 1)
        while (now := time.monotonic()) < end:
            time.sleep(step := min(STEP_S, end - now))
            if (late := time.monotonic() - now - step) > PAUSE_S / 2:
                end += late
        return block

    return lambda x: sh.map_blocks(work, x, dtype=x.dtype)


def z_score(load):
    """Both passes read the file, as they do when it is larger than memory."""
    mean, deviation = sh.compute((x := load()).mean(0), x.std(0))
    return (load() - mean) / deviation


def by_group(load):
    import xarray as xr

    x = load()
    return xr.DataArray(x, dims=("t", "y"), coords={"g": ("t", np.arange(len(x)) % 4)}).groupby("g").mean().data


JOBS = {
    "map": lambda load: load() * 2,
    "z_score": lambda load: (lambda x: (x - x.mean(0)) / x.std(0))(load()),
    "two_passes": z_score,
    "row_means": lambda load: load().mean(1),
    "by_group": by_group,
}


@contextlib.contextmanager
def pausing(pid):
    def pause():
        while not over.wait(PAUSE_S / (SLOWER - 1)):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(PAUSE_S)
            os.kill(pid, signal.SIGCONT)

    over = threading.Event()
    (thread := threading.Thread(target=pause)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def timed(job, folder, work):
    taken, start = sh.stats().blocks_taken, time.perf_counter()
    result = job(lambda: work(sh.load(folder / "in.zarr")))
    sh.save(folder / "out.zarr", result, chunks=CHUNK if result.ndim == 2 else None)
    seconds, taken = time.perf_counter() - start, sh.stats().blocks_taken - taken
    return seconds, taken, np.asarray(sh.load(folder / "out.zarr")).tobytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="job", help=", ".join(JOBS))
    parser.add_argument("--backend", choices=("ray", "local"), default="ray")
    parser.add_argument("--blocks", type=int, default=60, help="for each device")
    parser.add_argument("--seconds", type=float, default=0.02, help="for each block")
    parser.add_argument("--pause", action="store_true")
    options = parser.parse_args()
    if options.pause and options.backend == "local":
        parser.error("--pause needs devices that are processes")

    with (
        tempfile.TemporaryDirectory() as name,
        sh.init(DEVICES, backend=options.backend, block_bytes=8 * CHUNK[0] * CHUNK[1]),
    ):
        folder, pid = Path(name), sh.devices()[1].pid
        shape = DEVICES * options.blocks * CHUNK[0], CHUNK[1]
        sh.save(folder / "in.zarr", sh.random.default_rng(0).integers(0, 4, shape) / 3, chunks=CHUNK)
        slow = None if options.pause else (pid, "-1" if options.backend == "local" else "")
        print(f"{'job':12}{'equal':>8}{'taken':>7}{'slow':>8}{'taken':>7}{'of ideal':>10}  bits")
        for name in options.jobs:
            timed(JOBS[name], folder, working(0, None))  # compiles
            equal, spurious, expected = timed(JOBS[name], folder, working(options.seconds, None))
            with pausing(pid) if options.pause else contextlib.nullcontext():
                seconds, taken, result = timed(JOBS[name], folder, working(options.seconds, slow))
            ideal = equal * DEVICES / (DEVICES - 1 + 1 / SLOWER)
            bits = "same" if result == expected else "DIFFERENT"
            print(f"{name:12}{equal:7.2f}s{spurious:7}{seconds:7.2f}s{taken:7}{seconds / ideal:10.2f}  {bits}")


if __name__ == "__main__":
    main()
