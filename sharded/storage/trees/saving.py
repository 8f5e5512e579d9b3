"""Checks the arguments of a tree's save, and starts the draft that suits its target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from sharded.sharding.box import Shape
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.resuming.manifest import Manifest
from sharded.storage.saving import (
    READ_ONLY_SUFFIXES,
    check_store,
    grid_for,
    suffix_of,
    target_of,
    warn_of_suffix,
)
from sharded.storage.trees.document import ATTRIBUTE, Contents
from sharded.storage.trees.drafts import BucketDraft, FolderDraft, IcechunkDraft, TreeDraft, TreeOptions
from sharded.storage.zarr.options import ZarrOptions, as_json


def begin_tree(
    path: Any,
    contents: Contents,
    arrays: Iterable[tuple[Shape, np.dtype, Any]],
    *,
    memory: int | None,
    storage_options: Mapping[str, Any] | None,
    is_idle: Callable[[], bool],
    options: dict[str, Any],
    manifest: Manifest | None = None,
) -> TreeDraft:
    """As `begin_save`, with the shape, dtype and chunks of each array."""
    target = target_of(path, storage_options)
    label = target.label if isinstance(target, Place) else target
    if (suffix := suffix_of(path, target)) in {".npy", *READ_ONLY_SUFFIXES}:
        raise ValueError(f"cannot save {label}: a tree is saved as a Zarr group, not as a {suffix} file; use .zarr")
    if unknown := sorted(set(options) - {"attributes", "compressors"}):
        raise TypeError(f"the save of a tree takes chunks, compressors and attributes, but not {unknown[0]!r}")
    attributes = as_json(options.get("attributes"), "attributes")
    if ATTRIBUTE in attributes:
        raise ValueError(f"the attribute {ATTRIBUTE!r} is where a saved tree describes itself: choose another name")

    @functools.cache
    def parsed(shape: Shape, dtype: np.dtype, chunks: Shape) -> ZarrOptions:
        return ZarrOptions.parse(shape, dtype, chunks, None, options | {"attributes": None})

    each = [parsed(shape, dtype, grid_for(shape, dtype, chunks, None, memory)[0]) for shape, dtype, chunks in arrays]
    if manifest:
        encodings = {key: own.encoding(label, 3) for key, own in {id(own): own for own in each}.items()}
        manifest = manifest.with_chunks([[name, encodings[id(own)]] for name, own in zip(contents.names, each)])
    tree = TreeOptions(contents, each, attributes, memory, manifest)
    warn_of_suffix(label, suffix, stacklevel=5)
    if not isinstance(target, Place):
        return FolderDraft(target, tree)
    check_store(target, manifest)
    return IcechunkDraft(target, tree) if objects.is_icechunk(target.store()) else BucketDraft(target, tree, is_idle)
