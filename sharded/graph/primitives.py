"""The primitives. Each is a hashable description of one step, with no data and no behaviour.

A primitive earns its place by a new pattern of data movement; new arithmetic is only a kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sharded.kernels.elementwise import Kernel
from sharded.kernels.monoids import Monoid
from sharded.kernels.ordering.lookups import TableKernel
from sharded.kernels.user_functions import is_users
from sharded.sharding.box import Box
from sharded.sharding.index_map import IndexMap
from sharded.storage import StoredArray

NEGLIGIBLE_BYTES = 16 << 10
"""A function or a constant up to this size counts as code, which the memory limit does not cover."""


class Primitive:
    """What a node does to its inputs. Each pass has a table with a rule for each subclass."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def carried_bytes(self) -> int:
        """The data that is part of it: the closure of a user's function."""
        return 0


def _closure_bytes(function: Callable[..., Any]) -> int:
    nbytes = getattr(function, "nbytes", 0)
    return nbytes if nbytes > NEGLIGIBLE_BYTES else 0


# Sources produce any box that is asked of them.


@dataclass(frozen=True)
class Known(Primitive):
    """Data that the devices hold, or that is small enough to travel with a program."""


KNOWN = Known()
UNASKED = Known()
"""By its identity: what the driver computed at the call, and nobody has asked for since."""


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2, ... as int64."""


@dataclass(frozen=True)
class File(Primitive):
    """An array in a file, read when it is needed."""

    stored: StoredArray

    @property
    def carried_bytes(self) -> int:
        return self.stored.carried_bytes if self.stored.carried_bytes > NEGLIGIBLE_BYTES else 0


@dataclass(frozen=True)
class Callback(Primitive):
    """A user's function from an index to the data there. It is asked for whole shards, if they fit."""

    function: Callable[[tuple[slice, ...]], Any]

    @property
    def carried_bytes(self) -> int:
        return _closure_bytes(self.function)


@dataclass(frozen=True, eq=False)
class Placeholder(Primitive):
    """Stands for a value that exists only inside a transform. Computing it raises `TypeError(reason)`."""

    reason: str


# The forms of Blockwise: each box of the output is a function of matching boxes of the inputs.


@dataclass(frozen=True)
class Elementwise(Primitive):
    """A kernel over inputs that broadcast as in NumPy."""

    kernel: Kernel

    @property
    def name(self) -> str:
        return self.kernel.name


@dataclass(frozen=True)
class Reduce(Primitive):
    """A monoid over ascending `axes` of non-empty inputs of one shape. The axes are dropped."""

    monoid: Monoid
    axes: tuple[int, ...]


Label = Hashable


@dataclass(frozen=True)
class Blockwise(Primitive):
    """`kernel(*blocks)` under an einsum-like signature.

    A label of the output is parallel, unless it is `whole`: never cut. Labels that only the output has are
    whole. A label that the output lacks is whole too, or else reduced: the kernel then gives the result
    for its blocks alone, and `combine` merges those. None labels an axis of length 1 that broadcasts.
    """

    kernel: Callable[..., Any]
    inputs: tuple[tuple[Label, ...], ...]
    output: tuple[Label, ...]
    whole: frozenset[Label] = frozenset()
    combine: Monoid | None = None
    workspace: int = 1
    """How many times the size of its blocks the kernel may allocate besides its result."""
    halo: tuple[int, ...] = ()
    """If given, how much longer than the output the inputs are, along each of its axes. Element `i` of the
    output then depends on elements `i` to `i + halo` of the inputs."""
    is_view: bool = False
    """The kernel only returns a view of its input, so it is called again wherever needed rather than stored."""
    results: int = 0
    """If not 0, the kernel returns a tuple of this many arrays. The last label of `output` then counts their words."""
    cost: int | None = None
    """For each element of its inputs, in additions, if that is known."""
    split: tuple[tuple[str, ...], ...] | None = None
    """Set by the rewrite pass, if it stops at each device's part: the mesh axes of each output and reduced label."""

    @property
    def name(self) -> str:
        return getattr(self.kernel, "__name__", type(self.kernel).__name__.lower())

    @property
    def carried_bytes(self) -> int:
        return _closure_bytes(self.kernel)

    @cached_property
    def reduced(self) -> tuple[Label, ...]:
        labels = dict.fromkeys(label for labels in self.inputs for label in labels)
        skipped = {None, *self.output, *self.whole}
        return tuple(label for label in labels if label not in skipped)

    def stacked(self, mapped: Sequence[bool]) -> Blockwise:
        """The same signature with a new first axis on the output, and on the inputs that are `mapped`."""
        label = ("batch", len(self.output))
        inputs = tuple((label, *labels) if own else labels for labels, own in zip(self.inputs, mapped))
        return replace(self, inputs=inputs, output=(label, *self.output), halo=self.halo and (0, *self.halo))


def calls_users_code(op: Primitive) -> bool:
    return isinstance(op, Callback) or (isinstance(op, Blockwise) and is_users(op.kernel))


# Static movement.


@dataclass(frozen=True)
class View(Primitive):
    """Slices, flips, transposes and broadcasts. Output axes that no input axis follows are broadcast."""

    map: IndexMap


@dataclass(frozen=True)
class Assemble(Primitive):
    """Input `i` fills `boxes[i]` of the output. The boxes are disjoint, and ascend along `axis`.

    Where they leave gaps, one more input comes last: it has the output's shape, and shows through.
    """

    boxes: tuple[Box, ...]
    axis: int = 0


@dataclass(frozen=True)
class Reshape(Primitive):
    """The same elements in row-major order."""


# Movement that runs along an axis or depends on the data.


@dataclass(frozen=True)
class Dynamic(Primitive):
    """Movement between an array and a part of it. The last inputs, 0-d integers, are the part's starts along `axes`.

    A negative start counts from the end. The part is then moved as far as it must be to lie within the array.
    """

    axes: tuple[int, ...]
    map: IndexMap
    """From the part's indices to the array's, apart from those starts. Only the planner makes any but the identity."""
    checked: bool = False
    """A start that is no index of its axis raises `IndexError`."""


@dataclass(frozen=True)
class DynamicSlice(Dynamic):
    """That part of its first input."""


@dataclass(frozen=True)
class DynamicUpdate(Dynamic):
    """Its second input, with the first as that part."""


@dataclass(frozen=True)
class Scan(Primitive):
    """`ufunc.accumulate`. Devices work in turn unless it is `associative`."""

    ufunc: np.ufunc
    axis: int
    associative: bool = True
    restarts: bool = False
    """Set by the rewrite pass: it starts anew in each device's part of the axis."""


@dataclass(frozen=True)
class Gather(Primitive):
    """Indexes the ascending `axes` of a table. The indices' axes come first in the output.

    Inputs are the table, then an index for each axis: intp, of one shape, within bounds and not negative.
    """

    axes: tuple[int, ...]
    ordered: bool = False
    """A hint that the indices ascend or descend, so that a block of them needs only a stretch of the table."""
    at_points: bool = False
    """Set by the rewrite pass: a table that is not held is evaluated at the points alone, rather than stored first."""


@dataclass(frozen=True)
class RoutedGather(Primitive):
    """A `Gather` by 1-d indices along the first axes, as a stage that reads the table once. Only a rewrite makes it."""


@dataclass(frozen=True)
class Scatter(Primitive):
    """`combine.at(base, (i0, i1, ...), updates)` on a copy, or assignment if `combine` is None.

    Inputs are the base, the updates, then 1-d indices, as for Gather, into the base's leading axes.
    Updates apply in order.
    """

    combine: np.ufunc | None


@dataclass(frozen=True)
class Select(Primitive):
    """`x[mask]` for a 1-d mask over the first axis. The output's length is the mask's count."""


@dataclass(frozen=True)
class Sort(Primitive):
    """A stable sort along an axis by its first input, the keys. Any others, of the same shape, are payloads."""

    axis: int
    gives: tuple[int | None, ...]
    """For each result, the input that it has in sorted order; None for the indices that sort."""


# Only rewrites make these, so the transforms never see them.


@dataclass(frozen=True)
class LookUp(Primitive):
    """A kernel on the needles, its first input. The others are the columns of a table, which each device takes once."""

    kernel: TableKernel

    @property
    def name(self) -> str:
        return type(self.kernel).__name__.lower()


MEMBER = "member"


@dataclass(frozen=True)
class ByGroup(Blockwise):
    """A kernel on the wanted indices of its first axis, on codes and on data.

    Where it has a `combine`, each block adds to one table, rather than make its own.
    """

    lengths: tuple[tuple[Label, int], ...] = ()
    """Of the inputs' labels."""
    stretches: bytes | None = None
    """If given, ascending starts and then stops, as intp: what each index of the first axis needs of `MEMBER`."""


@dataclass(frozen=True)
class Ranked(Primitive):
    """Parts of what a `Sort` of a vector would give, one after another. A last input has the rank where each starts."""

    gives: tuple[int | None]
    width: int
    """The length of each part."""


# Operations that others make up.


class Operation(Protocol):
    """What a `Composite` does, as functions from nodes to those of its results. It is hashable, by value."""

    def define(self, *inputs: Any) -> Sequence[Any]:
        """From primitives that have derivatives, and for any limits."""

    def lower(self, limits: Any, *inputs: Any) -> Sequence[Any]:
        """In the fastest form for these limits."""

    def batched(self, mapped: tuple[bool, ...]) -> Operation | None:
        """The same over a new first axis of the inputs that are `mapped`; None to batch its definition."""


@dataclass(frozen=True)
class Composite(Primitive):
    """An operation with several algorithms, which stays one node until the rewrite pass chooses among them."""

    operation: Operation

    @property
    def name(self) -> str:
        return type(self.operation).__name__.lower()


@dataclass(frozen=True)
class Control(Primitive):
    """Runs subgraphs as often as it says or as its inputs decide. `graph/control.py` has the kinds."""

    @property
    def bodies(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def carried_bytes(self) -> int:
        return sum(body.carried_bytes for body in self.bodies)


# Several results.


@dataclass(frozen=True)
class Result(Primitive):
    """One result of its input, a node with several. `map` leads from its indices to those of that node."""

    index: int
    map: IndexMap


# Markers compute nothing.


@dataclass(frozen=True)
class Pin(Primitive):
    """Its input, on exactly this node's placement."""

    is_late: bool = False
    """Set by the rewrite pass: a costly input is made where it is placed itself, and only then moved."""


@dataclass(frozen=True)
class After(Primitive):
    """Its first input, but not before the others are made. What follows from it merges with no earlier work."""


AFTER = After()
"""It is recorded as the rule of a mark, so only the planner meets it as a primitive."""


@dataclass(frozen=True, eq=False)
class Mark(Primitive):
    """Its first input. `rule` and any further inputs are for transforms to interpret."""

    rule: Any


WEAK = Mark("weak")
"""On a scalar that stands for a Python number, and so takes the precision of the arrays that it meets."""
