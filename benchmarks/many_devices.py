"""Times operations on 8 MiB as the local devices grow in number, and counts their messages. Prints Markdown.

    python benchmarks/many_devices.py [--devices 64 256] [--only sort mask]

A time is the least of three runs, after one that plans. The devices share this machine's cores, so time that grows as
the devices do means constant work for each.
"""

import argparse
import itertools
import timeit

import numpy as np

import sharded as sh
from sharded.runtime.backends.local import LocalBackend

OPERATIONS = {
    "transpose": lambda x, v, i: x + x.T,
    "sort": lambda x, v, i: sh.sort(v),
    "mask": lambda x, v, i: v[v > 0.5],
    "cumsum": lambda x, v, i: sh.cumsum(v),
    "gather": lambda x, v, i: v[i],
    "scatter": lambda x, v, i: v.at[i].set(v),
    "add": lambda x, v, i: x + 1,
}


def measure(operation, arrays):
    """The seconds, and the messages between devices."""

    def run():
        operation(*arrays).block_until_ready()

    request, counter = LocalBackend.request, itertools.count()
    LocalBackend.request = lambda *args: (next(counter), request(*args))[1]
    run()
    LocalBackend.request = request
    return min(timeit.repeat(run, number=1, repeat=3)), next(counter)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    options, rng = parser.parse_args(), np.random.default_rng(0)
    values = rng.random((1024, 1024)), rng.random(1 << 20), rng.integers(0, 1 << 20, 1 << 20)
    rows = {name: [] for name in options.only}
    for devices in options.devices:
        with sh.init(devices, backend="local"):
            arrays = sh.block_until_ready(list(map(sh.asarray, values)))
            for name, row in rows.items():
                row.append(measure(OPERATIONS[name], arrays))
    print("| Operation |", *(f"{devices} devices | Messages |" for devices in options.devices), "Ratio |")
    print("|---|" + "--:|" * (2 * len(options.devices) + 1))
    for name, row in rows.items():
        cells = (f"{seconds * 1e3:.1f} ms | {messages:,} |" for seconds, messages in row)
        print(f"| {name} |", *cells, f"{row[-1][0] / row[0][0]:.1f} |")


if __name__ == "__main__":
    main()
