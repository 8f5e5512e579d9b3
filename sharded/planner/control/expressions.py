"""The Python expression for one primitive on whole arrays, and its work. A 0-d value may be one of NumPy's scalars."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sharded.graph import direct
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import CAST, WHERE
from sharded.kernels.fused.interpreter import repeatable
from sharded.planner.cost.kernels import blockwise_work
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

CALL = Work(pieces=0.1)
"""Of one NumPy function, with no loop around it to say where its blocks are."""
_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "==", "not_equal": "!=", "less": "<",
    "less_equal": "<=", "greater": ">", "greater_equal": ">=",
}  # fmt: skip
"""On scalars, an operator is ten times as fast as its ufunc."""
_BASES = {p.DynamicUpdate: 1, p.Scatter: 0, p.Assemble: -1}
"""Which input each kind of write changes a copy of."""


def listed(names: Iterable[object]) -> str:
    return "".join(f"{name}, " for name in names)


def base_of(x: Node) -> Node | None:
    """What a write changes a copy of."""
    is_join = isinstance(x.op, p.Assemble) and len(x.inputs) == len(x.op.boxes)
    return x.inputs[_BASES[type(x.op)]] if type(x.op) in _BASES and not is_join else None


def is_new(x: Node) -> bool:
    """Whether its value is sure to share no memory with its inputs."""
    return isinstance(x.op, p.Elementwise | p.Reduce | p.Scan) or _as_dot(x) is not None


def _as_dot(x: Node) -> list[tuple[int, bool]] | None:
    """For a product of matrices or vectors: which input comes left and which right, and if it is transposed."""
    kernel = getattr(x.op, "kernel", None)
    if not isinstance(kernel, Contraction) or x.dtype.char not in "fdFD":
        return None
    labels, summed = (kernel.left, kernel.right), set(kernel.left) & set(kernel.right)
    if max(map(len, labels)) > 2 or len(summed) != 1 or not summed.isdisjoint(kernel.output):
        return None
    left = int(x.ndim == 2 and kernel.output[0] in kernel.right)
    return [(left, labels[left][-1] not in summed), (1 - left, labels[1 - left][0] not in summed)]


def best_copy(x: Node, position: int, limits: Limits) -> str | None:
    """The arguments of `laid_out` for a copy of an input that is quicker to use many times than the input itself."""
    operand = x.inputs[position]
    if isinstance(x.op, p.Elementwise) and x.shape != operand.shape and x.nbytes <= limits.tuning.broadcast_bytes:
        return f"{x.shape}, 'C'"
    if (dot := _as_dot(x)) and dot[1][0] == position and x.ndim == 2 and operand.nbytes <= limits.block_bytes:
        return f"{operand.shape}, {'CF'[dot[1][1]]!r}"
    return None


class Expressions:
    """Collects what the expressions refer to."""

    def __init__(self) -> None:
        self.primitives: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"k{len(self.constants) - 1}"

    def of(self, x: Node, names: Sequence[str], in_place: bool) -> str:
        """Given the names of its inputs. A write that is `in_place` changes its base."""
        if dot := _as_dot(x):
            return "{}.dot({})".format(*(names[own] + ".T" * is_transposed for own, is_transposed in dot))
        arrays = [name if own.shape else f"asarray({name})" for name, own in zip(names, x.inputs)]
        if in_place:
            arrays[_BASES[type(x.op)]] = f"given_up({arrays[_BASES[type(x.op)]]}, {x.shape})"
        result, *inputs = (direct.Type(own.shape, own.dtype) for own in (x, *x.inputs))
        self.primitives.append((x.op, result, tuple(inputs)))
        general = f"f{len(self.primitives) - 1}({listed(arrays)})"
        return self._elementwise(x, x.op, names, general) if isinstance(x.op, p.Elementwise) and x.size else general

    def _elementwise(self, x: Node, op: p.Elementwise, names: Sequence[str], general: str) -> str:
        """Without a wrapper, where that is sure to give the same bits."""
        ufunc, dtypes = op.kernel.function, tuple(own.dtype for own in x.inputs)
        if not x.shape and op.kernel == WHERE:
            return "{1} if {0} else {2}".format(*names)
        if not x.shape and op.kernel == CAST and kind_of(x.dtype) == "f" and kind_of(dtypes[0]) in "biuf":
            return f"{self.constant(x.dtype.type)}({names[0]})"
        if not (isinstance(ufunc, np.ufunc) and len(set(dtypes)) == 1 and kind_of(dtypes[0]) in "biuf"):
            return general
        if ufunc.resolve_dtypes((*dtypes, None)) != (*dtypes, x.dtype):
            return general
        if op.name in _INFIX and not x.shape:
            return f" {_INFIX[op.name]} ".join(names)
        call = f"{self.constant(ufunc)}({listed(names)})"
        if repeatable(op.kernel, x.dtype, dtypes) is ufunc:
            return call
        return f"{call} if {names[0]}.flags.c_contiguous else {general}" if len(names) == 1 < x.size else general


def bytes_read(x: Node) -> int:
    return x.nbytes if isinstance(x.op, p.Gather | p.DynamicSlice | p.View) else sum(own.nbytes for own in x.inputs)


def work_of(x: Node, limits: Limits) -> Work:
    """Of making it as a new array."""
    op, read = x.op, bytes_read(x)
    if isinstance(op, p.Blockwise):
        work = blockwise_work(op, [own.shape for own in x.inputs], x.size, limits.tuning)
        work = work._replace(pieces=0, flops=work.flops / limits.devices_per_host)  # the others lend their cores
    elif isinstance(op, p.Elementwise):
        work = Work(additions=x.size * op.kernel.cost)
    else:
        work = Work(additions=read / 8 * (limits.tuning.opaque_cost if isinstance(op, p.Sort) else 1))
    return work.plus(CALL, Work(memory_bytes=x.nbytes + read / 2))
