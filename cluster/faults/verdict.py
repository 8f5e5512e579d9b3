"""The errors that docs/recovery.md allows, each only after faults that can cause it."""

from __future__ import annotations

import errno
import re

import sharded as sh
from cluster.faults import workloads
from cluster.faults.draw import COST_A_DEVICE, COST_A_NODE, Round


class Failure(Exception):
    """A round has ended in a way that the documentation rules out."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise Failure(failure)


def documented(error: Exception, round: Round) -> str:
    """The name of the case. Raises if there is none."""
    kinds, text = {fault.kind for fault in round.faults}, str(error)
    loses = bool(kinds & {*COST_A_DEVICE, "cut_connections"})
    is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
    if is_full and "fill_target" in kinds and re.search("cannot save .*, which is left as it was", text):
        return "OSError: the target's disk is full"
    if is_full and "fill_spill" in kinds and re.search("cannot spill|of spill space", text):
        return "OSError: the spill disk is full"
    if isinstance(error, sh.DataLostError) and loses:
        nodes = {fault.node for fault in round.faults if fault.kind in COST_A_NODE}
        if len(nodes) > 1 and not round.setup.has_checkpoint_dir and "every node that kept its checkpoint" in text:
            return "DataLostError: both nodes of a checkpoint were lost"
        if "fill_spill" in kinds and "its upload could not be retained" in text:
            return "DataLostError: the disk was full at the upload"
        is_unguarded = ("fill_checkpoints" if round.setup.has_checkpoint_dir else "fill_spill") in kinds
        if is_unguarded and round.workload is workloads.save_over_source and "has changed since it was opened" in text:
            return "DataLostError: the disk was full at a save over the source"
    is_refusal = type(error) in (RuntimeError, ConnectionError) and re.search("did not start|do not fit|reach", text)
    if round.workload is workloads.grow and loses and is_refusal and sh.device_count() < workloads.DEVICES:
        return "RuntimeError: add_devices added none"
    raise Failure(f"these faults may not cause {type(error).__name__}: {error}") from error
