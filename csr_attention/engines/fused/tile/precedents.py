"""Plans a new pattern while it is being checked, by asking what the last one of its size class was asked.

The answers then come back with the check's, so a loop that brings a new pattern in every step waits once a step. They
are the answers that it would have got later, so a wrong guess costs more waits, and changes nothing else. Entries that
had no check on this device, such as those that were moved here, are asked everything at once when they are first used.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.head_start import STARTERS, FollowUp, Precedents
from ....pattern.storage.cuda import Check, size_class
from ....pattern.storage.readback import Readback
from ....runtime.launch import load_together
from . import orders, sources
from .drafter import Cut, Drafter, Notes, Questions
from .schedule import SCHEDULE
from .sources import Source

PATIENCE = 16
"""A model may make the patterns of so many layers before it uses the first."""
FADING = 0.995
"""Room shrinks only so fast from one pattern to the next, since some layers of a model need more than others."""


class _Asked(NamedTuple):
    questions: Questions
    foreseen: dict[Cut, float]  # the tiles that were expected of it
    lines: int
    items: int

    def of(self, rows: Source) -> Questions:
        samples = self.questions.samples[:]  # first, as another thread may be asking more
        growth, tiles = rows.items / self.items, self.questions.tiles.copy()
        for cut, last in tiles.items():
            if last:
                tiles[cut] = max(growth * max(last, FADING * self.foreseen.get(cut, 0)), last * rows.lines / self.lines)
        return Questions(samples, tiles)


_asked = Precedents[_Asked](PATIENCE)


def drafter_for(pattern: Pattern) -> Drafter:
    """What it is asked becomes the precedent."""
    notes = _notes_of(pattern)
    source: Any = type(notes.rows.struct)
    _compile_planner(pattern.device, source)
    _asked.set(_class_of(pattern), _Asked(notes.asked, notes.foreseen, notes.rows.lines, notes.rows.items))
    return Drafter(notes)


def drop_drafts(pattern: Pattern) -> None:
    """For a pattern that goes to another engine, whatever its precedent did."""
    if Notes in pattern.store and (notes := _notes_of(pattern)).drafts:
        pattern.derived(drop_drafts, lambda: notes.drafts.clear())  # under the store's lock, as all drafting is


@functools.cache
def _compile_planner(device: torch.device, source: Any) -> None:
    """One kernel of each file, side by side. Their launches would compile them one after another."""
    of_rows = sources.WRITE_TILES[source], orders.MIN_HASH[source], SCHEDULE
    load_together([*of_rows, sources.WRITE_TILES[sources.SlotSource], sources.COUNT_KEYS], device)


def _class_of(pattern: Pattern) -> Hashable:
    """Those without a check stand apart, or a checked pattern that they are made from would be planned in vain."""
    if pattern.size_class or pattern.is_compact:
        return pattern.size_class
    return "without a check", size_class(*pattern.indices(), pattern.shape[3])


def _notes_of(pattern: Pattern) -> Notes:
    def begin() -> Notes:
        notes = Notes(rows := sources.rows_of(pattern), Readback())
        if questions := _likely_questions(_class_of(pattern), rows):
            Drafter(notes).foresee(questions)
        return notes

    return pattern.derived(Notes, begin)


def _likely_questions(of_class: Hashable, rows: Source) -> Questions | None:
    asked = _asked.follow(of_class)
    return asked.of(rows) if asked and rows.patterns * rows.columns <= MAX_SIZE else None


def _plan_early(check: Check) -> FollowUp | None:
    rows = sources.of_entries(check.offset, check.columns, check.num_keys)
    if (questions := _likely_questions(check.size_class, rows)) is None:
        return None
    check.make_safe()
    Drafter(notes := Notes(rows, check.readback)).foresee(questions)
    return lambda pattern: pattern.derived(Notes, lambda: notes)


STARTERS.append(_plan_early)
