"""The axes that a user's function must see whole because their chunks were declared so."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sharded.graph.node import Node
from sharded.graph.primitives import Label
from sharded.ops.base.ufunc_class import ufunc
from sharded.sharding.chunking import Chunked, Standing

BLOCKS_IN_SCRATCH = 6
"""A function's blocks and results fit if the scratch holds them this often, with its temporaries and their reading."""


def may_mix_elements(func: Callable[..., Any]) -> bool:
    """False for those known to give the same whatever their blocks: ufuncs, and xarray's own and our adapters'."""
    while isinstance(func, functools.partial):
        func = func.func
    module = str(getattr(func, "__module__", None))
    is_internal = module.startswith(("sharded.interop.", "xarray.")) and not module.endswith(".apply_ufunc")
    return not (is_internal or isinstance(func, np.ufunc | ufunc | np.vectorize))


def _axes(nodes: Sequence[Node], labels: Iterable[Iterable[Label]]) -> list[tuple[Any, Chunked]]:
    return [pair for x, own in zip(nodes, labels) for pair in zip(own, x.chunks or ()) if pair[0] is not None]


def declared_whole(nodes: Sequence[Node], labels: Iterable[Iterable[Label]]) -> set[Any]:
    """The labels of the axes that were asked for as one chunk, in any of the nodes."""
    return {label for label, own in _axes(nodes, labels) if own.standing == Standing.ASKED and not own.cuts}


def uncut(nodes: Sequence[Node], labels: Iterable[Iterable[Label]]) -> set[Any]:
    """The labels of the axes that are one chunk, for whatever reason, in all the nodes that have declared chunks."""
    axes = _axes(nodes, labels)
    return {label for label, _ in axes} - {label for label, own in axes if own.cuts}
