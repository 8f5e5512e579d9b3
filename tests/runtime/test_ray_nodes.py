"""The backend on a cluster of three nodes."""

import sys

import pytest

from cluster import local_cluster
from sharded.runtime.ray_actor import describe_installation
from tests.runtime.drivers import succeed


@pytest.fixture(scope="module")
def cluster():
    with local_cluster.running(nodes=3) as cluster:
        yield cluster


def test_three_nodes_spread_three_devices(cluster):
    program = """
        import numpy as np, ray
        from cluster.local_cluster import LocalCluster
        from sharded.runtime.ray_backend import RayBackend
        from tests.runtime.drivers import survivors

        backend = RayBackend(FakeWorker, None, memory_limit=2**29)
        hosts = backend.hosts
        assert sorted(LocalCluster.attach().node_of(host.pid) for host in hosts) == [0, 1, 2]
        assert len({host.node for host in hosts}) == 3
        assert {(host.memory, host.cores) for host in hosts} == {(2**31, 1)}
        assert call(backend, 1, "ask", 2, "echo", np.ones(2**20)).sum() == 2**20
        with pytest.raises(RuntimeError, match="room for 0, with 0 CPU.* 4,608 MiB free on 3 node"):
            RayBackend(FakeWorker, 1)
        actors = [psutil.Process(host.pid) for host in hosts]
        backend.close()
        assert not ray.is_initialized() and not survivors(actors)
    """
    succeed(program, cluster.run)


def test_a_wrong_token_or_version_is_refused(cluster, tmp_path):
    program = """
        import sharded
        from sharded.runtime.ray_backend import RayBackend

        token = os.environ.pop("RAY_AUTH_TOKEN")
        for wrong in {}, {"RAY_AUTH_TOKEN": "0" * 64}, {"RAY_AUTH_MODE": "disabled"}:
            os.environ.update(wrong)
            with pytest.raises(ConnectionError, match="token is missing or wrong"):
                RayBackend(FakeWorker, 1)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
        sharded.__version__ = "99"
        with pytest.raises(RuntimeError, match="node .* has sharded .*, but this program has sharded 99"):
            RayBackend(FakeWorker, 1)
    """
    succeed(program, cluster.run, quietly=False, env=cluster.environment() | {"HOME": str(tmp_path)})


def test_a_missing_package_is_described(monkeypatch):
    monkeypatch.setitem(sys.modules, "sharded", None)
    assert describe_installation().startswith("no working sharded")


@pytest.mark.parametrize("fault", ["kill_node", "cut_link"])
def test_a_lost_nodes_device_moves_to_another(fault):
    if fault == "cut_link" and not local_cluster.namespaces_allowed():
        pytest.skip("network namespaces are not allowed here")
    program = f"""
        from cluster.local_cluster import LocalCluster
        from sharded.runtime.ray_backend import RayBackend

        def be_impatient(worker=None):
            from sharded.runtime import pulse
            pulse.PATIENCE_SECONDS = 2.0

        cluster, backend = LocalCluster.attach(), RayBackend(FakeWorker, 2)
        be_impatient()
        call(backend, 0, "run", be_impatient)
        assert call(backend, 0, "ask", 1, "number") == 1
        tickets = [backend.submit(1, "block"), backend.submit(0, "ask", 1, "block")]
        cluster.{fault}(cluster.node_of(backend.hosts[1].pid))
        for ticket in tickets:
            with pytest.raises(DeviceLostError, match="device 1 was lost"):
                backend.result(ticket)
        backend.replace([1])
        assert backend.hosts[1].node == backend.hosts[0].node
        assert call(backend, 0, "ask", 1, "number") == 1 and call(backend, 1, "ask", 0, "number") == 0
        backend.close()
    """
    with local_cluster.running(nodes=2, loopback=fault == "kill_node") as cluster:
        succeed(program, cluster.run)
