"""Kills a resumable save at random moments, resumes it, and compares every byte with a save that was left alone.

    python -m cluster.kill_saves --rounds 20

The rounds go through the kinds of target, and resume on another number of devices. Each checks that the old target
stays whole, and that no more is computed twice than the blocks in flight, one for each device of the killed program.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import numpy as np

import sharded as sh

ROWS, WIDTH, CHUNK_ROWS = 768, 2048, 8
KINDS = ("zarr", "shards", "npy", "several", "tree")
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["sharded.runtime.scheduler", "zarr"])


def program(kind, source, folder, log, devices, seconds):
    """Saves a function of a file, which logs the rows that it is given. Every fifth shard has only the fill value."""

    def noted(block):
        if block.shape[1] == WIDTH:
            with open(log, "a") as file:
                file.write(f"{int(block[0, 0])} {len(block)}\n")
            time.sleep(seconds)
        return np.where(block[:, :1] // (2 * CHUNK_ROWS) % 5 == 0, 0, np.sqrt(block))

    sh.init(devices, backend="local", block_bytes=2 * CHUNK_ROWS * WIDTH * 8, split_above=0)
    try:
        x = sh.map_blocks(noted, sh.load(source), dtype=float, whole_axes=(1,))
        chunks = {"chunks": (CHUNK_ROWS, -1)}
        path, what, options = {
            "zarr": (f"{folder}/a.zarr", x, chunks),
            "shards": (f"{folder}/a.zarr", x, {"chunks": (CHUNK_ROWS, 512), "shards": (2 * CHUNK_ROWS, -1)}),
            "npy": (f"{folder}/a.npy", x, {}),
            "several": ([f"{folder}/a.zarr", f"{folder}/b.zarr"], [x, -x], chunks),
            "tree": (f"{folder}/a.zarr", {"x": x, "more": [x * 2], "step": 3}, chunks),
        }[kind]
        sh.save(path, what, resume=True, **options)
    finally:
        sh.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def blocks_in(log):
    return [int(line.split()[1]) for line in log.read_text().splitlines()] if log.exists() else []


class Rounds:
    """Rounds that share a source, and the results of saves that were left alone."""

    def __init__(self, folder, seed=0, seconds=0.002):
        self.folder, self.random, self.seconds = Path(folder), random.Random(seed), seconds
        self.source, self.log, self.expected = str(self.folder / "source.npy"), self.folder / "log", {}
        values = np.random.default_rng(seed).integers(1000, size=(ROWS, WIDTH)).astype(float)
        values[:, 0] = np.arange(ROWS)
        np.save(self.source, values)

    def _save(self, kind, folder, devices):
        program(kind, self.source, str(folder), str(self.log), devices, self.seconds)

    def run(self, kind):
        """Returns the rows that the killed program computed, those that were computed twice, and the most allowed."""
        if kind not in self.expected:
            self._save(kind, folder := Path(tempfile.mkdtemp(dir=self.folder)), 2)
            self.expected[kind] = contents(folder)
        while (result := self._kill_and_resume(kind)) is None:
            pass
        return result

    def _kill_and_resume(self, kind):
        """None if the kill came after a swap, which leaves nothing to resume."""
        folder, draw = Path(tempfile.mkdtemp(dir=self.folder)), self.random
        old = {"old": np.arange(3)} if kind == "tree" else np.arange(3)
        sh.init(1, backend="local")
        sh.save(folder / ("a.npy" if kind == "npy" else "a.zarr"), old)
        sh.shutdown()
        before, first, second = contents(folder), draw.randint(1, 3), draw.randint(1, 4)
        self.log.unlink(missing_ok=True)
        arguments = kind, self.source, str(folder), str(self.log), first, self.seconds
        victim, rows = _PROCESSES.Process(target=program, args=arguments), draw.randint(1, ROWS)
        victim.start()
        while victim.is_alive() and sum(blocks_in(self.log)) < rows:
            time.sleep(0.001)
        time.sleep(draw.uniform(0, 2 * self.seconds))
        victim.kill()
        victim.join()
        assert victim.exitcode in (0, -9), "the save failed by itself"
        visible = {name: data for name, data in contents(folder).items() if not name.startswith(".")}
        if visible != before:
            assert visible.items() <= self.expected[kind].items(), "the target is neither the old nor the new"
            return None
        killed = blocks_in(self.log)
        self._save(kind, folder, second)
        assert contents(folder) == self.expected[kind], "the bytes differ"
        resumed = blocks_in(self.log)[len(killed) :]
        allowed = first * max(killed)
        again = sum(killed) + sum(resumed) - ROWS
        assert 0 <= again <= allowed, f"{again} rows were computed twice, and at most {allowed} were in flight"
        return sum(killed), again, allowed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rounds = Rounds(folder, arguments.seed)
        for number in range(arguments.rounds):
            killed, again, allowed = rounds.run(kind := KINDS[number % len(KINDS)])
            print(
                f"{kind:8} killed at {killed:3} of {ROWS} rows: the same bytes, {again} rows twice (at most {allowed})"
            )


if __name__ == "__main__":
    main()
