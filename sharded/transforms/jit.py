"""`jit`, for code that is written for JAX."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sharded import trees
from sharded.ops.placement import device_put
from sharded.running import one_piece
from sharded.transforms.boundary import check_callable, fresh_handles, replaced

__all__ = ["jit"]


def _put(tree: Any, shardings: Any) -> Any:
    if shardings is None:
        return tree
    targets = trees.spread_prefix(shardings, tree)
    return trees.with_leaves(
        tree, [x if to is None else device_put(x, to) for x, to in zip(trees.leaves(tree), targets)]
    )


def _static_numbers(fun: Callable[..., Any], numbers: Any, names: str | Iterable[str] | None) -> set[int]:
    """As in JAX, names stand for their positions only if no numbers are given."""
    if numbers is not None:
        return set(numbers if isinstance(numbers, Iterable) else [numbers])
    if names is None:
        return set()
    named = {names} if isinstance(names, str) else set(names)
    parameters = enumerate(inspect.signature(fun).parameters.values())
    return {number for number, each in parameters if each.name in named and each.kind is each.POSITIONAL_OR_KEYWORD}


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
) -> Callable[..., Any]:
    """`fun`, with its arguments placed by `in_shardings` and its results by `out_shardings`.

    Every expression is fused whether or not it is inside `jit`, so `fun` simply runs at each call. `in_shardings`
    skips the static arguments, `device` stands for both shardings, and the other options have no effect.
    """
    if device is not None:
        in_shardings = out_shardings = device
    if fun is None:
        return lambda fun: jit(
            fun, in_shardings, out_shardings, static_argnums=static_argnums, static_argnames=static_argnames
        )
    check_callable(fun, "jit")
    static = _static_numbers(fun, static_argnums, static_argnames)

    @functools.wraps(fun)
    def placing(*args: Any, **kwargs: Any) -> Any:
        numbers = [number for number in range(len(args)) if static.isdisjoint((number, number - len(args)))]
        given = _put(fresh_handles([args[number] for number in numbers]), in_shardings)
        with one_piece():
            return _put(fun(*replaced(args, numbers, given), **fresh_handles(kwargs)), out_shardings)

    return placing
