"""Times a least-squares fit and a PCA on sharded and on Dask, in memory and from a file, and checks the answers.

    python benchmarks/linalg.py [--rows 200000] [--columns 32] [--engines dask,dask-fine,sharded]

Each engine gets its own process. A time is the best of --repeats runs after a first one. The PCA is the singular
values and right vectors of the centred matrix. Files are Zarr, and warm in the page cache. Prints Markdown.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import numpy as np
import zarr
from engines import ENGINES, PEERS

CHUNK_BYTES = 8 << 20


def fit(xp, a, b):
    return xp.linalg.lstsq(a, b)[0]


def pca(xp, a, b):
    _, s, vh = xp.linalg.svd(a - a.mean(axis=0), full_matrices=False)
    return s[:, None] * abs(vh)


WORKLOADS = {"lstsq": fit, "pca": pca}


def inputs(args):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(args.rows, args.columns)) * np.arange(1, args.columns + 1)
    return a, a @ rng.normal(size=args.columns) + rng.normal(size=args.rows)


def run_engine(args):
    engine = ENGINES[args.child]()
    load = engine.xp.from_zarr if args.child in PEERS else engine.xp.load
    held = list(map(engine.put, inputs(args)))
    sources = {"in memory": lambda: held, "from a file": lambda: [load(f"{args.folder}/{name}.zarr") for name in "ab"]}
    rows = {}
    for name, workload in WORKLOADS.items():
        for place, source in sources.items():
            seconds = []
            for _ in range(args.repeats + 1):
                start = time.perf_counter()
                answer = np.asarray(workload(engine.xp, *source()))
                seconds.append(time.perf_counter() - start)
            rows[f"{name} {place}"] = {"seconds": min(seconds[1:]), "answer": answer.tolist()}
    print("\nRESULT " + json.dumps(rows))


def spawn(engine, folder):
    command = [sys.executable, __file__, *sys.argv[1:], "--child", engine, "--folder", folder]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.partition("\nRESULT ")[2].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--columns", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--engines", default="dask,dask-fine,sharded", help="some of Dask's, then one of sharded's")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return run_engine(args)
    a, b = inputs(args)
    expected = {name: workload(np, a, b) for name, workload in WORKLOADS.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, value in ("a", a), ("b", b):
            zarr.create_array(
                f"{folder}/{name}.zarr", data=value, chunks=(CHUNK_BYTES // a[0].nbytes, *value.shape[1:])
            )
        results = {engine: spawn(engine, folder) for engine in args.engines.split(",")}
    print(f"| ms | {' | '.join(results)} | speed-up |\n|---|{'--:|' * (len(results) + 1)}")
    for row in next(iter(results.values())):
        for engine, rows in results.items():
            np.testing.assert_allclose(rows[row]["answer"], expected[row.split()[0]], 1e-6, 1e-6, err_msg=engine)
        *peers, ours = seconds = [rows[row]["seconds"] for rows in results.values()]
        print(f"| {row} | {' | '.join(f'{1e3 * each:,.0f}' for each in seconds)} | {min(peers) / ours:.2f}x |")


if __name__ == "__main__":
    main()
