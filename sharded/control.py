"""Starting and ending the runtime, and making it run, explain and account for work."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sharded import labelled, trees
from sharded.array import Array, node_of
from sharded.graph.node import Node
from sharded.planner.explain.cost_model import ClusterModel, check_cluster
from sharded.planner.explain.report import Plan
from sharded.running import compute_nodes, fetch_nodes
from sharded.runtime import session
from sharded.runtime.settings import DRY_RUN
from sharded.runtime.stats import Stats
from sharded.sharding.mesh import Device, Mesh
from sharded.sparse import issparse
from sharded.trees.hidden import hidden_arrays, remedy_for

__all__ = [
    "add_devices",
    "block_until_ready",
    "compute",
    "device_count",
    "device_get",
    "devices",
    "dry_run",
    "explain",
    "init",
    "make_mesh",
    "shutdown",
    "stats",
]


class Running:
    """What `sh.init` returns: as a context manager, it shuts that runtime down at the end."""

    def __init__(self, runtime: session.Runtime) -> None:
        self._runtime = runtime

    def __enter__(self) -> Running:
        return self

    def __exit__(self, *error: object) -> None:
        session.stop(self._runtime)

    def __repr__(self) -> str:
        return f"<sharded runtime: {len(self._runtime.fleet.devices)} {self._runtime.settings.backend} devices>"


def init(
    devices: int | None = None,
    *,
    backend: str | None = None,
    address: str | None = None,
    memory_limit: int | str | None = None,
    spill_dir: str | os.PathLike | None = None,
    checkpoint_dir: str | os.PathLike | None = None,
    block_bytes: int | str | None = None,
    split_above: int | str | None = None,
    gather_limit: int | str | None = None,
    reproducible: bool | None = None,
) -> Running:
    """Starts the devices. An option that is left out is read from `SHARDED_<OPTION>`, if that is set.

    Call it before making any array. In a `with` statement, it shuts the devices down at the end.

    Args:
        devices: How many; one per core by default.
        backend: "ray", the default, makes each device a Ray actor. "local" makes it a thread of this process.
        address: A Ray cluster to join. Without it, the Ray that this process has joined, or an embedded one.
        memory_limit: The array data that one device may have in memory, in bytes or as "512MiB". What does
            not fit is spilled. By default, the devices of a node share half of its memory.
        spill_dir: Where each node spills; its temporary folder by default.
        checkpoint_dir: A folder that every node sees, for checkpoints.
        block_bytes: The largest unit of storage and transfer: 8 MiB, or a sixteenth of the limit if less.
        split_above: A new array larger than this is split over all devices, and a smaller one is replicated.
            The default is 1 MiB.
        gather_limit: `np.asarray` and pickle refuse larger arrays. The default is a quarter of the memory.
        reproducible: Whether `sum`, `mean`, `var` and `std` of floats, and their NaN forms, have the same bits for
            any devices, sharding and blocks. Off by default, since it is slower. Products are not covered.
    """
    return Running(session.start(locals()))


def shutdown() -> None:
    """Ends the devices, and all arrays with them. `sh.init` may then be called again."""
    session.stop()


def add_devices(n: int, *, timeout: float = 600) -> list[Device]:
    """Starts `n` more devices with the same memory limit, and returns them. If it fails, it adds none.

    New arrays are split over all devices. Those that exist stay where they are, and mix with the new ones.

    Args:
        timeout: The seconds to wait if a cluster has no room: for nodes to join, or for Ray's autoscaler to bring some.
    """
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 0:
        raise ValueError(f"add_devices takes a whole number of devices, 0 or more, not {n!r}")
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
    return session.current().add_devices(int(n), float(timeout)) if n else []


def devices() -> list[Device]:
    """All devices. Those of one node that were started together are next to each other."""
    return list(session.current().fleet.devices)


def device_count() -> int:
    """How many devices there are."""
    return len(devices())


def make_mesh(
    axis_shapes: Sequence[int],
    axis_names: Sequence[str],
    axis_types: object = None,
    *,
    devices: Sequence[Device] | None = None,
) -> Mesh:
    """A mesh of the first devices, in order, so that the last axes vary within a node. `axis_types` is ignored."""
    if np.ndim(axis_shapes) != 1 or not all(isinstance(length, int | np.integer) for length in axis_shapes):
        raise TypeError(f"a mesh's shape is a tuple of integers, as in sh.make_mesh((4,), ('x',)), not {axis_shapes!r}")
    available = session.current().fleet.devices if devices is None else list(np.ravel(np.array(devices, object)))
    if any(length < 1 for length in axis_shapes):
        raise ValueError(f"every axis of a mesh needs at least one device, but its shape is {tuple(axis_shapes)}")
    if (size := math.prod(axis_shapes)) > len(available):
        remedy = f"start more with sh.init(devices={size})" if devices is None else "pass more in devices="
        raise ValueError(
            f"a mesh of shape {tuple(axis_shapes)} needs {size} devices, but there are {len(available)}: {remedy}"
        )
    return Mesh(np.array(available[:size], object).reshape(axis_shapes), axis_names)


def _arrays(leaf: Any) -> list[Array]:
    """The leaf itself, or those inside one of xarray's objects."""
    return [leaf] if isinstance(leaf, Array) else [each._data for each in labelled.variables(leaf)]


def _nodes(tree: Any) -> list[Node]:
    opened = [x if isinstance(x, Array) or not issparse(x) else vars(x) for x in trees.leaves(tree)]
    return [node_of(x) for leaf in trees.leaves(opened) for x in _arrays(leaf) or hidden_arrays(leaf)]


def block_until_ready(tree: Any) -> Any:
    """Computes all arrays of a tree, also those inside its other objects, in one run, and keeps them."""
    compute_nodes(_nodes(tree))
    return tree


def compute(*arrays: Any) -> tuple:
    """Computes arrays in one run, which reads their shared inputs once, and returns them as a tuple."""
    return block_until_ready(arrays)


def device_get(tree: Any) -> Any:
    """The same tree with a NumPy copy of each array, whatever its size."""
    leaves = trees.leaves(tree)
    for leaf in leaves:
        if not _arrays(leaf) and hidden_arrays(leaf):
            message = f"the arrays in this {type(leaf).__name__} stay sharded, since it is not a tree"
            warnings.warn(f"{message}: {remedy_for(leaf)}", UserWarning, stacklevel=2)
    values = iter(fetch_nodes([node_of(x) for leaf in leaves for x in _arrays(leaf)]))
    fetched = [next(values) if isinstance(x, Array) else labelled.with_values(x, values) for x in leaves]
    return trees.with_leaves(tree, fetched)


def explain(*arrays: Any, cluster: ClusterModel | None = None) -> Plan:
    """The stages, collectives and memory that computing the arrays would take. Nothing is run.

    With a `ClusterModel`, the plan is the one for its memory and nodes, and has `seconds`. Arrays that were created
    on a sharding, as by `sh.zeros(shape, device=sharding)`, then count as inputs that the devices already hold.
    """
    if any(callable(each) and not trees.is_branch(each) for each in arrays):
        raise TypeError("explain takes arrays, not a function: call it, as in sh.explain(f(x)), since arrays are lazy")
    check_cluster(cluster)
    return session.current().explain(_nodes(arrays), cluster)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """In this `with` block, operations are only recorded, however many there are. Asking for a value raises.

    Nothing reaches the devices: the driver keeps a copy of each NumPy array until a run needs it. Zeros, and the
    repeats in a broadcast view, take no memory.
    """
    token = DRY_RUN.set(True)
    try:
        yield
    finally:
        DRY_RUN.reset(token)


def stats() -> Stats:
    """Running totals of what the devices have really done."""
    return session.current().stats()
