import numpy as np
import pytest

import sharded as sh
from sharded import NamedSharding, P
from tests.harness import counted, use

VALUE = np.arange(7 * 5).reshape(7, 5)
SPECS = [P(), P("a"), P(None, "b"), P("a", "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))]


@pytest.fixture
def mesh():
    use(6, block_bytes=32)
    return sh.make_mesh((2, 3), ("a", "b"))


def test_mesh_has_the_attributes_of_jax(mesh):
    assert (mesh.shape, mesh.axis_names, mesh.size) == ({"a": 2, "b": 3}, ("a", "b"), 6)
    assert mesh.device_ids.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert mesh == sh.Mesh(np.array(sh.devices()).reshape(2, 3), ("a", "b"))


@pytest.mark.parametrize("target", SPECS)
@pytest.mark.parametrize("source", SPECS)
def test_device_put_between_any_two_shardings(mesh, source, target):
    sharding = NamedSharding(mesh, target)
    x = sh.device_put(sh.device_put(VALUE, NamedSharding(mesh, source)), sharding)
    assert x.sharding == sharding and x.committed
    assert {shard.device: shard.index for shard in x.addressable_shards} == sharding.devices_indices_map(x.shape)
    shards = x.global_shards
    for shard, data in zip(shards, sh.device_get([shard.data for shard in shards])):
        np.testing.assert_array_equal(data, VALUE[shard.index])


def test_shards_may_be_uneven_or_empty(mesh):
    x = sh.device_put(VALUE, NamedSharding(mesh, P(None, ("b", "a"))))
    assert [shard.data.shape[1] for shard in x.addressable_shards] == [1, 1, 1, 1, 1, 0]
    assert [shard.index[1].start for shard in x.addressable_shards] == [0, 2, 4, 1, 3, 5]
    assert x.sharding.shard_shape((7, 5)) == (7, 1)


def test_a_shard_is_on_its_device_and_costs_no_transfer(mesh):
    x = sh.device_put(VALUE, NamedSharding(mesh, P("a")))
    assert [shard.replica_id for shard in x.addressable_shards] == [0, 1, 2, 0, 1, 2]
    data = x.addressable_data(4)
    assert data.sharding == sh.SingleDeviceSharding(sh.devices()[4]) and data.device is sh.devices()[4]
    assert counted(data.block_until_ready).bytes_moved == 0


def test_results_follow_their_operands(mesh):
    x = sh.device_put(VALUE, NamedSharding(mesh, P("a", "b")))
    assert (x + VALUE).sharding.spec == P("a", "b")
    assert x.T.sharding.spec == P("b", "a")
    assert x.sum(axis=0).sharding.spec == P("b")
    assert x.sum().is_fully_replicated and x.sum().device == x.device
    column = sh.device_put(VALUE[:, :1], NamedSharding(mesh, P("b")))
    assert (column + x).sharding.spec == P("a", "b"), "the larger operand wins"


def test_new_arrays_split_only_above_the_threshold():
    use(4, split_above=1000)
    assert sh.zeros(125).is_fully_replicated and not sh.zeros(125).committed
    assert sh.zeros((3, 9, 40)).sharding.shard_shape((3, 9, 40)) == (3, 3, 40)
    assert sh.zeros((2, 3, 2), "U100").sharding.shard_shape((2, 3, 2)) == (2, 1, 2)
    assert not sh.zeros((8, 200)).sum(axis=0).is_fully_replicated, "a large result stays split"


def test_operands_committed_to_different_devices_are_refused(mesh):
    first, second = (sh.device_put(VALUE, device) for device in sh.devices()[:2])
    with pytest.raises(ValueError, match=r"\[0\] and \[1\].*device_put"):
        first + second
    assert (first + sh.asarray(VALUE)).device is sh.devices()[0]


def test_a_callback_makes_each_shard(mesh):
    x = sh.make_array_from_callback(VALUE.shape, NamedSharding(mesh, P("b")), lambda index: VALUE[index].astype("f4"))
    assert x.dtype == "f4" and x.sharding.spec == P("b")
    np.testing.assert_array_equal(x, VALUE)
    wrong = sh.make_array_from_callback((6,), NamedSharding(mesh, P("b")), lambda index: np.zeros(5))
    with pytest.raises(ValueError, match=r"shape \(5,\), where \(2,\) was expected"):
        wrong.block_until_ready()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda mesh: NamedSharding(mesh, P("c")), "unknown mesh axis 'c'"),
        (lambda mesh: NamedSharding(mesh, P("a", "a")), "more than once"),
        (lambda mesh: sh.device_put(np.ones(3), NamedSharding(mesh, P("a", "b"))), "only 1 dimensions"),
        (lambda mesh: sh.make_mesh((4, 2), ("a", "b")), "needs 8 devices, but there are 6"),
        (lambda mesh: sh.make_mesh((2, 3), ("a",)), "needs 2 axis names"),
        (lambda mesh: sh.ones((2, 3)) + sh.ones(4), r"shapes \(2,3\) \(4,\)"),
    ],
)
def test_mistakes_are_named_at_the_call(mesh, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(mesh)
