import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sharded.runtime.backends.ray import placement, starting
from sharded.runtime.backends.ray.placement import Host, spread

HOSTS = [Host(name, name, ("", 0), cpus, 2**30) for name, cpus in zip("habc", (0, 4, 1, 2))]


@pytest.mark.parametrize(
    ("devices", "memory_limit", "expected"),
    [(None, None, "aaaabcc"), (3, None, "abc"), (5, None, "aabcc"), (None, 2**29, "aabcc")],
)
def test_devices_spread_evenly_and_stay_adjacent(devices, memory_limit, expected):
    assert "".join(host.name for host in spread(HOSTS, devices, memory_limit)) == expected


@pytest.mark.parametrize(("devices", "memory_limit", "room"), [(8, None, 7), (4, 2**30, 3), (None, 2**31, 0)])
def test_too_few_resources_are_counted(devices, memory_limit, room):
    with pytest.raises(RuntimeError, match=rf"room for {room}, with 7 CPU\(s\) and 4,096 MiB"):
        spread(HOSTS, devices, memory_limit)


def test_a_dead_node_that_ray_still_lists_gets_no_device_and_is_not_waited_for(monkeypatch, caplog):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        dead = replace(HOSTS[1], ray_address=unheard.getsockname())
        monkeypatch.setattr(placement, "live_hosts", lambda: [HOSTS[0], dead])
        assert placement.hosts_for(0, None) == [HOSTS[0]]
        assert "node a gets no device" in caplog.text
        monkeypatch.setattr(starting.ray, "wait", lambda replies, timeout: ([], replies))
        with pytest.raises(RuntimeError, match="device 2 did not start on node a: no process listens"):
            starting._replies_at_start([SimpleNamespace(device=2, host=dead)], ["reply"])
