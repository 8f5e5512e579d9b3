"""Times the same in-memory workloads on sharded and its peers, in one run, and checks the answers.

    python benchmarks/in_memory.py [--engines a,b] [--only w1,w2] [--dtype float32] [--scale 10] [--chart FILE.svg]

Each engine gets its own process. A time is the median of --repeats runs after a first one, on inputs that are
already on the devices and are new for every run, so that a kept result cannot answer. The first run of
sharded starts from an empty kernel cache. Prints Markdown. The peers come with the `bench` extra.
"""

import argparse
import faulthandler
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from engines import CORES, ENGINES, PEERS
from report import chart, summary, table
from workloads import WORKLOADS, scaled

PATIENCE_S = 90  # for all the runs of one workload at scale 1
UNSUPPORTED = (AttributeError, IndexError, NotImplementedError)


def measure(engine, workload, args):
    rng = np.random.default_rng(0)
    shapes = scaled(workload.shapes, args.scale)
    inputs = [engine.put(rng.random(shape, args.dtype)) for shape in shapes]
    run = engine.compile(workload.function)
    seconds = []
    for _ in range(args.repeats + 1):
        result = last = fixed = None
        for position, array in enumerate(inputs):
            inputs[position] = engine.wait(array * 0.999)
        del array
        *fixed, last = inputs
        start = time.perf_counter()
        for _ in range(workload.steps):
            result = last = engine.wait(run(*fixed, last))
        seconds.append(time.perf_counter() - start)
        assert engine.is_computed(result), "work was left for after the clock stopped"
    sample = np.asarray(result[:: max(1, len(result) // 4096)] if result.ndim else result)
    return {
        "seconds": statistics.median(seconds[1:]),
        "first": seconds[0],
        "type": f"{result.dtype}{result.shape}",
        "digest": float(sample.ravel() @ rng.random(sample.size)),
        "magnitude": float(np.abs(sample).sum(dtype=float)),
        "bytes": workload.steps * (sum(map(math.prod, shapes)) * np.dtype(args.dtype).itemsize + result.nbytes),
        "flops": workload.flops and workload.steps * workload.flops(*shapes),
    }


def run_engine(args):
    engine = ENGINES[args.child]()
    for name in args.only.split(","):
        faulthandler.dump_traceback_later(PATIENCE_S * max(1, args.scale), exit=True)
        try:
            row = measure(engine, WORKLOADS[name], args)
        except MemoryError:
            row = {"error": "out of memory"}
        except Exception as error:  # a peer may lack the operation
            row = {
                "error": "unsupported"
                if isinstance(error, UNSUPPORTED) and args.child in PEERS
                else type(error).__name__
            }
        print("\nRESULT " + json.dumps({name: row}), flush=True)
    faulthandler.cancel_dump_traceback_later()


def spawn(engine, names):
    """Runs an engine's process, and starts it again after a workload that ended it."""
    rows = {}
    while todo := [name for name in names if name not in rows]:
        command = [sys.executable, __file__, *sys.argv[1:], "--only", ",".join(todo), "--child", engine]
        with tempfile.TemporaryDirectory() as cache:
            done = subprocess.run(
                command, capture_output=True, text=True, env={**os.environ, "SHARDED_CACHE_DIR": cache}
            )
        for line in done.stdout.splitlines():
            if line.startswith("RESULT "):
                rows.update(json.loads(line.removeprefix("RESULT ")))
        if failed := next((name for name in todo if name not in rows), None):
            rows[failed] = {"error": "timed out" if "Timeout (" in done.stderr else "crashed"}
    return rows


def mark_wrong_answers(results, dtype):
    tolerance = 1e-9 if dtype == "float64" else 1e-3
    for rows in results.values():
        for name, row in rows.items():
            expected = results["numpy"][name]
            if "error" not in row and "error" not in expected:
                close = abs(row["digest"] - expected["digest"]) <= tolerance * expected["magnitude"]
                if row["type"] != expected["type"] or not close:
                    row["error"] = "WRONG"


def best_time(action):
    def once():
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return min(once() for _ in range(7))


def measure_machine(dtype):
    """The bytes a second that all cores can read, and the flops a second of BLAS."""
    parts = [np.ones(1 << 25, np.uint64) for _ in range(CORES)]
    with ThreadPoolExecutor(CORES) as pool:
        reading = best_time(lambda: list(pool.map(np.bitwise_or.reduce, parts)))
    square = np.ones((2048, 2048), dtype)
    return {"bytes": CORES * parts[0].nbytes / reading, "flops": 2 * 2048**3 / best_time(lambda: square @ square)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dtype", default="float64", choices=["float64", "float32"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of the inputs")
    parser.add_argument("--chart", help="an SVG file to draw the ratios in")
    parser.add_argument("--json", help="a file for every figure")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return run_engine(args)
    machine = measure_machine(args.dtype)
    engines = dict.fromkeys(["numpy", *args.engines.split(","), "sharded"])
    results = {engine: spawn(engine, args.only.split(",")) for engine in sorted(engines, key=list(ENGINES).index)}
    mark_wrong_answers(results, args.dtype)
    peers = [engine for engine in results if engine in PEERS]
    print(table(results, peers, machine), summary(results, peers, machine), sep="\n\n")
    for path, text in (args.chart, chart(results, peers)), (args.json, json.dumps(results, indent=1)):
        if path:
            with open(path, "w") as file:
                file.write(text)


if __name__ == "__main__":
    main()
