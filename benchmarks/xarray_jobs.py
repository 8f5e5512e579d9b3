"""Times whole xarray jobs on sharded and on Dask with flox, with peak memory, and compares what the two write.

    python benchmarks/xarray_jobs.py DIR [--table main|more] [--only j1,j2] [--json FILE]

Makes 1.1 GiB of arrays in Zarr stores in DIR. Each job runs once, in a new process, from opening to the written result.
Starting the engine is not timed: that is `sh.init`, or importing dask.array and flox. sharded has a Ray device of
256 MiB for each core. Dask has no limit, and a thread for each core, or 16 for a remote store. Those come from a server
on this machine that answers after 50 ms. Needs Linux and the `bench` extra.
"""

import argparse
import asyncio
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import xarray as xr
from engines import CORES
from out_of_core import PeakMemory
from xarray_job_tables import TABLES, make_inputs

JOBS = {name: job for table in TABLES.values() for name, job in table.items()}
ENGINES = ("sharded", "dask")
LATENCY_S = 0.05
PATIENCE_S = 120


def serve(folder):
    """Returns the folder's URL. The server ends with this process."""
    from aiohttp import web

    @web.middleware
    async def delayed(request, handler):
        await asyncio.sleep(LATENCY_S)
        return await handler(request)

    app, listener = web.Application(middlewares=[delayed]), socket.create_server(("127.0.0.1", 0), backlog=512)
    app.router.add_static("/", folder)
    options = {"sock": listener, "print": None, "handle_signals": False, "access_log": None}
    threading.Thread(target=web.run_app, args=[app], kwargs=options, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def run_one(folder, engine, name, url):
    is_remote = name.startswith("remote_")
    if engine == "sharded":
        import sharded

        sharded.init(devices=CORES, backend="ray", memory_limit="256MiB", spill_dir=folder)
    else:
        import dask.array
        import flox  # noqa: F401

        dask.config.set(scheduler="threads", num_workers=16 if is_remote else CORES)

    def data(store):
        return xr.open_zarr(f"{url if is_remote else folder}/{store}.zarr", chunked_array_type=engine).drop_encoding()

    memory, start = PeakMemory(), time.perf_counter()
    result = JOBS[name](data).to_dataset(name="result")
    if engine == "dask":  # it cannot write uneven chunks
        result = result.chunk({dim: max(lengths) for dim, lengths in result.chunks.items()})
    result.to_zarr(folder / f"{engine}.out", mode="w")
    return {"seconds": time.perf_counter() - start, "mib": (memory.peak - memory.idle) >> 20}


def spawn(folder, engine, name, url):
    command = ["timeout", str(PATIENCE_S), sys.executable, __file__, str(folder), "--child", engine, name, url]
    done = subprocess.run(command, capture_output=True, text=True)
    if rows := [line.removeprefix("RESULT ") for line in done.stdout.splitlines() if line.startswith("RESULT ")]:
        return json.loads(rows[0])
    return {"error": "timed out" if done.returncode == 124 else (done.stderr.splitlines() or ["failed"])[-1][:70]}


def results_agree(folder):
    ours, theirs = (xr.open_zarr(folder / f"{engine}.out", chunks=None).result for engine in ENGINES)
    ours = ours.transpose(*theirs.dims)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=2e-4, atol=2e-3, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--table", choices=TABLES, default="main")
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.child:
        return print("\nRESULT", json.dumps(run_one(args.folder, *args.child)))
    if unknown := set(args.only or ()) - set(JOBS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}: choose from {', '.join(JOBS)}")
    make_inputs(args.folder)
    url, results, ratios = serve(args.folder), {}, []
    print("| job | sharded | Dask with flox | speed-up |\n|---|--:|--:|--:|")
    for name in args.only or TABLES[args.table]:
        ours, theirs = rows = [spawn(args.folder, engine, name, url) for engine in ENGINES]
        if "error" not in ours | theirs and not results_agree(args.folder):
            ours["error"] = "differs from Dask"
        cells = [row.get("error") or f"{row['seconds']:.1f} s, {row['mib']:,} MiB" for row in rows] + [""]
        if "error" not in ours | theirs:
            ratios.append(theirs["seconds"] / ours["seconds"])
            cells[-1] = f"{ratios[-1]:.2f}x"
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        results[name] = dict(zip(ENGINES, rows))
        for engine in ENGINES:
            shutil.rmtree(args.folder / f"{engine}.out", ignore_errors=True)
    if ratios:
        print(f"| geometric mean of {len(ratios)} | | | {geometric_mean(ratios):.2f}x |")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return None


if __name__ == "__main__":
    main()
