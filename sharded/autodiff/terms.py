"""Arithmetic on nodes, so that rules read as formulas."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.elementwise import COMPLEX, IMAG, REAL, WHERE, ufunc_kernel
from sharded.kernels.monoids import UfuncMonoid


class Term:
    """A node with operators. Python's numbers take the precision of the terms that they meet."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __add__(self, other: Operand) -> Term:
        return call(np.add, self, other)

    def __sub__(self, other: Operand) -> Term:
        return call(np.subtract, self, other)

    def __rsub__(self, other: Operand) -> Term:
        return call(np.subtract, other, self)

    def __mul__(self, other: Operand) -> Term:
        return call(np.multiply, self, other)

    def __truediv__(self, other: Operand) -> Term:
        return call(np.divide, self, other)

    def __neg__(self) -> Term:
        return call(np.negative, self)

    def __and__(self, other: Term) -> Term:
        return call(np.logical_and, self, other)

    def __or__(self, other: Term) -> Term:
        return call(np.logical_or, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Operand) -> Term:
        return call(np.equal, self, other)

    def cast(self, dtype: np.dtype) -> Term:
        return Term(build.cast(self.node, dtype))

    @property
    def is_complex(self) -> bool:
        return self.node.dtype.kind == "c"

    @property
    def real(self) -> Term:
        return Term(build.elementwise(REAL, [self.node], np.finfo(self.node.dtype).dtype)) if self.is_complex else self

    @property
    def imag(self) -> Term:
        if not self.is_complex:
            return Term(zeros_like(self.node))
        return Term(build.elementwise(IMAG, [self.node], np.finfo(self.node.dtype).dtype))

    @property
    def conj(self) -> Term:
        return call(np.conjugate, self) if self.is_complex else self

    def sum(self, axes: Sequence[int]) -> Term:
        return Term(build.reduce(UfuncMonoid(np.add, self.node.dtype), [self.node], axes)) if axes else self

    def expand(self, axes: Sequence[int]) -> Term:
        return Term(build.expand_dims(self.node, axes))


Operand = Term | int | float | complex


def _nodes(operands: Sequence[Operand], dtypes: Sequence[np.dtype]) -> list[Node]:
    fleet = next(x for x in operands if isinstance(x, Term)).node.placement.fleet
    return [
        build.cast(x.node, dtype) if isinstance(x, Term) else build.scalar(x, dtype, fleet)
        for x, dtype in zip(operands, dtypes)
    ]


def call(ufunc: np.ufunc, *operands: Operand) -> Term:
    *loop, dtype = ufunc.resolve_dtypes((*(x.node.dtype if isinstance(x, Term) else type(x) for x in operands), None))
    return Term(build.elementwise(ufunc_kernel(ufunc), _nodes(operands, loop), dtype))


def where(condition: Term, x: Operand, y: Operand) -> Term:
    dtype = np.result_type(*(each.node.dtype if isinstance(each, Term) else each for each in (x, y)))
    return Term(build.elementwise(WHERE, _nodes([condition, x, y], [np.dtype(bool), dtype, dtype]), dtype))


def complex_from(real: Operand, imag: Operand) -> Term:
    part = next(x for x in (real, imag) if isinstance(x, Term)).node.dtype
    return Term(build.elementwise(COMPLEX, _nodes([real, imag], [part, part]), np.result_type(part, np.complex64)))


def full_like(x: Node, value: float, dtype: np.dtype | None = None) -> Node:
    return build.full(value, x.shape, x.dtype if dtype is None else dtype, x.placement)


def zeros_like(x: Node) -> Node:
    return full_like(x, 0)
