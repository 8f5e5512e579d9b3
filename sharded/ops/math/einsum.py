"""Einstein summation, as a sequence of pairwise contractions."""

from __future__ import annotations

import functools
import operator
import string
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.graph import build
from sharded.graph.build import Labels
from sharded.graph.contract import sum_to_labels
from sharded.graph.node import Node
from sharded.graph.primitives import Label
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import DTypeLike, as_dtype, check_out, deliver
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.math.products import Term, without_stretched
from sharded.ops.math.sparse_products import as_factor, cast_factor, contract_factors
from sharded.sharding.box import Shape

__all__ = ["einsum", "einsum_path"]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_MOST_FOR_BEST_ORDER = 4
"""With more operands, trying every order takes too long."""


def _spelled(sublist: Sequence[Any]) -> str:
    numbers = [item if item is ... else operator.index(item) for item in sublist]
    if any(item is not ... and not 0 <= item < len(_LETTERS) for item in numbers):
        raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)}): {sublist}")
    return "".join("..." if item is ... else _LETTERS[item] for item in numbers)


def _subscripts_and_operands(arguments: tuple[Any, ...]) -> tuple[str, list[Node]]:
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), list(map(as_factor, arguments[1:]))
    output = "->" + _spelled(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(_spelled, arguments[1::2])) + output, list(map(as_factor, arguments[:-1:2]))


def _labels(term: str, ndim: int) -> Labels:
    """The axes under an ellipsis are numbered from its end, since they broadcast."""
    before, _, after = term.partition("...")
    return (*before, *range(len(before) + len(after) - ndim, 0), *after)


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, ndims: tuple[int, ...]) -> tuple[tuple[Labels, ...], Labels]:
    np.einsum(subscripts, *(np.zeros((1,) * ndim) for ndim in ndims))  # raises NumPy's errors for bad subscripts
    terms, arrow, result = subscripts.partition("->")
    inputs = tuple(map(_labels, terms.split(","), ndims))
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        result = "..." + "".join(letter for letter in _LETTERS if counts[letter] == 1)
    unnamed = sum(isinstance(label, int) for label in counts)
    return inputs, _labels(result, len(result.replace("...", "")) + unnamed)


def _diagonal(x: Node, labels: Labels) -> Term:
    """Leaves one axis for each label."""
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        axes = [axis for axis, own in enumerate(labels) if own == label]
        if len(lengths := {x.shape[axis] for axis in axes}) > 1:
            raise ValueError(f"dimensions in single operand for collapsing index {label!r} don't match: {lengths}")
        x = build.gather(x, [build.iota(lengths.pop(), x.placement.fleet)] * len(axes), axes)
        labels = (label, *(own for own in labels if own != label))
    return x, labels


def _label_sizes(terms: Sequence[Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in terms:
        for label, length in zip(labels, x.shape):
            if sizes.setdefault(label, length) == 1:
                sizes[label] = length
            elif length not in (1, sizes[label]):
                raise ValueError(
                    f"operands could not be broadcast together: subscript {label if isinstance(label, str) else '...'}"
                    f" has sizes {sizes[label]} and {length}"
                )
    return sizes


def _stand_in(shape: Shape) -> np.ndarray:
    return np.broadcast_to(False, shape)


@functools.lru_cache(maxsize=1024)
def _order(inputs: tuple[Labels, ...], shapes: tuple[Shape, ...], output: Labels) -> list[tuple[int, ...]]:
    """The positions of the terms that each step takes out. Its result goes to the end."""
    if len(inputs) <= 2:
        return [tuple(range(len(inputs)))]
    letters = dict(zip(dict.fromkeys(label for labels in inputs for label in labels), _LETTERS))
    *terms, result = ("".join(letters[label] for label in labels) for labels in (*inputs, output))
    search: Any = ("optimal" if len(inputs) <= _MOST_FOR_BEST_ORDER else "greedy", sys.maxsize)
    stand_ins = [_stand_in(tuple(max(length, 1) for length in shape)) for shape in shapes]
    return np.einsum_path(f"{','.join(terms)}->{result}", *stand_ins, optimize=search)[0][1:]


def _contract_all(terms: list[Term], output: Labels) -> Node:
    for step in _order(tuple(labels for _, labels in terms), tuple(x.shape for x, _ in terms), output):
        taken = [terms[position] for position in sorted(step)]
        terms = [term for position, term in enumerate(terms) if position not in step]
        x, labels = taken.pop(0)
        while taken:
            other, other_labels = taken.pop(0)
            needed = set(output).union(*(own for _, own in terms + taken))
            kept = tuple(label for label in dict.fromkeys(labels + other_labels) if label in needed)
            kept = kept if terms or taken else output
            x, labels = contract_factors(x, labels, other, other_labels, kept), kept
        terms.append((x, labels))
    return sum_to_labels(*terms[0], output)


@remembered
@takes_out_sharding
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: DTypeLike = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = True,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """Sums products over labelled axes. It always picks its own order of contraction, and has full precision."""
    subscripts, nodes = _subscripts_and_operands(operands)
    inputs, output = _parse(subscripts, tuple(x.ndim for x in nodes))
    if dtype is None and preferred_element_type is not None:
        dtype, casting = preferred_element_type, "same_kind"
    if dtype is None:
        dtype = np.result_type(*(x.dtype for x in nodes), *([] if out is None else [check_out(out).dtype]))
    dtype = as_dtype(dtype)
    if kind_of(dtype) not in "biufc" and (len(nodes) > 1 or len(output) < nodes[0].ndim):
        raise TypeError(f"invalid data type for einsum: {dtype}")
    for x in nodes:
        if not np.can_cast(x.dtype, dtype, casting):
            raise TypeError(f"cannot cast an einsum operand from {x.dtype} to {dtype} with casting rule {casting!r}")
    terms = [_diagonal(cast_factor(x, dtype), labels) for x, labels in zip(nodes, inputs)]
    sizes = _label_sizes(terms)
    return deliver(_contract_all([without_stretched(*term, sizes) for term in terms], output), out, casting)


def einsum_path(*operands: Any, optimize: Any = "greedy") -> tuple[list[Any], str]:
    """NumPy's order of contraction and its report, worked out from the shapes alone."""
    subscripts, nodes = _subscripts_and_operands(operands)
    return np.einsum_path(subscripts, *(_stand_in(x.shape) for x in nodes), optimize=optimize)
