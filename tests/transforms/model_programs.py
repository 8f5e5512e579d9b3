"""Programs with checkpoints, custom derivatives, `top_k` and activations, written once for JAX and for sharded.

They take the same arguments as those of `loop_programs`.
"""

import functools

import numpy as np

from tests.transforms.loop_programs import BIAS, H0, XS, U, W

PROGRAMS = {}
WS = np.stack([W, U, W.T])
ROWS = XS.reshape(-1, 3)[:6]


def program(*inputs):
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, inputs))[0]


def mapped(api, function, in_specs, out_specs):
    """Over three devices. A spec is whether the first axis is split."""
    mesh = api.sharding.Mesh(api.devices()[:3], ("i",)) if hasattr(api, "lax") else api.make_mesh((3,), ("i",))
    specs = [tuple(api.P("i") if split else api.P() for split in own) for own in (in_specs, out_specs)]
    return api.shard_map(function, mesh=mesh, in_specs=specs[0], out_specs=specs[1])


def clipping(api, xp):
    clipped = api.custom_vjp(lambda bound, x: x)
    clipped.defvjp(lambda bound, x: (x, bound), lambda bound, ct: (None, xp.clip(ct, -bound, bound)))
    return clipped


@program(W, U, H0)
def checkpoint_with_trees_closures_and_nesting(api, lax, xp, w, u, h):
    def loss(w, u, h):
        @functools.partial(api.checkpoint, static_argnums=1)
        def block(given, count):
            x = given["x"]
            for _ in range(count):
                x = api.remat(lambda x: xp.tanh(x @ w))(x) @ given["u"]
            return {"x": x, "same": given["u"], "unused": xp.sqrt(x * 0), "best": x.argmax(), "size": (x * x).sum()}

        out = block({"x": h, "u": u}, 2)
        return (out["x"] @ out["same"]).sum() * out["size"], out["best"]

    return api.value_and_grad(loss, (0, 1, 2), has_aux=True)(w, u, h)


@program(W, H0)
def checkpoint_in_higher_derivatives(api, lax, xp, w, h):
    def loss(w):
        return (api.checkpoint(lambda x: xp.sin(x @ w))(api.checkpoint(lambda w: xp.tanh(h @ w))(w)) ** 2).sum()

    return api.hessian(loss)(w), api.jacrev(api.grad(loss))(w), api.grad(lambda w: api.jvp(loss, (w,), (w,))[1])(w)


@program(WS, BIAS, H0, XS)
def checkpoint_in_and_around_loops(api, lax, xp, ws, bias, h, xs):
    def loss(ws, bias, h):
        layer = api.checkpoint(lambda h, w: (xp.tanh(h @ w + bias), (h * h).sum()))
        h, sizes = api.checkpoint(lambda h: lax.scan(layer, h, ws))(h)
        chunk = api.checkpoint(lambda x: xp.sin(x @ ws[0]).sum())
        total, _ = lax.scan(lambda total, x: (total + chunk(x * h), None), 0.0, xs)
        return lax.cond(total > 0, chunk, lambda x: chunk(-x), h) + total + sizes.sum()

    return api.grad(loss, (0, 1, 2))(ws, bias, h), api.grad(lambda b: api.grad(loss, 2)(ws, b, h).sum())(bias)


@program(W, ROWS)
def checkpoint_under_maps(api, lax, xp, w, rows):
    @api.checkpoint
    def example(w, x):
        y = xp.tanh(x @ w)
        return (y * lax.pmean(y, "i")).sum(), lax.psum((y * y).sum(), "i") + (w * w).sum()

    def batched(w):
        own, shared = api.vmap(example, (None, 0), (0, None), axis_name="i")(w, rows)
        return own.sum() * shared

    local = mapped(api, lambda w, x: (example(w, x)[0][None], example(w, x)[1]), (0, 1), (1, 0))
    inside = mapped(api, lambda w, x: api.grad(lambda *own: example(*own)[1], (0, 1))(w, x), (0, 1), (0, 1))
    per_example = api.vmap(api.grad(api.checkpoint(lambda w, x: xp.sin(x @ w).sum())), (None, 0))
    outside = api.grad(lambda w, x: local(w, x)[0].sum() * local(w, x)[1], (0, 1))
    return api.grad(batched)(w), outside(w, rows), inside(w, rows), per_example(w, rows)


@program(W, XS, H0)
def clipped_gradients(api, lax, xp, w, xs, h):
    clipped = clipping(api, xp)

    def loss(w, h):
        return (lax.scan(lambda h, x: (xp.tanh(clipped(0.3, h) @ clipped(0.2, w) + x), None), h, xs)[0] ** 2).sum()

    def row(w, x):
        return xp.sin(3 * clipped(0.5, x @ w)).sum()

    each = api.vmap(api.grad(row), (None, 0))(w, h)
    return api.grad(loss, (0, 1))(w, h), each, api.grad(lambda w: api.vmap(row, (None, 0))(w, h).sum())(w)


@program(W, H0)
def custom_vjp_with_trees(api, lax, xp, w, h):
    @functools.partial(api.custom_vjp, nondiff_argnums=(1,))
    def layer(params, activation, x, index):
        return activation(x @ params["w"]), {"total": (params["w"] * params["b"]).sum(), "index": index + 1}

    def forward(params, activation, x, index):
        out = activation(x @ params["w"]), {"total": (params["w"] * params["b"]).sum(), "index": index + 1}
        return out, {"w": params["w"], "rest": (x, None, out[0])}

    def backward(activation, kept, cts):
        x, _, y = kept["rest"]
        ct = cts[0] * activation(y)
        return {"w": xp.outer(x, ct) + cts[1]["total"], "b": None}, kept["w"] @ ct, None

    layer.defvjp(forward, backward)

    def loss(w, b, x):
        y, rest = api.checkpoint(lambda w: layer({"w": w, "b": b}, xp.sin, x, 2))(w)
        return (y * y).sum() * rest["total"] + layer({"w": w, "b": b}, xp.cos, y, 0)[0].sum()

    def all_rows(w, h):
        return api.vmap(lambda x: layer({"w": w, "b": 2.0}, xp.sin, x, 1)[0])(h).sum()

    gradient = api.grad(lambda w: (layer({"w": w, "b": w}, xp.sin, h[0], 2)[0] ** 2).sum())
    first = api.value_and_grad(loss, (0, 1, 2))(w, w, h[0])
    return first, api.grad(all_rows, (0, 1))(w, h), api.jacrev(gradient)(w), api.jacfwd(gradient)(w)


@program(W, ROWS)
def custom_vjp_with_collectives(api, lax, xp, w, rows):
    product = api.custom_vjp(lambda x, w: x @ w)
    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, ct: (2 * ct @ kept[1].T, lax.psum(kept[0].T @ ct, "i")))
    clipped = clipping(api, xp)

    def loss(w, x):
        return lax.psum(xp.sin(3 * clipped(0.5, product(x, w))).sum(), "i")

    outside = api.grad(lambda *own: mapped(api, lambda *own: (loss(*own),), (0, 1), (0,))(*own)[0], (0, 1))
    return outside(w, rows), mapped(api, api.grad(loss, (0, 1)), (0, 1), (0, 1))(w, rows)


@program(W.astype("f4"), H0.astype("f4"))
def straight_through_rounding(api, lax, xp, w, h):
    rounded = api.custom_vjp(lambda x, step: xp.round(x / step) * step)
    rounded.defvjp(lambda x, step: (rounded(x, step), None), lambda _, ct: (ct, None))
    scaled = api.custom_jvp(lambda x, scale: x * scale)
    scaled.defjvps(lambda t, y, x, scale: t * scale * 2, None)
    return api.value_and_grad(lambda w: (scaled(h @ rounded(w, 0.25), 0.5) ** 2).sum())(w), rounded(w, 0.5)


@program(W, WS, ROWS)
def mixture_of_experts(api, lax, xp, router, experts, x):
    def loss(router, experts):
        logits, chosen = lax.top_k(x @ router, 2)
        gates = (api.nn.one_hot(chosen, num_classes=3, axis=0) * api.nn.softmax(logits)).sum(-1)
        return (xp.einsum("et,etd->td", gates, api.nn.gelu(x @ experts)) ** 2).sum(), chosen

    return api.value_and_grad(loss, (0, 1), has_aux=True)(router, experts)


ACTIVATIONS = """relu relu6 leaky_relu elu selu celu gelu silu swish sigmoid log_sigmoid softplus soft_sign mish
    hard_tanh hard_sigmoid hard_silu hard_swish glu tanh squareplus standardize softmax log_softmax logsumexp""".split()  # noqa: SIM905


@program(np.array([-40, -6, -3, -1, -0.3, 0, 0.3, 1, 3, 6, 7, 40]))
def activations(api, lax, xp, x):
    functions = [getattr(api.nn, name) for name in ACTIVATIONS] + [
        lambda x: api.nn.gelu(x, approximate=False),
        lambda x: api.nn.elu(x, 2.0) + api.nn.celu(x, 2.0) + api.nn.leaky_relu(x, 0.2) + api.nn.squareplus(x, 1),
        lambda x: api.nn.softmax(x, where=x < 5) + api.nn.logsumexp(x, b=2.0, where=x < 5),
        lambda x: api.nn.standardize(x, where=x < 5) + api.nn.standardize(x, mean=1.0),
    ]
    return [api.jvp(function, (x,), (x + 2.5,)) for function in functions]
