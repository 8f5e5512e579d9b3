"""Whole Jacobians: a derivative mapped over a basis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sharded import trees
from sharded.autodiff.moving import move_axis, positions, slice_axis
from sharded.autodiff.terms import Term
from sharded.graph import build
from sharded.graph.node import Node
from sharded.transforms.boundary import arrays_like, check_callable, nodes_of
from sharded.transforms.derivatives import check_holomorphic, jvp, of_arguments, require_inexact, vjp
from sharded.transforms.vectorizing import vmap

__all__ = ["hessian", "jacfwd", "jacrev"]


def _basis(nodes: Sequence[Node]) -> list[Node]:
    """The rows of an identity matrix over all their elements, cut into a part for each node."""
    count = sum(x.size for x in nodes)
    parts = []
    for x, start in zip(nodes, itertools.accumulate((x.size for x in nodes), initial=0)):
        row, column = (Term(positions((count, x.size), axis, x)) for axis in (0, 1))
        parts.append(build.reshape(row.equals(column + start).cast(x.dtype).node, (count, *x.shape)))
    return parts


def _parts(stacked: Node, nodes: Sequence[Node]) -> list[Node]:
    """The rows that belong to each node's part of the basis."""
    ends = itertools.accumulate(x.size for x in nodes)
    return [slice_axis(stacked, 0, slice(end - x.size, end)) for x, end in zip(nodes, ends)]


def _nested(result: Any, chosen: Any, blocks: Sequence[Sequence[Node]]) -> Any:
    """`blocks[i][j]` has the elements of the derivative of output `i` by input `j`."""
    inputs = nodes_of(chosen)
    rows = [
        arrays_like(chosen, [build.reshape(block, y.shape + x.shape) for block, x in zip(row, inputs)])
        for row, y in zip(blocks, nodes_of(result))
    ]
    return trees.with_leaves(result, rows)


def jacfwd(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the Jacobian, with the result's axes first. Forward mode suits few inputs."""
    check_callable(fun, "jacfwd")

    @functools.wraps(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        restricted, chosen = of_arguments(fun, argnums, args, kwargs)
        inputs, unmapped = nodes_of(chosen), []
        require_inexact(inputs)
        chosen = arrays_like(chosen, inputs)

        def along(tangent: Any) -> Any:
            result, pushed, *aux = jvp(restricted, [chosen], [tangent], has_aux)
            unmapped.extend([result, *aux])
            return pushed

        stacked = nodes_of(vmap(along)(arrays_like(chosen, _basis(inputs))))
        check_holomorphic(holomorphic, inputs, stacked, real=inputs)
        blocks = [[move_axis(part, 0, part.ndim - 1) for part in _parts(each, inputs)] for each in stacked]
        matrix = _nested(unmapped[0], chosen, blocks)
        return (matrix, unmapped[1]) if has_aux else matrix

    return jacobian


def jacrev(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the Jacobian, with the result's axes first. Reverse mode suits few outputs."""
    check_callable(fun, "jacrev")

    @functools.wraps(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        restricted, chosen = of_arguments(fun, argnums, args, kwargs)
        chosen = arrays_like(chosen, nodes_of(chosen))
        result, backward, *aux = vjp(restricted, chosen, has_aux=has_aux)
        outputs = nodes_of(result)
        check_holomorphic(holomorphic, nodes_of(chosen), outputs, real=outputs)
        stacked = nodes_of(vmap(backward)(arrays_like(result, _basis(outputs))))
        matrix = _nested(result, chosen, list(zip(*(_parts(each, outputs) for each in stacked))))
        return (matrix, *aux) if has_aux else matrix

    return jacobian


def hessian(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the second derivatives: forward mode over reverse mode."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
