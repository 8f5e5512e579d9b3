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
    from sharded.runtime.backends.ray.survey import NodeReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a file or folder that every node must see")
    parser.add_argument("--address", metavar="A", help="a Ray cluster to join: HOST:PORT, or auto")
    parser.add_argument("--spill-dir", metavar="DIR", help="where devices would spill")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _problems(node: NodeReport, versions: str) -> Iterator[str]:
    from sharded.runtime.backends.ray.survey import can_save, packages

    if node.versions is None:
        return
    if node.versions != versions:
        yield f"node {node.name} has {node.versions}: install the same versions everywhere"
    for name, ours in packages().items():
        if (theirs := node.packages.get(name, ours)) != ours:
            yield f"node {node.name} has {name} {theirs}, not {ours}: install the same versions everywhere"
    if not node.compiles:
        yield f"node {node.name} forbids executable memory, so NumPy does the work of compiled kernels, more slowly"
    if node.spills_to_memory:
        yield f"node {node.name} would spill to {node.spill_dir}, which is memory (tmpfs): choose a spill_dir on a disk"
    if node.spill_bytes is None:
        yield f"node {node.name} cannot write in {node.spill_dir}: choose another spill_dir"
    for path in node.unseen:
        yield f"node {node.name} cannot see {path}: put it on a file system that every node mounts at that path"
    for path in filter(can_save, node.unwritable):
        yield f"node {node.name} cannot write at {path}, though this program can: mount it for the same user"
    for path in node.unshared:
        yield f"node {node.name} has a separate copy of {path}: a save there needs a file system that all nodes share"
    for path in node.unlocked:
        yield f"node {node.name} does not see this program's locks at {path}: mount it with locks that span nodes"


def _lines(node: NodeReport) -> Iterator[str]:
    yield f"node {node.name} at {node.address}: {node.free_cpus} CPU(s) and {format_bytes(node.free_memory)} free"
    yield f"  {node.versions or 'not checked, since it has no free CPU'}"
    if node.spill_bytes is not None:
        yield f"  spill space: {format_bytes(node.spill_bytes)} in {node.spill_dir}"
    if node.bytes_per_second is not None:
        yield f"  bandwidth: {format_bytes(int(node.bytes_per_second))}/s from another device"
    if not node.reads_neighbours:
        yield "  Yama's ptrace_scope is not 0, so its devices may have to exchange blocks by TCP"
    for path in node.unwritable:
        yield f"  can read {path}, but not save there"


def run(arguments: argparse.Namespace) -> int:
    from sharded.runtime.backends.ray import survey

    settings = read_settings({"address": arguments.address, "spill_dir": arguments.spill_dir}, "ray")
    paths = [os.path.abspath(os.path.expanduser(path)) for path in arguments.paths]
    nodes, versions = [], survey.versions()
    try:
        nodes = survey.survey(settings.address, paths, settings.spill_dir)
        problems = [problem for node in nodes for problem in _problems(node, versions)]
        if not any(node.versions for node in nodes):
            problems.append("no node has a free CPU, so no device could start")
    except RuntimeError as error:  # no device starts on a node with other code
        problems = [str(error)]
    if arguments.json:
        print(json.dumps({"versions": versions, "nodes": list(map(asdict, nodes)), "problems": problems}))
    else:
        print(f"this program: {versions}", *(line for node in nodes for line in _lines(node)), sep="\n")
        for path in paths:
            if nodes and not any(path in node.unseen for node in nodes):
                print(f"every node that was checked sees {path}")
        print("\n".join(f"problem: {problem}" for problem in problems) or "no problems found")
    return int(bool(problems))
