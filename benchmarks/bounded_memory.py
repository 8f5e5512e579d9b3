"""Measures the real memory of work on a file many times the limit, and of a very long loop, on Ray actors.

    python benchmarks/bounded_memory.py DIR [--gib 4] [--limit-mib 128]

Memory is as in out_of_core.py. Two devices, so the defaults make the file 16 times their memory.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from out_of_core import PeakMemory, tree_bytes

import sharded as sh


def report(name, memory, action):
    before, start, memory.peak = sh.stats(), time.perf_counter(), memory.idle
    action()
    seconds, after = time.perf_counter() - start, sh.stats()
    read, spilled = ((after[key] - before[key]) >> 20 for key in ("bytes_read", "bytes_spilled"))
    above = (memory.peak - memory.idle) >> 20
    print(f"{name:20} {seconds:6.1f} s {above:5} MiB above idle {read:6} MiB read {spilled:6} MiB spilled", flush=True)


def statistics(x):
    mean, std, top = sh.device_get([x.mean(), x.std(), x.max()])
    assert abs(mean - 0.5) < 1e-3 and abs(std - 12**-0.5) < 1e-3 and 0.999 < top < 1


def check_sorted(ordered, x):
    def checksum(values):
        return values.view(np.uint64).sum()

    assert (ordered[1:] >= ordered[:-1]).all() and checksum(ordered) == checksum(x)


def loop(steps):
    x, sizes = sh.zeros(1000), []
    for step in range(steps):
        x = x * 0.5 + step
        if step % (steps // 10) == steps // 10 - 1:
            sizes.append(tree_bytes() >> 20)
    assert float(x[0]) == 2 * (steps - 2)
    print("MiB in use after each tenth of the loop:", *sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--limit-mib", type=int, default=128)
    args = parser.parse_args()
    source, target = args.folder / "random.npy", args.folder / "sorted.npy"
    with sh.init(backend="local"):
        sh.save(source, sh.random.default_rng(0).random((int(args.gib * 1024) * 16, 8192)))
    try:
        with sh.init(devices=2, memory_limit=args.limit_mib << 20, spill_dir=args.folder):
            memory, x = PeakMemory(), sh.load(source)
            report("mean, std and max", memory, lambda: statistics(x))
            report("100,000 steps", memory, lambda: loop(100_000))
            report("sort and save", memory, lambda: sh.save(target, sh.sort(x, axis=None)))
            check_sorted(sh.load(target), x)
    finally:
        source.unlink()
        target.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
