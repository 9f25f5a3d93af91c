"""Answers the condenser's questions about a checked pattern: how many tiles a cut has, and what its plan is.

A question takes some launches and a wait. If it was foreseen, both have been made already: see `precedents.py`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ....pattern.head_start import FollowUp
from ....pattern.storage.readback import Readback, Reading
from ....runtime.captures import is_capturing
from ....runtime.gpus import stream_handle
from ....runtime.store import tensors_in
from ....runtime.structs import INT_BYTES
from . import orders
from .cuts import TOTALS, Cut, Sample, launch
from .plan import TILE, CondensedPlan
from .schedule import REPEATS, UNSORTED, Totals
from .sources import WORD_BYTES, Laid, Source, Written

SPARE_ROOM, SPARE_TILES = 1.25, 16
"""Beyond the tiles that a plan is expected to have."""
MOST_SPARE_BYTES, MOST_BYTES = 1, 8
"""For each entry. A plan keeps its spare room within these, and is otherwise copied."""

Question = Cut | Sample


class Forecast(NamedTuple):
    tiles: float  # of a plan, or 0 if they are only to be counted
    asker: int  # the same for questions that were last asked of the same pattern


class _Draft(NamedTuple):
    written: Written
    reading: Reading | None  # of its `Totals`, unless it is full

    @property
    def totals(self) -> Totals:
        if self.reading:
            return Totals(*self.reading())
        room, windows = self.written.bits.shape[0], self.written.lines.shape[0]
        return Totals(tiles=room, pieces=windows, splits=0, longest=room // windows, flaws=0)


def ignore(question: Question, tiles: int) -> None:
    """How a drafter learns until its pattern is used."""


class Drafter:
    """Keeps what has been launched for one pattern."""

    def __init__(self, rows: Source, readback: Readback) -> None:
        self.rows, self.readback = rows, readback
        self.learn: Callable[[Question, int], None] = ignore  # is told each question, and its plan's tiles
        self.foreseen: Mapping[Question, Forecast] = {}
        self.samples: dict[Sample, Reading] = {}
        self.drafts: dict[Cut, _Draft] = {}
        self.plans: dict[Cut, CondensedPlan | None] = {}

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in((*self.drafts.values(), *self.plans.values()))

    def foresee(self, forecasts: Mapping[Question, Forecast]) -> FollowUp | None:
        """Launches all that these questions would read, and does not wait. Returns what launches the rest."""
        self.foreseen = forecasts
        read: dict[Cut, float] = {}
        full: dict[Cut, float] = {}
        samples: list[Sample] = []
        for question, (tiles, _) in forecasts.items():
            if (of := _of(question)) and of not in read:  # the precedent for that plan has lapsed
                continue
            if isinstance(question, Cut):
                (full if question.is_full else read)[question] = tiles
            else:
                samples.append(question)
        if read or samples:
            self._launch(read, samples)
        return functools.partial(self._launch, full, []) if full else None

    def tiles_per_item(self, cuts: Sample, likely_next: Sample = ()) -> list[float]:
        """From a sample of each cut's windows. Going by items, not windows, allows for hubs that it missed."""
        self.learn(cuts, 0)
        if cuts not in self.samples:
            self._launch({}, [cuts, likely_next] if likely_next and likely_next != cuts else [cuts])
        totals = self.samples[cuts]()  # one of nothing suggests the worst
        return [tiles / items if items else 1 for tiles, items in zip(totals[::2], totals[1::2])]

    def has_at_most(self, cut: Cut, tiles: float) -> bool:
        if plan := self.plans.get(cut):
            return plan.tiles <= tiles
        if (found := self._draft(cut, tiles / SPARE_ROOM).totals.tiles) > tiles:
            self.learn(cut, 0)
        return found <= tiles

    def plan(self, cut: Cut, expected: float) -> CondensedPlan | None:
        """None if a line lists a column twice. The tiles that are `expected` only save work."""
        if cut in self.plans:
            return self.plans[cut]
        if cut not in self.drafts:
            self._forget_guesses(cut)
        written, totals = (draft := self._draft(cut, expected)).written, draft.totals
        if written.bits.shape[0] < totals.tiles:
            self._forget_guesses(cut)
            written, totals = (draft := self._draft(cut, totals.tiles)).written, draft.totals
        self.learn(cut, totals.tiles)
        plan = None if totals.flaws & REPEATS else self._finished(cut, written, totals)
        if not cut.is_full:  # which needs no wait, so that a capture may have launched it, and left it unwritten
            self.plans[cut] = plan
        self._forget_rivals(cut)
        return plan

    def _finished(self, cut: Cut, written: Written, totals: Totals) -> CondensedPlan:
        rows, (room, height), tiles = self.rows, written.bits.shape, totals.tiles
        tile_bytes = TILE * INT_BYTES + height * WORD_BYTES
        is_roomy = room > tiles and tile_bytes * max((room - tiles) / MOST_SPARE_BYTES, room / MOST_BYTES) > rows.items
        if is_roomy and not is_capturing(stream_handle(rows.device)):  # whose copies are empty until a replay
            written = written._replace(columns=written.columns[:tiles].clone(), bits=written.bits[:tiles].clone())
        work = totals.work(written.lines.shape[0], written.pieces, written.siblings)
        known = {"ascends": not totals.flaws & UNSORTED, "keeps_order": cut.order == orders.GIVEN}
        return written.plan(work, cut.bands, rows.patterns, tiles, **known)

    def _draft(self, cut: Cut, expected: float) -> _Draft:
        if cut not in self.drafts:
            self._launch({cut: expected}, [])
        return self.drafts[cut]

    def _launch(self, expected: Mapping[Cut, float], samples: Sequence[Sample]) -> None:
        rooms = {cut: math.ceil(SPARE_ROOM * tiles) + SPARE_TILES for cut, tiles in expected.items()}
        earlier = [of for of in map(_of, [*rooms, *samples]) if of and of not in rooms]
        laid = {of: Laid.of(self.plans.get(of) or self.drafts[of].written) for of in earlier}
        counts = [TOTALS for cut in rooms if not cut.is_full] + [2 * len(cuts) for cuts in samples]
        address, parts = self.readback.reserve(*counts) if counts else (0, [])
        readings = iter(parts)
        for cut, written in zip(rooms, launch(self.rows, laid, rooms, samples, address)):
            self.drafts[cut] = _Draft(written, None if cut.is_full else next(readings))
        self.samples.update(zip(samples, readings))

    def _forget_guesses(self, wrong: Cut) -> None:
        """Drops the drafts, and the samples of this cut's keys."""
        self.drafts.clear()
        self.samples = {cuts: reading for cuts, reading in self.samples.items() if cuts[0].of != wrong}

    def _forget_rivals(self, winner: Cut) -> None:
        """Drops its draft, and those that were made in case it lost. Another call may yet want the others."""
        del self.drafts[winner]
        for cut in [cut for cut in self.drafts if self._is_rival(cut, winner)]:
            del self.drafts[cut]

    def _is_rival(self, cut: Cut, winner: Cut) -> bool:
        if winner.of:
            return cut.of == winner.of
        first, second = self.foreseen.get(cut.of or cut), self.foreseen.get(winner)
        return not (first and second and first.asker == second.asker)


def _of(question: Question) -> Cut | None:
    return question.of if isinstance(question, Cut) else question[0].of
