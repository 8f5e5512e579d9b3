"""NumPy's shorthands that build arrays from what stands between square brackets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from numpy import index_exp, ndindex, s_

from sharded.array import Array, wrap
from sharded.ops.base.joining import concatenate, stack
from sharded.ops.base.operands import promoted
from sharded.ops.base.shapes import atleast_1d
from sharded.ops.creation.ranges import arange, linspace, meshgrid

__all__ = ["c_", "index_exp", "mgrid", "ndindex", "ogrid", "r_", "s_"]

Result = TypeVar("Result")


class _Shorthand(Generic[Result]):
    def __init__(self, name: str, build: Callable[[Any], Result]) -> None:
        self._name, self._build = name, build

    def __getitem__(self, key: Any) -> Result:
        return self._build(key)

    def __repr__(self) -> str:
        return f"sh.{self._name}"


def _line(span: slice) -> Array:
    """An imaginary step is a number of points, the last of which is the stop."""
    start = 0 if span.start is None else span.start
    if isinstance(span.step, complex):
        return linspace(start, span.stop, int(abs(span.step)))
    return arange(start, span.stop, 1 if span.step is None else span.step)


def _parts(key: Any) -> list[Array]:
    items = key if isinstance(key, tuple) else (key,)
    if isinstance(items[0], str):
        raise ValueError(f"directives such as {items[0]!r} are not supported: use sh.concatenate or sh.stack")
    operands = [_line(item) if isinstance(item, slice) else item for item in items]
    return [atleast_1d(wrap(node)) for node in promoted(*operands)]


def _grid(key: Any, sparse: bool) -> Any:
    if isinstance(key, slice):
        return _line(key)
    grids = meshgrid(*_parts(key), sparse=sparse, indexing="ij")
    return grids if sparse else stack(grids)


r_ = _Shorthand("r_", lambda key: concatenate(_parts(key)))
c_ = _Shorthand("c_", lambda key: concatenate([x[:, None] if x.ndim == 1 else x for x in _parts(key)], -1))
mgrid: _Shorthand[Array] = _Shorthand("mgrid", lambda key: _grid(key, sparse=False))
ogrid = _Shorthand("ogrid", lambda key: _grid(key, sparse=True))
