"""Checks a cluster: its nodes, their versions, spill space and bandwidth, and how they share a path.

Without an address it checks this machine. It exits with 1 if it finds a problem.
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from sharded.runtime.settings import read_settings
from sharded.sizes import format_bytes

if TYPE_CHECKING:
    from sharded.runtime.backends.ray.survey import HostReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a file or folder that every node must see")
    parser.add_argument("--address", metavar="A", help="a Ray cluster to join: HOST:PORT, or auto")
    parser.add_argument("--spill-dir", metavar="DIR", help="where devices would spill")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _problems(host: HostReport, versions: str) -> Iterator[str]:
    from sharded.runtime.backends.ray.survey import can_save, packages

    if host.versions is None:
        return
    if host.versions != versions:
        yield f"node {host.name} has {host.versions}: install the same versions everywhere"
    for name, ours in packages().items():
        if (theirs := host.packages.get(name, ours)) != ours:
            yield f"node {host.name} has {name} {theirs}, not {ours}: install the same versions everywhere"
    if not host.compiles:
        yield f"node {host.name} forbids executable memory, so NumPy does the work of compiled kernels, more slowly"
    if host.spills_to_memory:
        yield f"node {host.name} would spill to {host.spill_dir}, which is memory (tmpfs): choose a spill_dir on a disk"
    if host.spill_bytes is None:
        yield f"node {host.name} cannot write in {host.spill_dir}: choose another spill_dir"
    for path in host.unseen:
        yield f"node {host.name} cannot see {path}: put it on a file system that every node mounts at that path"
    for path in filter(can_save, host.unwritable):
        yield f"node {host.name} cannot write at {path}, though this program can: mount it for the same user"
    for path in host.unshared:
        yield f"node {host.name} has a separate copy of {path}: a save there needs a file system that all nodes share"
    for path in host.unlocked:
        yield f"node {host.name} does not see this program's locks at {path}: mount it with locks that span nodes"


def _lines(host: HostReport) -> Iterator[str]:
    yield f"node {host.name} at {host.address}: {host.free_cpus} CPU(s) and {format_bytes(host.free_memory)} free"
    yield f"  {host.versions or 'not checked, since it has no free CPU'}"
    if host.spill_bytes is not None:
        yield f"  spill space: {format_bytes(host.spill_bytes)} in {host.spill_dir}"
    if host.bytes_per_second is not None:
        yield f"  bandwidth: {format_bytes(int(host.bytes_per_second))}/s from another device"
    if not host.reads_neighbours:
        yield "  Yama's ptrace_scope is not 0, so its devices may have to exchange blocks by TCP"
    for path in host.unwritable:
        yield f"  can read {path}, but not save there"


def run(arguments: argparse.Namespace) -> int:
    from sharded.runtime.backends.ray import survey

    settings = read_settings({"address": arguments.address, "spill_dir": arguments.spill_dir}, "ray")
    paths = [os.path.abspath(os.path.expanduser(path)) for path in arguments.paths]
    hosts, versions = [], survey.versions()
    try:
        hosts = survey.survey(settings.address, paths, settings.spill_dir)
        problems = [problem for host in hosts for problem in _problems(host, versions)]
        if not any(host.versions for host in hosts):
            problems.append("no node has a free CPU, so no device could start")
    except RuntimeError as error:  # no device starts on a node with other code
        problems = [str(error)]
    if arguments.json:
        print(json.dumps({"versions": versions, "nodes": list(map(asdict, hosts)), "problems": problems}))
    else:
        print(f"this program: {versions}", *(line for host in hosts for line in _lines(host)), sep="\n")
        for path in paths:
            if hosts and not any(path in host.unseen for host in hosts):
                print(f"every node that was checked sees {path}")
        print("\n".join(f"problem: {problem}" for problem in problems) or "no problems found")
    return int(bool(problems))
