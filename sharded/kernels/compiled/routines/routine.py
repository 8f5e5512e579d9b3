"""Compiles a function of a few integers, such as addresses, lengths and strides, for kernels that are no program."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable

from sharded.kernels.compiled.ir import INT64, SCALAR, Code, Lanes


@functools.cache
def can_compile() -> bool:
    """Whether the system lets this process run the code that it makes. It loads LLVM, so ask it last."""
    from sharded.kernels.compiled.llvm import has_executable_memory

    return has_executable_memory()


def routine(count: int, emit: Callable[..., object]) -> Callable[..., None]:
    """`emit` gets `count` values and writes the body. Machine code checks nothing: that is for the caller."""
    from sharded.kernels.compiled.llvm import load

    code = Code()
    first = Lanes(code, "%addresses", INT64, SCALAR)
    emit(*[(first + 8 * at).load(INT64, SCALAR) for at in range(count)])
    function, layout = load(code.source()), struct.Struct(f"{count}q")
    return lambda *integers: function(0, layout.pack(*integers))
