"""Compiled loops on arrays whose lanes need shuffles, overlapping steps or aligned starts."""

import math

import numpy as np
import pytest

from sharded.kernels.compiled import loop
from sharded.kernels.compiled.nest import ALONG, Loop, elementwise_nests
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.fused import copying
from sharded.kernels.fused.runner import FusedKernel
from sharded.kernels.program import Instruction, Program
from sharded.sharding.box import whole

DTYPES = ["u1", "i2", "f4", "f8", "c16", "S3", "M8[s]", ">f4", "?"]
SHAPES = [(3001,), (700, 3), (37, 301), (270, 67), (33, 70, 3), (150, 3, 3), (2, 5, 19, 4), (9, 8, 8), (400, 2)]


def laid_out(rng, shape, dtype, steps):
    """Random bytes, and a view of them with random strides and a random start."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    steps = rng.choice(steps, len(shape)).tolist()
    extents = [shape[axis] * abs(step) for axis, step in zip(order, steps)]
    start = int(rng.integers(64)) * (dtype.alignment if rng.random() < 0.8 else 1)
    memory = rng.integers(256, size=start + math.prod(extents) * dtype.itemsize + 64, dtype="u1")

    def view(memory):
        base = np.ndarray(extents, dtype, memory, start)
        return base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))

    return memory, view


@pytest.mark.parametrize("seed", range(90))
def test_a_copy_writes_its_elements_and_no_other_byte(seed, monkeypatch):
    monkeypatch.setattr(copying, "COMPILED_FROM", 0)
    monkeypatch.setattr(loop, "_SHORTEST_STREAM", 0)
    rng = np.random.default_rng(seed)
    shape, dtype = SHAPES[seed % len(SHAPES)], np.dtype(DTYPES[seed // 10])
    source, view = laid_out(rng, shape, dtype, [1, 1, 1, -1, 2, -3])
    x = view(source)
    if rng.random() < 0.2:
        x = np.broadcast_to(x.take([0], rng.integers(x.ndim)), shape)
    memory, view = laid_out(rng, shape, dtype, [1, 1, 1, 1, 1, -1, 2])
    expected, raw = memory.copy(), f"V{dtype.itemsize}"
    view(expected).view(raw)[...] = x.view(raw)
    copying.compiled_copy(view(memory), x, streams=seed % 2 == 0)
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("axes", [32, 64])
def test_a_copy_takes_as_many_axes_as_numpy_has(axes):
    x = np.arange(2.0**14).reshape((1,) * (axes - 14) + (2,) * 14).T
    copying.compiled_copy(out := np.zeros(x.shape), x)
    np.testing.assert_array_equal(out.ravel(), x.ravel())


@pytest.mark.parametrize("columns", [65, 100, 130, 255])
def test_lanes_lie_along_rows_that_are_no_whole_number_of_vectors(columns):
    rows, row = Loop(1000, (4, columns)), Loop(columns, (0, 1))
    for nest in elementwise_nests([rows, row], streams=2, width=64, most_lanes=128):
        assert nest.lanes[ALONG].strides == row.strides


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_division_is_exact_beside_every_multiple(dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)

    def of_any_size():
        bits = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 100_000, dtype, endpoint=True)
        return bits >> rng.integers(8 * dtype.itemsize, size=bits.size, dtype=dtype)

    x, y = of_any_size(), of_any_size()
    x[::2] = (x // y * y + rng.integers(-1, 2, x.size).astype(dtype))[::2]
    steps = tuple(Instruction(ufunc_kernel(ufunc), (0, 1), dtype) for ufunc in (np.floor_divide, np.remainder))
    outs = np.empty((2, x.size), dtype)
    FusedKernel(Program((dtype, dtype), steps, (2, 3)), large=True).run([x, y], list(outs), whole(x.shape), x.shape)
    np.testing.assert_array_equal(outs, np.divmod(x, y))
