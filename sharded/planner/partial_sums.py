"""The pass that leaves sums across devices pending through what is linear, so that several are merged as one.

So it is in `q @ a + k @ b`, in the gradients of micro-batches, and in a sum that is scaled and then split.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import CAST, ufunc_kernel
from sharded.kernels.monoids import KernelTotals, UfuncMonoid, add_parts, without_axes
from sharded.planner.fusion.iteration_space import Operand, split_of_labels
from sharded.planner.values import PartialReduce, Parts
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument

_PART = "part"
_LINEAR = {ufunc_kernel(each): each for each in (np.add, np.subtract, np.negative, np.multiply, np.divide)}


class _Pending(NamedTuple):
    """A node as the sum of each device's own total, and of any other terms."""

    parts: Node
    """Along a first axis. They may have a narrower dtype than the node."""
    rest: Node | None
    cost: float
    """Of the merges that the node takes as it stands."""
    loss: float
    """What it costs to make the parts in loops of their own."""


def keep_pending(ends: Sequence[Node], shared: Iterable[Node], origins: dict[Node, int], limits: Limits) -> bool:
    """Changes the nodes at which one merge beats those before them, and says whether there were any.

    A sum stays pending only as far as each step has one user, and is not `shared` with another run.
    """
    if len(limits.hosts) == 1:
        return False
    nodes = topological(ends, lambda node: False)
    uses = Counter(x for node in nodes for x in node.inputs)
    uses.update([*ends, *shared])
    pending: dict[Node, _Pending] = {}
    has_changed = False
    for node in nodes:
        if not _is_linear(node):
            continue
        terms = [(pending.pop(x, None) or _opened(x, limits)) if uses[x] == 1 else None for x in node.inputs]
        if not any(terms):
            continue
        for x, term in zip(node.inputs, terms):
            _note_origins(term, origins[x], origins)
        if (own := _carried(node, terms)) is None:
            continue
        _note_origins(own, origins[node], origins)
        storing = Work(memory_bytes=2 * own.parts.shard_bytes, blocks=1)
        if (cost := limits.cost(_merging(own.parts, node).plus(storing)) + own.loss) < own.cost:
            better, own, has_changed = _merged(own, node), own._replace(cost=cost), True
            origins.update(dict.fromkeys(topological([better], origins.__contains__) - origins.keys(), origins[node]))
            node.op, node.inputs = better.op, better.inputs
        pending[node] = own
    return has_changed


def _note_origins(own: _Pending | None, origin: int, origins: dict[Node, int]) -> None:
    for x in topological(filter(None, (own.parts, own.rest)), origins.__contains__) if own else ():
        origins.setdefault(x, origin)


def _is_sum(node: Node) -> bool:
    monoid = node.op.monoid if type(node.op) is p.Reduce else node.op.combine if type(node.op) is p.Blockwise else None
    return isinstance(monoid, UfuncMonoid) and monoid.ufunc is np.add and monoid.sent_dtypes == (node.dtype,)


def _is_linear(node: Node) -> bool:
    """In some of its inputs."""
    if kind_of(node.dtype) not in "fc" or not node.size:
        return False
    if isinstance(op := node.op, p.Elementwise):
        return op.kernel in _LINEAR or (op.kernel == CAST and _widens(node.inputs[0].dtype, node.dtype))
    if isinstance(op, p.View | p.Reshape | p.Pin):
        return node.size == node.inputs[0].size
    return isinstance(op, p.Reduce) and _is_sum(node)


def _widens(dtype: np.dtype, other: np.dtype) -> bool:
    """Any other cast rounds or overflows, which it must do to the whole sum."""
    return kind_of(dtype) == kind_of(other) and dtype.itemsize < other.itemsize


def _opened(x: Node, limits: Limits) -> _Pending | None:
    """The parts of a reduction or product that several devices add to. Lone numbers are merged in batches anyway."""
    if not x.ndim or not _is_sum(x) or any(own.placement.mesh != x.placement.mesh for own in x.inputs):
        return None
    op: p.Reduce | p.Blockwise
    if isinstance(x.op, p.Reduce):
        op, axes = PartialReduce(x.op.monoid, x.op.axes), x.inputs[0].placement.axes
        kept, summed = without_axes(axes, op.axes), [(axes[axis], x.inputs[0].shape[axis]) for axis in op.axes]
    else:
        assert isinstance(x.op, p.Blockwise)
        operands = tuple(Operand(own.placement, own.shape, own.nbytes) for own in (x, *x.inputs))
        split, sizes = split_of_labels(x.op, operands, limits), build.label_sizes(x.op, [own.shape for own in x.inputs])
        op, kept = replace(x.op, split=split), split[: x.ndim]
        summed = [(names, sizes[label]) for names, label in zip(split[x.ndim :], op.reduced)]
    counts = x.placement.with_axes([names for names, _ in summed]).grid
    if math.prod(counts) == 1 or any(length < count for (_, length), count in zip(summed, counts)):
        return None
    placement = x.placement.with_axes([tuple(name for names, _ in summed for name in names), *kept])
    partial = Node(op, x.inputs, x.shape, x.dtype, x.placement)
    parts = Node(Parts(), (partial,), (math.prod(counts), *x.shape), x.dtype, placement)
    if not limits.fits(parts.shard_bytes):
        return None
    # A small result might have shared a pass over its operands with others.
    passing = Work(memory_bytes=sum(own.shard_bytes for own in x.inputs) * (x.nbytes <= limits.fiber_bytes))
    return _Pending(parts, None, limits.cost(_merging(parts, x)), limits.cost(passing))


def _merging(parts: Node, node: Node) -> Work:
    """A reduce-scatter, and an all-gather of what a device then lacks of the node."""
    count, wanted = parts.shape[0], node.shard_bytes * parts.dtype.itemsize / node.dtype.itemsize
    lacking = max(0, wanted - parts.shard_bytes / count)
    scattering = Work(moved_bytes=parts.shard_bytes * (1 - 1 / count), messages=count - 1, blocks=1)
    return scattering.plus(Work(moved_bytes=lacking, messages=(count - 1) * (lacking > 0), blocks=lacking > 0))


def _merged(own: _Pending, node: Node) -> Node:
    labels, dtype = tuple(range(node.ndim)), own.parts.dtype
    merge = p.Blockwise(add_parts, ((_PART, *labels),), labels, combine=KernelTotals(np.add, dtype), cost=1)
    total = Node(merge, (own.parts,), node.shape, dtype, node.placement)
    return build.placed(build.cast(_applied(np.add, [total, own.rest]), node.dtype), node.placement)


def _applied(ufunc: np.ufunc, operands: Sequence[Node | None], at_least: np.dtype | None = None) -> Node:
    """In the widest of the dtypes. A term of a sum may be missing."""
    given = [x for x in operands if x is not None]
    dtype = max([x.dtype for x in given] + [at_least or given[0].dtype], key=lambda each: each.itemsize)
    if len(given) < len(operands):
        if operands[0] is not None or ufunc is np.add:
            return given[0]
        ufunc = np.negative
    return build.elementwise(ufunc_kernel(ufunc), [build.cast(x, dtype) for x in given], dtype)


def _carried(node: Node, terms: Sequence[_Pending | None]) -> _Pending | None:
    """The pending form of a linear node, from those of its inputs."""
    op, first = node.op, next(filter(None, terms))
    if any(term and term.parts.shape[1:] != x.shape for term, x in zip(terms, node.inputs)):
        return None
    if node.placement.mesh != first.parts.placement.mesh:
        return None
    if isinstance(op, p.Pin) or (isinstance(op, p.Elementwise) and op.kernel == CAST):
        return first
    if isinstance(op, p.Elementwise):
        return _through_arithmetic(_LINEAR[op.kernel], node, terms)
    parts, rest = first.parts, first.rest
    shape, grid = (parts.shape[0], *node.shape), parts.placement.grid
    if isinstance(op, p.Reduce):
        if rest or any(grid[axis + 1] > 1 for axis in op.axes):
            return None
        parts = build.cast(parts, max(parts.dtype, node.dtype, key=lambda each: each.itemsize))
        parts = build.reduce(UfuncMonoid(np.add, parts.dtype), [parts], [axis + 1 for axis in op.axes])
    elif isinstance(op, p.View):
        moved = [(None if own.axis is None else own.axis + 1, own.start, own.step) for own in op.map]
        parts = build.view(parts, [(0, 0, 1), *moved], shape)
    else:
        split = 1 + max(axis for axis, count in enumerate(grid) if count > 1)
        if shape[:split] != parts.shape[:split]:  # the parts would have to move
            return None
        parts = build.reshape(parts, shape)
    return first._replace(parts=parts, rest=rest and Node(op, (rest,), node.shape, rest.dtype, node.placement))


def _through_arithmetic(ufunc: np.ufunc, node: Node, terms: Sequence[_Pending | None]) -> _Pending | None:
    given = [term for term in terms if term]
    if any(term.parts.shape[1:] != node.shape for term in given):
        return None
    if ufunc in (np.add, np.subtract):
        if len({(term.parts.placement.mesh, term.parts.placement.axes) for term in given}) > 1:
            return None
        rests = [term.rest if term else build.broadcast(x, node.shape) for term, x in zip(terms, node.inputs)]
        return _Pending(
            _applied(ufunc, [term and term.parts for term in terms], node.dtype),
            _applied(ufunc, rests, node.dtype) if any(rests) else None,
            sum(term.cost for term in given),
            sum(term.loss for term in given),
        )
    # A factor that is computed may be 0 or infinite, by which parts can give a NaN where their sum does not.
    factors = [x for term, x in zip(terms, node.inputs) if not term]
    if len(given) > 1 or not all(map(_is_constant, factors)) or (ufunc is np.divide and not terms[0]):
        return None
    (own,) = given
    rest = own.rest and _applied(ufunc, [own.rest, *factors], node.dtype)
    return own._replace(parts=_applied(ufunc, [own.parts, *factors], node.dtype), rest=rest)


def _is_constant(x: Node) -> bool:
    while isinstance(x.op, p.View) or x.op == p.Elementwise(CAST):
        x = x.inputs[0]
    return x.size == 1 and (isinstance(x.op, Argument) or x.value is not None)
