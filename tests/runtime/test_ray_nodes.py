"""The runtime on a cluster of three nodes."""

import os
import sys

import pytest

from cluster import local_cluster
from sharded.runtime.backends.ray.actor import describe_installation
from tests.runtime.drivers import ROOT, succeed


@pytest.fixture(scope="module")
def cluster():
    with local_cluster.running(nodes=3) as cluster:
        yield cluster


def test_three_nodes_spread_three_devices(cluster):
    program = """
        import numpy as np, ray
        from cluster.local_cluster import LocalCluster
        from sharded.runtime.backends.ray.backend import RayBackend
        from tests.runtime.drivers import survivors

        backend = RayBackend(FakeWorker, None, memory_limit=2**29)
        infos = backend.devices
        assert sorted(LocalCluster.attach().node_of(info.pid) for info in infos) == [0, 1, 2]
        assert len({info.host for info in infos}) == 3
        assert {(info.memory, info.cores) for info in infos} == {(2**31, 1)}
        assert call(backend, 1, "ask", 2, "echo", np.ones(2**20)).sum() == 2**20
        with pytest.raises(RuntimeError, match="room for 0, with 0 CPU.* 4,608 MiB free on 3 node"):
            RayBackend(FakeWorker, 1)
        actors = [psutil.Process(info.pid) for info in infos]
        backend.close()
        assert not ray.is_initialized() and not survivors(actors)
    """
    succeed(program, cluster.run)


def test_a_wrong_token_or_version_is_refused(cluster, tmp_path):
    program = """
        import sharded
        from sharded.runtime.backends.ray.backend import RayBackend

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


def test_arrays_across_three_nodes(cluster, tmp_path):
    program = f"""
        import numpy as np, sharded as sh
        from tests.harness import assert_same, counted, normal

        sh.init(split_above=0)
        assert len({{device.node for device in sh.devices()}}) == 3
        value = normal(600, 500)
        x = sh.asarray(value)
        assert_same([x.sum(), x.std(axis=0), x.argmax(axis=1)], [value.sum(), value.std(0), value.argmax(1)])
        assert counted(lambda: x.sum(axis=0).block_until_ready()).bytes_moved <= 6 * value[0].nbytes
        columns = sh.device_put(x, sh.NamedSharding(sh.make_mesh((3,), ("a",)), sh.P(None, "a")))
        assert_same(columns, value, shards=True)
        assert_same(sh.sort(x.reshape(-1)), np.sort(value, axis=None))
        sh.save({str(tmp_path / "x.zarr")!r}, columns + 1)
        assert_same(sh.load({str(tmp_path / "x.zarr")!r}), value + 1)
    """
    succeed(program, cluster.run)


def test_two_drivers_share_a_cluster_and_a_killed_one_leaves_nothing(cluster, tmp_path):
    start = f"import sharded as sh; sh.init(1, memory_limit='2MiB', spill_dir={str(tmp_path)!r})"
    other = f"{start}; x = sh.arange(2**20).block_until_ready(); print(sh.devices()[0].pid, flush=True); input()"
    program = f"""
        import subprocess
        from tests.runtime.drivers import survivors

        other = subprocess.Popen([sys.executable, "-c", {other!r}], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        {start}
        its_device = psutil.Process(int(other.stdout.readline()))
        x = sh.arange(2**20).block_until_ready()
        assert len(os.listdir({str(tmp_path)!r})) == 2
        other.kill()
        assert not survivors([its_device])
        assert int(x.sum()) == 2**19 * (2**20 - 1) and sh.stats().recoveries == 0
    """
    succeed(program, cluster.run)
    assert os.listdir(tmp_path) == []


def test_a_path_that_a_node_cannot_see_is_named_with_the_node(cluster):
    if not (cluster.isolated and local_cluster.mounts_allowed()):
        pytest.skip("all nodes see the same files here")
    program = f"""
        import contextlib, io, json, numpy as np, sharded as sh
        from sharded.cli import main

        folder = {cluster.head_only!r}
        np.save(path := folder + "/x.npy", np.ones(2**20))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main(["doctor", path, "--json"]) == 1
        report = json.loads(output.getvalue())
        head, *others = report["nodes"]
        assert [node["unseen"] for node in report["nodes"]] == [[], [path], [path]]
        assert all(node["spill_bytes"] and node["bytes_per_second"] for node in report["nodes"])
        assert [problem.partition(":")[0] for problem in report["problems"]] == [
            f"node {{node['name']}} cannot see {{path}}" for node in others
        ]
        with pytest.raises(FileNotFoundError, match=f"node {{others[0]['name']}} cannot write in checkpoint_dir"):
            sh.init(2, checkpoint_dir=folder)
        sh.init(2, split_above=0)
        with pytest.raises(FileNotFoundError, match=f"(?s)x.npy cannot be seen.*on node {{others[0]['name']}}"):
            float(sh.load(path).sum())
        assert os.listdir(folder) == ["x.npy"]
    """
    succeed(program, cluster.run)


def test_two_faults_at_once_change_no_bit(cluster):
    """It comes last, since it leaves the cluster the worse for wear."""
    rounds = [sys.executable, "-m", "cluster.fault_rounds", "--only", "13", "19", "20", "124"]
    finished = cluster.run(rounds, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert "4 rounds with no wrong bit, no hang and no leak" in finished.stdout, finished.stdout + finished.stderr


def test_a_session_grows_onto_a_node_that_joins(cluster):
    program = """
        import threading, time
        import numpy as np, ray
        import sharded as sh
        from cluster.local_cluster import LocalCluster

        cluster = LocalCluster.attach()
        sh.init(1, memory_limit="64MiB", split_above=0)
        old = sh.arange(1000.0).block_until_ready()
        (second,) = sh.add_devices(1)
        third = 3 - cluster.node_of(second.pid)

        @ray.remote(num_cpus=1)
        class Occupant:
            pass

        occupant = Occupant.remote()
        ray.get(occupant.__ray_ready__.remote())
        with pytest.raises(RuntimeError, match="has room for 0"):
            sh.add_devices(1, timeout=0)

        def autoscale():
            while not ray.util.placement_group_table():  # the demand
                time.sleep(0.05)
            cluster.restart_node(third)

        threading.Thread(target=autoscale).start()
        (added,) = sh.add_devices(1, timeout=120)
        assert len({device.node for device in sh.devices()}) == 3
        new = (sh.arange(1000.0)[::-1] + old).block_until_ready()
        assert len(new.addressable_shards) == 3
        os.kill(added.pid, signal.SIGKILL)
        assert (new.sum(), old.sum(), sh.stats().recoveries) == (999000, 499500, 1)
    """
    succeed(program, cluster.run, quietly=False)
