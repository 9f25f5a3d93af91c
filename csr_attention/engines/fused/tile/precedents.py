"""Plans a new pattern while it is being checked, on the guess that it will be asked what the last one of its size was.

The answers then come back with the check's, so a loop that brings a new pattern in every step waits once a step. They
are the answers that it would have got later, so a wrong guess costs more waits, and changes nothing else.
"""

import dataclasses
from collections.abc import Hashable

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.head_start import STARTERS
from ....pattern.storage.cuda import Check
from ....pattern.storage.readback import Readback
from ....runtime.cache import Cache
from . import sources
from .drafter import Drafter, Notes, Questions
from .sources import Source

PRECEDENTS_KEPT = 256
PATIENCE = 16
"""A precedent lapses after so many patterns in a row have been planned, and none has been asked about."""


@dataclasses.dataclass
class _Precedent:
    asked: Questions
    lines: int
    items: int
    followers: int = 0

    def questions_for(self, rows: Source) -> Questions:
        samples = self.asked.samples[:]  # first, as another thread may be asking more
        growth = max(rows.lines / self.lines, rows.items / self.items)
        return Questions(samples, {cut: growth * tiles for cut, tiles in self.asked.tiles.copy().items()})


_precedents: Cache[_Precedent] = Cache(PRECEDENTS_KEPT)


def drafter_for(pattern: Pattern) -> Drafter:
    """What it is asked becomes the precedent, if the pattern was made in a way that could have followed one."""
    notes = pattern.derived(follow_precedent, lambda: Notes(sources.rows_of(pattern), Readback()))
    if notes.size_class:
        _precedents.put(notes.size_class, _Precedent(notes.asked, notes.rows.lines, notes.rows.items))
    return Drafter(notes)


def follow_precedent(check: Check) -> Notes:
    rows = sources.of_entries(check.offset, check.columns, check.num_keys)
    notes = Notes(rows, check.readback, _size_class(rows))
    precedent = _precedents.find(notes.size_class)
    if precedent and precedent.followers < PATIENCE and rows.patterns * rows.columns <= MAX_SIZE:
        precedent.followers += 1
        check.make_safe()
        Drafter(notes).foresee(precedent.questions_for(rows))
    return notes


def _size_class(rows: Source) -> Hashable:
    """Only in a square pattern can the keys take the order of the rows."""
    sizes = (rows.patterns, rows.lines, rows.columns, rows.items)
    return rows.device, rows.lines == rows.columns, *map(int.bit_length, sizes)


STARTERS.append(follow_precedent)
