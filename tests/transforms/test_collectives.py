import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, counted, normal, use

N = 8
RING = [(k, (k + 1) % N) for k in range(N)]
SOME = [(0, 5), (3, 0), (2, 1), (1, 2), (7, 7)]


def permuted(x, pairs):
    result = np.zeros_like(x)
    for source, destination in pairs:
        result[destination] = x[source]
    return result


def repeated(x):
    return np.stack([x] * N)


# The collective on one instance's (8, 16), and its effect on all instances' (8, 8, 16).
COLLECTIVES = {
    "psum": (sh.psum, lambda x: repeated(x.sum(0))),
    "pmean": (sh.pmean, lambda x: repeated(x.mean(0))),
    "pmax": (sh.pmax, lambda x: repeated(x.max(0))),
    "pmin": (sh.pmin, lambda x: repeated(x.min(0))),
    "all_gather": (lambda x, name: sh.all_gather(x, name, axis=1), lambda x: repeated(x.swapaxes(0, 1))),
    "all_gather_tiled": (
        lambda x, name: sh.all_gather(x, name, axis=-1, tiled=True),
        lambda x: repeated(np.concatenate(x, 1)),
    ),
    "psum_scatter": (sh.psum_scatter, lambda x: x.sum(0)),
    "psum_scatter_tiled": (
        lambda x, name: sh.psum_scatter(x, name, scatter_dimension=1, tiled=True),
        lambda x: np.stack(np.split(x.sum(0), N, 1)),
    ),
    "all_to_all": (lambda x, name: sh.all_to_all(x, name, 0, 1), lambda x: x.transpose(1, 2, 0)),
    "all_to_all_tiled": (
        lambda x, name: sh.all_to_all(x, name, 1, 0, tiled=True),
        lambda x: np.stack(np.split(np.concatenate(x), N, 1)),
    ),
    "ring": (lambda x, name: sh.ppermute(x, name, RING), lambda x: permuted(x, RING)),
    "some_pairs": (lambda x, name: sh.ppermute(x, name, SOME), lambda x: permuted(x, SOME)),
    "axis_index": (lambda x, name: x * sh.axis_index(name), lambda x: x * np.arange(N)[:, None, None]),
}


def on_devices(function, names, shape):
    mesh = sh.make_mesh(shape, sorted(names))
    return sh.shard_map(lambda x: function(x[0], names)[None], mesh=mesh, in_specs=P(names), out_specs=P(names))


MAPS = {
    "one_axis": lambda function: on_devices(function, ("i",), (8,)),
    "two_axes": lambda function: on_devices(function, ("j", "i"), (2, 4)),
    "vmap": lambda function: sh.vmap(lambda x: function(x, "i"), axis_name="i"),
}


@pytest.mark.parametrize("mapping", MAPS)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collective_gives_numpys_answer(name, mapping):
    use(N)
    function, reference = COLLECTIVES[name]
    x = normal(N, N, 16)
    assert_same(MAPS[mapping](function)(x), reference(x))


@pytest.mark.parametrize("name", COLLECTIVES)
def test_derivatives_outside_and_inside_the_map_agree(name):
    use(N)
    function, x = COLLECTIVES[name][0], normal(N, N, 16)
    mapped = MAPS["two_axes"](function)
    check_derivatives(lambda x: (mapped(x),), [x], order=1)

    def loss(x, names):
        return sh.psum(sh.sin(function(x, names) + x[0, 0]).sum(), names)

    outside = sh.grad(lambda x: MAPS["one_axis"](loss)(x)[0])(x)
    assert_same(MAPS["two_axes"](sh.grad(loss))(x), np.asarray(outside))


SHARD = N * 16 * 8
TRAFFIC = {
    "psum": ({"tree_reduce", "broadcast"}, 2 * (N - 1) * SHARD),
    "all_gather": ({"all_gather"}, N * (N - 1) * SHARD),
    "all_gather_tiled": ({"all_gather"}, N * (N - 1) * SHARD),
    "psum_scatter": ({"reduce_scatter"}, (N - 1) * SHARD),
    "psum_scatter_tiled": ({"reduce_scatter"}, (N - 1) * SHARD),
    "all_to_all": ({"all_to_all"}, (N - 1) * SHARD),
    "all_to_all_tiled": ({"all_to_all"}, (N - 1) * SHARD),
    "ring": ({"permute"}, N * SHARD),
    "some_pairs": ({"permute"}, 4 * SHARD),
    "axis_index": (set(), 0),
}


@pytest.mark.parametrize("names", [("i",), ("j", "i")])
@pytest.mark.parametrize("name", TRAFFIC)
def test_plan_names_the_collective_and_counts_its_bytes(name, names):
    use(N)
    shape = (8,) if len(names) == 1 else (2, 4)
    x = sh.device_put(normal(N, N, 16), sh.NamedSharding(sh.make_mesh(shape, sorted(names)), P(names)))
    y = on_devices(COLLECTIVES[name][0], names, shape)(x)
    plan = sh.explain(y)
    assert ({each.kind for each in plan.collectives}, plan.bytes_moved) == TRAFFIC[name]
    assert counted(y.block_until_ready).bytes_moved == plan.bytes_moved


def test_gradient_of_a_gathered_weight_is_scattered(mesh):
    @sh.shard_map(in_specs=P("j"), out_specs=P())
    def loss(w, x):
        return sh.psum(sh.tanh(x @ sh.all_gather(w, "j", tiled=True)).sum(), "j")

    w, x = sh.device_put((normal(16, 3), normal(32, 16)), P("j"))
    assert [each.kind for each in sh.explain(sh.grad(loss)(w, x)).collectives] == ["all_gather", "reduce_scatter"]


def test_many_devices_run_a_psum_from_a_graph_of_fixed_size():
    use(512)
    mesh = sh.make_mesh((512,), ("i",))
    total = sh.shard_map(lambda: sh.psum(sh.axis_index("i"), "i"), mesh=mesh, in_specs=(), out_specs=P())()
    assert len(sh.explain(total).stages) < 10
    assert int(total) == 511 * 256


def test_python_numbers_stay_concrete(mesh):
    sizes = []
    sh.shard_map(lambda: sizes.extend([sh.psum(1, "j"), sh.axis_size(("i", "j"))]), in_specs=(), out_specs=P())()
    assert sizes == [4, 8]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: sh.psum(x, "k"), NameError, r"unbound axis name 'k'.*\['i', 'j'\]"),
        (lambda x: sh.ppermute(x, "j", [(0, 1), (2, 1)]), ValueError, "distinct sources and destinations"),
        (lambda x: sh.ppermute(x, "j", [(0, 4)]), ValueError, r"range\(4\)"),
        (lambda x: sh.psum_scatter(x, "j", tiled=True), ValueError, "a multiple of the 4"),
        (lambda x: sh.all_to_all(x, "j", 0, 0), ValueError, "tiled=True"),
    ],
)
def test_bad_arguments_are_named(mesh, function, error, message):
    with pytest.raises(error, match=message):
        sh.shard_map(function, in_specs=P("j"), out_specs=P("j"))(np.ones(8))
