"""Kernels for our SIMD `exp`, `log` and kin, which large arrays use in place of NumPy's."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.dtypes import BFLOAT16
from sharded.kernels.elementwise import VECTOR_MATH, Kernel
from sharded.kernels.program import Instruction, Program
from sharded.kernels.tiles import Runner
from sharded.sharding.box import whole

VECTOR_MATH_ABOVE = 1 << 18


def uses_vector_math(size: int, dtype: np.dtype) -> bool:
    """Whether an array's functions may be ours, within 2 ulp, in place of NumPy's."""
    return size > VECTOR_MATH_ABOVE and (dtype.char in "fd" or dtype == BFLOAT16)


def for_array(kernel: Kernel, size: int, dtype: np.dtype) -> Kernel:
    """Fixes the implementation once for a whole array, so that fusion cannot change an element."""
    if kernel.name in VECTOR_MATH and uses_vector_math(size, dtype):
        return replace(kernel, function=_VectorFunction(kernel.name), vector=True)
    return kernel


@dataclass(frozen=True)
class _VectorFunction:
    """The code that the compiled tier inlines, callable by itself."""

    name: str

    def __call__(self, *operands: np.ndarray, out: np.ndarray) -> None:
        if can_compile():
            _vector_loop(self.name, len(operands), out.dtype)(operands, [out], whole(out.shape), out.shape)
            return
        # Flat copies hold NumPy to one loop: others, for scalars and odd strides, round differently.
        flat = [np.broadcast_to(x, out.shape).flatten() for x in operands]
        result = np.power(flat[0], 3) if self.name == "cube" else getattr(np, self.name)(*flat)
        out[...] = result.reshape(out.shape)


@functools.cache
def _vector_loop(name: str, arity: int, dtype: np.dtype) -> Runner:
    from sharded.kernels.compiled.loop import CompiledLoop  # here, so that `import sharded` loads no compiler

    kernel = Kernel(name, _VectorFunction(name), vector=True)
    program = Program((dtype,) * arity, (Instruction(kernel, tuple(range(arity)), dtype),), stores=(arity,))
    return CompiledLoop(program).run


CUBE = Kernel("cube", _VectorFunction("cube"), vector=True)
"""`x**3` for an array that `uses_vector_math`."""
