"""A table of operations to plan at any size, and what their plans would cost. Nothing here runs or allocates."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import sharded as sh
from sharded.array import node_of, wrap
from sharded.ops.base.operands import file_node
from sharded.planner.cost.stages import work_of
from sharded.planner.explain.resident import with_resident_inputs
from sharded.planner.planner import Planner
from sharded.planner.snapshot import Snapshot
from sharded.runtime import session
from sharded.sharding.box import fit_block
from sharded.sharding.placement import layout_of
from sharded.stages.cost import Work, total
from sharded.stages.loop import Write
from sharded.storage.saving import default_chunks
from sharded.storage.stored import StoredArray
from tests.harness import use

windows = sh.lib.stride_tricks.sliding_window_view


class Operation(NamedTuple):
    """`function` takes `inputs` arrays of one shape, with one of these numbers of axes."""

    function: Callable
    ndims: tuple = (1, 2, 3)
    inputs: int = 1
    passes: float = 1
    """How often it has to read them."""
    stores: float = 0
    """How many arrays of their size it has to store, besides its result."""
    whole: Callable = lambda shape: 1
    """The elements that it must have at once."""
    depth: int = 0
    """Of its halo on every side."""
    additions: float = 30
    """About what it must spend on each element."""


def small(*shape):
    return sh.ones(shape)


def filtered(x, depth):
    return sh.map_overlap(np.negative, x, depth=depth, boundary="nearest", dtype=float)


def overlap(depth, function=filtered):
    def volume(shape):
        return (2 * depth + 1) ** len(shape)

    return Operation(lambda x: function(x, depth), whole=volume, depth=depth, additions=60 + 6 * depth)


def climatology(x):
    wide = windows(sh.pad(x, {1: 15}, "edge"), 31, axis=1)
    return sh.einsum("tdxw,w->dx", sh.where(sh.isnan(wide), 0, wide), small(31))


def stencil(x):
    inner = x[(slice(1, -1),) * x.ndim]
    return inner * 2 - x[(slice(2, None),) * x.ndim] - x[(slice(-2),) * x.ndim]


def softmax(x):
    e = sh.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def shuffled(x):
    return (sh.arange(len(x)) * 7919 + 13) % len(x)


def shrink(x):
    sizes = {"j": -(-x.shape[-1] // 8)}
    return sh.apply_gufunc(lambda a: a[..., ::8], "(i)->(j)", x, output_dtypes=[float], output_sizes=sizes)


def with_table(x):
    return sh.apply_gufunc(lambda a, table: a, "(),(k)->()", x, sh.arange(1_000_000.0), output_dtypes=[float])


def first(shape):
    return shape[0]


def last(shape):
    return shape[-1]


MATRICES = (2, 3)
OPERATIONS = {
    "chain": Operation(lambda a, b: sh.exp(a) * b + 1, inputs=2),
    "sum": Operation(sh.sum),
    "sum_first": Operation(lambda x: x.sum(axis=0), MATRICES),
    "var_last": Operation(lambda x: x.var(axis=-1), MATRICES),
    "argmax_middle": Operation(lambda x: x.argmax(axis=1), (3,)),
    "anomaly": Operation(lambda x: x - x.mean(axis=0), passes=2),
    "softmax": Operation(softmax, passes=3),
    "transpose": Operation(lambda x: x.T + 1, MATRICES),
    "add_transposed": Operation(
        lambda x: x[: min(x.shape), : min(x.shape)] + x[: min(x.shape), : min(x.shape)].T, (2,), passes=2
    ),
    "flip": Operation(lambda x: sh.flip(x) + 1),
    "roll": Operation(lambda x: sh.roll(x, 3, axis=-1) + x, passes=2),
    "stride": Operation(lambda x: x[..., ::2] + 1),
    "stencil": Operation(stencil),
    "gradient": Operation(lambda x: sh.gradient(x, axis=0)),
    "pad": Operation(lambda x: sh.pad(x, 2, "reflect")),
    "join_last": Operation(lambda a, b: sh.concatenate([a, b], axis=-1), inputs=2),
    "stack_last": Operation(lambda a, b: sh.stack([a, b], axis=-1), inputs=2),
    "ravel": Operation(lambda x: x.ravel() + 1, MATRICES),
    "ravel_transposed": Operation(lambda x: x.T.ravel() + 1, MATRICES, stores=1),
    "coarsen": Operation(lambda x: x[: len(x) // 2 * 2].reshape(-1, 2, *x.shape[1:]).mean(axis=1)),
    "cumsum_first": Operation(lambda x: sh.cumsum(x, axis=0), passes=2),
    "cumsum_last": Operation(lambda x: sh.cumsum(x, axis=-1), MATRICES, passes=2),
    "overlap_1": overlap(1),
    "overlap_8": overlap(8),
    "overlap_32": overlap(32),
    "smooth_twice": overlap(4, lambda x, depth: filtered(filtered(x, 2) * 2, 2)),
    "fixed_table": Operation(with_table, whole=lambda shape: 1_000_000),
    "repeat": Operation(lambda x: sh.repeat(x, 3, axis=-1)),
    "tile": Operation(lambda x: sh.tile(x, 2), passes=2),
    "outer_sum": Operation(lambda x: abs(x[..., None] - small(16)).argmin(axis=-1)),
    "rolling_var": Operation(lambda x: windows(sh.pad(x, {-1: 20}), 41, axis=-1).var(axis=-1), additions=200),
    "windows_product": Operation(lambda x: windows(sh.pad(x, {0: 20}), 41, axis=0) @ small(41)),
    "gram": Operation(lambda x: (rows := x.reshape(-1, x.shape[-1])[:, :8]).T @ rows, MATRICES),
    "median_all": Operation(sh.median, passes=3, stores=3),
    "argsort_first": Operation(lambda x: sh.argsort(x, axis=0), stores=6),
    "edit": Operation(lambda x: x.at[1:3].set(0)),
    "rolling_max": Operation(lambda x: windows(x, 3, axis=0).max(axis=-1)),
    "rolling_median": Operation(lambda x: sh.median(windows(sh.pad(x, {0: 10}), 21, axis=0), axis=-1), additions=700),
    "climatology": Operation(climatology, (3,), additions=200),
    "convolve": Operation(lambda x: sh.convolve(x, small(101), "same"), (1,), additions=130),
    "shrink": Operation(shrink, MATRICES, whole=last),
    "function_of_columns": Operation(
        lambda x: sh.map_blocks(np.negative, x, whole_axes=0, dtype=float), MATRICES, whole=first
    ),
    "median_first": Operation(lambda x: sh.median(x, axis=0), MATRICES, stores=3, additions=100),
    "sort": Operation(lambda x: sh.sort(x, axis=-1), stores=3),
    "fft_first": Operation(lambda x: abs(sh.fft.rfft(x, axis=0)), MATRICES, stores=6),
    "matrix_vector": Operation(lambda x: x @ small(x.shape[-1]), MATRICES),
    "vector_matrix": Operation(lambda x: small(len(x)) @ x, (2,)),
    "row_dots": Operation(lambda a, b: sh.einsum("...i,...i", a, b), MATRICES, inputs=2),
    "project": Operation(lambda x: x @ small(x.shape[-1], 3), (2,)),
    "searchsorted": Operation(lambda x: sh.searchsorted(sh.arange(1000.0), x)),
    "isin": Operation(lambda a, b: sh.isin(a, b.ravel()[: b.size // 10]), inputs=2, stores=12, additions=100),
    "histogram": Operation(lambda x: sh.histogram(x, 100, range=(0, 1))[0]),
    "take_rows": Operation(lambda x: x[shuffled(x)], stores=6),
    "scatter_rows": Operation(lambda x: sh.segment_sum(x, shuffled(x), len(x)), stores=6),
    "group_by": Operation(lambda x: sh.segment_sum(x, shuffled(x) % 12, 12), stores=2, additions=100),
}

SHAPES = {
    "line": lambda size: (size,),
    "square": lambda size: (round(size**0.5),) * 2,
    "tall": lambda size: (size // 10, 10),
    "wide": lambda size: (10, size // 10),
    "cube": lambda size: (round(size ** (1 / 3)),) * 3,
    "series": lambda size: (max(4, size // 64_800), min(180, round(size**0.5) // 2), min(360, round(size**0.5) // 2)),
    "image": lambda size: (round((size / 4) ** 0.5),) * 2 + (4,),
}
CHUNK_ELEMENTS = 50_000
CHUNKINGS = {
    "flat": lambda shape: None,
    "rows": lambda shape: fit_block(shape, CHUNK_ELEMENTS),
    "columns": lambda shape: fit_block(shape[::-1], CHUNK_ELEMENTS)[::-1],
    "tiles": lambda shape: tuple(min(length, round(CHUNK_ELEMENTS ** (1 / len(shape)))) for length in shape),
}
SOURCES = ("held", *CHUNKINGS)
SIZES = tuple(10**power for power in range(3, 12))
DEVICES = (1, 2, 3, 8)
LIMITS = (32 << 20, 256 << 20, 2 << 30, 16 << 30)
JUMP = 3
"""How many times its neighbour's cost for each element a case may have."""
NANOSECONDS_PER_BYTE = 8
FIXED_NANOSECONDS = 50e6
"""Small cases are all overhead, which is no cliff."""


@dataclass(frozen=True, kw_only=True)
class Phantom(StoredArray):
    """A file of any size that is never opened."""

    def _open(self):
        raise AssertionError("a plan has read its file")


@dataclass(frozen=True)
class Case:
    """An operation on arrays from one kind of source, whose result is kept or saved."""

    operation: str
    family: str
    source: str
    size: int
    devices: int
    limit: int
    is_saved: bool

    @property
    def shape(self):
        return SHAPES[self.family](self.size)

    def neighbours(self):
        """With the next larger size, count of devices and limit."""
        for name, values in (("size", SIZES), ("devices", DEVICES), ("limit", LIMITS)):
            for value in values[values.index(getattr(self, name)) + 1 :][:1]:
                yield replace(self, **{name: value})

    def _input(self, number):
        if self.source == "held":
            x = sh.full(self.shape, float(number))
            return sh.device_put(x, x.sharding)
        chunks, dtype = CHUNKINGS[self.source](self.shape), np.dtype(float)
        stored = Phantom(
            path=f"/{number}",
            name=None,
            format="",
            shape=self.shape,
            stored_dtype=dtype,
            stamp=None,
            stored_chunks=chunks,
        )
        return wrap(file_node(stored), is_value=False)

    def planned(self):
        use(self.devices, memory_limit=self.limit, split_above=None)
        limits, operation = session.current().limits, OPERATIONS[self.operation]
        with sh.dry_run():
            inputs = [self._input(number) for number in range(operation.inputs)]
            result = operation.function(*inputs)
        (node,) = with_resident_inputs([node_of(result)], limits)
        snapshot = Snapshot([node])
        if self.is_saved:
            chunks = default_chunks(node.shape, node.dtype, self.limit)
            snapshot = Snapshot([], [(node, Write(0, chunks, 3 * math.prod(chunks) * node.dtype.itemsize))])
        schedule = Planner(limits).schedule(snapshot.structure)
        return Planned(self, schedule, limits, inputs, result)


class Planned:
    """A case's schedule, with its work on the busiest device and the bytes that that one must touch."""

    def __init__(self, case, schedule, limits, inputs, result):
        self.case, self.schedule, self.limits, self.operation = case, schedule, limits, OPERATIONS[case.operation]
        self.work = total([Work(), *(work_of(stage, limits) for stage in schedule.stages)])
        self.read_bytes, self.result_bytes = (sum(map(_share, arrays)) for arrays in (inputs, [result]))
        self.nbytes = self.read_bytes + self.result_bytes
        self.halos = _halo_factor(self.operation.depth, case)
        outputs = (output for stage in schedule.stages for output in stage.outputs)
        self.stored_bytes = sum(read.layout.shard_size * dtype.itemsize for read, dtype in outputs)
        self.cost = limits.cost(self.work._replace(spilled_bytes=0))
        """Without spilling, which must start somewhere and has a bound of its own."""

    def excesses(self):
        """What is far above the least possible, with the factor."""
        operation, work, block = self.operation, self.work, self.limits.block_bytes
        slack, written = 4 * max(block, 8 * CHUNK_ELEMENTS), self.result_bytes * self.case.is_saved
        touched = self.nbytes * (operation.passes + operation.stores)
        halos = self.halos
        bounds = {
            "reads": (work.file_bytes - written, 2.5 * halos * operation.passes * self.read_bytes + slack),
            "stores": (self.stored_bytes, (3 + operation.stores) * self.nbytes + slack),
            "blocks": (work.blocks, halos * operation.additions / 2 * (touched / block + len(self.schedule.stages))),
            "arithmetic": (work.additions, 2 * halos * operation.additions * (self.nbytes + slack) / 8),
            "cost": (
                self.cost,
                halos * (NANOSECONDS_PER_BYTE + operation.additions / 16) * touched + FIXED_NANOSECONDS,
            ),
        }
        return {name: round(amount / most, 1) for name, (amount, most) in bounds.items() if amount > most}

    def jumps_from(self, other):
        """A thinner shard or a lower limit has more halo, whatever the plan."""
        return (
            self.cost
            > JUMP * other.cost * self.halos * self.nbytes / other.nbytes / min(self.halos, other.halos)
            + FIXED_NANOSECONDS * self.halos
        )


def _share(x):
    return x.nbytes if x.size == 0 else layout_of(node_of(x).placement, x.shape).shard_size * x.itemsize


def _halo_factor(depth, case):
    """How many times its result a compact block of a fortieth of the memory is given."""
    elements, factor = min(case.limit / 8 / 40, math.prod(case.shape) / case.devices), 1
    for done, length in enumerate(sorted(case.shape)):
        side = max(1, min(length, elements ** (1 / (len(case.shape) - done)) - depth))
        elements, factor = elements / (side + depth), factor * (1 + 2 * depth / side)
    return factor


def random_case(rng: random.Random, operation: str) -> Case:
    families = [name for name, shape in SHAPES.items() if len(shape(1000)) in OPERATIONS[operation].ndims]
    choices = (families, SOURCES, SIZES, DEVICES, LIMITS, (False, True))
    return Case(operation, *map(rng.choice, choices))
