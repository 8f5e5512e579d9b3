"""`jit`, for code that is written for JAX."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sharded import trees
from sharded.array import Array, node_of
from sharded.graph.node import DONATED
from sharded.ops.placement import device_put
from sharded.running import one_piece
from sharded.transforms.boundary import check_callable, fresh_handles, replaced
from sharded.transforms.replay import Replays

__all__ = ["jit"]


def _put(tree: Any, shardings: Any, kind: type = object) -> Any:
    """Places the leaves of this kind."""
    if shardings is None:
        return tree
    pairs = zip(trees.leaves(tree), trees.spread_prefix(shardings, tree))
    return trees.with_leaves(
        tree, [device_put(x, to) if to is not None and isinstance(x, kind) else x for x, to in pairs]
    )


def _donate(tree: Any) -> None:
    DONATED.update(node_of(x) for x in trees.leaves(tree) if isinstance(x, Array))


def _numbers_of(fun: Callable[..., Any], numbers: Any, names: str | Iterable[str] | None) -> set[int]:
    """As in JAX, names stand for their positions only if no numbers are given."""
    if numbers is not None:
        return set(numbers if isinstance(numbers, Iterable) else [numbers])
    if names is None:
        return set()
    named = {names} if isinstance(names, str) else set(names)
    parameters = enumerate(inspect.signature(fun).parameters.values())
    return {number for number, each in parameters if each.name in named and each.kind is each.POSITIONAL_OR_KEYWORD}


def _names_of(fun: Callable[..., Any], numbers: Any, names: str | Iterable[str] | None) -> list[str]:
    """As in JAX, numbers stand for their names only if no names are given."""
    if names is not None:
        return [names] if isinstance(names, str) else list(names)
    if numbers is None:
        return []
    static, parameters = _numbers_of(fun, numbers, None), enumerate(inspect.signature(fun).parameters.values())
    return [each.name for number, each in parameters if number in static and each.kind is each.POSITIONAL_OR_KEYWORD]


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    in_shardings: Any = None,
    out_shardings: Any = None,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: Any = None,
    backend: str | None = None,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
    replay: bool = False,
) -> Callable[..., Any]:
    """`fun`, with its arguments placed by `in_shardings` and its results by `out_shardings`.

    Every expression is fused whether or not it is inside `jit`, so `fun` simply runs at each call, and what it records
    is not cut into several runs. `in_shardings` skips the static arguments, `device` stands for both shardings, and
    donation only lowers the memory that `explain` estimates for accelerators. JAX's other options have no effect.

    With `replay`, `fun` is traced once for each signature: the structure, shapes, dtypes and shardings of its
    arguments, and the values of the static ones. Each call then computes the results at once, and runs none of its
    Python. Numbers that are passed may differ between calls, and random draws advance as they would without `replay`.
    """
    if device is not None:
        in_shardings = out_shardings = device
    if fun is None:
        return lambda fun: jit(
            fun,
            in_shardings,
            out_shardings,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
            donate_argnames=donate_argnames,
            replay=replay,
        )
    check_callable(fun, "jit")
    static = _numbers_of(fun, static_argnums, static_argnames)
    donated = _numbers_of(fun, donate_argnums, donate_argnames)

    @functools.wraps(fun)
    def placing(*args: Any, **kwargs: Any) -> Any:
        numbers = [number for number in range(len(args)) if static.isdisjoint((number, number - len(args)))]
        given = _put(fresh_handles([args[number] for number in numbers]), in_shardings)
        if donated or donate_argnames:
            _donate([args[number] for number in donated if -len(args) <= number < len(args)])
            _donate([own for number, own in zip(numbers, given) if number in donated])
            _donate([*map(kwargs.get, _names_of(fun, donate_argnums, donate_argnames))] if kwargs else [])
        with one_piece():
            return _put(fun(*replaced(args, numbers, given), **fresh_handles(kwargs)), out_shardings)

    if not replay:
        return placing
    replays, names = Replays(), _names_of(fun, static_argnums, static_argnames)

    @functools.wraps(fun)
    def replaying(*args: Any, **kwargs: Any) -> Any:
        fixed = sorted({number % len(args) for number in static if -len(args) <= number < len(args)})
        if in_shardings is not None:  # host data goes straight to its place, and arrays move within the run
            numbers = [number for number in range(len(args)) if number not in fixed]
            args = tuple(replaced(args, numbers, _put([args[number] for number in numbers], in_shardings, np.ndarray)))
        return replays(placing, args, kwargs, [*fixed, *names])

    return replaying
