"""One check of derivatives against finite differences, applied to its own derivatives for higher orders."""

import numpy as np

import sharded as sh

STEP = 1e-6


def directions(values, rng):
    def like(x):
        value = rng.normal(size=x.shape)
        return np.asarray(value + 1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else value, x.dtype)

    return tuple(map(like, values))


def paired(left, right):
    return sum(np.sum(a * b).real for a, b in zip(left, right))


def assert_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * max(1, np.abs(b).max(initial=0)))


def check_derivatives(function, values, order, put=sh.asarray, rng=None):
    """`function` takes arrays and returns a tuple of them, all of double precision."""
    rng = rng or np.random.default_rng(0)
    tangents = directions(values, rng)

    def forward(*xs):
        return sh.jvp(function, xs, tangents)[1]

    def at(shift):
        return function(*(put(np.asarray(x + shift * t)) for x, t in zip(values, tangents)))

    above = at(STEP)
    cotangents = directions(above, rng)

    def backward(*xs):
        return sh.vjp(function, *xs)[1](cotangents)

    xs = [put(x) for x in values]
    above, below, pushed, pulled = sh.device_get((above, at(-STEP), forward(*xs), backward(*xs)))
    assert_close(pushed, [np.asarray((a - b) / (2 * STEP)) for a, b in zip(above, below)], 2e-5)
    np.testing.assert_allclose(paired(pulled, tangents), paired(cotangents, pushed), rtol=1e-8, atol=1e-8)
    if order > 1:
        check_derivatives(lambda *xs: (*forward(*xs), *backward(*xs)), values, order - 1, put, rng)
