"""Times a reduction, a transpose and a sort on two nodes of one machine, with sharded and with a Dask cluster.

    python -m cluster.beside_dask [--mib 256] [--repeats 5]

Each node has one device or one Dask worker of one thread, and all data between them goes over TCP. Inputs and results
stay on the workers. Dask's arrays cannot be sorted, so it sorts a dataframe of one column.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cluster import local_cluster
from cluster.local_cluster import LocalCluster

NODES = 2
Job = Callable[[], Any]
Engine = tuple[dict[str, Job], Callable[[Any], np.ndarray]]
"""Jobs that return once their result is on the workers, and what fetches one."""


@contextlib.contextmanager
def with_sharded(data: np.ndarray) -> Iterator[Engine]:
    import sharded as sh

    with sh.init(NODES, memory_limit="1500MiB"):
        assert len({device.node for device in sh.devices()}) == NODES
        x, flat = sh.compute(sh.asarray(data), sh.asarray(data.ravel()))
        jobs: dict[str, Job] = {
            "x.std(axis=0)": lambda: x.std(axis=0).block_until_ready(),
            "x + x.T": lambda: (x + x.T).block_until_ready(),
            "sort of all elements": lambda: sh.sort(flat).block_until_ready(),
        }
        yield jobs, sh.device_get


@contextlib.contextmanager
def with_dask(data: np.ndarray) -> Iterator[Engine]:
    import dask.array
    import dask.dataframe
    import distributed

    cluster = LocalCluster.attach()
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(
            distributed.LocalCluster(0, host=cluster.ip(0), dashboard_address=None, silence_logs=logging.ERROR)
        )
        for node in range(NODES):
            worker = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
            worker += f"--host {cluster.ip(node)} --nthreads 1 --memory-limit 0 --no-nanny --no-dashboard".split()
            process = stack.enter_context(subprocess.Popen([*cluster.inside(node), *worker], stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
        client = stack.enter_context(distributed.Client(scheduler))
        client.wait_for_workers(NODES, timeout=60)

        def held(collection: Any) -> Any:
            distributed.wait(collection := collection.persist())
            return collection

        x = held(dask.array.from_array(data, len(data) // 4))
        frame = held(dask.dataframe.from_dict({"x": data.ravel()}, npartitions=8))
        client.rebalance()
        jobs: dict[str, Job] = {
            "x.std(axis=0)": lambda: held(x.std(axis=0)),
            "x + x.T": lambda: held(x + x.T),
            "sort of all elements": lambda: held(frame.sort_values("x")),
        }
        yield jobs, lambda result: np.squeeze(np.asarray(result.compute()))


def measure(mib: int, repeats: int) -> None:
    side = math.isqrt(mib << 17) // 4 * 4
    data = np.random.default_rng(0).random((side, side))
    expected = [data.std(axis=0), data + data.T, np.sort(data, axis=None)]
    seconds: dict[str, list[float]] = {}
    for engine in with_sharded, with_dask:
        with engine(data) as (jobs, fetch):
            for (name, job), wanted in zip(jobs.items(), expected):
                assert np.allclose(fetch(job()), wanted), name
                seconds.setdefault(name, []).append(float(np.median([_timed(job) for _ in range(repeats)])))
    print(f"| on {data.nbytes / 2**20:.0f} MiB | sharded, ms | Dask, ms | Dask / sharded |\n|---|--:|--:|--:|")
    for name, (ours, theirs) in seconds.items():
        print(f"| {name} | {1e3 * ours:,.0f} | {1e3 * theirs:,.0f} | {theirs / ours:.1f} |")


def _timed(job: Job) -> float:
    time.sleep(0.3)  # for the last result to be freed
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--driver", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.driver:
        measure(args.mib, args.repeats)
        return 0
    with local_cluster.running(nodes=NODES) as cluster:
        command = [sys.executable, "-m", "cluster.beside_dask", "--driver", *sys.argv[1:]]
        return cluster.run(command, env=cluster.environment() | {"SHARDED_DIRECT_COPIES": "0"}).returncode


if __name__ == "__main__":
    sys.exit(main())
