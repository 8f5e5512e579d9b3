"""Writes a loop or a branch as Python that calls NumPy on whole arrays, at about a microsecond for each primitive."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sharded.graph import direct
from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.graph.node import Node, topological
from sharded.graph.results import Call, again
from sharded.kernels.dtypes import kind_of
from sharded.planner.control.bodies import parameters_of
from sharded.planner.control.expressions import (
    CALL,
    Expressions,
    base_of,
    best_copy,
    bytes_read,
    is_new,
    listed,
    work_of,
)
from sharded.planner.values import rules_of
from sharded.stages.control import Code
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

USUAL_STEPS = 32
"""How many a `while_loop` is taken to make."""


class NotSerialError(Exception):
    """A body has a primitive that needs stages, or makes more than a block at once."""


def _overwritten(order: Sequence[Node], carries: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """The bases that can be changed in place: the loop owns each, and its one write comes after its other users."""
    users: dict[Node, list[Node]] = {}
    for x in order:
        for own in x.inputs:
            users.setdefault(own, []).append(x)
    written = {x for x in order if base_of(x)}
    unseen = {y for y in written if outputs.count(y) == 1 and all(map(is_new, users.get(y, ())))}
    owned = written | {x for x, y in zip(carries, outputs) if y in unseen}
    found = set()
    for base in owned.difference(outputs).intersection(users):
        *others, last = users[base]
        if base_of(last) is base and not any(
            base_of(x) is base or isinstance(x, Call) or isinstance(x.op, p.Control) for x in others
        ):
            found.add(base)
    return found


class Writer:
    """The code so far, with the work that it does and a bound on the memory that it takes."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.nbytes, self.workspace = limits, 0, 0
        self.operations: dict[str, None] = {}
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._copies: dict[tuple[Node, int], str] = {}
        """For a node and one of its inputs: a copy of that, made before the loop, which it takes instead."""
        self._calls = Expressions()
        self._count = self._depth = 0

    def function(self, op: p.Control, inputs: Sequence[Node], steps: int | None) -> tuple[Code, Work]:
        """For a loop of so many steps in all. Each call makes as many as it is told, on stacks of that length."""
        names = self._fresh(inputs)
        self._line(f"def run(steps, check, {listed(names)}):", 1)
        for name in (name for name, x in zip(names, inputs) if not x.shape and kind_of(x.dtype) in "biuf"):
            self._line(f"{name} = {name}[()]")
        results, work = self._loop(op, inputs, "steps", steps) if isinstance(op, Repeat) else self._branch(op, inputs)
        self._line(f"return ({listed(results)})")
        return Code("\n".join(self._lines), tuple(self._calls.primitives), tuple(self._calls.constants)), work

    def _line(self, text: str, indent: int = 0) -> None:
        self._lines.append(" " * self._depth + text)
        self._depth += indent
        if self._depth > 16:  # Python nests only so many blocks
            raise NotSerialError

    def _variable(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _fresh(self, nodes: Iterable[Node]) -> list[str]:
        return [self._names.setdefault(x, self._variable()) for x in nodes]

    def _loop(self, op: Repeat, inputs: Sequence[Node], length: str, steps: int | None) -> tuple[list[str], Work]:
        (init, stacks, constants), (carries, rows, _) = op.split(inputs), op.split(parameters_of(op.body))
        outputs = self._spelled(op.body.apply([*carries, *rows, *constants]))
        names, changing = self._fresh(carries), {*carries, *rows}
        self._fresh(rows)
        order = self._unwritten(outputs)
        for x in order:
            if not changing.isdisjoint(x.inputs):
                changing.add(x)
        fixed = self._block([x for x in order if x not in changing])
        order = [x for x in order if x in changing]
        if steps is None or steps >= USUAL_STEPS:
            self._copy_fixed_operands(order, changing)
        overwritten = _overwritten(order, carries, outputs)
        for x, first in zip(carries, init):
            self._line(f"{self._names[x]} = {self._names[first]}{'.copy()' * (x in overwritten)}")
        self.nbytes += sum(x.nbytes for x in carries)
        step, stacked = self._variable(), [self._variable() for _ in outputs[op.carries :]]
        for name, y in zip(stacked, outputs[op.carries :]):
            self._line(f"{name} = empty(({length}, {listed(y.shape)}), {self._calls.constant(y.dtype)})")
        order_of_steps = f"range({length} - 1, -1, -1)" if op.reverse else f"range({length})"
        self._line(f"while {names[0]}:" if op.length is None else f"for {step} in {order_of_steps}:", 1)
        self._line("check()")
        for name, stack in zip(self._fresh(rows), stacks):
            self._line(f"{name} = {self._names[stack]}[{step}]")
        work = self._block(order, overwritten).plus(Work(memory_bytes=sum(y.nbytes for y in outputs[op.carries :])))
        for name, y in zip(stacked, outputs[op.carries :]):
            self._line(f"{name}[{step}] = {self._names[y]}")
        self._assign(names, outputs[: op.carries])
        self._depth -= 1
        return names + stacked, work.times(USUAL_STEPS if steps is None else steps).plus(fixed)

    def _copy_fixed_operands(self, order: Sequence[Node], changing: Collection[Node]) -> None:
        for x in order:
            for position, own in enumerate(x.inputs):
                if own not in changing and (layout := best_copy(x, position, self.limits)):
                    self._copies[x, position] = self._variable()
                    self._line(f"{self._copies[x, position]} = laid_out({self._names[own]}, {layout})")
                    self.nbytes += max(own.nbytes, x.nbytes)

    def _branch(self, op: Any, inputs: Sequence[Node]) -> tuple[list[str], Work]:
        names, works = [self._variable() for _ in op.branches[0].outputs], []
        for number, body in enumerate(op.branches):
            self._line(f"if {self._names[inputs[0]]} == {number}:", 1)
            outputs = self._spelled(body.apply(inputs[1:]))
            works.append(self._block(self._unwritten(outputs)))
            self._assign(names, outputs)
            self._depth -= 1
        return names, max(works, key=self.limits.cost)

    def _unwritten(self, outputs: Sequence[Node]) -> list[Node]:
        return [x for x in topological(outputs, self._names.__contains__) if x not in self._names]

    def _assign(self, names: Sequence[str], values: Sequence[Node]) -> None:
        if names:
            self._line(f"{', '.join(names)} = {', '.join(self._names[x] for x in values)}")

    def _spelled(self, outputs: Sequence[Node]) -> list[Node]:
        """The same without markers, and with each composite operation in its form for these limits."""
        same: dict[Node, Sequence[Node]] = {}
        for x in topological(outputs, self._names.__contains__):
            if x in self._names or not x.inputs:
                same[x] = [x]
                continue
            inputs = [same[own][0] for own in x.inputs]
            if isinstance(x.op, p.Result):
                same[x] = [same[x.inputs[0]][x.op.index]]
            elif isinstance(x.op, p.Pin | p.Mark | p.After):
                same[x] = inputs[:1]
            elif isinstance(x.op, p.Composite):
                same[x] = self._spelled(x.op.operation.lower(self.limits, *inputs))
            else:
                same[x] = again(x, inputs)
        return [same[y][0] for y in outputs]

    def _block(self, order: Sequence[Node], overwritten: Collection[Node] = ()) -> Work:
        works = [Work()]
        for x in order:
            if x.value is not None:
                self._names[x] = self._calls.constant(x.value)
                continue
            (name,) = self._fresh([x])
            if isinstance(x.op, p.Control):
                op: Any = x.op
                results, work = (
                    self._branch(op, x.inputs)
                    if isinstance(op, Branch)
                    else self._loop(op, x.inputs, str(op.length), op.length)
                )
                self._line(f"{name} = {listed(results) if isinstance(x, Call) else results[0]}")
                self.nbytes += x.nbytes
                works.append(work)
            elif isinstance(x.op, p.Result) and isinstance(x.inputs[0].op, p.Control):
                self._line(f"{name} = {self._names[x.inputs[0]]}[{x.op.index}]")
            else:
                works.append(self._primitive(x, overwritten))
        return Work().plus(*works)

    def _primitive(self, x: Node, overwritten: Collection[Node]) -> Work:
        """What may be a view of an array that is later overwritten is copied."""
        op, base = x.op, base_of(x)
        is_copied = not (base or is_new(x)) and any(own in overwritten for own in x.inputs)
        is_free = base in overwritten or (isinstance(op, p.View | p.DynamicSlice | p.Result) and not is_copied)
        if not direct.is_direct(op) or (x.nbytes > self.limits.block_bytes and not is_free):
            raise NotSerialError
        names = [self._copies.get((x, position), self._names[own]) for position, own in enumerate(x.inputs)]
        self._line(f"{self._names[x]} = {self._calls.of(x, names, base in overwritten)}{'.copy()' * is_copied}")
        has_name = isinstance(op, p.Elementwise | p.Reduce)
        self.operations.update(dict.fromkeys([op.name] if has_name else rules_of(op).names(op)))
        if is_free:
            return CALL.plus(Work(memory_bytes=bytes_read(x) - x.nbytes if base else 0))
        self.nbytes += x.nbytes
        made = x.size * op.monoid.state_itemsize if isinstance(op, p.Reduce) else x.nbytes
        self.workspace = max(self.workspace, (1 + getattr(op, "workspace", 1)) * max(bytes_read(x), made))
        return work_of(x, self.limits)
