"""The names of xarray's that are used but not public, so that a missing one is told before anything is changed."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from typing import Any

_GROUPING = (
    "_by_chunked", "_dims", "_group_dim", "_maybe_reindex", "_maybe_unstack", "_obj", "_original_obj",
    "_raise_if_by_is_chunked", "_restore_dim_order", "encoded", "group1d", "groupers",
)  # fmt: skip
USED = (
    "xarray.backends.BackendArray",
    "xarray.computation.rolling.Rolling._get_keep_attrs",
    "xarray.core.indexing.ImplicitToExplicitIndexingAdapter",
    "xarray.core.indexing.LazilyIndexedArray",
    "xarray.core.indexing.NumpyIndexingAdapter",
    "xarray.core.indexing.OuterIndexer",
    "xarray.core.indexing.PandasIndexingAdapter",
    "xarray.core.indexing.as_indexable",
    "xarray.core.indexing._outer_to_numpy_indexer",
    "xarray.core.nputils.NumpyVIndexAdapter",
    "xarray.core.nputils.least_squares",
    "xarray.core.parallel.map_blocks",
    "xarray.namedarray.parallelcompat.ChunkManagerEntrypoint",
    "xarray.namedarray.parallelcompat.list_chunkmanagers",
    *(f"xarray.core.groupby.GroupBy.{name}" for name in _GROUPING),
)
"""Besides those that `adapters` wraps."""


def resolve(names: Iterable[str]) -> list[Any]:
    """What the dotted names stand for. Raises `ImportError` with all those that are missing."""
    found, missing = [], []
    for name in names:
        try:
            found.append(pkgutil.resolve_name(name))
        except (ImportError, AttributeError):
            missing.append(name)
    if missing:
        raise ImportError(f"it lacks {', '.join(missing)}")
    return found
