"""Lists the plans that differ between two commits, to show that a change to the planner does only what it should.

    python benchmarks/plans.py BASE [OTHER] [--only PREFIX]

OTHER is the working tree by default. Each commit plans its own case table, on every local setting, and its own
benchmarks at full size. A commit's plans are kept under .git/plans, so it is recorded once. Needs the `test` extra.
"""

import argparse
import contextlib
import difflib
import functools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class PlannedError(Exception):
    """Ends a run once its plan is recorded."""


class Recorder:
    """Describes every run of the runtime, those that a function starts by itself included."""

    def __init__(self):
        from sharded.runtime.scheduler import Runtime

        self.lines, self.stops, run = [], False, Runtime._run

        def recorded(runtime, snapshot, *args, **options):
            self.lines += lines_of(runtime._describe(snapshot))
            if self.stops:
                raise PlannedError
            return run(runtime, snapshot, *args, **options)

        Runtime._run = recorded

    def plans(self, record, finish):
        """The lines of the runs that `record()` needs, and then of the one that `finish(its result)` would start."""
        self.lines, self.stops = [], False
        try:
            result = record()
            self.stops = True
            with contextlib.suppress(PlannedError):
                finish(result)
        except Exception as error:
            self.lines.append(f"raises {type(error).__name__}")
        self.stops = False
        return self.lines


def lines_of(plan):
    lines = [f"run: {plan.bytes_moved} moved, peak {plan.peak_bytes_per_device}, {plan.spill_bytes_per_device} spilled"]
    for stage in plan.stages:
        moved = "".join(f", {each.kind} of {each.bytes}" for each in stage.collectives)
        lines.append(f"  {stage}, {stage.bytes_per_device} bytes{moved}")
    return lines


def case_table():
    import sharded as sh
    from tests.harness import SETTINGS, all_cases

    cases = all_cases()
    for label, setting in SETTINGS.items():
        for name, row in cases.items():

            def record(row=row, setting=setting):
                return row.function(sh, *map(setting.start(), row.inputs))

            yield f"cases.{name}.{label}", record, sh.block_until_ready


def in_memory():
    from workloads import WORKLOADS

    import sharded as sh
    from tests.harness import use

    for devices in (2, 6):
        for name, workload in WORKLOADS.items():

            def record(workload=workload, devices=devices):
                use(devices, memory_limit="4GiB", split_above=None)
                inputs = [sh.broadcast_to(sh.arange(shape[-1]) / shape[-1], shape).copy() for shape in workload.shapes]
                inputs = [sh.device_put(x, sh.empty(x.shape).sharding) for x in inputs]
                return workload.function(sh, *sh.block_until_ready(inputs))

            yield f"in_memory.{name}.{devices}", record, sh.block_until_ready


def out_of_core():
    import zarr
    from out_of_core import BY_TIME, GRID, WORKLOADS

    import sharded as sh
    from tests.harness import use

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for steps in (1024, 10240):
            for field in "uv":
                zarr.create_array(f"{field}.zarr", shape=(steps, *GRID), chunks=BY_TIME, dtype="f4", overwrite=True)
            for name, (function, chunks) in WORKLOADS.items():

                def record(function=function):
                    use(2, memory_limit="256MiB", split_above=None)
                    return function(sh, sh.load("u.zarr"), sh.load("v.zarr"))

                yield f"out_of_core.{name}.{steps}", record, functools.partial(sh.save, "x", chunks=chunks(steps))


def record_all(only):
    warnings.simplefilter("ignore")
    recorder = Recorder()
    return {
        name: recorder.plans(record, finish)
        for table in (case_table, in_memory, out_of_core)
        for name, record, finish in table()
        if name.startswith(only)
    }


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def plans_in(tree, only):
    command = [sys.executable, tree / "benchmarks/plans.py", "--record", "--only", only]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tree)}, check=True, stdout=subprocess.PIPE
    ).stdout


def plans_at(revision, only):
    if revision is None:
        return json.loads(plans_in(ROOT, only))
    commit, folder = (git("rev-parse", word).decode().strip() for word in (revision, "--git-common-dir"))
    if not (saved := ROOT / folder / "plans" / f"{commit}.json").exists():
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-xC", tree], input=git("archive", commit), check=True)
            saved.parent.mkdir(exist_ok=True)
            saved.write_bytes(plans_in(Path(tree), ""))
    return {name: lines for name, lines in json.loads(saved.read_text()).items() if name.startswith(only)}


def differences(old, new):
    """For each program that both have and that is planned differently, a diff."""
    return {
        name: list(difflib.unified_diff(old[name], new[name], n=1, lineterm=""))[2:]
        for name in old
        if name in new and old[name] != new[name]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", nargs="?", default="HEAD")
    parser.add_argument("other", nargs="?")
    parser.add_argument("--only", default="", help="the start of the names to compare, such as cases.sorting")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return json.dump(record_all(args.only), sys.stdout)
    old, new = plans_at(args.base, args.only), plans_at(args.other, args.only)
    changed = differences(old, new)
    for name, lines in changed.items():
        print(name, *lines, "", sep="\n")
    print(
        f"{len(changed)} of {len(old.keys() & new.keys())} plans differ; {len(old.keys() ^ new.keys())} are in one only"
    )
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
