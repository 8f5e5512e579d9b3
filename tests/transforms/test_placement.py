import contextlib
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.harness import assert_same, counted, normal, use

X = normal(8, 12)


def test_set_mesh_lasts_for_its_block(mesh):
    other = sh.make_mesh((8,), ("all",))
    with sh.set_mesh(other):
        assert sh.zeros(8, device=P("all")).sharding == sh.NamedSharding(other, P("all"))
    assert sh.device_put(X, P("j")).sharding == sh.NamedSharding(mesh, P("j"))
    with sh.set_mesh(None), pytest.raises(ValueError, match="set_mesh"):
        sh.device_put(X, P("j"))
    with pytest.raises(TypeError, match="takes a Mesh"):
        sh.set_mesh(P("j"))


def mesh_in_force():
    return sh.zeros(8, device=P()).sharding.mesh


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def meshes(stopped):
    use(8)
    return [sh.make_mesh((8,), (name,)) for name in "abc"]


def test_a_plain_set_mesh_reaches_every_thread_and_a_block_only_its_own(meshes):
    a, b, c = meshes
    in_another_thread(lambda: sh.set_mesh(a))
    with sh.set_mesh(b):
        assert (mesh_in_force(), in_another_thread(mesh_in_force)) == (b, a)
        sh.set_mesh(c)
        assert (mesh_in_force(), in_another_thread(mesh_in_force)) == (c, a)
    assert mesh_in_force() == a
    with sh.set_mesh(b):
        in_another_thread(lambda: sh.set_mesh(c))
        assert mesh_in_force() == b
    assert mesh_in_force() == c


def test_no_thread_sees_the_mesh_of_a_block_even_as_it_begins(meshes):
    a, b, _ = meshes
    seen = set()
    sh.set_mesh(a)
    sys.setprofile(lambda *event: seen.add(in_another_thread(mesh_in_force)))
    try:
        with sh.set_mesh(b):
            pass
    finally:
        sys.setprofile(None)
    assert seen == {a}


def test_settings_that_are_entered_later_leave_the_programs_mesh_alone(meshes):
    a, b, c = meshes
    sh.set_mesh(a)
    first, second = sh.set_mesh(b), in_another_thread(lambda: sh.set_mesh(c))
    with contextlib.ExitStack() as stack:
        stack.enter_context(first)
        assert in_another_thread(second.__enter__) == c
        assert (mesh_in_force(), in_another_thread(mesh_in_force)) == (b, a)
    assert mesh_in_force() == a


def test_shutdown_forgets_the_programs_mesh_under_a_block(meshes):
    sh.set_mesh(meshes[0])
    with sh.set_mesh(meshes[1]):
        sh.shutdown()
        use(8)
        with pytest.raises(ValueError, match="set_mesh"):
            mesh_in_force()


@pytest.mark.parametrize("move", [sh.reshard, sh.with_sharding_constraint])
def test_resharding_a_tree_falls_back_on_each_arrays_mesh(mesh, move):
    x = sh.device_put(X, P("j"))
    with sh.set_mesh(None):
        moved = move({"a": x, "b": x}, {"a": P(None, "i"), "b": sh.NamedSharding(mesh, P())})
    assert [each.sharding.spec for each in moved.values()] == [P(None, "i"), P()]
    assert_same(moved["a"], X, shards=True)


@pytest.mark.parametrize("spec", [P("i", "j"), P(None, ("j", "i")), P("j"), P()])
def test_an_array_from_its_shards_moves_nothing(mesh, spec):
    sharding, x = sh.NamedSharding(mesh, spec), X[:7, :6]
    parts = [sh.device_put(x[index], device) for device, index in sharding.devices_indices_map(x.shape).items()]
    whole = sh.make_array_from_single_device_arrays(x.shape, sharding, parts[::-1])
    if not any(shard.replica_id for shard in whole.addressable_shards):
        assert counted(whole.block_until_ready).bytes_moved == 0
    assert whole.sharding == sharding
    assert_same(whole, x, shards=True)
    with pytest.raises(ValueError, match="one array on each of the devices"):
        sh.make_array_from_single_device_arrays(x.shape, sharding, parts[1:])
    with pytest.raises(ValueError, match="must have shape"):
        sh.make_array_from_single_device_arrays(X.shape, sharding, parts)


def test_jit_places_arguments_and_results(mesh):
    @sh.jit(in_shardings=(P("j"), None), out_shardings=(None, P(None, "i")), static_argnums=1, donate_argnums=0)
    def function(x, name, scale):
        return getattr(sh, name)(x), x * scale

    first, second = function(X, "sin", 2)
    assert (first.sharding.spec, second.sharding.spec) == (P("j"), P(None, "i"))
    assert_same((first, second, sh.grad(sh.jit(sh.sum))(X)), (np.sin(X), 2 * X, np.ones_like(X)))


@pytest.mark.parametrize("names", ["name", ("name",)])
def test_jit_finds_static_arguments_by_name(mesh, names):
    @sh.jit(in_shardings=(P("j"),), static_argnames=names)
    def function(name, x):
        return getattr(sh, name)(x)

    assert function("sin", X).sharding.spec == P("j")
    assert sh.jit(function.__wrapped__, static_argnames=names, device=sh.devices()[1])("sin", X).device.id == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x, **options: xp.ones((4, 4), **options),
        lambda xp, x, **options: xp.zeros_like(x, **options),
        lambda xp, x, **options: xp.asarray(X, **options),
        lambda xp, x, **options: xp.arange(9, **options),
        lambda xp, x, **options: x.reshape(12, 8, **options),
        lambda xp, x, **options: x.ravel(**options),
        lambda xp, x, **options: xp.repeat(x, 2, axis=0, **options),
        lambda xp, x, **options: xp.broadcast_to(x, (4, 8, 12), **options),
        lambda xp, x, **options: xp.einsum("ij,kj->ik", x, x, **options),
        lambda xp, x, **options: xp.percentile(x, 30, axis=0, **options),
        lambda xp, x, **options: X[[1, 5, 1]] if xp is np else x.at[np.array([1, 5, 1])].get(**options),
    ],
)
def test_out_sharding_places_the_result(mesh, call):
    result = call(sh, sh.device_put(X, P("i")), out_sharding=P("j"))
    assert result.sharding == sh.NamedSharding(mesh, P("j"))
    assert_same(result, call(np, X), shards=True)


def test_out_sharding_scatters_a_product(mesh):
    a, b = sh.device_put((normal(8, 64), normal(64, 12)), (P(None, "j"), P("j")))
    product = sh.matmul(a, b, out_sharding=P("j"))
    assert [each.kind for each in sh.explain(product).collectives] == ["reduce_scatter"]
    assert "out_sharding" in inspect.signature(sh.matmul).parameters
    with pytest.raises(ValueError, match="in place of device"):
        sh.ones(4, device=P(), out_sharding=P())


def test_transforms_run_on_ray():
    use(2, "ray", block_bytes=96)
    mesh = sh.make_mesh((2,), ("i",))
    doubled = sh.custom_jvp(lambda x: 2 * x)
    doubled.defjvps(lambda t, y, x: 2 * t)

    @sh.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P())
    def loss(x):
        swapped = sh.ppermute(doubled(x), "i", [(0, 1), (1, 0)])
        return sh.psum((sh.all_gather(swapped, "i") ** 2).sum(), "i")

    assert_same(sh.grad(loss)(X), 16 * X)
    assert_same(sh.vmap(lambda row: sh.map_blocks(np.square, row))(X), X * X)


def test_shutdown_forgets_the_mesh(mesh):
    use(3)
    assert sh.reshard(sh.ones(6), P()).is_fully_replicated
