"""The manifest of a save: what its arrays are computed from, and how."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.identity import sources
from sharded.graph.identity.contents import WORD, digest_node
from sharded.graph.identity.digest import Digester, UnstableError
from sharded.graph.identity.unseeded import UNSEEDED
from sharded.graph.node import Node, topological
from sharded.graph.results import Call
from sharded.graph.subgraph import Subgraph
from sharded.kernels.dtypes import kind_of
from sharded.kernels.user_functions import Shipped
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import Placement
from sharded.storage.resuming.manifest import Manifest

FETCHED_BYTES = 64 << 10
"""A computed array up to this size is hashed on the driver, and a larger one on the devices, wherever either is."""


def manifest_of(roots: Sequence[Node], limits: Any, fetch: Callable[[list[Node]], list[np.ndarray]]) -> Manifest:
    """Pending nodes count by how they are made, and computed ones by their elements."""
    order = topological(roots, lambda x: x.is_known or not x.size)
    contents = _contents([x for x in order if x.is_known and x.size], fetch)
    digest, unseeded = Digester(_stand_in), set(UNSEEDED)
    digests: dict[Node, bytes] = {}
    files: dict[bytes, int] = {}
    for x in order:
        try:
            if x in contents or not x.size:
                if x.dtype == WORD and not x.shape and int(contents[x]) in unseeded:
                    raise UnstableError("a random generator without a seed; give it one, as in default_rng(0)")
                made: Any = contents.get(x)
            elif isinstance(x.op, p.Placeholder):
                raise TypeError(x.op.reason)
            elif isinstance(x.op, p.Pin | p.Mark):
                digests[x] = digests[x.inputs[0]]
                continue
            elif isinstance(x.op, p.File):
                made = files.setdefault(digest(x.op.stored), len(files))
            else:
                made = x.op, [digests[own] for own in x.inputs], (x.types, x.shared) if isinstance(x, Call) else None
            digests[x] = digest((made, x.shape, x.dtype))
        except (UnstableError, RecursionError) as error:
            cause = "objects that are nested too deeply" if isinstance(error, RecursionError) else error
            what = f"the function {x.op.name}" if isinstance(x.op, p.Blockwise) else "the array"
            raise ValueError(f"cannot save with resume=True: {what} depends on {cause}") from None
    pending = [x for x in order if x.size and not x.is_known]
    is_exact = not any(_depends_on_layout(x.op, (own.dtype for own in (x, *x.inputs))) for x in pending)
    version = sys.modules["sharded"].__version__
    return Manifest(
        releases=f"sharded {version}, NumPy {np.__version__}, {sys.implementation.cache_tag}",
        computation=digest([digests[x] for x in roots]).hex(),
        sources=digest(list(files)).hex(),
        devices="" if is_exact else digest(_layout_of(order, limits)).hex(),
    )


def _contents(known: Sequence[Node], fetch: Callable[[list[Node]], list[np.ndarray]]) -> dict[Node, np.ndarray]:
    contents = {x: x.value for x in known if x.value is not None and x.nbytes <= FETCHED_BYTES}
    others = [x for x in known if x not in contents]
    wanted = [x if x.nbytes <= FETCHED_BYTES or x.dtype.hasobject else digest_node(x) for x in others]
    return contents | dict(zip(others, fetch(wanted) if wanted else ()))


def _stand_in(x: Any) -> Any:
    if isinstance(x, Shipped):
        return pickle.loads(x.__getstate__()["_pickled"])  # with its variables as they were at the call
    if isinstance(x, Placement | Mesh | p.Mark):
        return None
    if isinstance(x, Subgraph):
        return x.parameters, [each[:4] for each in x.equations], x.outputs
    return sources.stand_in(x)


def _depends_on_layout(op: p.Primitive, dtypes: Iterable[np.dtype]) -> bool:
    """Whether other shards or blocks might group its floats otherwise. Users' functions are to take any blocks."""
    if isinstance(op, p.Control):
        return any(
            _depends_on_layout(each.op, (body.types[own].dtype for own in (*each.inputs, *each.results)))
            for body in op.bodies
            for each in body.equations
        )
    if isinstance(op, p.Reduce):
        return not op.monoid.exact
    if isinstance(op, p.Blockwise) and (op.is_view or p.calls_users_code(op)):
        return op.combine is not None and not op.combine.exact
    regroups = isinstance(op, p.Blockwise | p.Composite | p.Scan) or (isinstance(op, p.Scatter) and op.combine)
    return bool(regroups) and any(kind_of(dtype) in "fc" for dtype in dtypes)


def _layout_of(order: Sequence[Node], limits: Any) -> Any:
    hosts = {host: number for number, host in enumerate(dict.fromkeys(limits.hosts))}
    meshes = {mesh: (mesh.axis_names, mesh.device_ids) for mesh in {x.placement.mesh for x in order}}
    placements = [
        (meshes[x.placement.mesh], x.placement.axes, x.value is None and x.held and x.held.block)
        for x in order
        if x.shape
    ]
    return [hosts[host] for host in limits.hosts], limits.memory, limits.block_bytes, limits.compile_above, placements
