"""Random selections from random expressions against NumPy, under prices that favour each way of reading them."""

import os

import h5py
import numpy as np
import pytest

import sharded as sh
from sharded.stages.cost import Work
from tests.harness import assert_same, tune

ROUNDS = int(os.environ.get("SHARDED_TEST_ROUNDS", "30"))
PRICES = [Work(additions=1, flops=1, memory_bytes=1), Work(file_bytes=1, flops=1), Work(memory_bytes=1, pieces=1)]


class Expressions:
    """Each step takes (ours, NumPy's) and returns the next such pair. Integers keep the comparison exact."""

    def __init__(self, seed, folder):
        self.rng, self.folder = np.random.default_rng(seed), folder

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def new(self, shape):
        a = np.asarray(self.rng.integers(0, 9, shape))
        kind = self.pick(["held", "range", ".npy", ".npz", ".zarr", ".h5", "list"]) if a.ndim else "held"
        path = self.folder / f"{self.rng.integers(1 << 60)}{kind}"
        chunks = tuple(int(self.rng.integers((n + 2) // 3, n + 1)) for n in shape)
        if kind == "held":
            return sh.asarray(a), a
        if kind == "range":
            return sh.arange(a.size).reshape(shape), np.arange(a.size).reshape(shape)
        if kind == "list":
            parts = np.array_split(a, min(3, len(a)))
            for number, part in enumerate(parts):
                np.save(f"{path}{number}.npy", part)
            return sh.load([f"{path}{number}.npy" for number in range(len(parts))]), a
        if kind == ".zarr":
            sh.save(path, a, chunks=chunks)
        elif kind == ".h5":
            with h5py.File(path, "w") as file:
                file.create_dataset("a", data=a, chunks=self.pick([None, chunks]))
        else:
            save = np.save if kind == ".npy" else self.pick([np.savez, np.savez_compressed])
            save(path, a.astype(self.pick("<>") + "i8", order=self.pick("CCF")))
        return sh.load(path), a

    def span(self, length):
        start, stop = sorted(self.rng.integers(0, length, 2))
        step = self.pick([1, 1, 2, 3])
        return self.pick([slice(None), slice(start, stop + 1, step), slice(stop, start - 1 if start else None, -step)])

    def step(self, x, a):
        axis, order = int(self.rng.integers(a.ndim)), self.rng.permutation(a.ndim)
        box = tuple(map(self.span, a.shape))
        divisor = self.pick([n for n in range(1, a.size + 1) if a.size % n == 0])

        def written(xp, x, y):
            x = x.copy()
            x[box] = y
            return x

        shape, function = self.pick(
            [
                ([self.pick([n, 1]) for n in a.shape[axis:]], lambda xp, x, y: x * 2 - y),
                (None, lambda xp, x: x + xp.flip(x, axis)),
                (None, lambda xp, x: x.transpose(order)),
                (None, lambda xp, x: x[box]),
                (None, lambda xp, x: xp.broadcast_to(x, (2, *a.shape))),
                (None, lambda xp, x: x.reshape(divisor, -1)),
                (None, lambda xp, x: x.reshape(*a.shape[:axis], -1)),
                (a.shape, lambda xp, x, y: xp.concatenate([x, y + 1, x], axis)),
                (a[box].shape, written),
                ((a.shape[-1], 7), lambda xp, x, y: x @ y),
                ((6, a.shape[axis]), lambda xp, x, y: xp.tensordot(y, x, (1, axis))),
                (None, lambda xp, x: x - x.sum(axis, keepdims=True)),
                (None, lambda xp, x: x.argmax(axis, keepdims=True)),
                (None, lambda xp, x: xp.cumsum(x, axis)),
                (None, lambda xp, x: xp.sort(x, axis) + xp.argsort(x, axis, stable=True)),
                (None, lambda xp, x: xp.lib.stride_tricks.sliding_window_view(x, min(2, a.shape[axis]), axis)),
                (None, lambda xp, x: xp.take(x, np.arange(a.shape[axis] + 2) * 5, axis, mode="wrap")),
            ]
        )
        pairs = [(x, a)] if shape is None else [(x, a), self.new(tuple(shape))]
        return function(sh, *(pair[0] for pair in pairs)), function(np, *(pair[1] for pair in pairs))

    def selection(self, x, a):
        kind = self.pick(["box", "points", "points", "mask", "diagonal"])
        if kind == "diagonal" and a.ndim > 1:
            return sh.diagonal(x), np.diagonal(a)
        key = [self.pick([self.span(n), int(self.rng.integers(n))]) for n in a.shape]
        axes = self.rng.choice(a.ndim, self.rng.integers(1, a.ndim + 1), replace=False)
        shape = self.pick([(1,), (2,), (3,), (2, 2), (40,)])
        for axis in axes if kind == "points" else ():
            key[axis] = self.rng.integers(-a.shape[axis], a.shape[axis], shape)
        if kind == "mask":
            key = [*[slice(None)] * axes[0], self.rng.random(a.shape[axes[0] : axes[0] + self.pick([1, 2])]) < 0.2]
        lazy = [sh.asarray(own) if isinstance(own, np.ndarray) and self.rng.random() < 0.5 else own for own in key]
        return x[tuple(lazy)], a[tuple(key)]


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_selections_match_numpy(seed, tmp_path, monkeypatch, stopped):
    tune(monkeypatch, prices=PRICES[seed % len(PRICES)])
    own = Expressions(seed, tmp_path)
    sh.init(own.pick([1, 2, 3]), backend="local", split_above=own.pick([0, 512]), block_bytes=own.pick([2048, 1 << 20]))
    for _ in range(3):
        x, a = own.new(tuple(own.rng.integers(3, 10, own.pick([1, 2, 2, 3])).tolist()))
        for _ in range(own.rng.integers(4)):
            x, a = own.step(x, a) if a.size < 2000 else (x, a)
        ours, expected = zip(*(own.selection(x, a) for _ in range(own.pick([1, 1, 2]))))
        assert_same(sh.compute(*ours) if len(ours) > 1 else ours, expected, shards=seed % 2 == 0)
