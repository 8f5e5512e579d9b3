"""Times out-of-core workloads on sharded and its peers, with peak memory, and checks the answers.

    python benchmarks/out_of_core.py DIR [--engines a,b] [--only w1,w2] [--json FILE]

Makes two Zarr fields in DIR (1 GiB per core each, by default) and runs each workload once, in a new process.
Time runs from opening the store to the written result. Memory is the peak, over the process tree,
of resident anonymous and shared memory, less what the started engine held when idle.
Needs Linux. The peers come with the `bench` extra.
"""

import argparse
import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import psutil
import zarr
from engines import CORES

GRID = (512, 1024)
BY_TIME = (8, *GRID)  # 16 MiB of float32
PATIENCE_S = 300  # for each 1,024 steps


def by_space(steps):
    return (steps, 32, 128)


# name: (function, the written result's chunks)
WORKLOADS = {
    "quadratic_means": (
        lambda xp, u, v: xp.stack([xp.mean(w, axis=0) for w in (u * u, v * v, u * v)]),
        lambda steps: (1, *GRID),
    ),
    "anomaly": (lambda xp, u, v: (u - xp.mean(u, axis=0)) / xp.std(u, axis=0), lambda steps: BY_TIME),
    "double_diff": (
        lambda xp, u, v: xp.mean(xp.abs(u[1:, 1:, :] - v[:-1, :-1, :]), axis=0),
        lambda steps: GRID,
    ),
    "rechunk": (lambda xp, u, v: u, by_space),
    "median_in_time": (lambda xp, u, v: xp.median(u, axis=0), lambda steps: GRID),
}


class Dask:
    def __init__(self, budget, folder):
        import dask.array

        self.xp = dask.array

    def open(self, path):
        return self.xp.from_zarr(path)

    def save(self, array, path, chunks):
        target = zarr.create_array(path, shape=array.shape, dtype=array.dtype, chunks=chunks)
        self.xp.store(array.rechunk(chunks), target, lock=False)


class DaskCluster(Dask):
    """Its limit counts the whole process, so each worker gets 512 MiB on top of the budget."""

    def __init__(self, budget, folder):
        import distributed

        super().__init__(budget, folder)
        self.client = distributed.Client(
            n_workers=CORES, threads_per_worker=1, memory_limit=budget + (512 << 20),
            host="127.0.0.1", dashboard_address=None, local_directory=folder,
        )  # fmt: skip


class Cubed:
    def __init__(self, budget, folder):
        import cubed

        self.xp = cubed
        self.spec = cubed.Spec(
            folder, allowed_mem=budget, reserved_mem=0,
            executor_name="threads", executor_options={"max_workers": CORES},
        )  # fmt: skip

    def open(self, path):
        return self.xp.from_zarr(path, spec=self.spec)

    def save(self, array, path, chunks):
        self.xp.to_zarr(array.rechunk(chunks), path)


class Sharded:
    def __init__(self, budget, folder):
        import sharded

        sharded.init(devices=CORES, backend="ray", memory_limit=budget, spill_dir=folder)
        self.xp = sharded

    def open(self, path):
        return self.xp.load(path)

    def save(self, array, path, chunks):
        self.xp.save(path, array, chunks=chunks)


ENGINES = {"dask": Dask, "dask-cluster": DaskCluster, "cubed": Cubed, "sharded": Sharded}


def tree_bytes():
    total = 0
    me = psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        try:
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        except OSError:
            continue
        total += sum(int(x.split()[1]) << 10 for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


class PeakMemory(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.idle = self.peak = tree_bytes()
        self.start()

    def run(self):
        while True:
            time.sleep(0.1)
            self.peak = max(self.peak, tree_bytes())


def make_inputs(folder, steps):
    for seed, name in enumerate("uv"):
        path = folder / f"{name}{steps}.zarr"
        if path.exists():
            continue
        draft = path.with_suffix(".draft")
        field = zarr.create_array(draft, shape=(steps, *GRID), dtype="f4", chunks=BY_TIME, overwrite=True)
        rng = np.random.default_rng(seed)
        for start in range(0, steps, BY_TIME[0]):
            field[start : start + BY_TIME[0]] = rng.integers(1, 4096, BY_TIME).astype("f4") / 64
        draft.rename(path)


def run_one(folder, steps, budget, name, key):
    function, chunks = WORKLOADS[key]
    work = folder / "work"
    engine = ENGINES[name](budget, str(work))
    memory = PeakMemory()
    start = time.perf_counter()
    u, v = (engine.open(str(folder / f"{x}{steps}.zarr")) for x in "uv")
    engine.save(function(engine.xp, u, v), str(work / "out.zarr"), chunks(steps))
    seconds = time.perf_counter() - start
    row = {"seconds": seconds, "mib": (memory.peak - memory.idle) >> 20, "idle_mib": memory.idle >> 20}
    print("\nRESULT " + json.dumps(row))


def is_right(folder, steps, key):
    """Every workload is local in the last axis, so NumPy can check some columns of it."""
    function, chunks = WORKLOADS[key]
    columns = np.unique([0, 511, 512, GRID[1] - 1, *np.random.default_rng().integers(GRID[1], size=8)])
    u, v = (zarr.open_array(folder / f"{x}{steps}.zarr") for x in "uv")
    out = zarr.open_array(folder / "work/out.zarr")
    same_chunks = np.array_equal(np.minimum(out.chunks, out.shape), np.minimum(chunks(steps), out.shape))
    codecs = [[(type(codec), codec.level) for codec in x.compressors] for x in (out, u)]  # ours also have a checksum
    if not same_chunks or (out.dtype, codecs[0]) != (u.dtype, codecs[1]):
        return False
    expected = function(np, *(x.oindex[..., columns].astype("f8") for x in (u, v)))
    actual = out.oindex[..., columns]
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=1e-5)


def spawn(folder, steps, name, key):
    shutil.rmtree(folder / "work", ignore_errors=True)
    (folder / "work").mkdir()
    patience = PATIENCE_S * max(1, steps // 1024)
    command = ["timeout", str(patience), sys.executable, __file__, *sys.argv[1:], "--child", name, key]
    done = subprocess.run(command, capture_output=True, text=True)
    for line in done.stdout.splitlines():
        if line.startswith("RESULT "):
            return json.loads(line[7:]) if is_right(folder, steps, key) else {"error": "WRONG"}
    errors = [line for line in done.stderr.splitlines() if "Error" in line or "Killed" in line]
    return {"error": "timed out" if done.returncode == 124 else (errors or ["did not run"])[-1][:160]}


def print_speedups(results):
    ours = results.get("sharded", {})
    for peer in (name for name in results if name != "sharded"):
        both = [key for key in ours if "seconds" in ours[key] and "seconds" in results[peer][key]]
        if ratios := {key: results[peer][key]["seconds"] / ours[key]["seconds"] for key in both}:
            rows = ", ".join(f"{key} {ratio:.2f}x" for key, ratio in ratios.items())
            print(f"Speed-up over {peer}: {rows}; geometric mean {geometric_mean(ratios.values()):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=512 * CORES, help="a multiple of 8; a step is 2 MiB")
    parser.add_argument("--budget-mib", type=int, default=256, help="for each device or worker")
    parser.add_argument("--json")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return run_one(args.folder, args.steps, args.budget_mib << 20, *args.child)
    make_inputs(args.folder, args.steps)
    results = {}
    for key in args.only.split(","):
        for name in args.engines.split(","):
            row = results.setdefault(name, {})[key] = spawn(args.folder, args.steps, name, key)
            figure = row.get("error") or f"{row['seconds']:6.1f} s {row['mib']:6} MiB above {row['idle_mib']} idle"
            print(f"{key:16} {name:13} {figure}", flush=True)
    shutil.rmtree(args.folder / "work")
    print_speedups(results)
    if args.json:
        Path(args.json).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
