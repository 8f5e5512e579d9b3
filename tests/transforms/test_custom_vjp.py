import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.harness import assert_same


def declared(fwd, bwd):
    function = sh.custom_vjp(lambda x, y: x * y)
    function.defvjp(fwd, bwd)
    return function


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "message"),
    [
        (lambda x, y: x * y, print, TypeError, r"must return \(result, residuals\)"),
        (lambda x, y: ((x, y), None), print, TypeError, "result from the fwd .* structure"),
        (lambda x, y: (x[:1], None), print, ValueError, "result from the fwd .* shape"),
        (lambda x, y: (x * y, None), lambda _, ct: ct, TypeError, "each of the 2 arguments .* one Array"),
        (lambda x, y: (x * y, None), lambda _, ct: (ct,), TypeError, "1 of them"),
        (lambda x, y: (x * y, None), lambda _, ct: (ct.sum(), None), ValueError, "cotangent from the bwd .* shape"),
        (lambda x, y: (x * y, None), lambda _, ct: ([ct, ct], None), TypeError, "structure"),
    ],
)
def test_faulty_rules_are_named(mesh, fwd, bwd, error, message):
    with pytest.raises(error, match=message):
        sh.grad(lambda x: declared(fwd, bwd)(x, x).sum())(sh.ones(3))


def test_what_cannot_be_differentiated(mesh):
    x, function = sh.ones(3), declared(lambda x, y: (x * y, None), lambda _, ct: (ct, ct))
    with pytest.raises(TypeError, match="forward mode"):
        sh.jvp(function, (x, x), (x, x))
    with pytest.raises(TypeError, match="defvjp"):
        sh.grad(lambda x: sh.custom_vjp(sh.sin)(x).sum())(x)
    with pytest.raises(TypeError, match="closes over"):
        sh.grad(lambda w: sh.custom_vjp(lambda x: x * w)(x).sum())(x)
    with pytest.raises(ValueError, match="nondiff_argnames"):
        sh.custom_vjp(lambda x: x, nondiff_argnames=["y"])


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_fwd_draws_what_the_function_drew(form, in_a_loop):
    rng = sh.random.default_rng(0)
    noisy = sh.custom_vjp(lambda x: x * rng.random(x.shape))
    noisy.defvjp(lambda x: (x * (noise := rng.random(x.shape)), noise), lambda noise, ct: (ct * noise,))
    function = (lambda x: sh.scan(lambda _, row: (None, noisy(row)), None, x)[1]) if in_a_loop else noisy
    value, back = sh.vjp(function, sh.ones((3, 4)))
    assert_same(back(sh.ones((3, 4)))[0], np.asarray(value))
    assert len(np.unique(np.asarray(value))) == 12


def test_a_shared_argument_gets_the_sum_of_the_devices_cotangents(mesh):
    added = sh.custom_vjp(lambda x, bias, scale: x + scale * bias, nondiff_argnames=["scale"])
    added.defvjp(lambda x, bias, scale: (x + scale * bias, None), lambda scale, _, ct: (ct, scale * ct))
    x, bias = sh.ones(4), sh.ones(2)
    inside = sh.shard_map(sh.grad(lambda b, x: added(x, b, 3).sum()), in_specs=(P(), P("i")), out_specs=P())
    local = sh.shard_map(lambda b, x: added(x, b, 3), in_specs=(P(), P("i")), out_specs=P("i"))
    assert inside(bias, x).tolist() == sh.grad(lambda b: local(b, x).sum())(bias).tolist() == [6, 6]
