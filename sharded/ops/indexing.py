"""Reading and writing by index."""

from __future__ import annotations

from typing import Any

from sharded.array import Array, node_of, wrap
from sharded.graph import build

__all__: list[str] = []


def getitem(x: Array, key: Any) -> Array:
    node = node_of(x)
    key = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in key)
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [slice(None)] * (node.ndim - used)
    axes: list = []
    shape: list[int] = []
    for item in key:
        span = range(1) if item is None else range(node.shape[len(axes)])[item]
        if item is not None:
            axes.append((None, span, 0) if isinstance(span, int) else (len(shape), span.start, span.step))
        if isinstance(span, range):
            shape.append(len(span))
    return wrap(build.view(node, axes, tuple(shape)))
