"""Changes to the bodies of loops and branches: what they need not do, and what is better done inside them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.graph.node import SERIALS, Node, topological
from sharded.graph.results import record, types_of
from sharded.graph.subgraph import Equation, Subgraph, as_recorded
from sharded.stages.limits import Limits

_PARAMETER = p.Placeholder("a parameter of a body has no value while it is planned")


def parameters_of(body: Subgraph) -> list[Node]:
    return [build.source(_PARAMETER, *own) for own in body.parameters]


def _unmarked(equation: Equation, inputs: list[Node]) -> Sequence[Node]:
    if not isinstance(equation.op, p.Mark):
        return as_recorded(equation, inputs)
    return record(p.AFTER, inputs, equation.types) if equation.op.rule is p.AFTER else inputs[:1]


def pruned(op: Any, results: Sequence[int]) -> tuple[Any, list[int], list[int]]:
    """Without marks and without what these results do not need; with the inputs and the results that it then has."""
    parameters = parameters_of(op.bodies[0])
    kept = op.live(results) if isinstance(op, Repeat) else list(results)
    made = [
        body.values(dict(enumerate(parameters)), [body.outputs[own] for own in kept], _unmarked) for body in op.bodies
    ]
    below = set(topological([y for ys in made for y in ys], lambda _: False))
    carries = [own for own in kept if own < op.carries] if isinstance(op, Repeat) else []
    used = [own for own, x in enumerate(parameters) if x in below or own in carries]
    bodies = [Subgraph.between([parameters[own] for own in used], ys, lambda _: True)[0] for ys in made]
    if isinstance(op, Branch):
        return Branch(tuple(bodies)), [0, *(own + 1 for own in used)], kept
    stacks = sum(op.carries <= own < op.carries + op.stacks for own in used)
    return replace(op, body=bodies[0], carries=len(carries), stacks=stacks), used, kept


def unrolled(op: Repeat, count: int) -> Repeat:
    """A loop without stacks, in steps that each make `count` of its own. Those that are left over are not made."""
    parameters = parameters_of(op.body)
    carries, _, constants = op.split(parameters)
    for _ in range(count):
        carries = op.body.apply([*carries, *constants])
    body, _ = Subgraph.between(parameters, carries, lambda _: True)
    return replace(op, body=body, length=(op.length or 0) // count, unroll=1)


def _is_light(x: Node) -> bool:
    return isinstance(x.op, p.View | p.Elementwise | p.Iota | p.File | p.Reshape)


def _to_repeat(x: Node, limits: Limits, runs_once: bool) -> list[Node]:
    """The nodes by which a body should make an input of its own, rather than have it stored first."""
    if not _is_light(x):
        return []
    below = topological([x], lambda own: not _is_light(own))
    light = list(filter(_is_light, below))
    if not limits.fits(x.shard_bytes) and sum(own.nbytes for own in below if not _is_light(own)) < 2 * x.nbytes:
        return light
    if runs_once and not x.inputs:  # a branch that is not taken reads no file
        return [x]
    return [x] if isinstance(x.op, p.View) and x.size >= x.inputs[0].size else []


def with_light_inputs_inside(call: Any, limits: Limits) -> list[Node] | None:
    """A broadcast, a transpose, or a file that is too large to keep, is not copied for the sake of a body."""
    op, is_branch = call.op, isinstance(call.op, Branch)
    count = 0 if is_branch else op.carries + op.stacks
    leading, constants = call.inputs[: count + is_branch], call.inputs[count + is_branch :]
    if not (inside := {own for x in constants for own in _to_repeat(x, limits, is_branch)}):
        return None
    parameters, start = parameters_of(op.bodies[0])[:count], next(SERIALS)
    made = [body.apply([*parameters, *constants]) for body in op.bodies]

    def is_inside(x: Node) -> bool:
        return x.serial > start or x in inside

    closed = list(dict.fromkeys(x for ys in made for x in Subgraph.between(parameters, ys, is_inside)[1]))
    bodies = tuple(Subgraph.between([*parameters, *closed], ys, is_inside)[0] for ys in made)
    return record(Branch(bodies) if is_branch else replace(op, body=bodies[0]), [*leading, *closed], types_of(call))
