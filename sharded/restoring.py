"""`sh.load_tree`, which restores what `sh.save` has written of a tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sharded import trees
from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.primitives import File
from sharded.ops.base.operands import WEAK, file_node, new_node, new_placement
from sharded.sharding.shardings import PartitionSpec, Sharding
from sharded.storage.trees.document import damaged
from sharded.storage.trees.reading import open_tree
from sharded.trees.manifest import conformed, parsed
from sharded.trees.structures import form_of, path_text, paths_of

__all__ = ["load_tree"]


def load_tree(
    path: Any, device: Any = None, *, like: Any = None, storage_options: Mapping[str, Any] | None = None
) -> Any:
    """Restores a tree that `sh.save` has written, on any mesh. No array is read until it is needed.

    Numbers and strings come back as they were. A dataclass or a named tuple comes back as a dict of its fields,
    unless `like` is given: a file never names code to run.

    Args:
        path: A path that every node can see, a URL, or a store.
        device: Where the arrays are to live, as for `sh.device_put`: one target for all, or a tree of them.
        like: A tree of the same structure, whose classes, shardings and fields marked as static the result takes.
            Its leaves, which may be `ShapeDtypeStruct`s, must have the saved shapes and dtypes.
        storage_options: For a URL: what fsspec takes for its protocol, such as keys and an endpoint.
    """
    tree = _saved(path, storage_options, like is not None)
    if like is not None:
        tree = conformed(tree, like, _checked)
    form = form_of(tree, leaves := list[Any]())
    models = [None] * len(leaves) if like is None else trees.leaves(like)
    placed = []
    for leaf, model, target, steps in zip(leaves, models, trees.spread_prefix(device, tree), paths_of(form)):
        try:
            placed.append(_placed(leaf, _sharding_of(model) if target is None else target))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot place tree{path_text(steps)}: {error}") from None
    return trees.with_leaves(tree, placed)


def _saved(path: Any, storage_options: Mapping[str, Any] | None, for_like: bool) -> Any:
    found = open_tree(path, storage_options)
    arrays = [wrap(file_node(each), is_value=False) for each in found.arrays]
    try:
        return parsed(found.manifest, arrays, for_like)
    except (ValueError, TypeError, IndexError):
        raise damaged(found.label) from None


def _checked(saved: Any, model: Any, where: str) -> Any:
    """A Python number, on either side, has no dtype to compare."""
    shapes = [tuple(getattr(each, "shape", ())) for each in (saved, model)]
    dtypes = [np.dtype(each.dtype) for each in (saved, model) if hasattr(each, "dtype")]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{where} was saved with shape {shapes[0]}, but like has {shapes[1]}")
    if len(set(dtypes)) > 1:
        raise ValueError(f"{where} was saved as {dtypes[0]}, but like has {dtypes[1]}: load it so, and use astype")
    if isinstance(model, Array) and (type(saved) in WEAK or isinstance(saved, np.generic)):
        return wrap(new_node(saved), is_value=False)
    return saved


def _sharding_of(model: Any) -> Any:
    sharding = getattr(model, "sharding", None) if getattr(model, "committed", True) else None
    return sharding if isinstance(sharding, Sharding | PartitionSpec) else None


def _placed(leaf: Any, target: Any) -> Any:
    if target is None or not isinstance(leaf, Array):
        return leaf
    x = node_of(leaf)
    placement = new_placement(x.shape, x.dtype, target)
    is_read = isinstance(x.op, File)
    return wrap(build.source(x.op, x.shape, x.dtype, placement) if is_read else build.pin(x, placement), is_value=False)
