"""Programs with loops and branches, written once for JAX and for sharded.

Each takes the module of the transforms, that of the control flow, that of the array functions, and its arrays.
"""

import numpy as np

T, B, H = 5, 4, 3
_rng = np.random.default_rng(0)
W, U, XS, H0, BIAS = (_rng.normal(size=shape) / 2 for shape in [(H, H), (H, H), (T, B, H), (B, H), (H,)])
TOKENS = _rng.integers(0, H, (T, B))
PROGRAMS = {}


def program(*inputs):
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, inputs))[0]


def rnn(lax, xp, w, u, bias, xs, h, **options):
    def step(h, x):
        h = xp.tanh(h @ w + x @ u + bias)
        return h, h

    last, hs = lax.scan(step, h, xs, **options)
    return (last**2).sum() + (hs * xs).sum()


@program(W, U, BIAS, XS, H0)
def rnn_gradients(api, lax, xp, *arrays):
    return api.value_and_grad(lambda *own: rnn(lax, xp, *own), argnums=range(5))(*arrays)


@program(W, U, BIAS, XS, H0)
def reversed_rnn_in_both_modes(api, lax, xp, w, *others):
    def loss(w):
        return rnn(lax, xp, w, *others, reverse=True, unroll=2)

    return api.jvp(loss, (w,), (w * w,)), api.grad(loss)(w)


@program(W, U, BIAS, XS, H0)
def hessians(api, lax, xp, w, u, bias, xs, h):
    def loss(bias):
        return rnn(lax, xp, w, u, bias, xs, h)

    return api.hessian(loss)(bias), api.grad(lambda b: (api.grad(loss)(b) ** 2).sum())(bias)


@program(W, XS, H0)
def jacobians_of_trees(api, lax, xp, w, xs, h):
    def run(w):
        def step(carry, x):
            a = xp.sin(carry["b"] @ w) * x["scale"] + x["row"]
            return {"a": a, "b": carry["a"], "n": carry["n"] + 1}, (a.sum(0), None, carry["n"] * w[0])

        last, ys = lax.scan(step, {"a": h, "b": 2 * h, "n": 0}, {"row": xs, "scale": xs[:, 0, 0]})
        return last["b"][0], ys

    return run(w), api.jacrev(run)(w), api.jacfwd(run)(w)


@program(W, U, TOKENS, H0)
def embeddings(api, lax, xp, w, table, tokens, h):
    def loss(w, table):
        return lax.scan(lambda h, row: (xp.tanh(h @ w + table[row]), None), h, tokens)[0].sum()

    return api.grad(loss, (0, 1))(w, table)


@program(W, XS, H0)
def nested_loops(api, lax, xp, w, xs, h):
    def loss(w, xs):
        def step(h, x):
            h = lax.fori_loop(1, 4, lambda i, h: xp.sin(h @ w) + x / i, h)
            return lax.cond(x.sum() > 0, lambda h: h * x, lambda h: h @ w, h), h.sum()

        last, sums = lax.scan(step, h, xs)
        return last.sum() + (sums**2).sum()

    return api.value_and_grad(loss, (0, 1))(w, xs), api.jvp(loss, (w, xs), (w, xs))


@program(W, XS, H0)
def carries_that_are_reset_swapped_or_stopped(api, lax, xp, w, xs, h):
    def loss(w, h):
        def step(carry, x):
            a, b, c, d = carry
            return (b, a * x + c, xp.ones_like(c), lax.stop_gradient(d * a) + d @ w), (x, w, a)

        last, ys = lax.scan(step, (h, h * h, h, h), xs)
        return sum((each**2).sum() for each in (*last, *ys))

    return api.value_and_grad(loss, (0, 1))(w, h)


@program(XS)
def rows_read_and_written(api, lax, xp, xs):
    def run(xs):
        def swap(i, x):
            old = x[i]
            return x.at[i].set(x[i - 1] * old).at[i - 1].add(old)

        return lax.fori_loop(1, T, swap, xs)

    return run(xs), api.grad(lambda xs: (run(xs) ** 2).sum())(xs)


@program(H0)
def stencil(api, lax, xp, u):
    def run(u, rate):
        return lax.fori_loop(0, 7, lambda _, u: u.at[1:-1].add(rate * (u[2:] - 2 * u[1:-1] + u[:-2])), u, unroll=3)

    return run(u, 0.1), api.grad(lambda u, rate: (run(u, rate) ** 2).sum(), (0, 1))(u, 0.1)


def conjugate_gradients(lax, multiply, dot, b):
    def step(state):
        x, r, p, count = state
        q = multiply(p)
        alpha = dot(r, r) / dot(p, q)
        left = r - alpha * q
        return x + alpha * p, left, left + dot(left, left) / dot(r, r) * p, count + 1

    x, _, _, count = lax.while_loop(lambda state: dot(state[1], state[1]) > 1e-20, step, (0 * b, b, b, 0))
    return x, count


@program(H0 @ H0.T + np.eye(B), H0)
def solves(api, lax, xp, a, columns):
    def solve(b):
        return conjugate_gradients(lax, lambda p: a @ p, xp.vdot, b)

    return solve(columns[:, 0]), api.vmap(solve, in_axes=1)(columns)


@program(np.array([2.0, 30.0, 1.0, 900.0]))
def mapped_conditions(api, lax, xp, values):
    def root(a):
        return lax.while_loop(lambda x: abs(x * x - a) > 1e-3, lambda x: (x + a / x) / 2, a)

    def partial_sum(n):
        return lax.fori_loop(0, n, lambda i, total: total + values[i] * n, 0.0)

    def beyond(n):
        return lax.while_loop(lambda s: s[0] < B, lambda s: (s[0] + 1, s[1] + values[s[0]]), (n, 0.0))

    counts = xp.arange(B + 1)
    return (
        api.vmap(root)(values),
        api.jacfwd(api.vmap(root))(values),
        *(api.vmap(f)(counts) for f in (partial_sum, beyond)),
    )


@program(W, U, BIAS, XS, H0)
def mapped_scans(api, lax, xp, w, u, bias, xs, h):
    def loss(w, xs):
        return rnn(lax, xp, w, u, bias, xs, h[0])

    each = api.vmap(api.grad(loss), in_axes=(None, 1))(w, xs)
    return each, api.grad(lambda w: api.vmap(loss, in_axes=(None, 1))(w, xs).sum())(w)


@program(np.array([4.0, -1.0, 9.0, -3.0]), np.array(2.0))
def mapped_branches(api, lax, xp, values, scale):
    def root(scale, x):
        return lax.cond(x > 0, lambda x: scale * xp.sqrt(x), lambda x: -x, x)

    def total(scale, values):
        return api.vmap(root, in_axes=(None, 0))(scale, values).sum()

    shared = api.vmap(lambda x: lax.cond(scale * 2 > 0, lambda: (x * scale, scale), lambda: (scale, scale)))(values)
    branches = [xp.sin, xp.cos, lambda x: x * scale]
    switched = api.vmap(lambda i, x: lax.switch(i, branches, x))(xp.arange(B) - 1 + (values > 0), values)
    return api.value_and_grad(total, (0, 1))(scale, values), shared, switched, lax.switch(7, branches, values)


@program(XS.astype(np.float32))
def python_numbers(api, lax, xp, xs):
    total = lax.scan(lambda total, x: (total + x.max(), total), 0, xs)
    decayed = lax.fori_loop(0, 3, lambda i, x: x * (0.5 / (1 + i)) + i, xs)
    chosen = lax.cond(xs.max() > 0, lambda a: xs.max() * a, lambda a: xs.min(), 2.0)
    return (
        total,
        decayed,
        chosen,
        lax.scan(lambda c, _: (c + 1, c), 0, length=0),
        lax.fori_loop(3, 1, lambda i, x: -x, xs),
    )


@program(W, XS)
def sorts_and_custom_rules(api, lax, xp, w, xs):
    @api.custom_jvp
    def doubled_slope(x):
        return xp.sin(x)

    doubled_slope.defjvps(lambda t, y, x: 2 * t * xp.cos(x))

    def loss(w):
        return lax.scan(lambda c, x: (c + doubled_slope(xp.sort(x @ w * c, axis=0)).cumsum(1).max(), c), 1.0, xs)[
            1
        ].sum()

    return api.value_and_grad(loss)(w)
