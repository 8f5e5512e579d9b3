"""A Ray cluster of several nodes on one machine, with token authentication and no way out.

Each node has a network namespace of its own where that is allowed (root, on Linux), and is on loopback
otherwise. Node 0 is the head, and drivers run there.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

FOLDER_VARIABLE = "SHARDED_LOCAL_CLUSTER"
_START_SECONDS = 90
_HIDING_A_FOLDER = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
"""Runs the command that follows the folder, which it alone sees as empty."""

Started = tuple[int, float]
"""A process id with its start time, since ids are reused."""


def namespaces_allowed() -> bool:
    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        return False
    trial = "ip link add switch type bridge && ip link add port type veth peer name eth0"
    return subprocess.run(["unshare", "--net", "sh", "-c", trial], capture_output=True).returncode == 0


def mounts_allowed() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run([*_HIDING_A_FOLDER, folder, "true"], capture_output=True).returncode == 0


@dataclass
class LocalCluster:
    folder: str
    """Holds the logs, and the state that lets other processes `attach`."""
    cpus: int
    memory: int
    """What each node offers."""
    token: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    address: str = ""
    nodes: list[Started] = field(default_factory=list)
    namespaces: list[Started] = field(default_factory=list)
    """A process that holds each node's namespace, then the switch's. Empty on loopback."""

    @classmethod
    def start(cls, nodes: int = 3, cpus: int = 1, memory: int = 2**31, loopback: bool = False) -> LocalCluster:
        """Starts `nodes` nodes that each offer `cpus` CPUs and `memory` bytes. They run until `stop`."""
        if not 1 <= nodes <= 250:
            raise ValueError(f"nodes must be between 1 and 250, not {nodes}")
        cluster = cls(tempfile.mkdtemp(prefix="shc-", dir="/tmp"), cpus, memory)  # short, for Ray's socket paths
        try:
            if not loopback and namespaces_allowed():
                cluster._wire(nodes)
            cluster.nodes.append(cluster._launch(0))
            cluster.address = cluster._await_node(0)
            for node in range(1, nodes):
                cluster.nodes.append(cluster._launch(node))
            for node in range(1, nodes):
                cluster._await_node(node)
            cluster._save()
        except BaseException:
            cluster.stop()
            raise
        return cluster

    @classmethod
    def attach(cls, folder: str | None = None) -> LocalCluster:
        """The running cluster in `folder`; by default the one that this driver was started on."""
        state = Path(folder or os.environ.get(FOLDER_VARIABLE, ""), "state.json")
        if not state.is_file() or state.stat().st_uid != os.getuid():
            raise ValueError(f"no cluster is running there: set {FOLDER_VARIABLE} to what `start` printed")
        return cls(**json.loads(state.read_text()))

    @property
    def isolated(self) -> bool:
        """Whether the nodes have their own networks, so that links can be cut."""
        return bool(self.namespaces)

    @property
    def head_only(self) -> str:
        """A folder whose files the other nodes cannot see, if they are `isolated` and `mounts_allowed()`."""
        return f"{self.folder}/head-only"

    def ip(self, node: int) -> str:
        return f"10.77.0.{node + 1}" if self.isolated else "127.0.0.1"

    def environment(self) -> dict[str, str]:
        """The environment of a driver: ours, with the cluster's address and token."""
        return os.environ | {
            FOLDER_VARIABLE: self.folder,
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes each address as it is given
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def run(self, command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[Any]:
        """Runs a driver on the head. `options` are those of `subprocess.run`."""
        return subprocess.run([*self.inside(0), *command], **({"env": self.environment()} | options))

    def node_of(self, pid: int) -> int:
        """The node that runs a process, such as a device's."""
        for node, started in enumerate(self.nodes):
            if any(process.pid == pid for process in _process_tree(started)):
                return node
        raise ValueError(f"process {pid} is on no node of this cluster")

    def processes(self, node: int) -> list[psutil.Process]:
        return _process_tree(self.nodes[self._checked(node)])

    def kill_node(self, node: int) -> None:
        _kill(self.processes(node))

    def restart_node(self, node: int) -> None:
        """Puts a new node in the place of one that is not the head, as an autoscaler would."""
        if node == 0:
            raise ValueError("the head cannot be restarted: stop the cluster and start another")
        self.kill_node(node)
        Path(self.folder, str(node), "ready").unlink(missing_ok=True)
        self.nodes[node] = self._launch(node)
        self._save()
        self._await_node(node)

    def cut_link(self, node: int) -> None:
        """Drops all that a node sends or is sent, without a word to either side."""
        self._set_link(node, "nomaster")

    def restore_link(self, node: int) -> None:
        self._set_link(node, "master switch")

    def stop(self) -> None:
        with contextlib.suppress(ValueError):  # another process may have restarted nodes
            self.nodes += self.attach(self.folder).nodes
        _kill([process for started in self.nodes + self.namespaces for process in _process_tree(started)])
        shutil.rmtree(self.folder, ignore_errors=True)

    def _save(self) -> None:
        Path(self.folder, "state.json").write_text(json.dumps(asdict(self)))

    def _checked(self, node: int) -> int:
        if not 0 <= node < len(self.nodes):
            raise ValueError(f"the cluster has nodes 0 to {len(self.nodes) - 1}, not {node}")
        return node

    def _set_link(self, node: int, setting: str) -> None:
        if not self.isolated:
            raise ValueError("a cluster on loopback has no links to cut: start it as root, on Linux")
        self._ip(-1, f"link set port{self._checked(node)} {setting}")

    def inside(self, namespace: int) -> list[str]:
        """What to put before a command to run it in the network of a node."""
        if not self.isolated:
            return []
        if not _process_tree(self.namespaces[namespace]):
            raise ValueError("the cluster has stopped")
        return ["nsenter", f"--target={self.namespaces[namespace][0]}", "--net"]

    def _ip(self, namespace: int, *commands: str) -> None:
        batch = "\n".join(commands) + "\n"
        subprocess.run([*self.inside(namespace), "ip", "-batch", "-"], input=batch, text=True, check=True)

    def _wire(self, nodes: int) -> None:
        """Plugs the nodes into a switch in a namespace of its own, so the machine's network is untouched."""
        for _ in range(nodes + 1):
            holder = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
            process = _spawn(holder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            self.namespaces.append(_identity(process))
            assert process.stdout is not None
            with process.stdout:
                process.stdout.readline()
        self._ip(-1, "link add switch type bridge", "link set switch up")
        for node in range(nodes):
            self._ip(
                -1,
                f"link add port{node} type veth peer name eth0 netns {self.namespaces[node][0]}",
                f"link set port{node} master switch up",
            )
            self._ip(node, "link set lo up", f"addr add {self.ip(node)}/24 dev eth0", "link set eth0 up")

    def _launch(self, node: int) -> Started:
        script = Path(__file__).with_name("local_node.py")
        arguments = [f"{self.folder}/{node}", self.ip(node), str(self.cpus), str(self.memory), self.address]
        os.makedirs(self.head_only, exist_ok=True)
        hiding = [*_HIDING_A_FOLDER, self.head_only] if node and self.isolated and mounts_allowed() else []
        with open(f"{self.folder}/{node}.log", "w") as log:
            command = [*self.inside(node), *hiding, sys.executable, str(script), *arguments]
            return _identity(_spawn(command, env=self.environment(), stdout=log, stderr=log))

    def _await_node(self, node: int) -> str:
        """The head's address, as the node reports it once it is up."""
        ready = Path(self.folder, str(node), "ready")
        deadline = time.monotonic() + _START_SECONDS
        while not (ready.exists() and ready.read_text()):
            if time.monotonic() > deadline or not _process_tree(self.nodes[node]):
                log = Path(self.folder, f"{node}.log").read_text()
                raise RuntimeError(f"node {node} did not start:\n{log[-2000:]}")
            time.sleep(0.05)
        return ready.read_text()


@contextlib.contextmanager
def running(**options: Any) -> Iterator[LocalCluster]:
    """A cluster that stops at the end of the block, or when this process is killed."""
    cluster = LocalCluster.start(**options)
    stop_at_end_of_input = ["sh", "-c", 'cat; exec "$@"', "-", sys.executable, __file__, "stop"]
    with subprocess.Popen(
        stop_at_end_of_input, stdin=subprocess.PIPE, env=cluster.environment(), start_new_session=True
    ) as guard:
        try:
            yield cluster
        finally:
            cluster.stop()
            _kill(_process_tree(_identity(guard)))


def _spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)


def _identity(process: subprocess.Popen[bytes]) -> Started:
    return process.pid, psutil.Process(process.pid).create_time()


def _process_tree(started: Started) -> list[psutil.Process]:
    """A process and its descendants; nothing if it has ended."""
    pid, start_time = started
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        # Start times shift a little when the clock is set.
        if abs(root.create_time() - start_time) < 2 and root.status() != psutil.STATUS_ZOMBIE:
            return [root, *root.children(recursive=True)]
    return []


def _kill(processes: Sequence[psutil.Process]) -> None:
    for end in psutil.Process.suspend, psutil.Process.kill:  # so that none lives to report the others
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="action", required=True)
    start = commands.add_parser("start", help=f"start a cluster, and print the value for {FOLDER_VARIABLE}")
    start.add_argument("--nodes", type=int, default=3)
    start.add_argument("--cpus", type=int, default=1, help="of each node")
    start.add_argument("--loopback", action="store_true", help="use no network namespaces")
    commands.add_parser("run", help="run a driver").add_argument("command", nargs=argparse.REMAINDER)
    faults = {
        "kill": (LocalCluster.kill_node, "kill every process of a node"),
        "restart": (LocalCluster.restart_node, "start a new node in a node's place"),
        "cut": (LocalCluster.cut_link, "cut a node's link"),
        "restore": (LocalCluster.restore_link, "restore a node's link"),
    }
    for name, (_, summary) in faults.items():
        commands.add_parser(name, help=summary).add_argument("node", type=int)
    commands.add_parser("stop", help="stop the cluster and delete its files")
    args = parser.parse_args()
    try:
        if args.action == "start":
            print(LocalCluster.start(args.nodes, args.cpus, loopback=args.loopback).folder)
        elif args.action == "run":
            if not args.command:
                parser.error("run needs a command")
            return LocalCluster.attach().run(args.command).returncode
        elif args.action == "stop":
            LocalCluster.attach().stop()
        else:
            faults[args.action][0](LocalCluster.attach(), args.node)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
