"""Among many devices, no device exchanges small messages with all the others."""

import pickle
from collections import Counter

import numpy as np
import pytest

import sharded as sh
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.device.context import Execution
from sharded.runtime.device.patterns.window import in_window, rotation
from sharded.runtime.driver import launch
from sharded.runtime.net.serialization import Encoded, as_bytes, decode, encode
from sharded.stages.hops import Spread, cheapest_path
from sharded.stages.limits import Limits
from tests.harness import counted, tune, use


def assigned(base, indices, updates):
    base = base.copy()
    base[indices] = updates
    return base


PLANNED = {
    "transpose": lambda xp, x, v, i: x + x.T,
    "shifted transpose": lambda xp, x, v, i: x[1:, ::-1].T[1:] + x[1:, 1:],
    "reshape": lambda xp, x, v, i: x.T.reshape(-1),
    "cumsum": lambda xp, x, v, i: xp.cumsum(v),
    "running maximum": lambda xp, x, v, i: xp.maximum.accumulate(x, 0),
    "broadcast": lambda xp, x, v, i: x / x.sum(),
    "gram": lambda xp, x, v, i: x.T @ x,
}
BY_THE_DATA = {
    "sort": lambda xp, x, v, i: xp.argsort(i, stable=True),
    "least": lambda xp, x, v, i: xp.sort(v)[:5],
    "mask": lambda xp, x, v, i: v[v > 0.5],
    "gather": lambda xp, x, v, i: v[i],
    "few points": lambda xp, x, v, i: v[np.arange(50) * 41],
    "scatter": lambda xp, x, v, i: assigned(v, i, v),
    "few updates": lambda xp, x, v, i: assigned(v, i[:30], v[:30]),
}


def operands(length):
    rng = np.random.default_rng(0)
    x = rng.random((length, length))
    return x, x.ravel(), rng.integers(0, x.size, x.size)


@pytest.fixture
def answered(monkeypatch):
    """How many messages each local device gets from its peers. They are asked as on a network, in windows."""
    counts, request = Counter(), LocalBackend.request

    def counting(backend, device, message):
        counts[device] += 1
        return request(backend, device, message)

    monkeypatch.setattr(LocalBackend, "request", counting)
    monkeypatch.setattr(LocalBackend, "gives_views", False)
    return counts


def test_four_times_the_devices_take_about_four_times_the_messages(answered):
    values, totals = operands(128), Counter()
    for devices in 16, 64:
        use(devices, split_above=1024)
        arrays = sh.block_until_ready([sh.asarray(each) for each in values])
        for name in "transpose", "cumsum", "broadcast", "gram", "sort", "mask", "gather", "scatter":
            answered.clear()
            (PLANNED | BY_THE_DATA)[name](sh, *arrays).block_until_ready()
            totals[name, devices] = answered.total()
            assert max(answered.values()) < 60 and totals[name, devices] <= 5 * totals[name, 16], (name, devices)


@pytest.mark.parametrize("shape", [(11,), (5, 2)])
def test_stops_and_trees_keep_the_values_and_the_planned_bytes(shape, answered, monkeypatch):
    def over_a_wire(backend, device, message):
        pickled, arrays = encode(request(backend, device, pickle.loads(pickle.dumps(message))))
        return decode(Encoded(pickled, list(map(as_bytes, arrays))))

    request = LocalBackend.request
    monkeypatch.setattr(LocalBackend, "request", over_a_wire)
    tune(monkeypatch, hop_messages=2, fetches=2, release_bytes=0)  # so that few devices are many
    sh.shutdown()
    use(int(np.prod(shape)), split_above=1024)
    mesh, values = sh.make_mesh(shape, ("a", "b")[: len(shape)]), operands(47)
    arrays = [sh.device_put(x, sh.NamedSharding(mesh, sh.P(*mesh.axis_names[: x.ndim]))) for x in values]
    x = sh.block_until_ready(arrays)[0]
    for name, function in (PLANNED | BY_THE_DATA).items():
        plan = sh.explain(result := function(sh, *arrays))
        assert counted(result.block_until_ready).bytes_moved == plan.bytes_moved or name in BY_THE_DATA, name
        np.testing.assert_allclose(np.asarray(result), function(np, *values), rtol=1e-12, err_msg=name)
    np.testing.assert_allclose(np.asarray(sh.fori_loop(0, 3, lambda _, c: c + c.T, x)), 4 * (values[0] + values[0].T))
    sh.shutdown()


def test_costly_keys_are_made_on_all_devices_before_few_sort_them():
    use(32, split_above=1024)
    v = operands(64)[1]
    result = sh.sort(sh.map_blocks(lambda block: block * len(block), sh.asarray(v), dtype=v.dtype))
    assert np.array_equal(np.asarray(result), np.sort(v * (v.size // 32)))
    assert len(result.sharding.device_set) == 32


def test_only_small_pieces_among_many_go_by_stops():
    def stops(devices, nbytes):
        limits = Limits(1 << 36, 8 << 20, ("host",) * devices)
        return cheapest_path(limits, nbytes, Spread((devices, 1)), Spread((1, devices))).stops

    assert stops(16, 1 << 10) == stops(64, 1 << 36) == ()
    assert stops(64, 1 << 20) == (Spread((8, 8)),) and len(stops(4096, 1 << 30)) == 3


def test_each_device_begins_with_another_owner(answered, monkeypatch):
    def noted(execution, owner, *args):
        first.setdefault(execution.device, owner)
        return begin(execution, owner, *args)

    first, begin = {}, Execution._begin
    monkeypatch.setattr(Execution, "_begin", noted)
    use(6)
    x = sh.asarray(operands(12)[0])
    (x + x.T).block_until_ready()
    assert first == {device: (device + 1) % 6 for device in range(6)}
    assert rotation(7, [0, 1, 2]) == [1, 2, 0]


def test_a_window_has_so_many_requests_out():
    sent = []
    answers = in_window((sent.append(number) or (lambda number=number: number) for number in range(9)), 3)
    assert [len(sent) - answer - 1 for answer in answers] == [3] * 6 + [2, 1, 0]


def test_a_schedule_is_pickled_once_for_all_devices(monkeypatch):
    def submit(backend, device, message):
        return plain(backend, device, pickle.loads(pickle.dumps(message)))

    plain, encoded = LocalBackend.submit, []
    monkeypatch.setattr(LocalBackend, "submit", submit)
    monkeypatch.setattr(launch, "encode", lambda value: encoded.append(value) or encode(value))
    sh.shutdown()
    use(5)
    assert int(sh.arange(100).sum()) == 4950 and len(encoded) == 1
