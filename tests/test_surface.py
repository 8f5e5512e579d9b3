"""Every member of the APIs that sharded stands in for, used along a sharded axis.

They are `jax.Array`, `jax.numpy.ufunc`, the `NDArray`s of MXNet and DJL, and `reduce_ops`. A row is an expression
over `x` (floats), `n` (integers), `z` (complex), `v` (a sorted vector) and `xp`. One that NumPy spells otherwise has
NumPy's spelling beside it.
"""

import pickle

import numpy as np
import pytest
from scipy import special

import sharded as sh
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, integers, normal

INPUTS = {
    "x": normal(7, 4),
    "n": integers(7, 4, high=4) + 1,
    "z": normal(7, 4, dtype="c16"),
    "v": np.arange(1, 6),
}

AS_IN_NUMPY = """
x.T; x.mT; z.real; z.imag; x.flat[3:20]
(n > 1).all(0); (n > 3).any(0, keepdims=True); x.argmax(0); x.argmin(0, keepdims=True)
x.max(0, None, True, 0.5, n > 1); x.min(0, initial=0, where=n > 1)
x.sum(0, 'f4', None, True, 1, n > 1); x.prod(0, initial=2); x.mean(0, where=n > 1)
x.std(0, None, None, 1, True); x.var(0, ddof=1, where=n > 0); x.cumsum(0); x.cumprod(0, 'f4')
n.argsort(0, stable=True); v.searchsorted(n, 'right'); (n > 2).nonzero(); (n % 2).choose([x, -x])
x.compress([True, False, True], 0); x.take([6, -9], 0, None, 'wrap'); x.repeat(2, 0); x.diagonal(-1); x.trace(-2)
x.T.dot(x); x.astype('f4'); x.view('i4'); x.reshape(2, 14); x.reshape((4, 7), order='F'); x.flatten('F'); x.ravel()
x[:, :1].squeeze(1); x.transpose(1, 0); x.clip(-0.5, 0.5); x.clip(max=0); x.round(1); z.conj(); z.conjugate()
x.copy(); x.swapaxes(0, 1)

xp.add.reduce(v); xp.add.accumulate(v); xp.add.reduceat(v, [0, 2]); xp.multiply.outer(v, v); xp.subtract.reduce(x)

x + n; x - n; x * n; x / n; x % n; x ** n; x // n; -x; +x; abs(x); ~n; divmod(n, 3); x.T @ n
x < n; x <= n; x > n; x >= n; n == 2; n != 2; n & 6; n | 4; n ^ 3; n << 2; n >> 1; x[5]; x[1:6:2]

xp.logical_and(n, x); xp.logical_or(n > 1, x > 0); xp.logical_xor(n > 1, x > 0); xp.logical_not(n > 1)
xp.sin(x); xp.cos(x); xp.tan(x); xp.asin(1 / n); xp.acos(1 / n); xp.atan(x); xp.atan2(x, n)
xp.sinh(x); xp.cosh(x); xp.tanh(x); xp.asinh(x); xp.acosh(n); xp.atanh(n / 5)
xp.exp(x); xp.log(n); xp.log2(n); xp.log10(n); xp.sqrt(n); xp.cbrt(x); xp.square(x); xp.sign(x); xp.abs(z)
xp.floor(x); xp.ceil(x); xp.round(x); xp.trunc(x); xp.degrees(x); xp.radians(x); xp.isnan(x); xp.isinf(x)
xp.maximum(x, 0); xp.minimum(x, n); xp.clip(x, 0, 1); xp.negative(x, out=x)
xp.sum(x, 0); xp.prod(x, 0); xp.mean(x, 0); xp.min(x, 0); xp.max(x, 0); xp.all(n, 0); xp.any(n, 0); ~n.any()
xp.count_nonzero(n > 1, 0); xp.argmax(x); xp.argmin(x); xp.cumsum(x); xp.cumprod(x, 0); xp.median(x, 0)
xp.percentile(x, 30, 0); xp.trace(x); xp.sort(x, 0); xp.argsort(x, 0); xp.unique(n % 2, True, True, True, 0)
xp.nonzero(n > 2); xp.argwhere(n > 2); xp.compress(v > 2, x, 0); x[n > 2]; xp.take(x, n)
xp.take_along_axis(x, n, 0); x[tuple(n.T[:2] - 1)]
xp.reshape(x, -1); xp.expand_dims(x, 0); xp.squeeze(x[None]); xp.transpose(x); xp.swapaxes(x, 0, 1)
xp.broadcast_to(x, (2, 7, 4)); xp.flip(x, 0); xp.rot90(x); xp.tile(x, (2, 1)); xp.repeat(v, v); xp.split(x, [2, 5])
xp.concat([x, n]); xp.stack([x, n]); xp.dot(x.T, x); xp.matmul(x[:, :, None], x[:, None]); xp.einsum('ij,ik', x, x)
xp.fft.fft(z, axis=0); xp.fft.ifft2(z); xp.fft.rfft(v); xp.linalg.inv(x[2:6]); xp.linalg.norm(x, axis=0)
xp.zeros_like(x); xp.ones_like(n); xp.full_like(x, 3); xp.copy(x); xp.frombuffer(x.tobytes()); n.astype(str)
xp.array(n); xp.asarray(n, 'f4'); xp.zeros(7); xp.ones(7); xp.full(7, 2); xp.arange(7); xp.linspace(0, 1, 7); xp.eye(7)
"""

SPELLED_OTHERWISE = {
    "x.ptp(0)": "np.ptp(x, 0)",
    "x.std(0, correction=1)": "x.std(0, ddof=1)",
    "x.sort(0, descending=True)": "np.sort(x, 0)[::-1]",
    "x.argsort(0, descending=True)": "x.argsort(0)[::-1]",
    "x.argpartition(2, 0)[2]": "x.argsort(0)[2]",
    "v.searchsorted(n, method='scan')": "v.searchsorted(n)",
    "(v > 3).nonzero(size=3, fill_value=9)": "(np.array([3, 4, 9]),)",
    "v.compress(v > 3, size=3, fill_value=9)": "np.array([4, 5, 9])",
    "v.take([1, 7], mode='fill', fill_value=9)": "np.array([2, 9])",
    "v.repeat(v, total_repeat_length=4)": "v.repeat(v)[:4]",
    "n.T.dot(n, precision='highest', preferred_element_type=float)": "1.0 * n.T @ n",
    "x.astype('f4', copy=False, device=sh.devices()[1])": "x.astype('f4')",
    "x.addressable_data(1)": "x[3:5]",
    "x.global_shards[2].data": "x[5:]",
    "x.to_device(sh.devices()[2])": "x",
    "sh.device_put(x, x.sharding).block_until_ready()": "x",
    "pickle.loads(pickle.dumps(x))": "x",
    "v.at[[4, 0]].get()": "v[[4, 0]]",
    "v.at[3:].set(0)": "np.where(v > 3, 0, v)",
    "v.at[3:].add(2)": "np.where(v > 3, v + 2, v)",
    "v.at[3:].subtract(2)": "np.where(v > 3, v - 2, v)",
    "v.at[3:].multiply(2)": "np.where(v > 3, v * 2, v)",
    "(v * 1.0).at[3:].divide(2)": "np.where(v > 3, v / 2, v)",
    "v.at[3:].power(2)": "np.where(v > 3, v ** 2, v)",
    "v.at[3:].min(4)": "np.minimum(v, 4)",
    "v.at[:2].max(2)": "np.maximum(v, 2)",
    "v.at[3:].apply(sh.negative)": "np.where(v > 3, -v, v)",
    "sh.add.at(v, 0, 100, inplace=False)": "np.array([101, 2, 3, 4, 5])",
    "sh.frompyfunc(lambda a, b: a + 2 * b, 2, 1)(x, n)": "x + 2 * n",
    "sh.frompyfunc(lambda a, b: a - b, 2, 1).accumulate(v)": "np.subtract.accumulate(v)",
    "sh.ufunc(lambda a, b: a * b, 2, 1, name='times', identity=1).reduce(v)": "v.prod()",
    "sh.reduce_ops.reduce_add(z, [0])": "z.sum(0)",
    "sh.reduce_ops.sum(z)": "z.sum()",
    "sh.reduce_ops.mean(z, [0], True)": "z.mean(0, keepdims=True)",
    "sh.reduce_ops.variance(z, [0])": "z.var(0, ddof=1)",
    "sh.reduce_ops.std(z, [0, 1], False)": "z.std()",
    "sh.reduce_ops.reduce_min(z, [0])": "z.min(0)",
    "sh.reduce_ops.reduce_max(z, [0])": "z.max(0)",
    "sh.reduce_ops.reduce_argmin(z, [0, 1])": "z.argmin()",
    "sh.reduce_ops.reduce_argmax(z, [0])": "z.argmax(0)",
    "sh.collapse(x[None], 0, 2)": "x",
    "sh.special.erfinv(1 / (n + 1))": "special.erfinv(1 / (n + 1))",
    "sh.special.logit(1 / (n + 1))": "special.logit(1 / (n + 1))",
    "sh.special.xlogy(x, n)": "special.xlogy(x, n)",
    "sh.special.logsumexp(x, 0)": "special.logsumexp(x, 0)",
    **{f"sh.special.{name}(x)": f"special.{name}(x)" for name in ("erf", "erfc", "expit", "gammaln", "digamma")},
    "sh.nn.softmax(x, 0)": "special.softmax(x, 0)",
    "sh.nn.log_softmax(x, 0)": "special.log_softmax(x, 0)",
    "sh.nn.one_hot(v, 6, 3, 1, 'f4')": "1 + 2 * np.eye(6, dtype='f4')[v]",
    "sh.nn.normalize(x, 1, 0, 1e-9)": "x / abs(x).sum(0)",
    "sh.nn.sequence_mask(x, n[:, 0], 9)": "np.where(np.arange(4) < n[:, :1], x, 9)",
    "sh.signal.stft(v, 4, 1, False, v[:4], True, True)": "np.fft.rfft([v[:4] * v[:4], v[1:] * v[:4]]).T / 2",
    "sh.view_as_complex(x[:, :2])": "x[:, 0] + 1j * x[:, 1]",
    "sh.view_as_real(z)": "np.stack([z.real, z.imag], -1)",
    "sh.sparse.from_dense(n % 2, format='coo').todense()": "n % 2",
    "sh.sparse.from_dense(n % 2, format='csr') @ x.T": "n % 2 @ x.T",
    "sh.sparse.from_dense(n % 2).sum(0)": "(n % 2).sum(0)",
    "sh.grad(lambda x: (x * sh.stop_gradient(x)).sum())(x)": "x",
    "sh.value_and_grad(lambda x: (sh.scale_gradient(x, 3) * n).sum())(x)": "((x * n).sum(), 3.0 * n)",
    "sh.jvp(sh.sin, (x,), (x,))": "(np.sin(x), x * np.cos(x))",
    "sh.vjp(sh.sin, x)[1](x)": "(x * np.cos(x),)",
}

WRITES = """
x += n; x -= n; x *= n; x /= n; x %= n; x **= n; x[...] = n; x[n > 2] = 0; x.fill(2); xp.copyto(x, n)
x[5][1] = 9; x[2:6][::2] = 9; x.reshape(-1)[11:17] = 9; x.flat[::5] = 9
xp.put(x, v * 5, v); x.put([0, 27], 9); xp.put_along_axis(x, n[:1], 9, 0); xp.add.at(x, v // 2, 1); xp.sign(x, out=x)
"""

PYTHON_VALUES = """
x.shape; x.dtype; x.ndim; x.size; x.itemsize; x.nbytes; x.flags.writeable; x.item(22); x.tolist(); x.tobytes(); str(x)
bool(xp.array_equal(x, x + 0)); bool(xp.allclose(x, x + 1)); xp.shape(x); xp.size(x); xp.ndim(x); xp.empty(7).shape
xp.empty_like(x).shape; (xp.add.nin, xp.add.nout, xp.add.nargs, xp.add.identity)
"""


def rows(table):
    return [row.strip() for row in table.replace("\n", ";").split(";") if row.strip()]


def names(xp, place):
    modules = {"xp": xp, "np": np, "sh": sh, "pickle": pickle, "special": special}
    return modules | {name: place(x) for name, x in INPUTS.items()}


@pytest.mark.parametrize(("ours", "numpys"), [*((row, row) for row in rows(AS_IN_NUMPY)), *SPELLED_OTHERWISE.items()])
def test_result(put, ours, numpys):
    assert_same(eval(ours, names(sh, put)), eval(numpys, names(np, np.copy)))


@pytest.mark.parametrize("statement", rows(WRITES))
def test_write(put, statement):
    exec(statement, ours := names(sh, put))
    exec(statement, numpys := names(np, np.copy))
    assert_same(ours["x"], numpys["x"], shards=True)


@pytest.mark.parametrize("expression", rows(PYTHON_VALUES))
def test_python_value(put, expression):
    assert eval(expression, names(sh, put)) == eval(expression, names(np, np.copy))


def test_placement_attributes(put):
    x = put(INPUTS["x"])
    assert (x.committed, x.is_fully_addressable, x.is_fully_replicated) == (True, True, False)
    assert (x.sharding.spec, x.device) == (sh.P("a"), sh.ones(1).device)
    shard = x.addressable_shards[1]
    assert (shard.device, shard.index, shard.replica_id) == (sh.devices()[1], (slice(3, 5), slice(None)), 0)
    assert shard.data.device is shard.device


def test_arrays_are_neither_constructed_from_data_nor_hashed(put):
    with pytest.raises(TypeError, match="asarray"):
        sh.Array([1.5])
    with pytest.raises(TypeError, match="unhashable"):
        hash(put(INPUTS["x"]))


def test_lifetime_members(put):
    with sh.scope() as s, put(INPUTS["x"]) as x:
        y = s.keep(x * 2)
        y.name = "doubled"
        y.copy_to_host_async()
        assert y.delete_inputs(keep=[x]).on_device_size_in_bytes() == x.nbytes
    assert x.is_deleted()
    assert [each.created_at for each in sh.live_arrays() if each.name == "doubled"] == [y.created_at]


def test_scope_members(put):
    x, y = put(INPUTS["x"]), put(INPUTS["n"])
    with sh.scope() as s:
        s.attach(x)
        s.borrow(y)
        free = y + 1
        s.detach(free)
        assert (x.scope, y.scope, free.scope) == (s, s, None)
    assert [each.is_deleted() for each in (x, y, free)] == [True, False, False]
    free.delete()
    assert free.is_deleted()


def test_gradient_members(put):
    x = put(INPUTS["x"])
    x.requires_grad = True
    assert x.grad is None
    (x * x).sum().backward()
    assert_same(x.grad, 2 * INPUTS["x"])


@pytest.mark.parametrize("name", ["reduce_add", "sum", "mean", "variance", "std"])
def test_derivatives_of_reduce_ops(put, name):
    axes = [] if name == "sum" else [[0]]
    check_derivatives(lambda z: (getattr(sh.reduce_ops, name)(z, *axes),), [INPUTS["z"]], 1, put)


def test_sparse_members(put):
    s = sh.sparse.from_dense(put(INPUTS["n"] % 2))
    assert (s.format, sh.sparse.issparse(s), type(s.data)) == ("csr", True, sh.Array)
