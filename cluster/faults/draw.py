"""What happens in a round, which follows from the seed and the round's number alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from cluster.faults import workloads
from cluster.faults.workloads import DEVICES, Workload

KINDS = {
    "kill_device": 5,
    "stall_device": 3,
    "freeze_device": 3,
    "cut_connections": 4,
    "drop_packets": 2,
    "cut_link": 1,
    "freeze_node": 0.5,
    "kill_node": 1,
    "fill_spill": 2,
    "fill_checkpoints": 1.5,
    "fill_target": 4,
}
"""With their weights. Those that cost a node are rare, since the next round then needs a new runtime."""
BRIEF = {"stall_device", "drop_packets"}
"""These end before the patience does."""
COST_A_NODE = {"cut_link", "freeze_node", "kill_node"}
COST_A_DEVICE = {"kill_device", "freeze_device", *COST_A_NODE}


class Moment(NamedTuple):
    """So far through the work, through the start of a new device, or through the calls that follow that start."""

    phase: Literal["work", "start", "replay"]
    fraction: float


@dataclass(frozen=True)
class Fault:
    """Device n begins a round on node n, and a fault of a device strikes those that are on its node."""

    kind: str
    node: int
    moment: Moment
    length: float
    """From 0 to 1: how long it lasts, among those of its kind."""
    caller: int
    """The node whose connections to the device are cut."""

    def __str__(self) -> str:
        where = "" if self.kind.startswith("fill") else f" {self.node}"
        return f"{self.kind}{where} at {self.moment.fraction:.2f} of the {self.moment.phase}"


class Setup(NamedTuple):
    """How a round's runtime is started."""

    has_checkpoint_dir: bool
    is_patient: bool
    """Whether a silent device gets the time that it gets outside this test."""


@dataclass(frozen=True)
class Round:
    number: int
    setup: Setup
    workload: Workload
    faults: tuple[Fault, ...]

    @classmethod
    def draw(cls, seed: int, number: int) -> Round:
        rng = np.random.default_rng([seed, number])
        stretch, place = divmod(number, len(workloads.WORKLOADS))  # its rounds can share the runtime that one grows
        setup = Setup(has_checkpoint_dir=stretch % 2 == 1, is_patient=stretch % 7 == 6)
        workload = workloads.WORKLOADS[place]
        useless = {"fill_target": workload not in workloads.SAVES, "fill_checkpoints": not setup.has_checkpoint_dir}
        weights = np.array([0 if useless.get(kind) else weight for kind, weight in KINDS.items()])

        def fault(moment: Moment) -> Fault:
            kind = str(rng.choice(list(KINDS), p=weights / weights.sum()))
            spares_head = kind in COST_A_NODE or kind == "drop_packets"  # the driver runs there
            node = int(rng.integers(spares_head, DEVICES))
            return Fault(kind, node, moment, rng.random(), (node + int(rng.integers(1, DEVICES))) % DEVICES)

        first = fault(Moment("start" if workload is workloads.grow else "work", rng.random()))
        moments = [first.moment, first.moment._replace(fraction=rng.random())]
        if first.kind in COST_A_DEVICE or workload is workloads.grow:
            moments[1:] = [Moment("start", rng.random()), Moment("replay", rng.random())]
        second = fault(moments[rng.integers(len(moments))])
        while second.kind == first.kind and (second.node == first.node or first.kind.startswith("fill")):
            if second.kind == "kill_device" and second.moment.phase != "work":  # it kills the successor
                break
            second = fault(second.moment)
        return cls(number, setup, workload, (first, second))

    def without(self, impossible: set[str]) -> Round:
        """With a frozen device in the place of each fault that this machine does not allow."""
        faults = [replace(each, kind="freeze_device") if each.kind in impossible else each for each in self.faults]
        return replace(self, faults=tuple(faults))

    def __str__(self) -> str:
        return f"round {self.number}: {self.workload.__name__}, {' and '.join(map(str, self.faults))}"
