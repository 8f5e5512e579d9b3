"""Makes arrays again from their recipes, after devices have been lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from sharded.runtime.driver import host_transfer, launch
from sharded.runtime.driver.dispatcher import Dispatcher, Held
from sharded.runtime.recovery.checkpoints import Checkpoints
from sharded.runtime.recovery.lineage import Checkpoint, Recipe, Retained, Run
from sharded.stages.limits import Limits


class NoDraft:
    """Stands in for the files of a save whose run is replayed for the arrays that it also kept."""

    chunks, scratch_bytes = None, 0

    def write(self, box: object, data: object) -> None:
        """The save itself is over."""


def _survives(held: Held) -> bool:
    """Whether some device still has each of its shards."""
    return not any(map(held.missing.issuperset, held.layout.filled_owners))


class Replay:
    """A run is repeated on all its devices, so blocks of two attempts never mix, whatever a user's function does."""

    def __init__(self, dispatcher: Dispatcher, limits: Limits, checkpoints: Checkpoints) -> None:
        self._dispatcher, self._limits, self._checkpoints = dispatcher, limits, checkpoints
        self._ready: dict[Recipe, Held] = {}
        self._uses: Counter[Recipe] = Counter()

    def rebuild(self, wanted: Sequence[Held]) -> None:
        needed = self._runs_for(wanted)
        for run in sorted(needed, key=attrgetter("number")):
            self._repeat(run, needed[run])
        for held in wanted:
            self._use(held.recipe)

    def _runs_for(self, wanted: Sequence[Held]) -> dict[Run, list[Recipe]]:
        """The runs to repeat, each with what is needed of it."""
        needed: dict[Run, list[Recipe]] = {}
        stack = [held.recipe for held in wanted]
        while stack:
            recipe = stack.pop()
            self._uses[recipe] += 1
            if self._uses[recipe] > 1:
                continue
            if (held := recipe.held()) and _survives(held):
                self._ready[recipe] = held
            elif isinstance(run := recipe.source, Run):
                if run not in needed:
                    stack += run.inputs
                needed.setdefault(run, []).append(recipe)
        return needed

    def _repeat(self, run: Run, needed: Sequence[Recipe]) -> None:
        drafts = [NoDraft()] * run.drafts
        inputs = [self._use(recipe) for recipe in run.inputs]
        made = launch.launch(self._dispatcher, run.schedule, inputs, run.arguments, drafts, {})
        for reference in run.outputs:
            if (held := reference()) and held.recipe.source is run and not _survives(held):
                made[held.recipe.entry] = held.adopt(made[held.recipe.entry])
        for recipe in needed:
            self._ready[recipe] = made[recipe.entry]

    def _use(self, recipe: Recipe) -> Held:
        """The whole array. One that was made only for this replay goes after its last use."""
        held = self._ready.pop(recipe, None) or self._restore(recipe)
        if held.missing:
            held.adopt(self._checkpoints.mend(held))
        self._uses[recipe] -= 1
        if self._uses[recipe]:
            self._ready[recipe] = held
        return held

    def _restore(self, recipe: Recipe) -> Held:
        source = recipe.source
        if isinstance(source, Retained):
            made = host_transfer.upload(self._dispatcher, self._limits, source.value(), recipe.layout, recipe.block)
        elif isinstance(source, Checkpoint):
            made = self._checkpoints.restore(source)
        else:
            raise LookupError(source)
        return held.adopt(made) if (held := recipe.held()) else made
