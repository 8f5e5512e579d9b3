"""Make an array several times the memory limit, and show its shards, a plan, the result and the throughput.

By default: two devices of 64 MiB each, and 512 MiB of random numbers, most of which are spilled to disk.
"""

from __future__ import annotations

import argparse
import os
import re
import time

import sharded as sh
from sharded.cli import options
from sharded.running import current_limits
from sharded.sizes import format_bytes

TIMES_THE_LIMIT = 4
COLUMNS = 1024
LISTED_SHARDS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device_options(parser)
    parser.set_defaults(
        devices=os.environ.get("SHARDED_DEVICES") or 2, memory_limit=os.environ.get("SHARDED_MEMORY_LIMIT") or "64MiB"
    )


def _say(text: object) -> None:
    print(text, flush=True)


def _make(rng: sh.random.Generator, limit: int) -> sh.Array:
    rows = TIMES_THE_LIMIT * limit * sh.device_count() // (8 * COLUMNS)
    _say(f"\n>>> x = sh.random.default_rng(0).random(({rows}, {COLUMNS})).block_until_ready()")
    start = time.perf_counter()
    x = rng.random((rows, COLUMNS)).block_until_ready()
    _say(
        f"{format_bytes(x.nbytes)}, {TIMES_THE_LIMIT} times what the devices may hold, made in "
        f"{time.perf_counter() - start:.2f} s; {format_bytes(sh.stats().bytes_spilled)} spilled to disk"
    )
    return x


def _show_shards(x: sh.Array) -> None:
    _say("\n>>> x.addressable_shards")
    shards = x.addressable_shards
    for shard in shards[:LISTED_SHARDS]:
        spans = ", ".join("{}:{}".format(*part.indices(length)) for part, length in zip(shard.index, x.shape))
        _say(f"x[{spans}] on device {shard.device.id} (pid {shard.device.pid})")
    if len(shards) > LISTED_SHARDS:
        _say(f"and {len(shards) - LISTED_SHARDS} more")


def _estimate_pi(x: sh.Array, limit: int) -> None:
    _say("\n>>> y = 4 * sh.sqrt(1 - x**2)  # its mean tends to pi")
    y = 4 * sh.sqrt(1 - x**2)
    results = y.mean(), y.std(), y.max()
    del y
    _say(">>> sh.explain(y.mean(), y.std(), y.max())")
    _say(re.sub(r" at .*", "", str(sh.explain(*results))))  # here, no line of the user's causes a collective
    start = time.perf_counter()
    mean, std, largest = sh.device_get(results)
    seconds = time.perf_counter() - start
    _say(f"\nResult: mean {mean:.6f}, std {std:.6f}, max {largest:.6f}")
    _say(f"Throughput: {format_bytes(x.nbytes / seconds)}/s ({format_bytes(x.nbytes)} in {seconds:.2f} s)")
    _say(f"Peak memory: {format_bytes(sh.stats().peak_bytes_per_device)} per device, of {format_bytes(limit)}")


def run(arguments: argparse.Namespace) -> int:
    rng = sh.random.default_rng(0)  # first, since it imports numpy.random, which swallows a Ctrl-C meanwhile
    with options.start_devices(arguments) as runtime:
        limit = current_limits().memory
        _say(f"Started {runtime}, each limited to {format_bytes(limit)}")
        x = _make(rng, limit)
        _show_shards(x)
        _estimate_pi(x, limit)
    return 0
