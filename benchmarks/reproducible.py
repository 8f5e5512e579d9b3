"""Times sums with and without `sh.init(reproducible=True)`, on arrays that the devices hold.

python benchmarks/reproducible.py [--backend ray] [--devices 2] [--function var] [4096x4096 4000000x4 ...]
"""

from __future__ import annotations

import argparse
import time

import sharded as sh

Case = tuple[str, str, int | None]


def measure(options: argparse.Namespace, reproducible: bool) -> dict[Case, float]:
    """The least seconds of each shape, dtype and axis."""
    seconds, clock = {}, time.process_time if options.cpu else time.perf_counter
    for name in options.shapes:
        with sh.init(options.devices, backend=options.backend, reproducible=reproducible):
            shape = tuple(map(int, name.split("x")))
            for dtype in options.dtypes:
                x = sh.random.default_rng(0).standard_normal(shape, dtype).block_until_ready()
                for axis in (None, *range(x.ndim)) if x.ndim > 1 else (None,):
                    times = []
                    for _ in range(options.repeats):
                        start = clock()
                        getattr(sh, options.function)(x, axis).block_until_ready()
                        times.append(clock() - start)
                    seconds[name, dtype, axis] = min(times)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=["8192x4096", "1000000x32", "4x4000000"])
    parser.add_argument("--backend", default="local")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--dtypes", type=lambda text: text.split(","), default=["float64", "float32"])
    parser.add_argument("--function", default="sum")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu", action="store_true", help="count processor time, which other programs disturb less")
    options = parser.parse_args()
    if options.cpu and options.backend != "local":
        parser.error("--cpu sees only this process, and so needs the local backend")
    plain, reproducible = measure(options, False), measure(options, True)
    print("| Shape | dtype | Axis | Plain, ms | Reproducible, ms | Ratio |\n|---|---|---|--:|--:|--:|")
    for case, seconds in plain.items():
        figures = f"{1e3 * seconds:.3g} | {1e3 * reproducible[case]:.3g} | {reproducible[case] / seconds:.1f}"
        print(f"| {' | '.join(map(str, case))} | {figures} |")


if __name__ == "__main__":
    main()
