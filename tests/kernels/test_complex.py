"""Compiled complex arithmetic gives the bits of NumPy's."""

import numpy as np
import pytest

from sharded.kernels.compiled.arithmetic import can_apply
from sharded.kernels.elementwise import CAST, COMPLEX, IMAG, REAL, WHERE
from sharded.kernels.fused.tiers import divide
from sharded.kernels.program import Instruction, Program
from tests.kernels.test_fused import BOOL, UFUNCS, assert_same_bits, instruction_for, relaid, run, special_values


@pytest.mark.parametrize("dtype", [np.dtype("c8"), np.dtype("c16")], ids=str)
def test_special_and_random_values(dtype):
    real, rng = np.finfo(dtype).dtype, np.random.default_rng(0)
    special = special_values(real)[[0, 2, 5, 9, 10, 11, 12, 15, 21, 23, 24]]
    parts = np.concatenate([np.reshape(np.meshgrid(*[special] * 4), (4, -1)), rng.normal(size=(4, 2000))], 1)
    x, y = (np.ascontiguousarray(own.T, real).view(dtype)[:, 0] for own in (parts[:2], parts[2:]))
    steps = [instruction_for(ufunc, (0, 1), dtype) for ufunc in UFUNCS]
    steps += [Instruction(CAST, (at,), np.dtype(code)) for code in "?fdFD" for at in (0, 2, 3)]
    steps += [Instruction(REAL, (0,), real), Instruction(IMAG, (0,), real), Instruction(COMPLEX, (3, 3), dtype)]
    steps += [Instruction(WHERE, (2, 0, 1), dtype)]
    dtypes = dtype, dtype, BOOL, real
    steps = [s for s in steps if s and can_apply(s.kernel, [dtypes[at] for at in s.arguments], s.dtype)]
    assert len(steps) >= 28
    program = Program(dtypes, tuple(steps), tuple(range(4, 4 + len(steps))))
    assert divide(program).interpreted is None
    with np.errstate(all="ignore"):
        operands = [x, y, x.real > 0, y.imag]
        (plain, _), (compiled, _) = (run(program, large, operands, x.shape) for large in (False, True))
    for step, result, expected in zip(steps, compiled, plain):
        assert_same_bits(result.real, expected.real, step)
        assert_same_bits(result.imag, expected.imag, step)


@pytest.mark.parametrize(("seed", "shape"), [*enumerate([(), (3,), (1061,), (300, 3), (67, 141), (5, 37, 40)])])
def test_any_strides(seed, shape):
    rng, dtype = np.random.default_rng(seed), np.dtype("FD"[seed % 2])
    x, y = (np.asarray(rng.normal(size=own) + 1j * rng.normal(size=own), dtype) for own in (shape, shape[1:]))
    program = Program((dtype, dtype), (instruction_for(np.subtract, (0, 1), dtype),), (2,))
    (result,), _ = run(program, True, [relaid(rng, x), relaid(rng, y)], shape, lambda out: relaid(rng, out))
    np.testing.assert_array_equal(result, x - y)
