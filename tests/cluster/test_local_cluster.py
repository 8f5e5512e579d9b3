import os
import subprocess
import sys

import psutil

from cluster import local_cluster
from tests.runtime.drivers import survivors


def test_the_command_starts_runs_on_and_stops_a_cluster():
    def command(*arguments, folder=""):
        environment = os.environ | {local_cluster.FOLDER_VARIABLE: folder}
        full = [sys.executable, local_cluster.__file__, *arguments]
        return subprocess.run(full, env=environment, capture_output=True, text=True)

    folder = command("start", "--nodes=1", "--loopback").stdout.strip()
    cluster = local_cluster.LocalCluster.attach(folder)
    try:
        head = psutil.Process(cluster.nodes[0][0])
        processes = [head, *head.children(recursive=True)]
        assert command("run", "printenv", "RAY_ADDRESS", folder=folder).stdout.strip() == cluster.address
        assert "nodes 0 to 0, not 4" in command("kill", "4", folder=folder).stderr
    finally:
        assert command("stop", folder=folder).returncode == 0
    assert survivors(processes) == [] and not os.path.exists(folder)
    assert "no cluster is running" in command("stop", folder=folder).stderr
