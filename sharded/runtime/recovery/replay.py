"""Makes arrays again from their lineages, after devices have been lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from sharded.runtime.driver import host_transfer, launch
from sharded.runtime.driver.dispatcher import Dispatcher, Held
from sharded.runtime.recovery.checkpoints import Checkpoints
from sharded.runtime.recovery.lineage import Checkpoint, Lineage, Retained, RunRecord
from sharded.stages.limits import Limits


class NoDraft:
    """Stands in for the files of a save whose run is replayed for the arrays that it also kept."""

    chunks, scratch_bytes, upload_bytes = None, 0, 0

    def write(self, box: object, data: object, uploads: object) -> None:
        """The save itself is over."""


def _survives(held: Held) -> bool:
    """Whether some device still has each of its shards."""
    return not any(map(held.missing.issuperset, held.layout.filled_owners))


class Replay:
    """One rebuilding of lost arrays. A run is repeated on all its devices, so blocks of two attempts never mix."""

    def __init__(self, dispatcher: Dispatcher, limits: Limits, checkpoints: Checkpoints) -> None:
        self._dispatcher, self._limits, self._checkpoints = dispatcher, limits, checkpoints
        self._ready: dict[Lineage, Held] = {}
        self._uses: Counter[Lineage] = Counter()

    def rebuild(self, wanted: Sequence[Held]) -> None:
        needed = self._runs_for(wanted)
        for run in sorted(needed, key=attrgetter("number")):
            self._repeat(run, needed[run])
        for held in wanted:
            self._use(held.lineage)

    def _runs_for(self, wanted: Sequence[Held]) -> dict[RunRecord, list[Lineage]]:
        """The runs to repeat, each with what is needed of it."""
        needed: dict[RunRecord, list[Lineage]] = {}
        stack = [held.lineage for held in wanted]
        while stack:
            lineage = stack.pop()
            self._uses[lineage] += 1
            if self._uses[lineage] > 1:
                continue
            if (held := lineage.held()) and _survives(held):
                self._ready[lineage] = held
            elif isinstance(run := lineage.source, RunRecord):
                if run not in needed:
                    stack += run.inputs
                needed.setdefault(run, []).append(lineage)
        return needed

    def _repeat(self, run: RunRecord, needed: Sequence[Lineage]) -> None:
        drafts = [NoDraft()] * run.drafts
        inputs = [self._use(lineage) for lineage in run.inputs]
        made = launch.launch(self._dispatcher, run.unpacked_schedule(), inputs, run.arguments, drafts, {}).wait().held
        for reference in run.outputs:
            if (held := reference()) and held.lineage.source is run and not _survives(held):
                made[held.lineage.entry] = held.adopt(made[held.lineage.entry])
        for lineage in needed:
            self._ready[lineage] = made[lineage.entry]

    def _use(self, lineage: Lineage) -> Held:
        """The whole array. One that was made only for this replay goes after its last use."""
        held = self._ready.pop(lineage, None) or self._restore(lineage)
        if held.missing:
            held.adopt(self._checkpoints.mend(held))
        self._uses[lineage] -= 1
        if self._uses[lineage]:
            self._ready[lineage] = held
        return held

    def _restore(self, lineage: Lineage) -> Held:
        source = lineage.source
        if isinstance(source, Retained):
            made = host_transfer.upload(self._dispatcher, self._limits, source.value(), lineage.layout, lineage.block)
        elif isinstance(source, Checkpoint):
            made = self._checkpoints.restore(source)
        else:
            raise LookupError(source)
        return held.adopt(made) if (held := lineage.held()) else made
