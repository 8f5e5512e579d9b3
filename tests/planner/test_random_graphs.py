"""Random graphs of primitives against NumPy, over random meshes, block sizes and memory limits."""

import os

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of, wrap
from sharded.graph import build
from sharded.graph.primitives import Blockwise
from sharded.kernels.monoids import UfuncMonoid
from sharded.runtime import scheduler
from sharded.runtime.device import context
from sharded.runtime.memory import buffer_pool
from tests.harness import tune, without_overheads
from tests.runtime.mortal_backend import OnNodesOfTwo

ROUNDS = int(os.environ.get("SHARDED_TEST_ROUNDS", "60"))
INT = np.dtype(np.int64)


class Programs:
    """Each step takes (ours, NumPy's) and returns the next such pair. Integers keep the comparison exact."""

    def __init__(self, seed, mesh, folder):
        self.rng, self.mesh, self.folder = np.random.default_rng(seed), mesh, folder
        self.made = []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def sharding(self, ndim):
        spec = [[] for _ in range(ndim)]
        for name in self.rng.permutation(self.mesh.axis_names):
            if ndim and self.rng.random() < 0.75:
                self.pick(spec).append(str(name))
        return sh.NamedSharding(self.mesh, sh.P(*spec))

    def place(self, value):
        if value.size and value.ndim and self.rng.random() < 0.1:
            path = self.folder / f"{self.rng.integers(1 << 60)}{self.pick(['.npy', '.zarr'])}"
            chunks = [int(self.rng.integers(1, min(n, 5) + 1)) for n in value.shape] if path.suffix == ".zarr" else None
            sh.save(path, sh.device_put(value, self.sharding(value.ndim)), chunks=chunks)
            return sh.load(path, device=self.sharding(value.ndim)), value
        return sh.device_put(value, self.sharding(value.ndim)), value

    def new(self, shape, high=50):
        return self.place(np.asarray(self.rng.integers(0, high, shape)))

    def span(self, length):
        if self.rng.random() < 0.3:
            return slice(None)
        start, stop = sorted(self.rng.integers(0, length + 1, 2))
        return slice(start, stop + 1, self.pick([1, 1, 2, 3]))

    def axis(self, a):
        return int(self.rng.integers(a.ndim))

    def arithmetic(self, x, a):
        same = [pair for pair in self.made if pair[1].shape == a.shape[a.ndim - pair[1].ndim :]]
        y, b = self.pick(same) if self.rng.random() < 0.6 else self.new([self.pick([1, n, n]) for n in a.shape])
        return x * 3 - y, a * 3 - b

    def view(self, x, a):
        key = tuple(
            self.pick([self.span(n), self.span(n), slice(None, None, -1), int(self.rng.integers(n))]) for n in a.shape
        )
        return x[key], np.asarray(a[key])

    def transpose(self, x, a):
        order = [int(axis) for axis in self.rng.permutation(a.ndim)]
        return sh.transpose(x, order), a.transpose(order)

    def broadcast(self, x, a):
        shape = (int(self.rng.integers(1, 4)), *a.shape)
        return sh.broadcast_to(x, shape), np.broadcast_to(a, shape)

    def reduce(self, x, a):
        axes = tuple(int(axis) for axis in self.rng.permutation(a.ndim)[: self.rng.integers(1, a.ndim + 1)])
        name = self.pick(["sum", "max", "argmin"])
        options = {"axis": axes[0] if name == "argmin" else axes, "keepdims": self.pick([True, False])}
        return getattr(x, name)(**options), np.asarray(getattr(a, name)(**options))

    def centre(self, x, a):
        axis = self.axis(a)
        return x - x.max(axis=axis, keepdims=True), a - a.max(axis=axis, keepdims=True)

    def reshard(self, x, a):
        return sh.device_put(x, self.sharding(a.ndim)), a

    def reshape(self, x, a):
        shape, left = [], a.size
        for _ in range(self.rng.integers(3)):
            shape.append(self.pick([d for d in range(1, left + 1) if left % d == 0]))
            left //= shape[-1]
        return sh.reshape(x, (*shape, left)), a.reshape(*shape, left)

    def concatenate(self, x, a):
        axis = self.axis(a)
        y, b = self.new([self.rng.integers(5) if own == axis else n for own, n in enumerate(a.shape)])
        return sh.concatenate([x, y, x + 1], axis), np.concatenate([a, b, a + 1], axis)

    def overwrite(self, x, a):
        key = tuple(map(self.span, a.shape))
        y, b = self.new(a[key].shape)
        result = a.copy()
        result[key] = b
        box = tuple(range(n)[span] for n, span in zip(a.shape, key))
        return wrap(build.overwrite(node_of(x), box, node_of(y))), result

    def scan(self, x, a):
        axis, ufunc = self.axis(a), self.pick([np.add, np.maximum, np.subtract])
        return wrap(build.scan(ufunc, node_of(x), axis, ufunc is not np.subtract)), ufunc.accumulate(a, axis)

    def gather(self, x, a):
        axes = sorted(int(axis) for axis in self.rng.permutation(a.ndim)[: self.rng.integers(1, 3)])
        shape = self.rng.integers(1, 7, self.rng.integers(1, 3))
        ours, theirs = zip(*(self.new(shape, a.shape[axis]) for axis in axes))
        result = build.gather(node_of(x), list(map(node_of, ours)), axes)
        return wrap(result), np.moveaxis(a, axes, range(len(axes)))[theirs]

    def scatter(self, x, a):
        rank, count = int(self.rng.integers(1, a.ndim + 1)), int(self.rng.integers(1, 20))
        ours, theirs = zip(*(self.new(count, n) for n in a.shape[:rank]))
        y, b = self.new((count, *a.shape[rank:]))
        combine, result = self.pick([None, np.add]), a.copy()
        if combine:
            combine.at(result, theirs, b)
        else:
            result[theirs] = b
        return wrap(build.scatter(combine, node_of(x), node_of(y), list(map(node_of, ours)))), result

    def select(self, x, a):
        mask, chosen = self.place(self.rng.random(len(a)) < 0.7)
        return wrap(build.select(node_of(x), node_of(mask), int(chosen.sum()))), a[chosen]

    def sort(self, x, a):
        axis, indices = self.axis(a), self.pick([True, False])
        return wrap(build.sort(node_of(x), axis, indices)), (np.argsort if indices else np.sort)(a, axis, stable=True)

    def product(self, x, a):
        y, b = self.new((a.shape[-1], self.rng.integers(1, 6)))
        batch = tuple(range(a.ndim - 1))
        op = Blockwise(np.matmul, ((*batch, "k"), ("k", "j")), (*batch, "j"), combine=UfuncMonoid(np.add, INT))
        return wrap(build.blockwise(op, [node_of(x), node_of(y)], INT)), a @ b

    def moments(self, x, a):
        """Reductions along the same rows, over spaces of several shapes."""
        axis = self.axis(a)

        def combined(xp, x):
            x = xp.moveaxis(x, axis, 0).reshape(a.shape[axis], -1) % 7
            best = x.argmax(axis=1)
            member = (best[:, None] == xp.arange(x.shape[1])).astype(INT)
            return member.T @ x + member.sum(axis=0) + (x.sum(axis=1) * best).max() + x.argmin(axis=0) + best @ x

        return combined(sh, x), combined(np, a)

    def halo(self, x, a):
        if len(a) < 3:
            return x, a
        labels = tuple(range(a.ndim))
        op = Blockwise(lambda block: block[2:] - block[:-2], (labels,), labels, halo=(2, *[0] * (a.ndim - 1)))
        return wrap(build.blockwise(op, [node_of(x)], INT)), a[2:] - a[:-2]

    def computed(self, x, a):
        return x.block_until_ready(), a

    STEPS = (
        *(arithmetic, arithmetic, view, view, transpose, broadcast, reduce, centre, reshard, reshape),
        *(concatenate, overwrite, scan, gather, scatter, select, sort, product, halo, computed, moments, moments),
    )

    def run(self):
        self.made = [self.new(self.rng.integers(1, 12, self.rng.integers(1, 4)))]
        for _ in range(self.rng.integers(1, 9)):
            usable = [(x, a) for x, a in self.made if 0 < a.size < 1500 and 0 < a.ndim < 4]
            self.made.append(self.pick(self.STEPS)(self, *self.pick(usable[-2:])))
        chosen = [pair for pair in self.made[:-1] if self.rng.random() < 0.2] + self.made[-1:]
        later = [pair for pair in self.made if self.rng.random() < 0.2]
        self.made = []
        for pairs in (chosen, later):
            for actual, (_, expected) in zip(sh.device_get([x for x, _ in pairs]), pairs):
                np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_graphs_agree_with_numpy(seed, tmp_path, monkeypatch):
    if seed % 2:  # so that small arrays have their blocks cut at seams too
        without_overheads(monkeypatch)
    if seed % 3 == 0:  # and take the paths of large ones
        monkeypatch.setattr(buffer_pool, "POOLED_FROM", 16)
        monkeypatch.setattr(context, "BORROWED_FROM", 16)
    if seed % 5 < 2:  # on several nodes
        monkeypatch.setattr(scheduler, "LocalBackend", OnNodesOfTwo)
    tune(monkeypatch, fewest_rows=1)
    rng = np.random.default_rng(seed)
    shape = [(1,), (2,), (3,), (2, 2), (2, 3), (7,)][rng.integers(6)]
    block_bytes = int(rng.choice([40, 200, 1000, 1 << 20]))
    limit = int(rng.choice([8 << 10, 32 << 10])) if block_bytes < 1 << 20 and rng.random() < 0.5 else None
    options = {"block_bytes": block_bytes, "memory_limit": limit, "split_above": int(rng.choice([0, 300]))}
    sh.shutdown()
    with sh.init(devices=int(np.prod(shape)), backend="local", spill_dir=tmp_path, **options):
        mesh = sh.make_mesh(shape, ("a", "b")[: len(shape)])
        for program in range(6):
            Programs([seed, program], mesh, tmp_path).run()
        assert sh.stats().bytes_held == 0
        assert limit is None or sh.stats().peak_bytes_per_device <= limit
