"""Programs as they are written for JAX's `shard_map`."""

import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.harness import assert_same, normal, use

ALL = ("i", "j")


def squared_error(w, x, y):
    return ((x @ w - y) ** 2).mean()


@pytest.mark.parametrize(
    ("gradient", "check_vma", "factor"),
    [
        (sh.grad(lambda *args: sh.pmean(squared_error(*args), ALL)), True, 1),
        (lambda *args: sh.pmean(sh.grad(squared_error)(*args), ALL), True, 8),
        (lambda w, x, y: sh.pmean(sh.grad(squared_error)(sh.pvary(w, ALL), x, y), ALL), True, 1),
        (lambda *args: sh.pmean(sh.grad(squared_error)(*args), ALL), False, 1),
    ],
)
def test_gradient_of_a_shared_input_is_summed_if_checked(mesh, gradient, check_vma, factor):
    x, y, w = normal(64, 5), normal(64), normal(5)
    mapped = sh.shard_map(gradient, in_specs=(P(), P(ALL), P(ALL)), out_specs=P(), check_vma=check_vma)
    assert_same(mapped(w, x, y), factor * 2 * x.T @ (x @ w - y) / y.size)


def test_tensor_parallel_layers_move_only_their_sum(mesh):
    specs = {"up": P(None, "j"), "down": P("j", None), "bias": P()}
    values, x = {"up": normal(5, 16), "down": normal(16, 3), "bias": normal(3)}, normal(6, 5)

    @sh.shard_map(in_specs=(specs, P("i")), out_specs=P("i"))
    def layers(weights, x):
        return sh.psum(sh.tanh(x @ weights["up"]) @ weights["down"], "j") + weights["bias"]

    y = layers(sh.device_put(values, specs), sh.device_put(x, P("i")))
    assert [each.kind for each in sh.explain(y).collectives] == ["tree_reduce"]
    assert y.sharding == sh.NamedSharding(mesh, P("i"))
    assert_same(y, np.tanh(x @ values["up"]) @ values["down"] + values["bias"], shards=True)


def test_gradient_passes_through_gathered_weights(mesh):
    @sh.shard_map(in_specs=P(ALL), out_specs=P())
    def loss(w, x, y):
        return sh.pmean(((sh.tanh(x @ sh.all_gather(w, ALL, tiled=True)) - y) ** 2).mean(), ALL)

    w, x, y = normal(16, 3), normal(32, 16), normal(32, 3)
    gradient, hidden = sh.grad(loss)(*sh.device_put((w, x, y), P(ALL))), np.tanh(x @ w)
    assert gradient.sharding.spec == P(ALL)
    assert_same(gradient, 2 * x.T @ ((hidden - y) * (1 - hidden**2)) / y.size)


def test_product_round_a_ring(mesh):
    @sh.shard_map(in_specs=P("j"), out_specs=P("j"))
    def product(a, b):
        count, own = sh.axis_size("j"), sh.axis_index("j")
        blocks, total = a.reshape(len(a), count, -1), sh.zeros((len(a), b.shape[1]))
        for step in range(count):
            total += blocks[:, (own + step) % count] @ b
            b = sh.ppermute(b, "j", [(k, (k - 1) % count) for k in range(count)])
        return total

    assert_same(product(normal(16, 24), normal(24, 5)), normal(16, 24) @ normal(24, 5))


def test_transform_of_rows_then_columns_by_all_to_all(mesh):
    def both_ways(rows):
        columns = sh.all_to_all(rows.cumsum(axis=1), ALL, split_axis=1, concat_axis=0, tiled=True)
        return columns.T.cumsum(axis=1)

    x = normal(16, 24)
    assert_same(sh.shard_map(both_ways, in_specs=P(ALL), out_specs=P(ALL))(x), x.cumsum(1).cumsum(0).T)


@pytest.mark.parametrize("spec", [P("i", "j"), P("j"), P(None, ("j", "i")), P()])
def test_work_without_collectives_stays_on_each_device(mesh, spec):
    def centred(block):
        return sh.sort(block - block.mean(), axis=0) @ (block.T @ block)

    x = sh.device_put(normal(8, 16), spec)
    y = sh.shard_map(centred, out_specs=spec)(x)
    assert sh.explain(y).bytes_moved == 0
    for before, after in zip(x.addressable_shards, y.addressable_shards):
        block = np.asarray(before.data)
        assert_same(after.data, np.sort(block - block.mean(), axis=0) @ (block.T @ block))


def test_maps_nest_over_different_axes_and_with_vmap(mesh):
    inner = sh.shard_map(lambda x: sh.psum(x, ALL), in_specs=P(None, "j"), out_specs=P(), axis_names={"j"})
    outer = sh.shard_map(inner, in_specs=P("i"), out_specs=P(), axis_names={"i"})
    x = normal(3, 4, 8)
    assert_same(sh.vmap(outer)(x), x.reshape(3, 2, 2, 4, 2).sum((1, 3)))
    rows = sh.shard_map(sh.vmap(lambda row: sh.psum(row.sum(), "j")), in_specs=P("i", "j"), out_specs=P("i"))
    assert_same(rows(x[0]), x[0].sum(1))


def test_custom_rule_may_use_collectives(mesh):
    total = sh.custom_jvp(lambda x: sh.psum(x, "j"))
    total.defjvps(lambda t, y, x: 3 * sh.psum(t, "j"))
    mapped = sh.shard_map(total, in_specs=P("j"), out_specs=P())
    assert_same(sh.grad(lambda x: mapped(x).sum())(np.ones(8)), np.full(8, 3.0))


@pytest.mark.parametrize("reduce", [sh.psum, sh.pmax])
def test_a_reduced_empty_array_is_shared(mesh, reduce):
    assert_same(sh.shard_map(lambda x: reduce(x[:0], "j"), in_specs=P("j"), out_specs=P())(np.ones(8)), np.ones(0))


def test_axis_names_may_be_one_name(mesh):
    line = sh.make_mesh((2,), ("data",))
    total = sh.shard_map(lambda x: sh.psum(x, "data"), line, P("data"), P(), axis_names="data")
    assert_same(total(np.ones(4)), np.full(2, 2.0))


def test_a_shared_result_is_tiled_where_its_spec_splits_it(mesh):
    assert_same(sh.shard_map(lambda: sh.arange(2), in_specs=(), out_specs=P("j"))(), np.tile(np.arange(2), 4))


@pytest.mark.parametrize(
    ("function", "in_specs", "out_specs", "error", "message"),
    [
        (lambda x: x, P("j"), P(), ValueError, r"replicated over \['j'\].*psum"),
        (lambda x: x, P(ALL), P(ALL), ValueError, "does not divide over the 8 devices.*pad it to 16"),
        (lambda x: x, P("k"), P(), ValueError, "unknown mesh axis 'k'"),
        (lambda x: x, "j", P(), TypeError, "PartitionSpecs such as"),
        (lambda x: x, (P(), P()), P(), ValueError, "2 entries, but there are 1 arguments"),
        (lambda x: x.sum(), P("j"), P("j"), ValueError, "only 0 dimensions"),
        (lambda x: x if x[0] > 0 else -x, P("j"), P("j"), TypeError, "no single concrete value"),
    ],
)
def test_bad_maps_are_explained(mesh, function, in_specs, out_specs, error, message):
    with pytest.raises(error, match=message):
        sh.shard_map(function, in_specs=in_specs, out_specs=out_specs)(np.ones(12))


def test_a_mesh_is_required():
    use(8)
    with pytest.raises(ValueError, match="set_mesh"):
        sh.shard_map(lambda x: x, in_specs=P(), out_specs=P())(1.0)
