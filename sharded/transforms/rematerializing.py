"""`checkpoint`: a function that the backward pass computes again, rather than keep its intermediate values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sharded import trees
from sharded.array import Array, node_of, wrap
from sharded.autodiff.bodies import replaying
from sharded.autodiff.joint import with_rule
from sharded.autodiff.tracing import Recomputed, is_inexact
from sharded.graph import build
from sharded.graph.node import SERIALS, Node
from sharded.graph.subgraph import Subgraph
from sharded.running import one_piece
from sharded.transforms.boundary import argument_numbers, check_callable, fresh_handles

__all__ = ["checkpoint", "remat"]


def _entered(x: Node) -> Node:
    """A fresh node, or a simplification would reach past an argument and keep what that was made from."""
    return x if build.is_weak(x) else build.mark(None, x)


def checkpoint(
    fun: Callable[..., Any] | None = None,
    *,
    prevent_cse: bool = True,
    policy: None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """`fun`, of which reverse mode keeps only the arguments and the arrays that it closes over.

    The rest is computed again, with the same random numbers, once the cotangents of the results are there. That trades
    a second forward pass for memory. The Python of `fun` runs once for each call. Without `fun`, this is a decorator.

    Args:
        prevent_cse: Ignored, since the second pass is always kept apart from the first.
        policy: Only None, which keeps no intermediate value. To keep one, end a checkpoint there.
        static_argnums: Accepted, like `static_argnames`, but not needed: only arrays are traced.
    """
    if policy is not None:
        raise NotImplementedError("checkpoint has no policies: to keep a value, return it from the function")
    if fun is None:
        return functools.partial(checkpoint, static_argnums=static_argnums)
    check_callable(fun, "checkpoint")

    @functools.wraps(fun)
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        argument_numbers(static_argnums, len(args))
        with one_piece():
            args, kwargs = tuple(fresh_handles(x, _entered) for x in args), fresh_handles(kwargs, _entered)
            start = next(SERIALS)
            result = fun(*args, **kwargs)

            def is_inside(x: Node) -> bool:
                return x.serial > start and bool(x.inputs)

            nodes = [node_of(leaf) for leaf in trees.leaves(result) if isinstance(leaf, Array)]
            outputs = [y for y in dict.fromkeys(nodes) if y.traces and y.size and is_inexact(y) and is_inside(y)]
            if not outputs:
                return result
            body, closed = Subgraph.between([], outputs, is_inside)
            marks = dict(
                zip(outputs, with_rule(Recomputed("checkpoint", len(outputs), replaying(body)), outputs, closed))
            )

            def marked(leaf: Any) -> Any:
                return wrap(marks[y]) if isinstance(leaf, Array) and (y := node_of(leaf)) in marks else leaf

            return trees.map_leaves(marked, result)

    return recomputing


remat = checkpoint
