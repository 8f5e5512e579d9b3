"""Decides which nodes are made only in part, and makes those parts."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.results import call_of
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import kind_of
from sharded.planner.pushdown.cuts import Cut, cut_of
from sharded.planner.pushdown.parts import Part, hull, part_shape, part_size, picked_axes, taken, without_picks
from sharded.planner.snapshot import Entry, Structure
from sharded.planner.values import rules_of
from sharded.sharding.box import intersect, size_of, whole
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.loop import Write

_FOR_A_PART = Work(blocks=2)
_MOST_PARTS = 8
"""More parts of one node become the box around them, so that the graph grows by a bounded factor."""


def _is_costly(op: p.Primitive) -> bool:
    return isinstance(op, p.Composite) or rules_of(op).is_costly(op)


def _takes_little(entry: Entry, entries: Sequence[Entry]) -> bool:
    is_selection = isinstance(entry.op, p.View | p.Gather | p.Select)
    return is_selection and 2 * math.prod(entry.shape) < math.prod(entries[entry.inputs[0]].shape)


def _after_work(entries: Sequence[Entry], limits: Limits, skipped: Collection[int] = ()) -> list[bool]:
    """For each entry, whether sizeable work has led to it, by way of none that is `skipped`."""
    least, per_element = limits.cost(_FOR_A_PART), limits.cost(Work(additions=limits.tuning.opaque_cost))
    found: list[bool] = []
    for number, entry in enumerate(entries):
        sizes = (math.prod(entries[own].shape) for own in (number, *entry.inputs))
        is_sizeable = _is_costly(entry.op) and max(sizes) * per_element >= least
        has_work = is_sizeable or any(found[own] for own in entry.inputs)
        found.append(has_work and number not in skipped)
    return found


def may_push_down(entries: Sequence[Entry], limits: Limits) -> bool:
    """Whether anything takes a small part of what sizeable work has led to. Most graphs end here."""
    sources = [entry.inputs[0] for entry in entries if _takes_little(entry, entries)]
    return any(map(_after_work(entries[: max(sources, default=-1) + 1], limits).__getitem__, sources))


def after_partial_work(structure: Structure, limits: Limits) -> list[bool]:
    """For each entry, whether it comes from sizeable work of which the run uses only small parts."""
    entries = structure.entries
    whole = set(structure.roots) | {number for number, entry in enumerate(entries) if isinstance(entry.op, Write)}
    for number in reversed(range(len(entries))):
        if number in whole:
            whole.update(entries[number].inputs[_takes_little(entries[number], entries) :])
    return _after_work(entries, limits, whole)


class Pushdown:
    """Changes a graph in place: a node that takes a part of costly work becomes a `Mark` of that part, made alone.

    Work that is `wanted` after the run and has been `streamed` is left whole, if the run `keeps` anything. So is
    rounded work behind a `named` array, if it fits: a part might not have the bits that the whole shows later.
    """

    def __init__(
        self, roots: Sequence[Node], wanted: Collection[Node], named: Collection[Node], keeps: bool, limits: Limits
    ) -> None:
        self.limits, self.wanted, self._keeps = limits, set(wanted), keeps
        self._named = set(named)
        self.changed: set[Node] = set()
        self.models: dict[Node, Node] = {}
        """For each new node, the one that it is a part of."""
        self.shares: dict[Node, float] = {}
        """For each costly node that is made in part: the share of the whole's cost. Half at least, if it fits."""
        self._after_work: dict[Node, None] = {}
        self._reads_file: set[Node] = set()
        for x in topological(roots, lambda node: False):
            if not self._reads_file.isdisjoint(x.inputs) or isinstance(x.op, p.File):
                self._reads_file.add(x)
            if x.size and (_is_costly(x.op) or any(own in self._after_work for own in x.inputs)):
                self._after_work[x] = None
        self._asked: dict[Node, dict[Part, None]] = defaultdict(dict, {x: {whole(x.shape): None} for x in roots})
        self._cuts: dict[Node, dict[Part, Cut]] = {}
        self._made: dict[Node, dict[Part, Node]] = {}
        is_root = set(roots).__contains__
        for x in reversed(self._after_work):
            if x in self.wanted and not is_root(x):
                self.wanted.update(x.inputs)
            if x in self._named and not _selects(x):
                self._named.update(x.inputs)
            if self._asked[x]:
                self._choose(x)
        for x in self._after_work:
            if x in self._cuts:
                self._make(x)

    def _choose(self, x: Node) -> None:
        """Finds a cut for each part that the users ask for, and asks the inputs in turn."""
        asked, everything = self._asked[x], whole(x.shape)
        is_costly = _is_costly(call_of(x)[0].op)
        cuts = {} if everything in asked or (is_costly and self._is_due(x)) else _merged(x, list(asked))
        distinct = list({cut.part: cut for cut in cuts.values()}.values())
        if distinct and is_costly:
            is_less = 2 * self._cost(x, distinct) < self._cost(x, [cut_of(x, everything)])
            is_less &= not (self._fits(x) and _may_disagree(x, distinct))
        else:
            is_less = 0 < sum(part_size(cut.part) for cut in distinct) < x.size
        if not is_less or any(cut.part == everything for cut in distinct):
            distinct = [cut_of(x, everything)]
            cuts = dict.fromkeys(asked, distinct[0])
        self._cuts[x] = cuts
        for cut in distinct:
            for own, part in (*cut.needs, *((own, whole(own.shape)) for own in cut.indices)):
                self._asked[own][part] = None

    def _fits(self, x: Node) -> bool:
        return self.limits.fits(x.shard_bytes)

    def _is_due(self, x: Node) -> bool:
        is_seen_again = x in self._named and _rounds(x) and all(map(self._fits, (x, *x.inputs)))
        return self._keeps and (is_seen_again or (bool(x.streamed) and x in self.wanted))

    def _make(self, x: Node) -> None:
        """Makes the parts, if that saves work here or below."""
        call, cuts = call_of(x)[0], {cut.part: cut for cut in self._cuts[x].values()}
        is_whole = whole(x.shape) in cuts
        saves = any(own in self._made or (own in self._after_work and not self._asked[own]) for own in call.inputs)
        if not is_whole and _is_costly(call.op):
            cost = self._cost(x, cuts.values()) + len(cuts) * self.limits.cost(_FOR_A_PART)
            share = cost / self._cost(x, [cut_of(x, whole(x.shape))])
            if saves := saves or 2 * share < 1:
                self.shares[x] = max(share, 1 / 2) if self._fits(x) else share
        if not saves:
            return
        made = {part: cut.make(*(self._part_of(*need) for need in cut.needs)) for part, cut in cuts.items()}
        if is_whole:
            made = {part: build.placed(own, x.placement) for part, own in made.items()}
            x.op, x.inputs = p.Mark(None), tuple(made.values())
            self.changed.add(x)
        else:
            self._made[x] = made
        for own in made.values():
            self.models.setdefault(call_of(own)[0], call)

    def _part_of(self, x: Node, part: Part) -> Node:
        if x not in self._made:
            return taken(x, whole(x.shape), part)
        cover = self._cuts[x][part].part
        return taken(self._made[x][cover], cover, part)

    def _cost(self, x: Node, cuts: Collection[Cut]) -> float:
        op, total = call_of(x)[0].op, Work()
        for cut in cuts:
            size = part_size(cut.part)
            for own, part in cut.needs:
                nbytes = part_size(part) * own.dtype.itemsize
                gathered = nbytes * bool(picked_axes(part))
                total = total.plus(
                    Work(memory_bytes=nbytes, file_bytes=nbytes * (own in self._reads_file), moved_bytes=gathered)
                )
            largest = max([size, *(part_size(part) for _, part in cut.needs)])
            if isinstance(op, p.Blockwise) and isinstance(op.kernel, Contraction):
                lengths = build.label_sizes(op, [part_shape(part) for _, part in cut.needs])
                work = Work(flops=2 * size * math.prod(lengths[label] for label in op.reduced))
            else:
                work = Work(additions=largest * (1 if isinstance(op, p.Reduce) else self.limits.tuning.opaque_cost))
            total = total.plus(work, Work(memory_bytes=size * x.dtype.itemsize))
        return self.limits.cost(total)


def _merged(x: Node, asked: list[Part]) -> dict[Part, Cut]:
    """A cut for each part. Boxes share one if the box around them is no larger than they are together."""
    boxes = [without_picks(part, x.shape) for part in asked]
    if len(asked) > _MOST_PARTS:
        return dict.fromkeys(asked, cut_of(x, hull(boxes)))
    cuts = {part: cut_of(x, part) for part in asked}
    distinct = {cut.part: cut for cut in cuts.values()}
    boxes = [without_picks(part, x.shape) for part in distinct if not picked_axes(part)]
    if len(boxes) > 1 and size_of(around := hull(boxes)) <= sum(map(size_of, boxes)):
        distinct.update(dict.fromkeys(boxes, cut_of(x, around)))
    return {part: distinct[cut.part] for part, cut in cuts.items()}


def _selects(x: Node) -> bool:
    return isinstance(x.op, p.View | p.Gather | p.Select) and x.size < x.inputs[0].size


def _rounds(x: Node) -> bool:
    """Whether an element's last bits can depend on the box that it is computed in."""
    return kind_of(x.dtype) in "fc" and isinstance(call_of(x)[0].op, p.Blockwise | p.Reduce | p.Scan)


def _may_disagree(x: Node, cuts: Sequence[Cut]) -> bool:
    """Whether two cuts may have an element in common, and round it differently."""
    boxes = [without_picks(cut.part, x.shape) for cut in cuts]
    return _rounds(x) and any(all(intersect(a, b)) for a, b in itertools.combinations(boxes, 2))
