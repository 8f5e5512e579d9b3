"""Finds the template for an outline, and makes a more general one when a loop keeps missing those that there are."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from sharded.planner.outline import Key, Outline
from sharded.planner.schedule_cache import MOST_SCHEDULES, ScheduleCache
from sharded.planner.snapshot import Snapshot, Structure
from sharded.planner.templates.general import Generaliser, shortest_varying
from sharded.planner.templates.history import LENGTH, History, kinds_of
from sharded.planner.templates.lengths import NotGeneralError
from sharded.planner.templates.template import Template
from sharded.stages.limits import Limits
from sharded.stages.schedule import Schedule

_MOST_HISTORIES = 16
Planning = Callable[[Structure], Schedule]


@dataclass
class _Family:
    """What is known of the outlines with one key."""

    exact: list[Template] = field(default_factory=list)
    general: list[Template] = field(default_factory=list)
    """The latest first, in both."""
    histories: dict[Hashable, History] = field(default_factory=dict)
    """Of the outlines that no template admitted, by the lengths that they all have."""

    def history(self, lengths: Hashable, outline: Outline, kinds: list[str]) -> History:
        if (history := self.histories.pop(lengths, None)) is None:
            history = History(outline, kinds)
        else:
            history.add(outline.numbers)
        self.histories[lengths] = history
        if len(self.histories) > _MOST_HISTORIES:
            del self.histories[next(iter(self.histories))]
        return history


class Families:
    """The templates of the schedules in a cache."""

    def __init__(self, limits: Limits, cache: ScheduleCache) -> None:
        self._limits, self._cache = limits, cache
        self._families: dict[Key, _Family] = {}
        self._drops = 0

    def plan(self, outline: Outline, schedule_of: Planning, exactly: bool) -> tuple[Snapshot, Schedule]:
        family = self._families.get(outline.key) or _Family()
        for template in () if exactly else (*family.exact, *family.general):
            if template.guard.admits(outline.numbers):
                self._cache.touch(template.schedule)
                return template.snapshot(outline), template.schedule
        if not exactly and (general := self._general(family, outline, schedule_of)):
            snapshot, template, templates = general.snapshot(outline), general, family.general
        else:
            snapshot = Snapshot.of(outline)
            template, templates = Template.exact(outline, snapshot, schedule_of(snapshot.structure)), family.exact
        if template.schedule.number in self._cache.numbers:
            others = [
                own for own in templates if own.schedule is not template.schedule or own.entries != template.entries
            ]
            templates[:] = [template, *others]
            self._families[outline.key] = family
            if len(self._families) > 2 * MOST_SCHEDULES:
                del self._families[next(iter(self._families))]
        return snapshot, template.schedule

    def prune(self) -> None:
        """Forgets the schedules that the cache has dropped."""
        if self._drops == self._cache.drops:
            return
        self._drops, cached, empty = self._cache.drops, self._cache.numbers, []
        for key, family in self._families.items():
            for templates in family.exact, family.general:
                templates[:] = [own for own in templates if own.schedule.number in cached]
            if not family.exact and not family.general:
                empty.append(key)
        for key in empty:
            del self._families[key]

    def _general(self, family: _Family, outline: Outline, schedule_of: Planning) -> Template | None:
        """Lengths become arguments only where they have not repeated, since fewer graphs allow that."""
        kinds, least = kinds_of(outline), shortest_varying(self._limits)
        lengths = [own for own, kind in zip(outline.numbers, kinds) if kind == LENGTH]
        histories = [family.history(tuple(lengths), outline, kinds)]
        if histories[0].count == 1:
            histories.append(
                family.history(tuple([own if own < least else None for own in lengths] + [None]), outline, kinds)
            )
        for history in histories:
            if history.count >= history.due:
                try:
                    return Generaliser(outline, history, kinds, self._limits).template(schedule_of)
                except (NotGeneralError, MemoryError):  # bounds may not fit where the lengths do
                    history.due = 2 * history.count
        return None
