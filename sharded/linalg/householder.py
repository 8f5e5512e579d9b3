"""QR by Householder reflections: over panels of rows if a matrix is tall, and halves of columns if it is broad.

Whoever needs Q calls these while recording, with the session's limits. The reflectors, whose shapes follow from
those, must be nodes of the user's graph: a run for R then keeps them, and Q is made only if and when it is used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sharded.array import Array, node_of
from sharded.kernels.libraries import lapack
from sharded.linalg.local import factorised, is_small, per_column, per_matrix
from sharded.linalg.stacks import above, adjoint, beside, filled, identities, upper_blocks
from sharded.ops.base.array_steps import reshaped
from sharded.ops.manipulation.matrices import triu
from sharded.stages.limits import Limits

PANEL_BYTES = 1 << 20
"""LAPACK is fastest on a narrow panel that stays in cache."""
FAN_IN = 4
"""A panel is meant to be at least this many times as tall as it is wide."""


class Compressed(NamedTuple):
    """A tall matrix as `expand(core)`, where `expand` multiplies by a matrix with orthonormal columns."""

    core: Array
    expand: Callable[[Array], Array]


def _is_narrow(limits: Limits, a: Array) -> bool:
    n = a.shape[-1]
    return n == 1 or is_small(limits, a, FAN_IN * n)


def _panel_count(limits: Limits, a: Array, shards: int) -> int:
    m, n = a.shape[-2:]
    height = max(FAN_IN * n, min(PANEL_BYTES, limits.block_bytes) // (n * a.itemsize))
    most = (m - n) // (2 * n)
    if m <= height and not 1 < shards <= most:
        return 0
    return min(most, -(-(m - n) // (height * shards)) * shards)


def _compressed(limits: Limits, a: Array, keep_reflectors: bool = True, shards: int | None = None) -> Compressed:
    """Replaces every panel of rows by its R, and repeats that on the result.

    The first `n` rows are in no panel. The signs that LAPACK gives a factorisation depend only on those rows and
    on the inner products of the others, so the core's factors have the signs of those of `a`.
    """
    batch, (m, n) = a.shape[:-2], a.shape[-2:]
    if not a.size or not (count := _panel_count(limits, a, shards or node_of(a).placement.grid[-2])):
        return Compressed(a, lambda c: c)
    height = (m - n) // count
    head = m - count * height
    panels = reshaped(a[..., head:, :], (*batch, count, height, n))
    if keep_reflectors:
        mixed, scales = per_matrix(lapack.householder, panels, [(height, n), (1, n)])
        triangles = triu(mixed[..., :n, :])
    else:
        (triangles,) = per_matrix(np.linalg.qr, panels, [(n, n)], "r")
    rest = _compressed(limits, above(a[..., :head, :], reshaped(triangles, (*batch, count * n, n))), keep_reflectors, 1)

    def expand(c: Array) -> Array:
        c, width = rest.expand(c), c.shape[-1]
        parts = per_column(lapack.reflect, [mixed, scales], reshaped(c[..., head:, :], (*batch, count, n, width)))
        return above(c[..., :head, :], reshaped(parts, (*batch, m - head, width)))

    return Compressed(rest.core, expand)


def reflectors(limits: Limits, a: Array) -> tuple[Array, Array, Array]:
    """V, T and R of a matrix that is not wide, whose complete Q is I - V T V^H."""
    (m, n), half = a.shape[-2:], a.shape[-1] // 2
    if _is_narrow(limits, a) or is_small(limits, a, max(m, m // 2 + n)):  # room for results of twice the size
        core, expand = _compressed(limits, a)
        v, t, r = per_matrix(lapack.reflectors, core, [(core.shape[-2], n), (n, n), (n, n)])
        return expand(v), t, r
    v1, t1, r1 = reflectors(limits, a[..., :half])
    right = a[..., half:] - v1 @ (adjoint(t1) @ (adjoint(v1) @ a[..., half:]))
    v2, t2, r2 = reflectors(limits, right[..., half:, :])
    v = beside(v1, above(filled(0, (*a.shape[:-2], half, n - half), a), v2))
    t = upper_blocks(t1, -(t1 @ (adjoint(v1[..., half:, :]) @ v2) @ t2), t2)
    return v, t, upper_blocks(r1, right[..., :half, :], r2)


def qr_factors(limits: Limits, a: Array, complete: bool = False) -> tuple[Array, Array]:
    m, n = a.shape[-2:]
    k = m if complete else min(m, n)
    if not a.size:
        return identities(a, m, k), filled(0, (*a.shape[:-2], k, n), a)
    if is_small(limits, a, m, max(n, k)) or (k == n and _is_narrow(limits, a)):
        core, expand = _compressed(limits, a) if k == n else Compressed(a, lambda c: c)
        q, r = per_matrix(np.linalg.qr, core, [(core.shape[-2], k), (k, n)], "complete" if k > n else "reduced")
        return expand(q), r
    if m < n:
        q, r = qr_factors(limits, a[..., :m])
        return q, beside(r, adjoint(q) @ a[..., m:])
    v, t, r = reflectors(limits, a)
    return identities(a, m, k) - v @ (t @ adjoint(v[..., :k, :])), above(r, filled(0, (*a.shape[:-2], k - n, n), a))


def r_only(limits: Limits, a: Array) -> Array:
    """Takes one pass over a narrow matrix, and stores nothing of its size."""
    if not (_is_narrow(limits, a) or is_small(limits, a)):
        return qr_factors(limits, a)[1]
    core = _compressed(limits, a, keep_reflectors=False).core
    return per_matrix(np.linalg.qr, core, [(min(a.shape[-2:]), a.shape[-1])], "r")[0]


def r_factor(a: Array) -> Array:
    return factorised(r_only, a, [(min(a.shape[-2:]), a.shape[-1])])[0]
