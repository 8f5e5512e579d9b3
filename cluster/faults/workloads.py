"""The programs that faults interrupt. Each returns arrays, or saves over some of the stores in a folder."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

import sharded as sh

DEVICES = 3
OPTIONS: dict[str, Any] = {"memory_limit": "1MiB", "block_bytes": "32KiB", "split_above": 4096}
"""So that a shard has several blocks, and most programs spill."""
DATA = np.random.default_rng(0).normal(size=(480, 200))
CHUNKS = (20, 200)
STORES = ("out.zarr", "out.npy", "tree.zarr")


class Files(NamedTuple):
    """Where the programs read and write."""

    sources: Path
    """Also has the old version of each store."""
    targets: Path

    def create(self) -> None:
        np.save(self.sources / "data.npy", DATA)
        np.save(self.sources / "out.npy", -DATA.T)
        sh.save([self.sources / "data.zarr", self.sources / "out.zarr"], [DATA, -DATA], chunks=CHUNKS)
        sh.save(self.sources / "tree.zarr", {"weights": -DATA, "older": DATA[0]})

    def reset(self) -> None:
        """Puts the old stores back, and leaves any drafts."""
        for name in STORES:
            if (old := self.sources / name).is_dir():
                shutil.rmtree(self.targets / name, ignore_errors=True)
                shutil.copytree(old, self.targets / name)
            else:
                shutil.copyfile(old, self.targets / name)


def contents(folder: Path) -> dict[str, object]:
    """The bits of each store, as NumPy and zarr read them."""

    def read(path: Path) -> object:
        store = np.load(path) if path.suffix == ".npy" else zarr.open(path, mode="r")
        if isinstance(store, zarr.Group):
            return {name: np.asarray(array).tobytes() for name, array in store.arrays()}
        return np.asarray(store).tobytes()

    return {name: read(folder / name) for name in STORES}


def reduction(files: Files) -> object:
    x = sh.asarray(DATA) * sh.random.default_rng(1).random(DATA.shape)
    return ((x - x.mean(axis=0)) / x.std(axis=0)).sum(axis=0), sh.load(files.sources / "data.zarr").var(axis=0)


def sort(files: Files) -> object:
    x = (sh.asarray(DATA[:200]).T + 1).reshape(-1)
    return sh.sort(x), x[x > 2].cumsum()


def _descend(w: Any, x: Any) -> Any:
    return w - x.T @ (sh.tanh(x @ w) - 0.5) / len(DATA)


def loop(files: Files) -> object:
    """Long enough to start runs that are not awaited."""
    x, w = sh.asarray(DATA[:120]), sh.zeros(DATA.shape[1])
    for _ in range(90):
        w = _descend(w, x)
    return w


def scan(files: Files) -> object:
    x = sh.fori_loop(0, 4, lambda i, x: x[::-1] / x.std() + i, sh.asarray(DATA[:240])).block_until_ready()
    return sh.scan(lambda w, rate: (_descend(w * rate, x), w.sum()), sh.zeros(DATA.shape[1]), sh.linspace(0, 1, 8))


_replayed = sh.jit(_descend, replay=True)


def replay(files: Files) -> object:
    x, w = sh.asarray(DATA), sh.zeros(DATA.shape[1])
    for _ in range(12):
        w = _replayed(w, x)
    return w


def save(files: Files) -> None:
    x = sh.load(files.sources / "data.npy")
    sh.save([files.targets / "out.zarr", files.targets / "out.npy"], [x - x.mean(axis=0), x.T * 2])


def save_over_source(files: Files) -> object:
    x = (sh.load(files.targets / "out.npy") + 1).block_until_ready()
    sh.save(files.targets / "out.npy", x[::-1])
    return x * 2


def save_tree(files: Files) -> None:
    x = sh.asarray(DATA)
    sh.save(files.targets / "tree.zarr", {"weights": x * 3, "moments": (x * x).T, "scale": x.std(axis=0), "step": 7})


def save_resumed(files: Files) -> None:
    """After an error, the next call goes on with the draft."""
    x = sh.load(files.sources / "data.zarr")
    sh.save([files.targets / "out.zarr", files.targets / "out.npy"], [sh.exp(x), x - x.mean(axis=0)], resume=True)


def file_to_file(files: Files) -> None:
    """A device that is idle takes over blocks here."""
    sh.save(files.targets / "out.zarr", sh.sin(sh.load(files.sources / "data.zarr")), chunks=CHUNKS)


def grow(files: Files) -> object:
    """Starts with a device too few. Its results do not depend on how many there are."""
    old = (sh.asarray(DATA) * 2).block_until_ready()
    sh.add_devices(DEVICES - sh.device_count(), timeout=0)
    return (sh.asarray(DATA)[::-1] + old).T.reshape(-1), old.max(axis=0)


Workload = Callable[[Files], object]
SAVES: tuple[Workload, ...] = (save, save_over_source, save_tree, save_resumed, file_to_file)
WORKLOADS: tuple[Workload, ...] = (grow, reduction, sort, loop, scan, replay, *SAVES)


def bits_of(workload: Workload, files: Files) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in sh.tree.leaves(sh.device_get(workload(files)))]
