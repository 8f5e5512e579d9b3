"""`jit`, for code that is written for JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sharded import trees
from sharded.ops.placement import device_put
from sharded.transforms.boundary import check_callable, fresh_handles, replaced

__all__ = ["jit"]


def _put(tree: Any, shardings: Any) -> Any:
    if shardings is None:
        return tree
    targets = trees.spread_prefix(shardings, tree)
    return trees.with_leaves(
        tree, [x if to is None else device_put(x, to) for x, to in zip(trees.leaves(tree), targets)]
    )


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
    skips the arguments at `static_argnums`, `device` stands for both shardings, and the other options have no effect.
    """
    if fun is None:
        return functools.partial(
            jit, in_shardings=in_shardings, out_shardings=out_shardings, static_argnums=static_argnums, device=device
        )
    check_callable(fun, "jit")
    static = set(static_argnums if isinstance(static_argnums, Sequence) else [static_argnums])

    @functools.wraps(fun)
    def placing(*args: Any, **kwargs: Any) -> Any:
        numbers = [number for number in range(len(args)) if static.isdisjoint((number, number - len(args)))]
        given = _put(fresh_handles([args[number] for number in numbers]), in_shardings if device is None else device)
        return _put(
            fun(*replaced(args, numbers, given), **fresh_handles(kwargs)), out_shardings if device is None else device
        )

    return placing
