"""`sh.load` and `sh.save`. The devices do the reading and writing, in parallel."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded import storage, trees
from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.handles import living_handles
from sharded.graph.identity.nodes import manifest_of
from sharded.graph.node import Node, topological
from sharded.graph.primitives import File
from sharded.graph.sites import user_site
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import WEAK, as_node, file_node
from sharded.ops.base.sources import is_source
from sharded.ops.base.stored_chunks import chunks_to_store
from sharded.ops.placement import device_put
from sharded.running import compute_nodes, current_limits, fetch_nodes, gather_limit
from sharded.runtime import session
from sharded.sharding.box import Box, Shape, blocks, fit_block, whole
from sharded.sharding.chunking import Standing
from sharded.sizes import format_bytes
from sharded.storage.draft import Destination, Receipts, Target
from sharded.storage.remote.place import is_store
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming.journal import Journaled
from sharded.storage.resuming.manifest import Manifest
from sharded.storage.sniff import path_text, resolve
from sharded.storage.trees.document import Contents
from sharded.storage.trees.reading import open_tree
from sharded.storage.trees.saving import begin_tree
from sharded.storage.zarr.options import groups_above
from sharded.trees.manifest import Manifest as TreeManifest

__all__ = ["load", "save"]

Path = str | os.PathLike
BATCH_BYTES = 16 << 20
"""The most that the driver holds of an array that it writes, unless one chunk is larger."""


def load(
    path: Any,
    name: str | Sequence[str] | None = None,
    *,
    decode: bool = True,
    axis: int = 0,
    stack: bool = False,
    device: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Array:
    """Opens an array in a .npy, .npz, Zarr, HDF5, NetCDF, TIFF or Parquet file. Nothing is read until it is needed.

    Args:
        path: A file that every node can see, a URL, or a store of zarr, obstore or Icechunk. A list or a glob of files
            opens as one array, joined along `axis`; a glob's matches are sorted by name, with numbers by their value.
            The files must agree in the variable's name, dimensions and units.
        name: The variable, series or column, if the file has several. A list of Parquet columns gives a table.
        decode: Whether to apply a variable's scale, offset and missing values, as xarray does.
        stack: Whether `axis` is a new one that counts the files, as for a folder of images.
        device: Where the array is to live, as for `sh.device_put`.
        storage_options: For a URL: what fsspec takes for its protocol, such as keys and an endpoint.
    """
    files = storage.open_arrays(path, name, decode=decode, storage_options=storage_options)
    shape = storage.joined_shape(files, axis, stack)
    if len(files) > 1 or stack:
        files = storage.join(files, axis % len(shape), is_stacked=stack or not files[0].shape)
    parts = [wrap(file_node(file), is_value=False) for file in files]
    x = concatenate(parts, axis) if len(parts) > 1 else parts[0]
    return x if device is None else device_put(x, device)


def save(
    path: Any,
    x: Any,
    *,
    chunks: Any = None,
    resume: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Streams an array to a file or a store: .npy if the path ends so, otherwise Zarr. The result is not kept.

    A tree, such as a dict or a dataclass of weights, becomes a Zarr group for `sh.load_tree`. Lists and tuples that
    make one array are saved as that.

    The new data takes the place of the old in one step, once it is whole, so a failure leaves what was there.

    Args:
        path: A path that every node can see, a URL, or a store of zarr, obstore or Icechunk. With a list of paths or
            of names, and a list of arrays, all are saved in one pass.
        chunks: The shape of a Zarr chunk; -1 or None stands for a whole axis.
        resume: Whether to keep the finished chunks after a failure or a kill, and to go on with those that an earlier
            such save of the same computation on the same sources has left.
        storage_options: For a URL: what fsspec takes for its protocol, such as keys and an endpoint.
        options: For Zarr: `shards`, `compressors`, `zarr_format`, `dims` and `attributes`. A `name`, such as
            "labels/cells/0", makes the array a member of a group, and `group_attributes` has a dict for the path of
            any group above it, where "" is the top. A tree takes `compressors` and `attributes`.
    """
    if isinstance(x, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        raise TypeError("save takes the path first and then the array, as np.save does")
    if not isinstance(resume, bool | np.bool_):
        raise TypeError(f"resume must be True or False, not {resume!r}")
    items = _items_to_save(path, x, options)
    if len(items) == 1 and _is_tree(items[0].array):
        _save_tree(items[0], chunks, resume, storage_options)
        return
    nodes = [as_node(item.array) for item in items]
    runtime = session.current()
    begin = functools.partial(storage.begin_save, storage_options=storage_options, manifest=_manifest(nodes, resume))
    begin = functools.partial(begin, memory=runtime.limits.memory, is_idle=runtime.dispatcher.is_idle)
    with contextlib.ExitStack() as cleanup:
        drafts = []
        for item, node in zip(items, nodes):
            own = _asked_chunks(item, node) if chunks is None else chunks
            drafts.append(begin(item.path, node.shape, node.dtype, chunks=own, **item.options))
            cleanup.callback(drafts[-1].discard)
        receipts = _write(nodes, drafts, resume)
        rescue = functools.partial(_rescue, nodes, False)
        outdated = set(runtime.before_overwriting([draft.destination for draft in drafts], nodes, rescue))
        for draft in drafts:
            draft.commit(receipts)
        refreshed: set[str] = set()
        for draft in drafts:
            draft.finish(refreshed)
        for item, node in zip(items, nodes):
            if node in outdated and not node.traces:  # its source is gone, but the new file has its values
                name = item.options.get("name")
                stored = storage.open_array(item.path, name, decode=False, storage_options=storage_options)
                if stored.dtype == node.dtype:
                    node.resolve(None, File(stored))


def _is_tree(x: Any) -> bool:
    return x is not None and trees.is_branch(x) and _stacked_shape(x) is None


def _stacked_shape(x: Any) -> Shape | None:
    """That of the array which nested lists and tuples make, if they make one."""
    if not isinstance(x, list | tuple):
        return None if trees.is_branch(x) else tuple(x.shape) if hasattr(x, "shape") else np.shape(x)
    shapes: set[Shape | None] = {()} if set(map(type, x)) <= set(WEAK) else set(map(_stacked_shape, x))
    return (len(x), *shape) if len(shapes) == 1 and (shape := shapes.pop()) is not None else None


def _is_array(leaf: Any) -> bool:
    """Not what would lose its labels, as a table would."""
    return isinstance(leaf, Array | np.ndarray | np.void) or hasattr(type(leaf), "__dlpack__") or is_source(leaf)


def _save_tree(item: _Item, chunks: Any, resume: bool, storage_options: Mapping[str, Any] | None) -> None:
    manifest, runtime = TreeManifest(item.array, _is_array), session.current()
    nodes = [as_node(x) for x in manifest.arrays.values()]
    draft = begin_tree(
        item.path,
        Contents(manifest.content, list(manifest.arrays)),
        [(x.shape, x.dtype, _asked_chunks(item, x) if chunks is None else chunks) for x in nodes],
        memory=runtime.limits.memory,
        storage_options=storage_options,
        is_idle=runtime.dispatcher.is_idle,
        options=item.options,
        manifest=_manifest(nodes, resume),
    )
    try:
        receipts = _write(nodes, draft.targets, resume)
        outdated = set(runtime.before_overwriting([draft.destination], nodes, functools.partial(_rescue, nodes, True)))
        draft.commit(receipts)
    finally:
        draft.discard()
    if outdated:
        for node, stored in zip(nodes, open_tree(item.path, storage_options).arrays):
            if node in outdated and not node.traces:
                node.resolve(None, File(stored))


def _rescue(saved: Sequence[Node], is_tree: bool, is_replaced: Callable[[storage.StoredArray], bool]) -> None:
    """Has the devices hold what living arrays have still to read of the old files. The saved ones read the new.

    A lone array may be of any size, so it is held only for the sake of results made from it, and only if it fits.
    """
    renewed = {node for node in saved if not node.traces}
    living = [x._node for x in living_handles() if x._node and not x.is_deleted()]
    roots = [node for node in living if is_tree or not isinstance(node.op, File)]
    needed = [
        node
        for node in topological(roots, lambda node: node.is_known or node in renewed)
        if isinstance(node.op, File) and not node.is_known and node not in renewed and is_replaced(node.op.stored)
    ]
    if is_tree or sum(node.shard_bytes for node in needed) <= current_limits().memory // 2:
        try:
            compute_nodes(needed)
        except OSError:  # some are of an earlier version of the file, as their next use will say
            for node in needed:
                with contextlib.suppress(OSError):
                    compute_nodes([node])


class _Item(NamedTuple):
    """An array to save, with its own path and options."""

    path: Any
    array: Any
    options: dict[str, Any]


def _asked_chunks(item: _Item, node: Node) -> Shape | None:
    """Those of a `rechunk`, or of xarray's `chunk`. A .npy file has none, and those of shards must divide them."""
    is_asked = any(own.standing == Standing.ASKED for own in node.chunks or ())
    is_npy = not is_store(item.path) and path_text(item.path).lower().endswith(".npy")
    if not is_asked or is_npy or item.options.get("shards") is not None:
        return None
    return chunks_to_store(node, item.options.get("name") or "array")


def _items_to_save(path: Any, x: Any, options: dict[str, Any]) -> list[_Item]:
    has_paths = isinstance(path, Iterable) and not isinstance(path, str | bytes) and not is_store(path)
    has_names = isinstance(name := options.get("name"), list | tuple)
    if not has_paths and not has_names:
        return [_Item(path, x, options)]
    paths = list(path) if has_paths else [path] * len(options["name"])
    names = list(options["name"]) if has_names else [name] * len(paths)
    if len(names) != len(paths):
        raise ValueError(f"{len(paths)} paths need one name or a list of {len(paths)}, not of {len(names)}")
    if not isinstance(x, list | tuple) or len(x) != len(paths):
        raise ValueError(f"{len(paths)} {'paths' if has_paths else 'names'} need a list of {len(paths)} arrays")
    targets = [each if is_store(each) else resolve(each).rstrip("/") for each in paths]
    given = [(target if isinstance(target, str) else id(target), str(own)) for target, own in zip(targets, names)]
    if len(set(given)) < len(given):
        raise ValueError(f"the same {'name' if has_names else 'path'} is given twice")
    if not has_names:
        return [_Item(each, array, options) for each, array in zip(paths, x)]
    if both := set(given) & {(target, group) for target, own in given for group in groups_above(own)}:
        raise ValueError(f"{both.pop()[1]!r} is given as an array, and so cannot also hold one")
    items = [_Item(each, array, options | {"name": own}) for each, array, own in zip(paths, x, names)]
    if isinstance(of_groups := options.get("group_attributes"), Mapping):
        # A group is described once the last of its arrays is there. One that has none is the first array's error.
        last = {(target, group): n for n, (target, own) in enumerate(given) for group in groups_above(own)}
        for n, (item, (target, _)) in enumerate(zip(items, given)):
            item.options["group_attributes"] = {g: own for g, own in of_groups.items() if last.get((target, g), n) == n}
    return items


def _manifest(nodes: Sequence[Node], resume: bool) -> Manifest | None:
    if not resume:
        return None
    (runtime := session.current()).dispatcher.settle()
    return manifest_of(nodes, runtime.limits, fetch_nodes)


def _write(nodes: Sequence[Node], drafts: Sequence[Target], resume: bool) -> Receipts:
    runtime, direct, indirect = session.current(), list[tuple[Node, Destination]](), []
    for number, (node, draft) in enumerate(zip(nodes, drafts)):
        if resume and not draft.devices_reach and runtime.settings.backend != "local":  # whose devices are threads
            raise ValueError(
                f"cannot save {draft.destination} with resume=True: other processes may not see the same store"
            )
        if not draft.devices_reach and not resume:
            indirect.append((node, draft))
        elif (resume or runtime.may_lose_devices) and (journal := draft.journal):
            direct.append((node, Journaled(draft.for_devices, journal, number)))
        else:
            direct.append((node, draft.for_devices))
    if indirect:
        compute_nodes([node for node, _ in indirect])
    for node, draft in indirect:
        warn_of_detour(node, draft.destination)
        with Uploads(BATCH_BYTES) as uploads:
            for box, data in batches(node, draft.for_devices.chunks):
                draft.for_devices.write(box, data, uploads)
    return runtime.write([node for node, _ in direct], [own for _, own in direct], resume) if direct else ()


def warn_of_detour(node: Node, store: str) -> None:
    """For an array that is too large to be gathered unasked."""
    if node.nbytes > gather_limit(node):
        cause = f"{store} is not known to be the same store in other processes"
        warnings.warn_explicit(
            f"{cause}, so the driver writes all {format_bytes(node.nbytes)}", RuntimeWarning, *user_site()[:2]
        )


def batches(node: Node, grain: Shape | None) -> Iterator[tuple[Box, np.ndarray]]:
    """Brings an array through the driver, in whole chunks, for a target that the devices cannot reach."""
    elements = min(BATCH_BYTES, gather_limit(node)) // max(1, node.dtype.itemsize)
    for box in blocks(whole(node.shape), fit_block(node.shape, elements, grain)) if node.size else ():
        yield box, fetch_nodes([build.take_box(node, box)])[0]
