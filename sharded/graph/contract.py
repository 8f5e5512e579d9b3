"""Records the product of two nodes, summed over labels. Every matrix product and einsum comes down to this."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Label
from sharded.graph.sharding_rules import place_result
from sharded.kernels.contraction import Contraction, Labels, contraction_workspace
from sharded.kernels.dtypes import BFLOAT16, FLOAT32, is_narrow
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.monoids import KernelTotals, UfuncMonoid


def contract(
    a: Node, a_labels: Sequence[Label], b: Node, b_labels: Sequence[Label], out_labels: Sequence[Label]
) -> Node:
    """The operands have one dtype and no repeated label, and equal labels have equal sizes."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys([*a_labels, *b_labels]))}
    left: tuple[Label, ...]
    right: tuple[Label, ...]
    left, right, output = (tuple(numbers[label] for label in own) for own in (a_labels, b_labels, out_labels))
    if not a.size or not b.size:
        return _zeros([(a, left), (b, right)], output)
    if is_narrow(a.dtype) and a.dtype != BFLOAT16:  # partial results might overflow in so short a range
        wide = FLOAT32
        return build.cast(contract(build.cast(a, wide), left, build.cast(b, wide), right, output), a.dtype)
    for own, other in ((left, right), (right, left)):
        if _sums_inside_first(own, other, output):
            kept = tuple(label for label in own if label in output or label not in other)
            return sum_to_labels(contract(a, left, b, right, kept), kept, output)
    a, left = _sum_others(a, left, right + output)
    b, right = _sum_others(b, right, left + output)
    if set(left) <= set(output):
        return by_elements(a, left, b, right, output, output)
    return build.blockwise(_contraction(left, right, output, a.dtype), [a, b], a.dtype)


def by_elements(a: Node, left: Labels, b: Node, right: Labels, output: Labels, every: Labels) -> Node:
    """The same from the products of single elements, whose axes have the labels `every`."""
    factors = [_arranged(a, left, every), _arranged(b, right, every)]
    return sum_to_labels(build.elementwise(ufunc_kernel(np.multiply), factors, a.dtype), every, output)


def sum_to_labels(x: Node, labels: Sequence[Label], out_labels: Sequence[Label]) -> Node:
    """An einsum of one operand, with no repeated label."""
    labels, output = tuple(labels), tuple(out_labels)
    if not x.size:
        return _zeros([(x, labels)], output)
    return _arranged(*_sum_others(x, labels, output), output)


def _addition(dtype: np.dtype) -> UfuncMonoid:
    return UfuncMonoid(np.logical_or if dtype.kind == "b" else np.add, dtype)


@functools.lru_cache(maxsize=1024)
def _contraction(left: Labels, right: Labels, output: Labels, dtype: np.dtype) -> Blockwise:
    kernel, combine = Contraction(left, right, output), KernelTotals(_addition(dtype).ufunc, dtype)
    return Blockwise(kernel, (left, right), output, combine=combine, workspace=contraction_workspace(dtype))


def _zeros(terms: Sequence[tuple[Node, Labels]], output: Labels) -> Node:
    sizes = {label: length for x, labels in terms for label, length in zip(labels, x.shape)}
    shape, dtype = tuple(sizes[label] for label in output), terms[0][0].dtype
    operands = tuple((x.placement, x.nbytes, labels) for x, labels in terms)
    return build.full(0, shape, dtype, place_result(operands, output, shape, dtype.itemsize))


def _sums_inside_first(own: Labels, other: Labels, output: Labels) -> bool:
    """Whether an operand's own sums are along slower axes than those that the other only weighs.

    Either order then takes the same arithmetic, but a sum along the slower axes would have to be stored.
    """
    is_weighed = [label in other for label in own if label not in output]
    return set(other) <= set(own) and len(set(is_weighed)) == 2 and is_weighed == sorted(is_weighed)


def _sum_others(x: Node, labels: Labels, kept: Labels) -> tuple[Node, Labels]:
    if axes := [axis for axis, label in enumerate(labels) if label not in kept]:
        return build.reduce(_addition(x.dtype), [x], axes), tuple(label for label in labels if label in kept)
    return x, labels


def _arranged(x: Node, labels: Labels, output: Labels) -> Node:
    """With the axes of the output, of length 1 where it lacks them."""
    sizes = dict(zip(labels, x.shape))
    shape = tuple(sizes.get(label, 1) for label in output)
    return build.view(x, [(output.index(label), 0, 1) for label in labels], shape)
