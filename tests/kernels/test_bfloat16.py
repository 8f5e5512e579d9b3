"""Compiled loops over bfloat16 give the bits that ml_dtypes gives."""

import numpy as np
import pytest

from sharded.kernels.compiled.arithmetic import OPERATIONS, can_apply
from sharded.kernels.compiled.loop import CompiledLoop
from sharded.kernels.dtypes import BFLOAT16
from sharded.kernels.elementwise import CAST, ufunc_kernel
from sharded.kernels.fused.interpreter import repeatable
from sharded.kernels.monoids import ArgExtremum, UfuncMonoid, Variance
from sharded.kernels.program import Fold, Instruction, Program
from sharded.kernels.vector_functions import for_array
from sharded.sharding.box import whole

EVERY = np.arange(1 << 16, dtype="u2").view(BFLOAT16)
EDGES = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 3e38]).astype(BFLOAT16)
PAIRS = (
    np.concatenate([EVERY, EVERY, EDGES.repeat(len(EDGES))]),
    np.concatenate([np.random.default_rng(0).permutation(EVERY), np.roll(EVERY, 301), np.tile(EDGES, len(EDGES))]),
)


def compiled(steps, operands):
    """The result of each step, from one loop."""
    count, shape = len(operands), operands[0].shape
    program = Program(tuple(x.dtype for x in operands), tuple(steps), tuple(range(count, count + len(steps))))
    CompiledLoop(program).run(operands, outs := [np.empty(shape, step.dtype) for step in steps], whole(shape), shape)
    return outs


def assert_same_bits(actual, expected, name):
    is_number, word = expected == expected, f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual == actual, is_number, name)
    np.testing.assert_array_equal(actual[is_number].view(word), expected[is_number].view(word), name)


def test_arithmetic():
    steps = []
    for ufunc in (getattr(np, name, None) for name in OPERATIONS):
        if isinstance(ufunc, np.ufunc) and any(loop.startswith("f") for loop in ufunc.types):
            *operands, dtype = ufunc.resolve_dtypes((*[BFLOAT16] * ufunc.nin, None))
            if can_apply(ufunc_kernel(ufunc), operands, dtype):
                steps.append(Instruction(ufunc_kernel(ufunc), tuple(range(ufunc.nin)), dtype))
    assert {"add", "divide", "sqrt", "less"} <= {step.kernel.name for step in steps}
    for step, actual in zip(steps, compiled(steps, PAIRS)):
        operands, expected = PAIRS[: len(step.arguments)], np.empty_like(actual)
        repeatable(step.kernel, step.dtype, (BFLOAT16,) * len(operands))(*operands, out=expected)
        assert_same_bits(actual, expected, step.kernel.name)


@pytest.mark.parametrize("dtype", ["f4", "f8", "?"])
def test_casts(dtype):
    ties = (np.arange(1 << 16, dtype="u4") << 16 | 0x8000).view("f4").astype(dtype)
    near = [np.nextafter(ties, way).astype(dtype) for way in np.array([-np.inf, np.inf], dtype)]
    x = np.concatenate([ties, *near, np.array([1e300, -1e-300, np.inf, 0]).astype(dtype)])
    steps = [Instruction(CAST, (0,), BFLOAT16), Instruction(CAST, (1,), x.dtype)]
    narrow, back = compiled(steps, [x])
    assert_same_bits(narrow, x.astype(BFLOAT16), "to bfloat16")
    assert_same_bits(back, x.astype(BFLOAT16).astype(dtype), "and back")


def test_our_exponential_is_rounded_from_float32():
    kernel = for_array(ufunc_kernel(np.exp), 1 << 30, BFLOAT16)
    (actual,) = compiled([Instruction(kernel, (0,), BFLOAT16)], [EVERY])
    kernel.function(EVERY.astype("f4"), out=(single := np.empty(EVERY.shape, "f4")))
    assert_same_bits(actual, single.astype(BFLOAT16), "exp")


@pytest.mark.parametrize("axis", [0, 1])
def test_folds(axis):
    x = np.random.default_rng(0).normal(size=(320, 2048)).astype(BFLOAT16)
    x[3, 5] = np.nan
    monoids = [UfuncMonoid(ufunc, BFLOAT16) for ufunc in (np.add, np.maximum, np.fmin)]
    monoids += [ArgExtremum(True, BFLOAT16), Variance(BFLOAT16, BFLOAT16, 0)]
    program = Program((BFLOAT16,), (), folds=tuple(Fold(monoid, (0,), (axis,)) for monoid in monoids))
    for monoid, state in zip(monoids, CompiledLoop(program).run([x], [], whole(x.shape), x.shape)):
        expected = monoid.finish(monoid.lift([x], (axis,), whole(x.shape), x.shape))
        assert_same_bits(monoid.finish(state), expected, str(monoid))
