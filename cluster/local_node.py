"""One node of local_cluster.py, which runs until it is killed.

`ray start` will not do here: its head asks cloud metadata addresses which cloud it is on, and it moves a
node from loopback to the machine's outside address.
"""

from __future__ import annotations

import signal
import sys
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams

from sharded.runtime.backends.ray.compat import only_core_services


def main(folder: str, ip: str, cpus: str, memory: str, head_address: str) -> None:
    """Starts the head if `head_address` is empty. Writes the head's address to FOLDER/ready when up."""
    parameters = RayParams(
        node_ip_address=ip,
        gcs_address=head_address or None,
        num_cpus=int(cpus),
        num_gpus=0,
        resources={"TPU": 0},
        memory=int(memory),
        object_store_memory=128 * 2**20,
        include_dashboard=False,
        temp_dir=folder,
    )
    with only_core_services():
        node = Node(parameters, head=not head_address)
    Path(folder, "ready").write_text(node.gcs_address)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
