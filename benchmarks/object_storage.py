"""Times reads from a store that answers after 50 ms, on sharded and on Dask with 16 threads, and checks the answers.

    python benchmarks/object_storage.py DIR [--only w1,w2] [--latency-ms N]

Makes 1 GiB of files in DIR and serves them on loopback. Each workload runs once on each engine, in a new process, from
opening the URL to the result. sharded has a Ray device of 256 MiB for each core, and Dask no limit. Memory is as in
out_of_core.py. Needs Linux, and the `test` extra.
"""

import argparse
import http.server
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import zarr
from engines import CORES
from out_of_core import PeakMemory

SHAPE = (256, 512, 512)
LAYOUTS = {
    "maps.zarr": {"chunks": (1, 512, 512)},
    "slabs.zarr": {"chunks": (16, 512, 512)},
    "tiles.zarr": {"chunks": (1, 256, 128)},
    "shards.zarr": {"chunks": (1, 256, 256), "shards": (16, 512, 512)},
}
DAYS = np.random.default_rng(0).permutation(SHAPE[0])[:160]
WORKLOADS = {
    "mean": ("maps.zarr", lambda x: x.mean(axis=0)),
    "point": ("maps.zarr", lambda x: x[:, 100, 200]),
    "days": ("maps.zarr", lambda x: x[DAYS].max(axis=0)),
    "slabs": ("slabs.zarr", lambda x: x.max(axis=0)),
    "tiles": ("tiles.zarr", lambda x: x[:128].max(axis=0)),
    "shards": ("shards.zarr", lambda x: x.max(axis=0)),
    "region": ("shards.zarr", lambda x: x[:, 100:140, 250:270].mean(axis=(1, 2))),
    "hdf5": ("maps.h5", lambda x: x[:128].max(axis=0)),
}


def field():
    return np.random.default_rng(0).integers(256, size=SHAPE, dtype="u1") / np.float32(8)


def make_inputs(folder, values):
    if not (folder / "done").exists():
        for name, layout in LAYOUTS.items():
            zarr.create_array(folder / name, data=values, overwrite=True, **layout)
        with h5py.File(folder / "maps.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=(1, 512, 512))
        (folder / "done").touch()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def do_GET(self):
        time.sleep(self.server.latency)
        path = self.server.folder / self.path.lstrip("/")
        span = whole = range(path.stat().st_size if path.is_file() else 0)
        if wanted := whole and self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            span = whole[int(first) : int(last) + 1 if last else None] if first else whole[-int(last) :]
        self.send_response(206 if wanted else 200 if whole else 404)
        self.send_header("Content-Length", len(span))
        if wanted:
            self.send_header("Content-Range", f"bytes {span.start}-{span.stop - 1}/{len(whole)}")
        self.end_headers()
        if span and self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file, span.start, len(span))

    do_HEAD = do_GET


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512


def with_dask():
    import dask.array
    import fsspec

    def run(url, function):
        if url.endswith(".h5"):
            dataset = h5py.File(fsspec.open(url).open())["x"]
            x = dask.array.from_array(dataset, dataset.chunks)
        else:
            layout = LAYOUTS[url.rpartition("/")[2]]
            x = dask.array.from_zarr(url, chunks=layout.get("shards"))  # a task for each inner chunk is far slower
        return function(x).compute(scheduler="threads", num_workers=16)

    return run


def with_sharded():
    import sharded as sh

    sh.init(devices=CORES, memory_limit="256MiB")
    return lambda url, function: sh.device_get(function(sh.load(url)))


ENGINES = {"dask": with_dask, "sharded": with_sharded}


def run_one(folder, engine, key, url):
    run, (name, function) = ENGINES[engine](), WORKLOADS[key]
    memory, start = PeakMemory(), time.perf_counter()
    result = run(f"{url}/{name}", function)
    row = {"seconds": time.perf_counter() - start, "mib": (memory.peak - memory.idle) >> 20}
    np.save(folder / "result.npy", result)
    print("\nRESULT " + json.dumps(row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--latency-ms", type=float, default=50)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return run_one(args.folder, *args.child)
    make_inputs(args.folder, values := field())
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.latency = args.folder, args.latency_ms / 1000
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for key in args.only.split(","):
            rows = []
            for engine in ENGINES:
                command = [sys.executable, __file__, str(args.folder), "--child", engine, key, url]
                output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
                rows.append(json.loads(output.rpartition("RESULT ")[2].splitlines()[0]))
                np.testing.assert_allclose(np.load(args.folder / "result.npy"), WORKLOADS[key][1](values), rtol=1e-4)
            cells = (f"{engine} {row['seconds']:5.2f} s {row['mib']:4} MiB" for engine, row in zip(ENGINES, rows))
            print(f"{key:8}", *cells, f"{rows[0]['seconds'] / rows[1]['seconds']:.1f}x", sep="   ", flush=True)
        server.shutdown()


if __name__ == "__main__":
    main()
