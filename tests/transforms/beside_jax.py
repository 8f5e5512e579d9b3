"""Asks the same questions of JAX and of sharded, and prints both sets of answers as JSON.

It has a process of its own, since JAX's device count is fixed at its first use.
"""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np

import sharded as sh
from tests.transforms import loop_programs, model_programs

MESHES = [(8,), (2, 4), (4, 2), (2, 2, 2), (1, 8), (3, 2)]
SHAPE = (24, 24, 24)
OPERATIONS = {
    "elementwise": lambda xp, x, y: xp.sin(x) * 2,
    "pair": lambda xp, x, y: x + y,
    "broadcast": lambda xp, x, y: x * y[0],
    "transpose": lambda xp, x, y: x.transpose(2, 0, 1),
    "sum": lambda xp, x, y: x.sum(1),
    "max": lambda xp, x, y: x.max((0, 2), keepdims=True),
    "total": lambda xp, x, y: x.mean(),
    "new_axis": lambda xp, x, y: x[:, None],
    "merge": lambda xp, x, y: x.reshape(24, -1),
    "matmul": lambda xp, x, y: x @ y,
    "concatenate": lambda xp, x, y: xp.concatenate([x, x], 1),
    "cumsum": lambda xp, x, y: x.cumsum(2),
    "gradient": lambda xp, x, y: (jax if xp is jnp else sh).grad(lambda x: (x * x).sum())(x),
}
REDUCTIONS = {
    "reduce_add": lambda z, axes: jnp.sum(z, axes),
    "mean": lambda z, axes: jnp.mean(z, axes),
    "variance": lambda z, axes: jnp.var(z, axes, ddof=1),
    "std": lambda z, axes: jnp.std(z, axes, ddof=1),
    "reduce_min": lambda z, axes: jnp.min(z, axes),
    "reduce_max": lambda z, axes: jnp.max(z, axes),
}
COMPLEX_FUNCTIONS = ["abs", "angle", "arccos", "arcsinh", "conj", "exp", "imag", "log", "real", "sqrt", "tanh"]


def random_spec(rng, names):
    owners = rng.integers(0, len(SHAPE) + 1, len(names))
    return [
        tuple(str(names[i]) for i in rng.permutation(len(names)) if owners[i] == axis) for axis in range(len(SHAPE))
    ]


def geometry(x):
    indices = x.sharding.devices_indices_map(x.shape)
    return {
        "indices": {device.id: [part.indices(n) for part, n in zip(own, x.shape)] for device, own in indices.items()},
        "shard_shape": x.sharding.shard_shape(x.shape),
        "replicas": {shard.device.id: shard.replica_id for shard in x.addressable_shards},
    }


def layouts(rng, number):
    shape = MESHES[number % len(MESHES)]
    names = ("a", "b", "c")[: len(shape)]
    order = rng.permutation(8)[: np.prod(shape)].reshape(shape)
    specs = [random_spec(rng, names) for _ in range(2)]
    explicit = (jax.sharding.AxisType.Explicit,) * len(shape)
    theirs = jax.sharding.Mesh(np.array(jax.devices())[order], names, axis_types=explicit)
    ours = sh.Mesh(np.array(sh.devices())[order], names)
    xs = [jax.device_put(np.ones(SHAPE), jax.NamedSharding(theirs, jax.P(*spec))) for spec in specs]
    ys = [sh.device_put(np.ones(SHAPE), sh.NamedSharding(ours, sh.P(*spec))) for spec in specs]
    yield f"geometry of {specs[0]} on {shape}", geometry(xs[0]), geometry(ys[0])
    for name, operation in OPERATIONS.items():
        with jax.set_mesh(theirs):
            try:
                result = jax.eval_shape(lambda x, y, operation=operation: operation(jnp, x, y), *xs)
            except Exception:  # JAX refuses what it finds ambiguous
                continue
        splits = [
            [np.atleast_1d(entry or ()).tolist() for entry in (*y.sharding.spec, *[()] * 4)[:4]]
            for y in (result, operation(sh, *ys))
        ]
        yield f"{name} of {specs} on {shape}", *splits


def numbers(*values):
    return np.concatenate([np.asarray(x, complex).ravel() for x in values]).view(float).tolist()


def derivatives(api, function, z):
    y, tangent = api.jvp(function, (z,), (z[::-1] * 1j,))
    return numbers(y, tangent, *api.vjp(function, z)[1](y * y))


def complex_values(rng):
    z = rng.normal(size=(5, 3, 4)) + 1j * rng.normal(size=(5, 3, 4))
    for name, reference in REDUCTIONS.items():
        theirs = derivatives(jax, lambda z, reference=reference: reference(z, (0, 2)), z)
        yield name, theirs, derivatives(sh, lambda z, name=name: getattr(sh.reduce_ops, name)(z, [0, 2]), z)
    fibers = jnp.argsort(z.transpose(1, 0, 2).reshape(3, -1))
    yield "reduce_argmin", numbers(fibers[:, 0]), numbers(sh.reduce_ops.reduce_argmin(sh.asarray(z), [0, 2]))
    yield "reduce_argmax", numbers(fibers[:, -1]), numbers(sh.reduce_ops.reduce_argmax(sh.asarray(z), [0, 2]))
    yield "sum", derivatives(jax, jnp.sum, z), derivatives(sh, sh.reduce_ops.sum, z)
    for name in COMPLEX_FUNCTIONS:
        yield name, derivatives(jax, getattr(jnp, name), z), derivatives(sh, getattr(sh, name), z)


def loops():
    """Only JAX's answers, since ours are wanted in several settings."""
    jax.config.update("jax_disable_most_optimizations", True)
    for name, (program, inputs) in (loop_programs.PROGRAMS | model_programs.PROGRAMS).items():
        results = jax.jit(functools.partial(program, jax, jax.lax, jnp))(*inputs)
        yield name, [(x.dtype.name, x.shape, x.tolist()) for x in jax.tree.leaves(results)]


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    with sh.init(devices=8, backend="local"):
        answers = {"layouts": [row for number in range(48) for row in layouts(rng, number)]}
    with sh.init(devices=3, backend="local", split_above=0):
        answers["values"] = list(complex_values(rng))
    print(json.dumps(answers | {"loops": dict(loops())}))


if __name__ == "__main__":
    main()
