"""Times work with ten times the groups, indices or files on Ray actors, with its real memory. Prints Markdown.

    python benchmarks/growth.py DIR [--elements 4000000] [--files 2000] [--limit-mib 32]

A time is that of one run, after one that compiles the kernels. Memory is as in out_of_core.py, for two devices and the
driver together.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from out_of_core import PeakMemory

import sharded as sh


def indices(count):
    return sh.random.default_rng(0).integers(0, count, count)


def groups(count, folder):
    return lambda: check(sh.segment_sum(sh.ones(count), indices(count), count).sum(), count)


def gather(count, folder):
    table = (sh.arange(count) * 2).block_until_ready()
    return lambda: check((table[indices(count)] == 2 * indices(count)).sum(), count)


def gather_from_file(count, folder):
    sh.save(folder / "table.zarr", sh.arange(count) * 2, chunks=1 << 16)
    return lambda: check((sh.load(folder / "table.zarr")[indices(count)] == 2 * indices(count)).sum(), count)


def assignment(count, folder):
    return lambda: check(sh.zeros(count).at[indices(count)].add(1).sum(), count)


def mean_of_files(count, folder):
    for number in range(count):
        np.save(folder / f"{number}.npy", np.full((1, 2048), float(number)))
    return lambda: check(sh.load(folder / "*.npy").mean(axis=0).max(), (count - 1) / 2)


def plan_for_files(count, folder):
    """Files of 4 MiB, with holes for data."""
    for number in range(count):
        np.lib.format.open_memmap(folder / f"{number}.npy", "w+", "f4", (1, 1024, 1024))
    return lambda: sh.explain(sh.load(folder / "*.npy").mean(axis=0))


def check(result, expected):
    assert float(result) == expected, (float(result), expected)


def measure(workload, count, parent, memory):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        action = workload(count, Path(folder))
        start, memory.peak = time.perf_counter(), memory.idle
        action()
        return time.perf_counter() - start, (memory.peak - memory.idle) >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--elements", type=int, default=4_000_000)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--limit-mib", type=int, default=32)
    args = parser.parse_args()
    counts = dict.fromkeys([groups, gather, gather_from_file, assignment], args.elements)
    counts |= dict.fromkeys([mean_of_files, plan_for_files], args.files)
    print("| work | count | time | ten times the count | times as long | peak above idle |\n|---|--:|--:|--:|--:|--:|")
    for workload, count in counts.items():
        with sh.init(devices=2, memory_limit=args.limit_mib << 20, spill_dir=args.folder):
            sh.ones(10 * count).sum().block_until_ready()
            memory = PeakMemory()
            _, (short, _), (long, peak) = (measure(workload, n * count, args.folder, memory) for n in (1, 1, 10))
        print(f"| `{workload.__name__}` | {count:,} | {short:.2f} s | {long:.2f} s | {long / short:.1f} | {peak} MiB |")


if __name__ == "__main__":
    main()
