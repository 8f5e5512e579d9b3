"""The bytes that a transformer's training step moves on 8 devices, beside those in the program that XLA compiles.

    python benchmarks/collectives.py [tiny] [small]

It needs JAX. XLA's collectives are read from the compiled HLO and counted as rings; ours are counted in a run.
"""

import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np

import sharded as sh

DEVICES = 8
SIZES = {  # vocabulary, width, heads, hidden units, layers, batch, sequence
    "tiny": (256, 64, 8, 256, 2, 8, 32),
    "small": (1024, 256, 8, 1024, 4, 8, 128),
}
DATA, MODEL = {"batch": "data"}, {"heads": "model", "mlp": "model", "vocab": "model"}
LAYOUTS = {  # the mesh's shape, and the mesh axis of each axis that is split
    "dp": ((8, 1), DATA),
    "fsdp": ((8, 1), DATA | {"embed": "data"}),
    "tp": ((1, 8), MODEL),
    "2d": ((2, 4), DATA | MODEL | {"embed": "data"}),
}
LAYER = {"norm1": "norm", "norm2": "norm", "gate": "embed mlp", "up": "embed mlp", "down": "mlp embed"}
LAYER |= dict.fromkeys("qkv", "embed heads kv") | {"o": "heads kv embed"}
RINGS = {  # what a device receives, as a multiple of its result, in a group of n
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
}


def loss(xp, lax, on, w, tokens, layers):
    def norm(x, scale):
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale

    def rotated(x):
        half = x.shape[-1] // 2
        angles = xp.arange(x.shape[1], dtype=x.dtype)[:, None, None] * (1e4 ** (-np.arange(half) / half)).astype("f")
        cos, sin, a, b = xp.cos(angles), xp.sin(angles), x[..., :half], x[..., half:]
        return xp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)

    def shifted(x):
        return x - lax.stop_gradient(x.max(-1, keepdims=True))

    def at(x, axes):
        return lax.with_sharding_constraint(x, on(axes))

    x = at(w["embed"][tokens[:, :-1]], "batch")
    for i in range(layers):
        h = norm(x, w[f"norm1{i}"])
        q, k, v = (at(xp.einsum("bsd,dhk->bshk", h, w[f"{name}{i}"]), "batch seq heads") for name in "qkv")
        scores = xp.einsum("bshk,bthk->bhst", rotated(q), rotated(k)) * q.shape[-1] ** -0.5
        shares = xp.exp(shifted(xp.where(xp.tri(x.shape[1], dtype=bool), scores, -1e30)))
        mixed = xp.einsum("bhst,bthk->bshk", shares / shares.sum(-1, keepdims=True), v)
        x = x + at(xp.einsum("bshk,hkd->bsd", mixed, w[f"o{i}"]), "batch")
        h = norm(x, w[f"norm2{i}"])
        gate, up = (at(h @ w[f"{name}{i}"], "batch seq mlp") for name in ("gate", "up"))
        x = x + at((gate / (1 + xp.exp(-gate)) * up) @ w[f"down{i}"], "batch")
    logits = shifted(at(norm(x, w["norm"]) @ w["head"], "batch seq vocab"))
    return (xp.log(xp.exp(logits).sum(-1)) - xp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]).mean()


def step_of(lib, xp, lax, mesh, rules, size):
    """One step of Adam, and its arguments."""
    vocab, width, heads, hidden, layers, batch, length = SIZES[size]
    lengths = {"vocab": vocab, "embed": width, "norm": width, "heads": heads, "kv": width // heads, "mlp": hidden}
    axes = {"embed": "vocab embed", "norm": "norm", "head": "embed vocab"}
    axes |= {f"{name}{i}": own for i in range(layers) for name, own in LAYER.items()}

    def on(names):
        return lib.NamedSharding(mesh, lib.P(*map(rules.get, names.split())))

    def step(w, m, v, tokens):
        value, g = lib.value_and_grad(lambda w: loss(xp, lax, on, w, tokens, layers))(w)
        m = {name: 0.9 * m[name] + 0.1 * g[name] for name in w}
        v = {name: 0.99 * v[name] + 0.01 * g[name] * g[name] for name in w}
        return value, {name: w[name] - 1e-3 * m[name] / (xp.sqrt(v[name]) + 1e-8) for name in w}, m, v

    shardings = {name: on(own) for name, own in axes.items()}
    values = {name: np.full([lengths[axis] for axis in own.split()], 0.01, "f") for name, own in axes.items()}
    tokens = np.random.default_rng(0).integers(vocab, size=(batch, length + 1), dtype=np.int32)
    arguments = [*(lib.device_put(values, shardings) for _ in range(3)), lib.device_put(tokens, on("batch"))]
    return lib.jit(step, out_shardings=(on(""), *[shardings] * 3)), lib.block_until_ready(arguments)


def group_size(line):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if grid := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(grid[1])
    mesh, axes = re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line).groups()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
    return math.prod(int(part or sizes[name]) for name, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", axes))


def ring_bytes(hlo):
    """What all devices receive together."""
    total = 0
    for line in hlo.splitlines():
        if found := re.search(rf" = (.*?) ({'|'.join(RINGS)}|collective-permute)\(", line):
            arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", found[1])
            nbytes = sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)
            if found[2] in RINGS:
                total += DEVICES * nbytes * RINGS[found[2]](group_size(line))
            else:
                pairs = re.findall(r"\{(\d+),(\d+)\}", line.split("source_target_pairs=")[1])
                total += nbytes * sum(source != target for source, target in pairs)
    return total


def main():
    jax.config.update("jax_num_cpu_devices", DEVICES)
    sh.init(devices=DEVICES, backend="local")
    print("| size | layout | sharded, MiB | XLA, MiB | ratio |\n|---|---|---:|---:|---:|")
    for size in sys.argv[1:] or SIZES:
        for layout, (shape, rules) in LAYOUTS.items():
            mesh = jax.make_mesh(shape, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
            step, arguments = step_of(jax, jnp, jax.lax, mesh, rules, size)
            theirs = ring_bytes(step.lower(*arguments).compile().as_text())
            step, arguments = step_of(sh, sh, sh, sh.make_mesh(shape, ("data", "model")), rules, size)
            before = sh.stats().bytes_moved
            sh.block_until_ready(step(*arguments))
            ours = sh.stats().bytes_moved - before
            print(
                f"| {size} | {layout} | {ours / 2**20:.2f} | {theirs / 2**20:.2f} | {ours / theirs:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
