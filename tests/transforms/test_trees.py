"""`sh.tree`, and dataclasses and registered classes in every function that takes a tree."""

import collections
import dataclasses
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest

import sharded as sh
from sharded import P

pytestmark = pytest.mark.usefixtures("mesh")
X = np.arange(8.0)
Point = collections.namedtuple("Point", "x y")


@dataclass
class Plain:
    w: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Strict:
    w: Any
    name: str = "layer"
    activation: Callable = abs
    dtype: Any = np.float32
    heads: int = field(default=2, metadata={"static": True})
    bias: Any = None
    length: int = field(init=False, metadata={"static": True})

    def __post_init__(self):
        object.__setattr__(self, "length", len(self.w))  # raises for a leaf that stands in


@dataclass(eq=False)
class Module:
    w: Any

    def __post_init__(self):
        self.note = "kept"

    def __call__(self, x):
        return self.w * x


@sh.tree.register_pytree_node_class
class Registered:
    def __init__(self, w, tag="a"):
        self.w, self.tag = w, tag

    def tree_flatten(self):
        return (self.w,), self.tag

    @classmethod
    def tree_unflatten(cls, tag, children):
        return cls(*children, tag)


@functools.partial(sh.tree.register_dataclass, data_fields=["w"], meta_fields=["size"])
@dataclass
class Told:
    w: Any
    size: int = 3


class Opaque:
    def __init__(self, w):
        self.parts = {"w": [w]}


@dataclass(frozen=True)
class Config:
    steps: int = 3


def doubled(p):
    return sh.tree.map(lambda w: 2 * w, p)


def total(p):
    return (p.w**2).sum()


def mapped(f, out=None):
    return sh.shard_map(f, in_specs=P("i"), out_specs=P("i") if out is None else out)


def with_rule(p):
    f = sh.custom_jvp(lambda p: p)
    f.defjvp(lambda primals, tangents: (primals[0], doubled(tangents[0])))
    return sh.jvp(f, [p], [p])[1]


def with_backward_rule(p):
    f = sh.custom_vjp(lambda p: p)
    f.defvjp(lambda p: (p, p), lambda kept, cotangent: (sh.tree.map(sh.add, kept, cotangent),))
    return sh.vjp(f, p)[1](p)[0]


DOUBLING = {
    "block_until_ready": lambda p: sh.block_until_ready(doubled(p)),
    "device_get": lambda p: sh.device_get(doubled(p)),
    "device_put": lambda p: sh.device_put(doubled(p), sh.tree.map(lambda _: P("j"), p)),
    "constraint": lambda p: sh.with_sharding_constraint(doubled(p), P("i")),
    "jit": sh.jit(doubled, in_shardings=P("i"), out_shardings=P("j")),
    "replay": lambda p: [f := sh.jit(doubled, replay=True), f(doubled(p)), f(p)][-1],
    "grad": sh.grad(total),
    "jacfwd": sh.jacfwd(total),
    "jacrev": sh.jacrev(total),
    "jvp": lambda p: sh.jvp(doubled, [p], [p])[1],
    "vjp": lambda p: sh.vjp(doubled, p)[1](p)[0],
    "custom_jvp": with_rule,
    "custom_vjp": with_backward_rule,
    "checkpoint": sh.grad(lambda p: total(sh.checkpoint(doubled)(p)) / 4),
    "stop_gradient": lambda p: sh.stop_gradient(doubled(p)),
    "vmap": sh.vmap(doubled),
    "shard_map": lambda p: mapped(doubled)(p),
    "psum": lambda p: sh.shard_map(lambda p: sh.psum(p, "i"), in_specs=P(), out_specs=P())(p),
    "all_gather": lambda p: mapped(lambda p: sh.all_gather(doubled(p), "i", tiled=True, to="invarying"), P())(p),
    "carry": lambda p: sh.scan(lambda c, _: (doubled(c), None), p, length=1)[0],
    "stack": lambda p: sh.scan(lambda c, x: (c, doubled(x)), 0, p)[1],
    "fori_loop": lambda p: sh.fori_loop(0, 1, lambda i, c: doubled(c), p),
    "while_loop": lambda p: sh.while_loop(lambda c: c.w[1] < 2, doubled, p),
    "cond": lambda p: sh.cond(p.w[1] > 0, doubled, lambda p: p, p),
}


@pytest.mark.parametrize("kind", [Plain, Strict, Module, Registered, Told])
def test_every_function_takes_a_class(kind):
    for name, function in DOUBLING.items():
        result = function(given := kind(w=sh.device_put(X, P("i"))))
        assert sh.tree.structure(result) == sh.tree.structure(given), name
        np.testing.assert_array_equal(result.w, 2 * X, name)
        assert kind is not Module or result.note == "kept"
    pending = kind(w=sh.ones(8, device=P("i")) * 2)
    assert sh.explain(pending).stages
    assert not sh.explain(sh.compute(pending)).stages
    assert type(sh.device_get(pending).w) is np.ndarray
    with sh.scope() as scope:
        kept = scope.keep(kind(w=sh.ones(8)))
    assert kept.w.sum() == 8


@pytest.mark.parametrize("holder", [Opaque, lambda w: collections.UserDict(w=w)])
def test_an_unregistered_class_is_refused_by_name(holder):
    hidden = holder(sh.ones(8))
    transforms = sh.grad(total), sh.vmap(total), mapped(total), lambda p: sh.fori_loop(0, 1, lambda i, c: c, p)
    for function in (sh.device_put, *transforms):
        with pytest.raises(TypeError, match=f"{type(hidden).__name__} holds.*register_pytree_node"):
            function({"a": hidden})


def test_the_arrays_in_an_unregistered_class_are_not_skipped_silently():
    (gone := sh.ones(8)).delete()
    tree = {"model": Opaque([w := sh.ones(8) * 2, gone]), "loss": sh.ones(8).sum()}
    assert sh.explain(tree["model"]).stages
    assert sh.block_until_ready(tree) is tree and not sh.explain(w).stages
    with pytest.warns(UserWarning, match="Opaque stay sharded.*register_pytree_node"):
        assert sh.device_get(tree) == {"model": tree["model"], "loss": 8}


def test_a_dataclass_in_a_cycle_is_a_leaf():
    cycle = Module([x := sh.arange(8.0)])
    cycle.w.append(Module(cycle))
    assert [id(leaf) for leaf in sh.tree.leaves([x, cycle, x])] == [id(x), id(cycle), id(x)]
    assert sh.vmap(lambda cycle, row: row * len(cycle.w), (None, 0))(cycle, x).sum() == 56
    assert sh.grad(lambda x: (x.sum(), cycle), has_aux=True)(x)[1] is cycle


def test_what_has_no_arrays_passes_through():
    others = [Opaque(1), Config(), "text", sh.random.default_rng(0), total, np]
    assert all(a is b for a, b in zip(sh.device_get(others), sh.block_until_ready(others)))


def test_a_configuration_stays_itself_and_concrete():
    config, model, seen = Config(), Module(sh.ones(())), []
    model.calls = 0

    def f(x, config, model):
        seen.append(config)
        model.calls += 1
        return sum(model(x).sum() for _ in range(config.steps))

    for transformed in (sh.jit(f), sh.grad(f), sh.vmap(f, (0, None, None)), sh.jit(f, static_argnums=2, replay=True)):
        assert transformed(sh.ones(1), config, model).sum() == 3
    assert all(each is config for each in seen) and model.calls == 4


def test_a_replay_keeps_the_numbers_of_a_hashable_model_concrete():
    @dataclass(eq=False)
    class Model:
        w: Any
        shape: Any

    for shape in ((2, 4), [2, 4]):
        assert sh.jit(lambda m: m.w.reshape(m.shape), replay=True)(Model(sh.asarray(X), shape)).shape == (2, 4)


def test_a_replay_traces_again_only_for_other_static_fields():
    traced = []
    step = sh.jit(lambda p, n: traced.append(1) or (p.w * p.heads, Plain(n.w + 1)), replay=True)
    for n, heads in enumerate([2, 2, 3]):
        y, count = step(Strict(w=sh.asarray(X + n), heads=heads), Plain(n))
        assert y[0] == n * heads and count == Plain(n + 1)
    assert len(traced) == 2
    with pytest.raises(TypeError, match="unhashable static field"):
        step(Strict(w=X, heads=[]), 0)


def test_writes_to_a_frozen_dataclass_stay_inside():
    given = Strict(w=sh.zeros(2))
    assert sh.jit(lambda p: p.w.__iadd__(1))(given).sum() == 2 and given.w.sum() == 0


def test_arrays_that_post_init_adds_are_leaves_and_cached_ones_are_made_again():
    @dataclass
    class Derived:
        w: Any

        def __post_init__(self):
            self.extra = self.w + 1

        @functools.cached_property
        def square(self):
            return self.w**2

    given = Derived(sh.full((), 3.0))
    assert given.square == 9
    gradient = sh.grad(lambda p: p.square + p.extra)(given)
    assert (gradient.w, gradient.extra) == (6, 1)


def test_a_dataclass_that_is_an_array_stays_one():
    @dataclass
    class Wrapped:
        length: int

        def __array__(self, dtype=None, copy=None):
            return np.ones(self.length)

    assert sh.device_put(Wrapped(3), sh.ones(3).device).sum() == 3


def test_dicts_keep_their_class_and_order():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    items = [("b", 1), (2, 2), (None, 3), ("a", 4)]
    for kind in (dict, collections.OrderedDict, Attributes, functools.partial(collections.defaultdict, list)):
        for function in (doubled, sh.jit(doubled, replay=True)):
            result = function(given := kind(items))
            assert type(result) is type(given) and list(result.items()) == [(key, 2 * n) for key, n in items]
    assert result.default_factory is list
    last = sh.fori_loop(0, 1, lambda i, c: collections.OrderedDict(b=c["b"], a=c["a"]), {"a": 1, "b": 2})
    assert last == {"a": 1, "b": 2}


def test_leaves_and_paths_are_jaxs():
    jax = pytest.importorskip("jax")

    @functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["n"])
    @dataclass
    class Theirs:
        w: Any
        n: int

    tree = {"z": [1, (2, None)], "a": {10: 3, 9: Point(4, 5)}, "o": collections.OrderedDict(b=6, a=Theirs(7, 0))}
    for is_leaf in (None, lambda x: x is None or isinstance(x, Point)):
        assert sh.tree.leaves(tree, is_leaf) == jax.tree.leaves(tree, is_leaf)
        for options in ({}, {"simple": True, "separator": "/"}):
            ours = [sh.tree.keystr(path, **options) for path, _ in sh.tree.leaves_with_path(tree, is_leaf)]
            assert ours == [jax.tree_util.keystr(p, **options) for p, _ in jax.tree.leaves_with_path(tree, is_leaf)]
    assert sh.tree.map(lambda a, b: a + b, tree, tree) == jax.tree.map(lambda a: 2 * a, tree)
    assert sh.tree.reduce(max, tree) == 7
    assert sh.grad(total)(Theirs(sh.ones(()), 4)) == Theirs(2, 4)


def test_structures():
    leaves, structure = sh.tree.flatten({"b": [1, P("i")], "a": Plain(None)})
    assert leaves == [1, P("i")] and repr(structure) == "PyTreeDef({'a': Plain(w=None), 'b': [*, *]})"
    assert {structure} == {sh.tree.structure({"a": Plain(None), "b": [0, 0]}), pickle.loads(pickle.dumps(structure))}
    assert sh.tree.unflatten(structure, "xy") == {"b": ["x", "y"], "a": Plain(None)}
    assert sh.tree.map_with_path(lambda path, x, y: (path[0].key, y), {"k": 1}, {"k": [2]}) == {"k": ("k", [2])}
    assert sh.tree.leaves(sh.tree.map(lambda w: "adam", Strict(w=X))) == ["adam"]
    with pytest.raises(ValueError, match="2 leaves, but 1"):
        structure.unflatten([1])
    for other in ([1], (1, 2), None, 1):
        with pytest.raises(ValueError, match=r"differ at \['a'\].w: .* where there is a list of 2"):
            sh.tree.map(max, {"a": Plain([1, 2])}, {"a": Plain(other)})
    with pytest.raises(ValueError, match="size=4"):
        sh.tree.map(max, Told(1), Told(1, 4))


def test_bad_registrations():
    with pytest.raises(ValueError, match="already registered"):
        sh.tree.register_dataclass(Told)
    with pytest.raises(ValueError, match="each of"):
        sh.tree.register_dataclass(dataclasses.make_dataclass("Two", ["a", "b"]), ["a"], [])
    with pytest.raises(TypeError, match="not a dataclass"):
        sh.tree.register_dataclass(Opaque)
