"""Calibrates a `ClusterModel` to this machine, and compares its estimates with real runs of other workloads.

    python benchmarks/model_error.py [--backend ray|local] [--devices N] [--side N]

It prints the model and a Markdown table. Run it on a quiet machine, with no more devices than cores.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import sharded as sh

MEMORY_LIMIT = 2 << 30
BLOCK_BYTES = 2 << 20
REPEATS = 3
DELAYS = ("run_overhead", "block_overhead", "local_latency")


class Inputs(NamedTuple):
    tiny: sh.Array
    x: sh.Array
    """Square, and split by rows."""
    matrix: sh.Array
    """The same, with half the side."""
    weights: list[sh.Array]
    file: Path


Workload = Callable[[Inputs], Any]


def by_columns(x: sh.Array) -> sh.Array:
    return sh.reshard(x, sh.P(None, "devices"))


def polynomial(x: sh.Array) -> sh.Array:
    y = x
    for _ in range(24):
        y = y * x + 0.5
    return y


def training_step(inputs: Inputs) -> Any:
    def loss(weights: list[sh.Array]) -> sh.Array:
        return ((sh.tanh(inputs.x @ weights[0]) @ weights[1] - inputs.x) ** 2).mean()

    return sh.grad(loss)(inputs.weights)


PROBES: dict[str, Workload] = {
    "memory_bandwidth": lambda a: a.x + 1,
    "additions": lambda a: polynomial(a.x),
    "flops": lambda a: a.x @ a.weights[0],
    "local_bandwidth": lambda a: by_columns(a.x),
    "disk_bandwidth": lambda a: sh.load(a.file).sum(),
}
"""For each rate, a run that depends mostly on it, and otherwise only on those before it."""

SMALL_BLOCK_PROBES: dict[str, Workload] = {
    "run_overhead": lambda a: a.tiny + 1,
    "block_overhead": lambda a: a.x + 1,
    "local_latency": lambda a: a.x[::-1] + 1,
}

WORKLOADS: dict[str, Workload] = {
    "standardise columns": lambda a: (a.x - a.x.mean(axis=0)) / a.x.std(axis=0),
    "softmax of rows": lambda a: (lambda e: e / e.sum(axis=1, keepdims=True))(sh.exp(a.x)),
    "five-point stencil": lambda a: a.x[2:, 1:-1] + a.x[:-2, 1:-1] + a.x[1:-1, 2:] + a.x[1:-1, :-2] - a.x[1:-1, 1:-1],
    "x + x.T": lambda a: a.x + a.x.T,
    "matrix product": lambda a: a.matrix @ a.matrix,
    "gradient of a two-layer network": training_step,
    "sort of each column": lambda a: sh.sort(a.matrix, axis=0),
    "variance of a file": lambda a: sh.load(a.file).var(),
}


def start(options: argparse.Namespace, side: int, block_bytes: int, folder: str) -> Inputs:
    sh.shutdown()
    sh.init(options.devices, backend=options.backend, memory_limit=MEMORY_LIMIT, block_bytes=block_bytes)
    mesh, rng = sh.make_mesh((sh.device_count(),), ("devices",)), sh.random.default_rng(0)

    def uniform(shape: tuple[int, ...], *spec: str) -> sh.Array:
        return sh.device_put(rng.random(shape), sh.NamedSharding(mesh, sh.P(*spec))).block_until_ready()

    x, file = uniform((side, side), "devices"), Path(folder, f"{side}.npy")
    sh.save(file, x)
    weights = [uniform((side, side // 8)), uniform((side // 8, side))]
    return Inputs(uniform((mesh.size,), "devices"), x, uniform((side // 2, side // 2), "devices"), weights, file)


def measure(workload: Workload, inputs: Inputs) -> float:
    """The median of some runs, after one that plans and compiles."""
    seconds = []
    for _ in range(1 + REPEATS):
        result = workload(inputs)
        begun = time.perf_counter()
        sh.block_until_ready(result)
        seconds.append(time.perf_counter() - begun)
        del result
    return statistics.median(seconds[1:])


def estimate(workload: Workload, inputs: Inputs, model: sh.ClusterModel) -> float:
    return sh.explain(workload(inputs), cluster=model).seconds or 0


def calibrate(model: sh.ClusterModel, probes: dict[str, Workload], inputs: Inputs) -> sh.ClusterModel:
    """An estimate is linear in each delay and in the inverse of each rate, so two of them give the one that fits."""
    for name, probe in probes.items():
        power = 1 if name in DELAYS else -1
        value, measured = getattr(model, name), measure(probe, inputs)
        once = estimate(probe, inputs, model)
        share = estimate(probe, inputs, dataclasses.replace(model, **{name: value * 2**power})) - once
        if share > 0:  # one device has no peers
            needed = max(measured - (once - share), measured / 20)
            model = dataclasses.replace(model, **{name: value * (needed / share) ** power})
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="ray", choices=("ray", "local"))
    parser.add_argument("--devices", type=int, help="one per core by default")
    parser.add_argument("--side", type=int, default=4096, help="of the square float64 array")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = start(options, 256, 2048, folder)
        model = sh.ClusterModel(1, sh.device_count(), memory_limit=MEMORY_LIMIT, block_bytes=2048, block_overhead=1e-6)
        model = calibrate(model, SMALL_BLOCK_PROBES, inputs)
        inputs = start(options, options.side, BLOCK_BYTES, folder)
        model = calibrate(dataclasses.replace(model, block_bytes=BLOCK_BYTES), PROBES, inputs)
        fitted = ", ".join(f"{name}={getattr(model, name):.2g}" for name in (*SMALL_BLOCK_PROBES, *PROBES))
        print(f"{model.devices} {options.backend} devices: {fitted}\n")
        print("| workload | measured, ms | estimated, ms | estimated / measured |\n|---|---:|---:|---:|")
        errors = []
        for name, workload in WORKLOADS.items():
            measured, estimated = measure(workload, inputs), estimate(workload, inputs, model)
            errors.append(abs(math.log(estimated / measured)))
            print(f"| {name} | {1e3 * measured:.0f} | {1e3 * estimated:.0f} | {estimated / measured:.2f} |", flush=True)
        typical, worst = math.exp(statistics.mean(errors)), math.exp(max(errors))
        print(f"\nOff by a factor of {typical:.2f} in the geometric mean, and {worst:.2f} at worst.")
        sh.shutdown()


if __name__ == "__main__":
    main()
