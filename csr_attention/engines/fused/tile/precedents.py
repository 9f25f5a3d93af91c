"""Plans a new pattern while it is being checked, by asking what the last few of its size class were asked.

The answers then come back with the check's, so a loop that brings a new pattern in every step waits once a step. They
are the answers that it would have got later, so a wrong guess costs more waits, and changes nothing else. Entries that
had no check on this device, such as those that were moved here, are asked everything at once when they are first used.
"""

import functools
from typing import Any, NamedTuple

import torch

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.head_start import STARTERS, FollowUp, Precedents
from ....pattern.storage.cuda import Check, SizeClass
from ....pattern.storage.radix import COUNT_DIGITS
from ....pattern.storage.readback import Readback
from ....runtime.launch import load_together
from ....runtime.store import Store
from . import orders, sources
from .drafter import Drafter, Forecast, Question, ignore
from .schedule import SCHEDULE
from .sources import Source

PATIENCE = 16
"""A model may make the patterns of so many layers before it uses the first, or use so many before a layout recurs."""
FADING = 0.995
"""Room shrinks only so fast from one pattern to the next, since some layers of a model need more than others."""


class _Habit(NamedTuple):
    asker: int  # the last pattern that was asked the question
    tiles_per_item: float = 0
    tiles_per_line: float = 0


class _Habits:
    """What the patterns of a size class have been asked. They are numbered as they are first used."""

    def __init__(self) -> None:
        self.count, self._habits = 0, dict[Question, _Habit]()

    def learn(self, asker: int, rows: Source, question: Question, tiles: int) -> None:
        last = self._habits.get(question)
        faded = FADING * last.tiles_per_item if last and last.asker > asker - PATIENCE else 0
        self._habits[question] = _Habit(asker, max(tiles / (rows.items or 1), faded), tiles / (rows.lines or 1))

    def forecasts(self, rows: Source) -> dict[Question, Forecast]:
        return {
            question: Forecast(max(per_item * rows.items, per_line * rows.lines), asker)
            for question, (asker, per_item, per_line) in self._habits.copy().items()  # another thread may be learning
            if asker > self.count - PATIENCE
        }


_precedents = Precedents[_Habits](PATIENCE)


def drafter_for(pattern: Pattern) -> Drafter:
    """What it is asked becomes a precedent."""
    drafter = pattern.derived(Drafter, lambda: _begin(pattern))
    if drafter.learn is ignore:
        source: Any = type(drafter.rows.struct)
        _compile_planner(pattern.device, source)
        habits = _precedents.renew(_class_of(pattern), _Habits)
        habits.count += 1
        drafter.learn = functools.partial(habits.learn, habits.count, drafter.rows)
    return drafter


def drop_drafts(pattern: Pattern) -> None:
    """For a pattern that goes to another engine, whatever its precedent did."""
    if Drafter in pattern.store and (drafts := pattern.derived(Drafter, lambda: _begin(pattern)).drafts):
        pattern.derived(drop_drafts, drafts.clear)  # under the store's lock, as all drafting is


@functools.cache
def _compile_planner(device: torch.device, source: Any) -> None:
    """One kernel of each file, side by side. Their launches would compile them one after another."""
    writers = [sources.writing_kernel(each, device) for each in (source, sources.SlotSource)]
    load_together([*writers, orders.MIN_HASH[source], SCHEDULE, sources.COUNT_KEYS, COUNT_DIGITS], device)


def _class_of(pattern: Pattern) -> SizeClass | None:
    """Those without a check stand apart, or a checked pattern that they are made from would be planned in vain."""
    if pattern.size_class or pattern.is_compact:
        return pattern.size_class
    return SizeClass.of(*pattern.indices(), pattern.shape[3])._replace(is_checked=False)


def _begin(pattern: Pattern) -> Drafter:
    drafter = Drafter(rows := sources.rows_of(pattern), Readback(pattern.device))
    habits = (size_class := _class_of(pattern)) and _precedents.follow(size_class)
    if habits and _is_within_limit(rows) and (rest := drafter.foresee(habits.forecasts(rows))):
        rest()
    return drafter


def _plan_early(check: Check, store: Store) -> FollowUp | None:
    if (habits := _precedents.follow(check.size_class)) is None:
        return None
    if not _is_within_limit(rows := sources.of_entries(check.offset, check.columns, check.num_keys)):
        return None
    return store.get(Drafter, lambda: Drafter(rows, check.readback)).foresee(habits.forecasts(rows))


def _is_within_limit(rows: Source) -> bool:
    return rows.items > 0 and rows.patterns * rows.columns <= MAX_SIZE


STARTERS.append(_plan_early)
