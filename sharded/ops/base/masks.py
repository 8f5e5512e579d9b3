"""Counting and selecting by masks that the devices have, with as few runs and moved rows as will do."""

from __future__ import annotations

import weakref

import numpy as np

from sharded.array import wrap
from sharded.graph import build, selections
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.selections import Unselection, is_same
from sharded.kernels.elementwise import ufunc_kernel
from sharded.ops.base.operands import broadcasts_to
from sharded.running import compute_nodes, no_runs

_COUNTS: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()
_LATEST: weakref.WeakKeyDictionary[Node, weakref.ref[Node]] = weakref.WeakKeyDictionary()
"""The last mask that was made from a node."""
_NEGATIONS = [p.Elementwise(ufunc_kernel(ufunc)) for ufunc in (np.logical_not, np.invert)]
_PACKED_BELOW = 0.5
"""A selection from which others are made leaves its rows where they are, until only this share of them is left."""


def count(mask: Node) -> int:
    """How many elements are true. Each mask is counted once, and its negation with it."""
    if (found := _COUNTS.get(mask)) is None:
        op, inputs = mask.op, mask.inputs
        if op in _NEGATIONS and inputs and inputs[0] in _COUNTS:
            found = mask.size - _COUNTS[inputs[0]]
        elif masks := _within_selection(mask):
            found = _COUNTS[masks[0]] = int(wrap(masks[0]).sum())
        else:
            if Unselection.of(mask):  # so few rows are left that they are packed now
                compute_nodes([mask])
            found = int(wrap(mask).sum()) if mask.size else 0
        _COUNTS[mask] = found
    return found


def _unpacked(x: Node) -> Unselection | None:
    """`x` as rows of a source that is worth working on in its place."""
    if x.traces or not (whole := Unselection.of(x)):
        return None
    return whole if x.size >= _PACKED_BELOW * whole.source.size and not whole.reads_files else None


def _shared(mask: Node) -> Node:
    """One node for both masks of `x[~done], y[~done]`, which could not be compared once either is computed."""
    if mask.is_known or mask.traces or not (inputs := mask.inputs):
        return mask
    if inputs[0] in _LATEST and (latest := _LATEST[inputs[0]]()) is not None and is_same(latest, mask):
        return latest
    _LATEST[inputs[0]] = weakref.ref(mask)
    return mask


def _within_selection(mask: Node) -> tuple[Node, Node] | None:
    """For a mask on the rows of a selection: the rows of its source that both keep, and those that the first does."""
    with no_runs(mask):
        if mask.ndim != 1 or not (whole := _unpacked(mask)):
            return None
        both = whole.source
        if both not in _COUNTS or _COUNTS[both] != _COUNTS.get(mask):  # else it has no true rows outside
            both = _shared(build.elementwise(ufunc_kernel(np.logical_and), [whole.keep, both], mask.dtype))
        if mask in _COUNTS:
            _COUNTS[both] = _COUNTS[mask]
        whole.adopt(both)
        return both, whole.keep


def selected(x: Node, mask: Node, found: int) -> Node:
    """`x[mask]`, with its count. Selections of a selection are made from its source, whose shape stays."""
    if masks := _within_selection(mask):
        with no_runs(x):
            if (whole := _unpacked(x)) and is_same(whole.keep, masks[1]):
                whole.adopt()
                return selections.select(whole.source, masks[0], found).made_from(x, mask)
    return selections.select(x, _shared(mask), found)


def spread(value: Node, mask: Node, shape: tuple[int, ...]) -> Node | None:
    """An array of this shape that has `value` where the mask is true, if `value` is made from rows selected by it."""
    rest = shape[mask.ndim :]
    if value.traces or value.ndim != len(rest) + 1 or not broadcasts_to(value.shape[1:], rest):
        return None
    if not (whole := Unselection.of(value)) or not whole.is_cheap:
        return None
    if is_same(whole.keep, mask):
        return whole.source
    if (masks := _within_selection(mask)) and whole.keep is masks[0]:
        return selections.select(whole.source, masks[1], mask.size)
    return None
