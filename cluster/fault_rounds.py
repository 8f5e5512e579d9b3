"""Breaks a cluster of three nodes in two ways at once, round after round, and checks how each round ends.

    python -m cluster.fault_rounds --rounds 300 --jobs 3
    python -m cluster.fault_rounds --only 17    # that round again

It touches only clusters of local_cluster.py. Each round prints a line, and tables follow.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cluster import local_cluster
from cluster.faults.draw import COST_A_DEVICE, KINDS, Round
from cluster.faults.driver import Driver
from cluster.faults.strikes import DISKS
from cluster.faults.workloads import DEVICES
from cluster.local_cluster import LocalCluster

Report = dict[str, Any]
_OURSELVES = [sys.executable, "-m", "cluster.fault_rounds"]


def drive(numbers: Sequence[int], seed: int, folder: Path) -> None:
    """Plays rounds on the cluster that this process was started on, and leaves their reports in the folder."""
    for report in Driver(LocalCluster.attach(), folder).play([Round.draw(seed, number) for number in numbers]):
        with open(folder / "reports", "a") as file:
            print(json.dumps(report), file=file)
        ending = report.get("failure") or f"{report['recoveries']} recoveries"
        print(f"{report['round']}: {report['outcome']} in {report['seconds']:.1f} s, {ending}", flush=True)


def reports_in(folder: Path) -> list[Report]:
    return [json.loads(line) for file in folder.glob("reports") for line in file.read_text().splitlines()]


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def job(numbers: Sequence[int], seed: int, may_mount: bool) -> list[Report]:
    """Plays rounds on a cluster of their own."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for disk in DISKS.values() if may_mount else ():
            stack.enter_context(small_disk(folder / disk))
        cluster = stack.enter_context(local_cluster.running(nodes=DEVICES))
        cluster.run([*_OURSELVES, f"--seed={seed}", f"--folder={folder}", "--only", *map(str, numbers)])
        return reports_in(folder)


def print_tables(reports: Sequence[Report]) -> None:
    faults = [fault for report in reports for fault in report["faults"]]
    print("\n| fault | drawn | struck in the work | in a recovery | noticed after |\n|---|---|---|---|---|")
    for kind in KINDS:
        own = [fault for fault in faults if fault["kind"] == kind]
        phases, times = Counter(fault["phase"] for fault in own), [each["noticed"] for each in own if each["noticed"]]
        noticed = f"{statistics.median(times):.1f} s" if times and kind in COST_A_DEVICE else ""
        print(f"| `{kind}` | {len(own)} | {phases['work']} | {phases['recovery']} | {noticed} |")
    print("\n| ending | rounds |\n|---|---|")
    for outcome, count in Counter(report["outcome"] for report in reports).most_common():
        print(f"| {outcome} | {count} |")
    both = sum(sum(fault["phase"] != "neither" for fault in report["faults"]) == 2 for report in reports)
    recoveries, taken = (sum(report.get(name, 0) for report in reports) for name in ("recoveries", "blocks_taken"))
    print(f"\nBoth faults struck in {both} rounds. Recoveries: {recoveries}. Blocks taken over: {taken}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=22)
    parser.add_argument("--first", type=int, default=0, help="the number of the first round")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="play just these rounds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many clusters share the rounds")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--may-mount", action="store_true", help=argparse.SUPPRESS)
    args, began = parser.parse_args(), time.monotonic()
    numbers = args.only or range(args.first, args.first + args.rounds)
    if not numbers or min(*numbers, args.seed, args.jobs - 1) < 0:
        parser.error("--rounds and --jobs must be at least 1, and a seed or a round's number at least 0")
    if args.folder:
        drive(numbers, args.seed, args.folder)
        return 0
    if local_cluster.FOLDER_VARIABLE in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            drive(numbers, args.seed, Path(folder))
            reports = reports_in(Path(folder))
    else:
        if not args.may_mount and local_cluster.mounts_allowed():  # so that no other process sees the small disks
            os.execvp("unshare", ["unshare", "--mount", *_OURSELVES, *sys.argv[1:], "--may-mount"])
        os.environ.setdefault("RAY_worker_niceness", "0")  # or on busy cores a device would starve for the patience
        length = -(-len(numbers) // args.jobs)
        shares = [numbers[start : start + length] for start in range(0, len(numbers), length)]
        with ThreadPoolExecutor(len(shares)) as pool:
            reports = [
                each for own in pool.map(lambda own: job(own, args.seed, args.may_mount), shares) for each in own
            ]
    print_tables(reports)
    failed = [report["round"] for report in reports if "failure" in report]
    if failed or len(reports) < len(numbers):
        print(f"FAILED: {len(numbers) - len(reports)} rounds hung or were not reached", *failed, sep="\nFAILED: ")
        return 1
    print(f"{len(reports)} rounds with no wrong bit, no hang and no leak, in {time.monotonic() - began:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
