"""Times everyday NumPy expressions on Ray actors beside NumPy, and checks the answers. Prints Markdown.

    python benchmarks/one_liners.py [--variants] [--only a,b]

A time is the best of --repeats runs after a first one, on inputs that are already on the devices and new for every run.
A NumPy view is copied inside its time, since sharded stores its result.
"""

import argparse
import functools
import time
from statistics import geometric_mean

import numpy as np
from one_liner_tables import EVERYDAY, INPUTS, VARIANTS

import sharded as sh


@functools.lru_cache(maxsize=4)
def input_named(name):
    return INPUTS[name](np.random.default_rng(list(name.encode())))


def on_numpy(function, inputs):
    start = time.perf_counter()
    result = function(np, *inputs)
    if any(np.may_share_memory(result, x) for x in inputs):
        result = result.copy()
    return time.perf_counter() - start, result


def on_sharded(function, inputs):
    held = [sh.asarray(x).block_until_ready() for x in inputs]
    start = time.perf_counter()
    result = function(sh, *held).block_until_ready()
    return time.perf_counter() - start, result


def best_of(engine, function, repeats):
    code, seconds = function.__code__, []
    inputs = [input_named(name) for name in code.co_varnames[1 : code.co_argcount]]
    for _ in range(repeats + 1):
        own, result = engine(function, inputs)
        seconds.append(own)
    return min(seconds[1:]), np.asarray(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--variants", action="store_true", help="the second table")
    parser.add_argument("--only")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    table, ratios = VARIANTS if args.variants else EVERYDAY, {}
    print("| ms | NumPy | sharded | speed-up |\n|---|--:|--:|--:|")
    with sh.init():
        for name in args.only.split(",") if args.only else table:
            theirs, expected = best_of(on_numpy, table[name], args.repeats)
            ours, actual = best_of(on_sharded, table[name], args.repeats)
            tolerance = 1e-4 if expected.dtype in ("f4", "c8") else 1e-9
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name, strict=True)
            ratios[name] = theirs / ours
            print(f"| {name} | {1e3 * theirs:,.0f} | {1e3 * ours:,.0f} | {ratios[name]:.2f}x |", flush=True)
    behind = ", ".join(f"{name} {ratios[name]:.2f}x" for name in sorted(ratios, key=ratios.get) if ratios[name] < 1)
    print(f"\nGeometric mean over {len(ratios)}: {geometric_mean(ratios.values()):.2f}x. Behind: {behind or 'none'}.")


if __name__ == "__main__":
    main()
