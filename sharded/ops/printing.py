"""Arrays as text, as NumPy prints them. Only the elements that are shown are computed and fetched."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from sharded.array import Array, extends_array, is_abstract, node_of
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.running import fetch_nodes, gather_limit, is_stale

__all__ = ["array2string", "array_repr", "array_str"]

_IMPLIED_DTYPES = tuple(map(np.dtype, (bool, int, float, complex)))


def _corners(node: Node, edge: int) -> np.ndarray | None:
    """The ends of each long axis with one blank between them, which NumPy prints as it would the whole."""
    shape = tuple(min(length, 2 * edge + 1) for length in node.shape)
    if math.prod(shape) * node.dtype.itemsize > gather_limit(node):
        return None
    ends = [
        [(range(edge), slice(edge)), (range(length - edge, length), slice(edge + 1, None))]
        if length > 2 * edge
        else [(range(length), slice(None))]
        for length in node.shape
    ]
    corners = [tuple(zip(*corner)) for corner in itertools.product(*ends)]
    shown = np.zeros(shape, node.dtype)
    for (_, index), value in zip(corners, fetch_nodes([build.take_box(node, box) for box, _ in corners])):
        shown[index] = value
    return shown


def _shown(x: Array) -> tuple[np.ndarray, bool] | str:
    """What to print and whether it is a summary; or else a description of an array that has no values to show."""
    if x._placement is None:
        return "Array(<deleted>)"
    if x._node is None and x.is_deleted():
        return "Array(<ended by sh.shutdown()>)"
    node, options = node_of(x), np.get_printoptions()
    if is_stale(node.placement):
        state = "ended by sh.shutdown()"
    elif is_abstract(node):
        state = "traced"
    elif not node.shape or (node.size <= options["threshold"] and node.nbytes <= max(gather_limit(node), 1 << 16)):
        return fetch_nodes([node])[0], False
    elif (corners := _corners(node, max(1, options["edgeitems"]))) is not None:
        return corners, True
    else:
        state = "too large to print"
    return f"Array(<{state}>, shape={node.shape}, dtype={node.dtype})"


def array2string(a: ArrayLike, *args: Any, threshold: Any = None, edgeitems: Any = None, **options: Any) -> str:
    """The elements as text, with the options of `np.array2string`."""
    with np.printoptions(threshold=threshold, edgeitems=edgeitems):
        if isinstance(shown := _shown(as_array(a)), str):
            return shown
        return np.array2string(shown[0], *args, threshold=0 if shown[1] else None, **options)


def array_str(a: ArrayLike, max_line_width: Any = None, precision: Any = None, suppress_small: Any = None) -> str:
    """What `str` gives."""
    if isinstance(shown := _shown(as_array(a)), str):
        return shown
    with np.printoptions(threshold=0 if shown[1] else None):
        return np.array_str(shown[0], max_line_width, precision, suppress_small)


def array_repr(arr: ArrayLike, max_line_width: Any = None, precision: Any = None, suppress_small: Any = None) -> str:
    """What `repr` gives: NumPy's text, with `Array` for `array`."""
    x = as_array(arr)
    if isinstance(shown := _shown(x), str):
        return shown
    value, is_summary = shown
    if not is_summary:
        return np.array_repr(value, max_line_width, precision, suppress_small).replace("array(", "Array(", 1)
    width = max_line_width or np.get_printoptions()["linewidth"]
    text = np.array2string(value, width, precision, suppress_small, ", ", "Array(", threshold=0, suffix=")")
    text = f"Array({text},"
    extras = f"shape={x.shape}"
    if x.dtype not in _IMPLIED_DTYPES:
        extras += ", " + repr(np.empty(0, x.dtype)).removeprefix("array([],").removesuffix(")").strip()
    fits = len(text.rpartition("\n")[2]) + len(extras) + 2 <= width
    return text + (" " if fits else "\n" + " " * len("Array(")) + extras + ")"


@extends_array
class _Printing:
    def __repr__(self: Any) -> str:
        return array_repr(self)

    def __str__(self: Any) -> str:
        return array_str(self)

    def __format__(self: Any, spec: str) -> str:
        if self.ndim and not spec:
            return str(self)
        if self.ndim:
            raise TypeError(f"format {spec!r} applies to one number, not to an array of shape {self.shape}")
        return format(np.asarray(self)[()], spec)
