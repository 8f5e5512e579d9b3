"""Work that a device does on whole matrices, the sizes up to which it may, and how that choice is recorded."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.graph import build
from sharded.graph.primitives import Blockwise
from sharded.graph.results import ResultType, blockwise
from sharded.graph.sharding_rules import place_result
from sharded.kernels.libraries.lapack import Lapack
from sharded.linalg.declaring import constant
from sharded.linalg.stacks import filled
from sharded.ops.base.array_steps import stretched
from sharded.ops.base.composite import Arrays, Operation
from sharded.running import DRY_RUN, compute_nodes, current_limits
from sharded.sharding.box import Shape
from sharded.sizes import format_bytes
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

COPIES = 16
"""A device needs this many times a matrix's size to factorise it: operands, results and workspace."""
WORKSPACE = 3
ALWAYS_SETTLED_BYTES = 1 << 30
_STAGES_TO_HALVE = 8
"""About as many as it takes to join the factors of two halves."""


def largest_matrix(limits: Limits) -> int:
    """The most bytes that one device factorises whole."""
    return limits.memory // COPIES


def is_small(limits: Limits, a: Array, rows: int | None = None, columns: int | None = None) -> bool:
    """Whether one matrix of `a`, or one with other lengths, can be left to LAPACK rather than cut up."""
    size = (a.shape[-2] if rows is None else rows) * (a.shape[-1] if columns is None else columns)
    return size <= 1 or size * a.itemsize <= largest_matrix(limits)


def sharing(limits: Limits, a: Array) -> tuple[int, int]:
    """The devices that there are for each matrix of `a`, and those of them whose cores one call of LAPACK has."""
    devices = max(1, node_of(a).placement.mesh.size // max(1, math.prod(a.shape[:-2])))
    return devices, min(devices, limits.devices_per_host)


def is_leaf(limits: Limits, a: Array, flops: float) -> bool:
    """Whether a factorisation of so many `flops` for each matrix fits LAPACK, and costs less there than in halves.

    Halving turns about half of the work into products, which the devices of other hosts share.
    """
    (devices, near), nbytes = sharing(limits, a), math.prod(a.shape[-2:]) * a.itemsize
    whole = Work(flops=flops / near, moved_bytes=2 * nbytes)
    stages = Work(messages=devices - 1, blocks=1).times(_STAGES_TO_HALVE)
    halved = stages.plus(Work(flops=flops / 2 / near + flops / 2 / devices, moved_bytes=3 * nbytes))
    return is_small(limits, a) and limits.cost(whole) <= limits.cost(halved)


def require_one_device(name: str, a: Array, remedy: str = "") -> None:
    """For a method that needs a square matrix, of the shorter side of `a`, in the memory of one device."""
    side, memory = min(a.shape[-2:]), current_limits().memory
    if (needed := COPIES * side * side * a.itemsize) > memory:
        raise MemoryError(
            f"{name} of shape {a.shape} works on a {side} x {side} matrix on one device, which does not fit in a "
            f"memory_limit of {format_bytes(memory)}: {format_bytes(needed, round_up=True)} would do{remedy}"
        )


def _types(a: Array, shapes: Sequence[Shape], dtypes: Sequence[Any]) -> list[ResultType]:
    """Those of results that have these shapes for each matrix, and by default its dtype."""
    operands = ((node_of(a).placement, a.nbytes, (*range(a.ndim - 2), None, None)),)
    types = []
    for own, dtype in zip(shapes, map(np.dtype, dtypes or [a.dtype] * len(shapes))):
        shape = (*a.shape[:-2], *own)
        types.append(ResultType(shape, dtype, place_result(operands, tuple(range(len(shape))), shape, dtype.itemsize)))
    return types


def per_matrix(
    function: Callable[..., Any], a: Array, shapes: Sequence[Shape], *options: Hashable, dtypes: Sequence[Any] = ()
) -> list[Array]:
    """The results of one kernel call for each matrix, which have the given shapes."""
    types = _types(a, shapes, dtypes)
    if not a.size:
        return [filled(0, own.shape, a).astype(own.dtype) for own in types]
    batch = tuple(range(a.ndim - 2))
    inputs, output = ((*batch, "m", "n"),), (*batch, *"ij"[: len(shapes[0])])
    op = Blockwise(Lapack(function, options), inputs, output, frozenset("mnij"), workspace=WORKSPACE)
    return list(map(wrap, blockwise(op, [node_of(a)], types, batch)))


def per_column(function: Callable[..., Any], matrices: Sequence[Array], b: Array, *options: Hashable) -> Array:
    """A kernel that takes whole matrices and any columns of `b`. Its result has as many rows as the first."""
    rows, batch = matrices[0].shape[-2], tuple(range(b.ndim - 2))
    if not b.size:
        return filled(0, (*b.shape[:-2], rows, b.shape[-1]), b)
    inputs = (*((*build.broadcast_axes(a.shape[:-2], b.shape[:-2]), "m", "n") for a in matrices), (*batch, "k", "j"))
    op = Blockwise(Lapack(function, options), inputs, (*batch, "i", "j"), frozenset("mnki"), workspace=WORKSPACE)
    return wrap(build.blockwise(op, list(map(node_of, (*matrices, b))), b.dtype, {"i": rows}))


@dataclass(frozen=True)
class Factorisation(Operation):
    """`algorithm(limits, a, *options)`, which cuts up what LAPACK cannot take. A solve also takes `b`, after `a`."""

    algorithm: Callable[..., Arrays]
    options: tuple[Hashable, ...]
    mapped: tuple[tuple[bool, ...], ...] = ()
    """For each leading axis that a map has added, which inputs have it."""

    def definition(self, *inputs: Array) -> Arrays:
        raise NotImplementedError(f"{self.algorithm.__name__} has no derivative but the one declared for its results")

    def fast_form(self, limits: Limits, *inputs: Array) -> Arrays:
        a, *sides = (x[(*(slice(None) if own[i] else None for own in self.mapped), ...)] for i, x in enumerate(inputs))
        sides = [stretched(b, (*build.broadcast_shape([a.shape[:-2], b.shape[:-2]]), *b.shape[-2:])) for b in sides]
        return self.algorithm(limits, a, *sides, *self.options)

    def batched(self, mapped: tuple[bool, ...]) -> Factorisation:
        return replace(self, mapped=(mapped, *self.mapped))


def factorised(
    algorithm: Callable[..., Arrays], a: Array, shapes: Sequence[Shape], dtypes: Sequence[Any] = ()
) -> list[Array]:
    """Records a `Factorisation` whose results have the given shapes for each matrix, and are constants."""
    return Factorisation(algorithm, ())([constant(a)], *_types(a, shapes, dtypes))


def solved(algorithm: Callable[..., Array], a: Array, b: Array, *options: Hashable) -> Array:
    """As `factorised`, for a solve. The operands have one batch shape and dtype."""
    batch = tuple(range(a.ndim - 2))
    operands = tuple((node_of(x).placement, x.nbytes, (*batch, None, last)) for x, last in ((a, None), (b, "j")))
    result = ResultType(b.shape, b.dtype, place_result(operands, (*batch, "i", "j"), b.shape, b.itemsize))
    return Factorisation(algorithm, options)([constant(a), constant(b)], result)[0]


def is_affordable(x: Array) -> bool:
    """Whether it is reasonable to compute an array that the user has not asked for yet."""
    limits = current_limits()
    can_run = not (DRY_RUN.get() or is_abstract(node_of(x)))
    return can_run and x.nbytes <= max(ALWAYS_SETTLED_BYTES, limits.memory * len(limits.hosts))


def settled(x: Array) -> Array:
    """Computes a result now if that is affordable, so that a `LinAlgError` comes from the call."""
    if is_affordable(x):
        compute_nodes([node_of(x)])
    return x
