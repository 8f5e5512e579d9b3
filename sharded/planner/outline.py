"""The pending part of a graph, with its numbers set apart: the steps of a loop differ only in those."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import Call
from sharded.sharding.placement import Placement, layout_of
from sharded.stages.loop import Write

Row = tuple[Hashable, tuple[int, ...], np.dtype, Placement, Any]
"""A node's primitive, or a tuple with what its numbers leave of that; its inputs; and the rest of its `Entry`."""
GIVEN, HELD, VIEW, WRITE, JOIN = "given", "held", "view", "write", "join"


class Key(NamedTuple):
    """The rows, and those of them that each set of a `Structure` has."""

    rows: tuple[Row, ...]
    roots: tuple[int, ...]
    wanted: tuple[int, ...]
    streamed: tuple[int, ...]
    named: tuple[int, ...]


class Outline:
    """A row for each node, after those of its inputs. A mark has the row of the node that it stands for.

    A row's numbers are its shape, and then: a view's or a write's starts, the start of each piece of a join, a held
    array's block (0 along an axis that it does not cut), or a scalar's bytes.

    If it `sends`, the devices are given the driver's arrays that are too large to be arguments.
    """

    def __init__(self, roots: Sequence[Node], writes: Sequence[tuple[Node, Write]] = (), sends: bool = True) -> None:
        self._sends = sends
        self.nodes: list[Node] = []
        self.row_of: dict[Node, int] = {}
        self.firsts: list[int] = []
        """Where the numbers of each row begin."""
        self._slots: dict[Any, int] = {}
        nodes, row_of, firsts = self.nodes, self.row_of, self.firsts
        rows: list[Row] = []
        numbers: list[Any] = [0, 0]  # so that `itemgetter` always picks a tuple of them
        order, uses = _walk([*roots, *(node for node, _ in writes)])
        asked, closures = set(roots), dict[Hashable, Hashable]()
        wanted, streamed, named = [], [], []
        for node in order:
            op: Any = node.op
            inputs: tuple[int, ...]
            kind, several, first = type(op), None, len(numbers)
            numbers += node.shape
            if node.held is not None or node.value is not None:
                op, inputs = self._source(node, numbers), ()
            else:
                inputs = tuple([row_of[x] for x in node.inputs])
                if type(node) is Call:  # the run may as well keep those of its results that it was not asked for
                    several = node.types, node.shared
                    order += (others := [x for x in node.live_results() if not x.is_known and x not in uses])
                    uses[node] += len(others)
                if kind is p.Mark and op.rule is p.AFTER:
                    op, kind = p.AFTER, p.After
                # A mark is its input, unless it is a root and so needs an entry to be kept.
                is_alias = kind is p.Mark and (node not in asked or not nodes[inputs[0]].is_known)
                row = inputs[0] if is_alias else len(rows)
                if node.references > uses.get(node, 0):
                    wanted.append(row)
                    if node not in asked and node.is_named:
                        named.append(row)
                if node.streamed >= 1:
                    streamed.append(row)
                if is_alias:
                    row_of[node] = row
                    del numbers[first:]
                    continue
                if kind is p.Elementwise:
                    pass
                elif kind is p.View:
                    numbers += [index[1] for index in op.map]
                    op = (VIEW, *[index[::2] for index in op.map])
                elif kind is p.Assemble:
                    op = _assembly(op, len(inputs), numbers)
                elif kind is p.Mark:
                    op, inputs = p.Pin(), inputs[:1]
                elif isinstance(op, p.Placeholder):  # so is a step across a mapped axis
                    raise TypeError(op.reason)
                elif op.carried_bytes:  # each call has pickled the closure anew, but one copy will do
                    op = closures.setdefault(op, op)
            row_of[node] = len(rows)
            rows.append((op, inputs, node.dtype, node.placement, several))
            nodes.append(node)
            firsts.append(first)
        for node, write in writes:
            rows.append((write, (row_of[node],), node.dtype, node.placement, None))
            nodes.append(node)
            firsts.append(len(numbers))
            numbers += node.shape
        results = tuple([row_of[node] for node in roots if not node.is_known])
        self.key = Key(tuple(rows), results, tuple(wanted), tuple(streamed), tuple(named))
        self.numbers = tuple(numbers)

    @property
    def held(self) -> list[Any]:
        """The arrays on the devices, by slot."""
        return list(self._slots)

    def primitive(self, row: int) -> p.Primitive:
        """Of a row that is no source of data."""
        op = self.key.rows[row][0]
        return op if isinstance(op, p.Primitive) else self.nodes[row].op

    def form(self, row: int) -> str | None:
        """What its further numbers are, if it has any or is a source of data."""
        op = self.key.rows[row][0]
        return op[0] if isinstance(op, tuple) else None

    def _source(self, node: Node, numbers: list[Any]) -> tuple:
        is_large = node.held is None and node.shape and node.nbytes > LITERAL_BYTES
        if is_large and self._sends and (send := node.placement.fleet.driver.send):
            send(node)
        if (held := node.held) is None:
            if not node.shape:
                numbers.append(node.value.tobytes())  # type: ignore[union-attr]
            return (GIVEN,)
        numbers += [own if own < length else 0 for own, length in zip(held.block, node.shape)]
        layout = None if held.layout == layout_of(node.placement, node.shape) else held.layout
        return HELD, self._slots.setdefault(held, len(self._slots)), layout


def _assembly(op: p.Assemble, inputs: int, numbers: list[Any]) -> Hashable:
    if inputs == len(op.boxes):
        numbers += [box[op.axis].start for box in op.boxes]
        return JOIN, op.axis
    if inputs > 2:
        return op
    numbers += [span.start for span in op.boxes[0]]
    return WRITE, *[span.step for span in op.boxes[0]]


def _walk(roots: Sequence[Node]) -> tuple[list[Node], dict[Node, int]]:
    """The nodes down to the known ones, inputs first, and how often the others of them use each."""
    order: list[Node] = []
    uses: dict[Node, int] = {}
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for x in stack[-1][1]:
            if x in uses:
                uses[x] += 1
                continue
            uses[x] = 1
            if x.held is None and x.value is None:
                stack.append((x, iter(x.inputs)))
                break
            order.append(x)
        else:
            order.append(stack.pop()[0])
    for root in roots:
        uses[root] -= 1
    return order[:-1], uses
