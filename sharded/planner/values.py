"""Values, which are the planner's view of nodes, and the record of rules by which it understands each primitive."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.monoids import Monoid
from sharded.planner.snapshot import Entry
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout
from sharded.sharding.placement import layout_of
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument
from sharded.stages.needs import Needs, Step
from sharded.stages.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Rules:
    """All that the planner knows about one primitive. `planner.rules` has a record for each."""

    # Its node.
    rewrite: Callable[[Node, Limits], Sequence[Node] | None]
    """Other nodes for its results, if there is a better way to make them."""
    fills: Callable[[Any], bool]
    """Whether the op can be a step in filling a new array, rather than work that a user wants estimated."""

    # Its value.
    maps: Callable[[Value], Sequence[IndexMap]]
    """An index map for each input, or none if it is never computed inside another value's loop."""
    locate: Callable[[Value], Locality]
    must_store: Callable[[Value], bool]
    stores_inputs: Callable[[Value], Sequence[Value]]
    """The values below it that must be stored for its sake."""
    cost: Callable[[Any], int]
    """Of computing an element of the op again, in additions."""
    is_heavy: bool
    """Whether it is never computed twice."""
    is_view: Callable[[Any], bool]
    """Whether the op only shows its input's data, so that storing it would gain nothing."""
    monoid: Callable[[Any], Monoid | None]

    # Where it is stored.
    spaces: Callable[[Value], Sequence[Space]]
    """The index spaces of the loops that make it. The last is its own; another may prepare for that one."""
    shares_loops: bool
    """Whether one loop can store it together with other values."""
    sink_bytes: Callable[[Value, Shape, int, bool], tuple[int, int]]
    """What storing it holds throughout a block, and needs meanwhile: from the block's extent, the bytes of the
    operands, and whether the loop only copies."""
    lower: Callable[[Any, Value, Any], Stage | None] | None
    """Makes a stage of its own kind, given the `Lowering` and the `Blocking`. None if a `ComputeStage` stores it."""

    # Where it is a step in a loop.
    needs: Needs
    scratch: Callable[[Step, Shape, int, Limits], tuple[int, int]]
    """What a box of this extent holds for its users, and what making it needs meanwhile, given its inputs' bytes."""
    cuts: Callable[[Step], Sequence[tuple[int, tuple[int, ...]]]]
    """For each axis, the period and the further cuts within which a box needs no putting together; or none."""
    share_used: Callable[[Step, Step], float]
    """How much of an input all of the step uses. Infinite if a slice cannot be pushed through it."""
    is_read_badly: Callable[[Any, int], bool] | None
    """Whether the step of this number should be stored first, given the `Extents` of a loop. None if never."""
    work: Callable[[Step, Sequence[Step], Shape, Any, Limits], Work]
    """For one box of this extent. A source is also given the `Walk` of the loop over it."""
    names: Callable[[Any], Sequence[str]]
    """What `explain` calls the op."""

    def is_costly(self, op: p.Primitive) -> bool:
        """Whether it is heavy, or has a stage of its own."""
        return self.lower is not None or (self.is_heavy and not self.is_view(op))


RULES: dict[type, Rules] = {}


def rules_of(op: p.Primitive) -> Rules:
    try:
        return RULES[type(op)]
    except KeyError:
        raise NotImplementedError(f"{type(op).__name__} has no record in sharded.planner.rules") from None


@dataclass(frozen=True)
class PartialReduce(p.Reduce):
    """A reduction that stops at each device's part, which a split scan or a pending sum starts from."""


@dataclass(frozen=True)
class Parts(p.Primitive):
    """The partial results of its input, which stops at them, along a new first axis."""


class Locality(NamedTuple):
    """Where the data behind a value lies."""

    on_devices: bool
    """Whether it is made from data that lies on particular devices."""
    reads_file: bool
    grain: Shape | None
    """The box in which it comes off a disk, if it does."""
    order: tuple[int, ...]
    """Its axes from slowest to fastest, as its largest source has them."""
    home: Layout | None = None
    """Where it lies, if that is a slice of held shards and so not where its sharding says."""


class Value:
    """An entry of a structure, with what can be told about it from its inputs alone."""

    def __init__(
        self, index: int, origin: int, entry: Entry, inputs: list[Value], limits: Limits, reblocked: bool
    ) -> None:
        self.index: int = index
        self.awaited: Sequence[Value] = ()
        """The stored values that a loop which uses this one must come after."""
        if isinstance(entry.op, p.After):
            _stored_behind(inputs[0])  # or the steps to it would be kept, or made again too
            self.awaited = list(filter(None, map(_stored_behind, inputs[1:])))
            entry, inputs = entry._replace(op=p.View(IndexMap.identity(len(entry.shape)))), inputs[:1]
        self.phase: int = max([0, *(x.phase for x in inputs), *(x.index + 1 for x in self.awaited)])
        """Grows with each wait that leads to it. Work that is left for a later phase keeps its inputs until then."""
        self.inputs, self.limits = inputs, limits
        self.origin = origin
        """The entry of the snapshot that it was made for."""
        self.op, _, self.shape, self.dtype, self.placement, _ = entry
        self.rules = rules = rules_of(self.op)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.is_view, self.monoid = rules.is_view(self.op), rules.monoid(self.op)
        self.partial = isinstance(self.op, PartialReduce) or bool(isinstance(self.op, p.Blockwise) and self.op.split)
        self.maps = tuple(rules.maps(self))
        if len(self.maps) != len(inputs) and not self.has_own_stage:
            raise NotImplementedError(f"the record of {type(self.op).__name__} needs an index map for each input")
        for x in rules.stores_inputs(self):
            x.stored = True
        self.on_devices, self.reads_file, self.grain, self.order, self.home = rules.locate(self)
        self.source_bytes: int = max((x.nbytes if x.stored else x.source_bytes for x in inputs), default=self.nbytes)
        """The size of the largest source or stored value that evaluating it reads."""
        self.reblocked = reblocked
        """Whether it is stored in blocks that suit its user, which would read it badly in place."""
        self.decoded_once = False
        """Whether fusion stores this file, for one run, since several loops read it."""
        self.is_start = False
        """Whether a dynamic slice or update starts at it, so that it must be stored before their loop begins."""
        self.is_read_once = False
        """Whether fusion stores it for one loop, in which no device reads an element twice."""
        self.read_in: Layout | None = None
        """A layout that several loops all read it in. If it is made in another, it is moved there once."""
        self.stored: bool = reblocked or rules.must_store(self)
        """Whether it has to be stored before it can be used. Fusion may choose to store others too."""
        below = [x for x in inputs if not x.stored]
        weight = limits.tuning.complex_cost if any(x.dtype.kind == "c" for x in inputs) else 1
        self.cost: int = 0 if rules.is_heavy else rules.cost(self.op) * weight + _chain_cost(below)
        """Of evaluating an element again, down to the values that are stored or heavy."""
        self.has_heavy: bool = rules.is_heavy or any(x.has_heavy for x in below)
        self.follows_work: bool = self.stored or rules.is_costly(self.op) or any(x.follows_work for x in inputs)
        """Whether it takes more than light steps from the run's sources."""
        self.ends_work: bool = any(
            x.ends_work or x.stored or (x.rules.is_heavy and not x.is_view) for x in inputs if x.origin == origin
        )
        """Whether it ends a rewrite that has costly steps, which no later run could start from."""
        self.sources: int = 0 if inputs or isinstance(self.op, Argument) else self.bit
        """A bit for each source or stored value that evaluating it reads."""
        for x in inputs:
            self.sources |= x.bit if x.stored else x.sources

    @property
    def bit(self) -> int:
        """Bits repeat in a huge graph, or their masks would take its size squared. Loops then only merge needlessly."""
        return 1 << self.index % 4093

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.placement, self.shape)

    @property
    def shard_bytes(self) -> int:
        return self.nbytes // math.prod(self.placement.grid)

    @property
    def has_own_stage(self) -> bool:
        return self.rules.lower is not None

    @property
    def state_bytes(self) -> int:
        """Of all the partial results of a reduction."""
        assert self.monoid is not None
        return self.size * self.monoid.state_itemsize


def _stored_behind(x: Value) -> Value | None:
    """Stores the value whose data `x` shows, unless light steps from the run's sources make it."""
    while not x.stored and x.inputs and (x.is_view or isinstance(x.op, p.Reshape | p.Pin)):
        x = x.inputs[0]
    x.stored |= x.follows_work
    return x if x.stored else None


def _chain_cost(inputs: list[Value]) -> int:
    """Inputs often share their own inputs, and a sum would count those again at every level."""
    costs = sorted({x: x.cost for x in inputs}.values(), reverse=True)
    return costs[0] + sum(min(cost, 2) for cost in costs[1:3]) if costs else 0


@dataclass(frozen=True)
class Space:
    """The index space of a loop that makes a stored value: who takes which part, and what blocks it allows."""

    layout: Layout
    operands: tuple[tuple[Value, IndexMap], ...]
    """What the loop evaluates for each block: the value itself, or what it is made from."""
    whole: frozenset[int] = frozenset()
    """The axes that are never cut."""
    reduced: tuple[int, ...] = ()
    along: int | None = None
    """An axis that the loop must finish before it moves along any other."""
    order: tuple[int, ...] | None = None
    """The axes from slowest to fastest in a block, if its sources have no say in that."""
    grain: Shape | None = None
    """What blocks must be multiples of. They may still be evaluated in smaller parts."""
    preferred_grain: Shape | None = None
    """What they should be multiples of, before any grain of a source."""
    elements: int | None = None
    """The size of block that it wants, if that is not the usual one."""
    is_edit: bool = False
    """Whether the value is a changed copy of its operand, whose unchanged blocks it can share."""
    at: IndexMap | None = None
    """If it rides in a loop over another space: the map from that loop's indices to its own."""

    @classmethod
    def over(cls, layout: Layout, *operands: Value, **options: Any) -> Space:
        """For operands whose axes are the first of the loop's."""
        return cls(layout, tuple((x, IndexMap.identity(x.ndim)) for x in operands), **options)
