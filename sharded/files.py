"""`sh.load` and `sh.save`. The devices do the reading and writing, in parallel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from sharded import storage
from sharded.array import Array, wrap
from sharded.graph.primitives import File
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import as_node, file_node
from sharded.ops.placement import device_put
from sharded.runtime import session

__all__ = ["load", "save"]

Path = str | os.PathLike


def load(
    path: Path | Sequence[Path],
    name: str | None = None,
    *,
    decode: bool = True,
    axis: int = 0,
    device: Any = None,
) -> Array:
    """Opens an array in a .npy, .npz, Zarr, HDF5 or NetCDF file. Nothing is read until it is needed.

    Args:
        path: A file that every node can see. A list or a glob of files opens as one array, joined along `axis`;
            a glob's matches are sorted by name, with numbers by their value. The files must agree in the
            variable's name, dimensions and units.
        name: The variable, if the file has several.
        decode: Whether to apply a variable's scale, offset and missing values, as xarray does.
        device: Where the array is to live, as for `sh.device_put`.
    """
    files = storage.open_arrays(path, name, decode=decode)
    shape = storage.joined_shape(files, axis)
    if len(files) > 1:
        files = storage.join(files, axis % len(shape), is_stacked=not files[0].shape)
    parts = [wrap(file_node(file), is_value=False) for file in files]
    x = concatenate(parts, axis) if len(parts) > 1 else parts[0]
    return x if device is None else device_put(x, device)


def save(path: Path | Sequence[Path], x: Any, *, chunks: Any = None, **options: Any) -> None:
    """Streams an array to a file: .npy if the path ends so, otherwise Zarr. The result is not kept.

    It writes beside the target and then swaps, so a failure leaves what was there.

    Args:
        path: A path that every node can see. With a list of paths and a list of arrays, all are saved in one pass.
        chunks: The shape of a Zarr chunk; -1 or None stands for a whole axis.
        options: For Zarr: `compressors`, `zarr_format`, and `name` and `dims` to write a variable of a group.
    """
    if isinstance(x, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        raise TypeError("save takes the path first and then the array, as np.save does")
    paths, arrays = ([path], [x]) if isinstance(path, str | os.PathLike) else (list(path), x)
    if not isinstance(arrays, list | tuple) or len(arrays) != len(paths):
        raise ValueError(f"{len(paths)} paths need a list of {len(paths)} arrays")
    if len({os.path.realpath(each) for each in paths}) < len(paths):
        raise ValueError("the same path is given twice")
    nodes = list(map(as_node, arrays))
    runtime = session.current()
    memory = runtime.limits.memory
    with contextlib.ExitStack() as cleanup:
        drafts = []
        for target, node in zip(paths, nodes):
            drafts.append(storage.begin_save(target, node.shape, node.dtype, chunks=chunks, memory=memory, **options))
            cleanup.callback(drafts[-1].discard)
        runtime.write(nodes, drafts)
        outdated = set(runtime.before_overwriting([draft.destination for draft in drafts], nodes))
        for draft in drafts:
            draft.commit()
        for node, draft in zip(nodes, drafts):
            if node in outdated and not node.traces:  # its source is gone, but the new file has its values
                stored = storage.open_array(draft.path, options.get("name"), decode=False)
                if stored.dtype == node.dtype:
                    node.resolve(None, File(stored))
