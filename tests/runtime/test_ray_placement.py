import pytest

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
