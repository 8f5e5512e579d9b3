"""Both tiers against NumPy on whole arrays: equal bits for elements, close values for reductions."""

import itertools
import math
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sharded.kernels.compiled.arithmetic import OPERATIONS, can_apply
from sharded.kernels.elementwise import BITCAST, CAST, LATEST, REAL, WHERE, ufunc_kernel
from sharded.kernels.fused.runner import FusedKernel, scratch_bytes
from sharded.kernels.fused.tiers import divide
from sharded.kernels.monoids import ArgExtremum, UfuncMonoid, Variance
from sharded.kernels.program import Fold, Instruction, Program
from sharded.kernels.vector_functions import for_array
from sharded.sharding.box import whole

COMPILED = [np.dtype(code) for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]]
BOOL, INT, SINGLE, DOUBLE, COMPLEX = (np.dtype(code) for code in ["?", "i8", "f4", "f8", "c16"])
SHAPES = [(), (1,), (7,), (1061,), (3, 2, 3), (300, 3), (131, 16), (67, 141), (5, 37, 40), (2, 150, 1, 130)]
UFUNCS = [getattr(np, name) for name in OPERATIONS if name not in ("real", "latest")]
INEXACT = [np.power, np.arctan2, np.cbrt, np.exp, np.log, np.sin, np.tanh]
ADD, MULTIPLY = ufunc_kernel(np.add), ufunc_kernel(np.multiply)

both_tiers = pytest.mark.parametrize("large", [False, True], ids=["numpy", "compiled"])


def special_values(dtype):
    if dtype.kind in "fc":
        info = np.finfo(dtype)
        sizes = [0, 0.5, 1, 1.5, 2, 2.5, 1e-3, 2**31, 2**63, info.max, info.smallest_subnormal, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    near = [-7, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.min, info.max - 1, info.max]
    return np.array([number for number in near if number >= info.min], dtype)


def sample(rng, shape, dtype):
    x = rng.normal(size=shape) * 5 + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    x = np.asarray(x > 0 if dtype == BOOL else x).astype(dtype)
    return np.where(rng.random(shape) < 0.1, rng.choice(special_values(dtype), shape), x)


def relaid(rng, x):
    """The same values, perhaps transposed, reversed, spread out or unaligned in memory."""
    order = rng.permutation(x.ndim) if rng.random() < 0.3 else np.arange(x.ndim)
    steps = [int(step) for step in rng.choice([1, 1, 1, 1, -1, 2], x.ndim)]
    extents = [x.shape[axis] * abs(step) for axis, step in zip(order, steps)]
    memory = np.empty(math.prod(extents) * x.itemsize + 1, np.uint8)
    base = np.ndarray(extents, x.dtype, memory, int(rng.random() < 0.2))
    view = base[*(slice(None, None, step) for step in steps), ...].transpose(np.argsort(order))
    view[...] = x
    return view


def run(program, large, operands, shape, lay_out=lambda out: out):
    outs = [lay_out(np.zeros(shape, program.dtype_of(value))) for value in program.stores]
    return outs, FusedKernel(program, large).run(operands, outs, whole(shape), shape)


def assert_same_bits(result, expected, context):
    """Only the sign and payload of a NaN may differ."""
    np.testing.assert_array_equal(result, expected, err_msg=str(context), strict=True)
    if result.dtype.kind == "f":
        assert ((np.signbit(result) == np.signbit(expected)) | np.isnan(result)).all(), context


def instruction_for(ufunc, arguments, dtype):
    """None if NumPy has no loop that takes this very type."""
    try:
        *inputs, output = ufunc.resolve_dtypes((dtype,) * ufunc.nin + (None,))
    except TypeError:
        return None
    return Instruction(ufunc_kernel(ufunc), arguments[: ufunc.nin], output) if set(inputs) == {dtype} else None


@pytest.mark.parametrize("dtype", COMPILED, ids=str)
def test_every_compiled_kernel_matches_numpy_on_special_values(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2))
    x, y = np.resize(x, 677), np.resize(y, 677)
    steps = [instruction_for(ufunc, (0, 1), dtype) for ufunc in UFUNCS]
    steps += [Instruction(ufunc_kernel(LATEST), (0, 1), dtype)]
    steps += [Instruction(CAST, (0,), target) for target in COMPILED]
    steps += [Instruction(BITCAST, (0,), target) for target in COMPILED if target.itemsize == dtype.itemsize]
    steps = [step for step in steps if step and can_apply(step.kernel, [dtype] * len(step.arguments), step.dtype)]
    assert len(steps) > 25
    program = Program((dtype, dtype), tuple(steps), tuple(range(2, 2 + len(steps))))
    assert divide(program).interpreted is None
    (plain, _), (compiled, _) = (run(program, large, [x, y], x.shape) for large in (False, True))
    for step, result, expected in zip(steps, compiled, plain):
        assert_same_bits(result, expected, step)
        step.kernel.function(*[x, y][: len(step.arguments)], out=expected)
        np.testing.assert_array_equal(result, expected)


def random_program(rng, operands):
    dtypes, steps = list(operands), []
    while len(steps) < 10:
        first = int(rng.integers(len(dtypes)))
        dtype = dtypes[first]
        second = int(rng.choice([at for at, other in enumerate(dtypes) if other == dtype]))
        draw = rng.random()
        if draw < 0.15:
            exact = [BOOL, SINGLE, DOUBLE] if dtype.kind in "fc" else COMPILED
            step = Instruction(CAST, (first,), exact[rng.integers(len(exact))])
        elif draw < 0.3 and BOOL in dtypes:
            step = Instruction(WHERE, (dtypes.index(BOOL), first, second), dtype)
        else:
            ufunc = rng.choice(INEXACT if draw < 0.5 and dtype.kind in "fc" else UFUNCS)
            # These two would reveal the sign of a NaN.
            step = None if ufunc in (np.signbit, np.copysign) else instruction_for(ufunc, (first, second), dtype)
        if step:
            kernel = for_array(step.kernel, int(rng.choice([1, 1 << 40])), step.dtype)
            steps.append(Instruction(kernel, step.arguments, step.dtype))
            dtypes.append(step.dtype)
    stores = (len(dtypes) - 1, *map(int, rng.integers(len(dtypes), size=4)))
    return Program(tuple(operands), tuple(steps), stores)


@pytest.mark.parametrize("seed", range(100))
def test_an_element_depends_on_neither_tier_nor_strides_nor_fusion(seed):
    rng = np.random.default_rng(seed)
    shape = SHAPES[seed % len(SHAPES)]
    choices = [DOUBLE, SINGLE, COMPILED[rng.integers(len(COMPILED))], COMPLEX if seed % 3 == 0 else DOUBLE]
    program = random_program(rng, [choices[at] for at in rng.integers(4, size=4)])
    operands = []
    for dtype in program.operands:
        partial = tuple(n if rng.random() < 0.5 else 1 for n in shape[rng.integers(len(shape) + 1) :])
        operands.append(sample(rng, shape if rng.random() < 0.6 else partial, dtype))
    values = [np.broadcast_to(x, shape).flatten() for x in operands]
    for step in program.instructions:
        count = len(step.arguments)
        inputs = [values[at] for at in step.arguments]
        alone = Instruction(step.kernel, tuple(range(count)), step.dtype)
        values += run(Program(tuple(x.dtype for x in inputs), (alone,), (count,)), False, inputs, inputs[0].shape)[0]
    for large in (False, True):
        outs, _ = run(program, large, [relaid(rng, x) for x in operands], shape, lambda out: relaid(rng, out))
        for value, out in zip(program.stores, outs):
            assert_same_bits(out, values[value].reshape(shape), (large, value))


@pytest.mark.parametrize("ufunc", [np.power, np.multiply, np.fmax, np.fmin, np.maximum])
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE, COMPLEX], ids=str)
def test_a_lone_element_equals_the_same_element_among_many(ufunc, dtype):
    x = np.concatenate([special_values(dtype), sample(np.random.default_rng(0), (20,), dtype)])
    program = Program((dtype, dtype), (instruction_for(ufunc, (0, 1), dtype),), (2,))
    for y in np.array([0.5, 2, -1, 0.0, -0.0, 1.1], dtype):
        (together,), _ = run(program, False, [x, np.full_like(x, y)], x.shape)
        alone = [run(program, False, [np.array(element), np.array(y)], ())[0][0] for element in x]
        assert_same_bits(np.array(alone), together, y)


@pytest.mark.parametrize("dtype", [INT, SINGLE, DOUBLE], ids=str)
def test_every_kernel_can_write_to_a_strided_out(dtype):
    x = sample(np.random.default_rng(0), (2400,), dtype)
    for ufunc, stride in itertools.product(UFUNCS, [1, 2, 4, 8, -1]):
        if step := instruction_for(ufunc, (0, 0), dtype):
            operand = x[::stride][:300]
            program = Program((dtype,), (step,), (1,))
            (out,), _ = run(program, False, [operand], (300,), lambda out: np.repeat(out, 2)[::2])
            np.testing.assert_array_equal(out, ufunc(*[operand.copy()] * ufunc.nin), err_msg=str(ufunc))


def monoids_for(dtype):
    ufuncs = [np.add, np.minimum, np.maximum, np.fmin, np.fmax]
    ufuncs += {"b": [np.logical_and, np.logical_xor], "f": []}.get(dtype.kind, [np.multiply, np.bitwise_and, np.gcd])
    monoids = [(UfuncMonoid(ufunc, dtype), (0,)) for ufunc in ufuncs]
    monoids += [(ArgExtremum(largest, dtype), (0,)) for largest in (False, True)]
    if dtype.kind == "f":
        monoids += [(Variance(dtype, DOUBLE, 1), arguments) for arguments in [(0,), (0, 1)]]
    return monoids


@pytest.mark.parametrize("seed", range(80))
def test_folds_match_the_monoid_on_the_whole_block(seed):
    rng = np.random.default_rng(seed)
    block = SHAPES[seed % len(SHAPES)]
    dtype = [DOUBLE, SINGLE, COMPILED[rng.integers(len(COMPILED))]][seed % 3]
    x = rng.integers(-50, 50, block).astype(dtype)
    if dtype.kind == "f" and seed % 4:
        x = np.where(rng.random(block) < 0.01, rng.choice([np.nan, np.inf, -np.inf], block), x).astype(dtype)
    mask = np.asarray(rng.random(block[-1:] if seed % 7 == 0 else block) < 0.4)
    axes = [tuple(axis for axis in range(len(block)) if rng.random() < 0.6) for _ in range(2)]
    monoids = monoids_for(dtype)
    folds = tuple(Fold(*monoids[at], axes[n == 3]) for n, at in enumerate(rng.permutation(len(monoids))[:4]))
    box, shape = tuple(range(3, 3 + 2 * n, 2) for n in block), tuple(2 * n + 5 for n in block)
    for large in (False, True):
        out = np.zeros_like(x)
        kernel = FusedKernel(Program((dtype, BOOL), (), (0,), folds), large)
        states = kernel.run([relaid(rng, np.asarray(x)), relaid(rng, mask)], [out], box, shape)
        np.testing.assert_array_equal(out, x)
        for fold, state in zip(folds, states, strict=True):
            operands = [np.broadcast_to([x, mask][at], block) for at in fold.arguments]
            expected = fold.monoid.lift(operands, fold.axes, box, shape)
            assert [(part.dtype, part.shape) for part in state] == [(part.dtype, part.shape) for part in expected]
            # Merged with itself, so that every part of the state counts.
            result, expected = (
                fold.monoid.finish(fold.monoid.merge(s, expected)) for s in (state, tuple(map(np.array, expected)))
            )
            if isinstance(fold.monoid, Variance):
                np.testing.assert_allclose(result, expected, rtol=1e-12, err_msg=str(fold))
            else:
                np.testing.assert_array_equal(result, expected, err_msg=str(fold))


def reduce(monoid, large, x, axes):
    _, (state,) = run(Program((x.dtype,), (), (), (Fold(monoid, (0,), axes),)), large, [x], x.shape)
    return monoid.finish(state)


@both_tiers
@pytest.mark.parametrize(("shape", "axes"), [((1 << 20, 2), (0,)), ((1 << 16, 40), (0,)), ((3, 700_001), (0, 1))])
def test_long_sums_stay_accurate(large, shape, axes):
    total = reduce(UfuncMonoid(np.add, DOUBLE), large, np.full(shape, 0.1), axes)
    np.testing.assert_allclose(total, 0.1 * math.prod(shape[axis] for axis in axes), rtol=2e-15)


@both_tiers
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_variance_survives_offsets_outliers_and_overflow(large, axes):
    noise = np.random.default_rng(0).integers(-1000, 1000, (3000, 200)) / 1024
    monoid = Variance(DOUBLE, DOUBLE, 0)
    np.testing.assert_allclose(reduce(monoid, large, noise + 1e8, axes), noise.var(axes), rtol=1e-7)
    assert (reduce(monoid, large, np.full(noise.shape, 2.0**600), axes) == 0).all()
    assert (reduce(monoid, large, noise * 1e200, axes) == np.inf).all()
    noise[0, 0] = 1e9
    np.testing.assert_allclose(reduce(monoid, large, noise, axes), noise.var(axes), rtol=1e-11)


@both_tiers
def test_scalars_are_arguments_of_a_reused_kernel(large):
    kernel = FusedKernel(Program((DOUBLE, DOUBLE), (Instruction(MULTIPLY, (0, 1), DOUBLE),), (2,)), large)
    for size, factor in itertools.product([100, 70_000, 9], [2.0, -3.0]):
        x, out = np.arange(size, dtype=DOUBLE), np.empty(size)
        kernel.run([x, np.array(factor)], [out], whole(x.shape), x.shape)
        np.testing.assert_array_equal(out, x * factor)


@both_tiers
def test_long_programs_reuse_their_scratch(large):
    steps = tuple(Instruction(ADD, (0, at), INT) for at in range(500))
    program, x = Program((INT,), steps, (500,)), np.arange(50)
    np.testing.assert_array_equal(run(program, large, [x], x.shape)[0][0], 501 * x)
    assert scratch_bytes(program, x.shape) <= 5 * x.nbytes


def test_only_what_cannot_be_compiled_goes_to_numpy():
    steps = (
        Instruction(ufunc_kernel(np.exp), (0,), COMPLEX),
        Instruction(REAL, (1,), DOUBLE),
        Instruction(ADD, (2, 2), DOUBLE),
    )
    program = Program((COMPLEX,), steps, (), (Fold(UfuncMonoid(np.add, DOUBLE), (3,), (0,)),))
    division = divide(program)
    assert [step.kernel for step in division.interpreted.program.instructions] == [ufunc_kernel(np.exp)]
    assert [step.kernel for step in division.compiled[0].program.instructions] == [REAL, ADD]
    x = np.arange(200_000).reshape(500, 400) % 11 + 2j
    np.testing.assert_allclose(run(program, True, [x], x.shape)[1][0][0], 2 * np.exp(x).real.sum(axis=0), 1e-13)


@both_tiers
@pytest.mark.parametrize("block", [(40, 50), (600, 1000), (2, 300_000), (200_000, 3)])
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_scratch_bytes_bounds_what_a_run_allocates(large, block, axes):
    x, mask = np.ones(block[::-1], SINGLE).T, np.ones(block, BOOL)
    steps = (Instruction(ufunc_kernel(np.arctan2), (0, 0), SINGLE), Instruction(WHERE, (1, 0, 2), SINGLE))
    for monoid, arguments in monoids_for(SINGLE)[::2]:
        program = Program((SINGLE, BOOL), steps, (), (Fold(monoid, (3, *arguments[1:]), axes),))
        run(program, large, [x, mask], block)
        tracemalloc.start()
        run(program, large, [x, mask], block)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        python_objects = 16_000
        assert peak <= scratch_bytes(program, block) + python_objects, monoid
    elementwise = Program((SINGLE, BOOL), steps, (3,))
    assert scratch_bytes(elementwise, (1 << 20, 1 << 20)) == scratch_bytes(elementwise, (1 << 17,))


def test_threads_share_compiled_code():
    def total(seed):
        x = np.random.default_rng(seed).integers(100, size=(500, 77 + seed))
        return (reduce(UfuncMonoid(np.add, INT), True, x, (0,)) == x.sum(axis=0)).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(total, range(24)))


def test_compiled_code_refuses_arrays_that_do_not_fit():
    program = Program((DOUBLE,), (Instruction(ADD, (0, 0), DOUBLE),), (1,))
    with pytest.raises(ValueError, match="given float32"):
        run(program, True, [np.ones(64, SINGLE)], (64,))
    with pytest.raises(ValueError, match="shape"):
        run(program, True, [np.ones(32)], (64,))


def test_importing_loads_no_compiler():
    script = "import sys, sharded.kernels.fused.runner; sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_latest_may_write_over_either_operand():
    for target in 0, 1:
        operands = np.array([[1, 2, np.nan], [np.nan, 3, 4]])
        assert LATEST(*operands, out=operands[target]).tolist() == [1, 3, 4]
