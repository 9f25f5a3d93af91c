"""Answers the condenser's questions about a checked pattern: how many tiles a cut has, and what its plan is.

A question takes some launches and a wait. If it was foreseen, both have been made already: see `precedents.py`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from ....pattern.head_start import FollowUp
from ....pattern.storage.readback import Readback, Reading
from ....runtime.store import tensors_in
from . import orders, sources
from .plan import TILE, CondensedPlan
from .schedule import REPEATS, UNCUT, UNSORTED, Cutting, Totals
from .sources import INT_BYTES, MOST_CANDIDATES, WORD_BYTES, Candidate, Order, Source, Written

SAMPLE_BANDS, SAMPLES_AT_ONCE = 128, MOST_CANDIDATES // 3
SPARE_ROOM, SPARE_TILES = 1.25, 16
"""Beyond the tiles that a plan is expected to have."""
MOST_SPARE_BYTES, MOST_BYTES = 1, 8
"""For each entry. A plan keeps its spare room within these, and is otherwise copied."""


class Cut(NamedTuple):
    """A way to cut lines into windows: the pattern's rows, or the keys of the plan that is cut as `of` says."""

    order: str  # one of `orders.MAKERS`
    height: int
    bands: int = 1
    of: "Cut | None" = None
    is_full: bool = False  # whether each window gets room for every column, so that the host need not read its tiles


Sample = tuple[Cut, ...]
"""The cuts of one order, whose tiles are estimated together."""
Question = Cut | Sample


class Forecast(NamedTuple):
    tiles: float  # of a plan, or 0 if they are only to be counted
    asker: int  # the same for questions that were last asked of the same pattern


class _Draft(NamedTuple):
    written: Written
    reading: Reading

    @property
    def totals(self) -> Totals:
        return Totals(*self.reading())


class Notes:
    """What has been launched for one pattern."""

    def __init__(self, rows: Source, readback: Readback) -> None:
        self.rows, self.readback = rows, readback
        self.learn: Callable[[Question, int], None] | None = None  # is told each question, and its plan's tiles
        self.foreseen: Mapping[Question, Forecast] = {}
        self.samples: dict[Sample, Reading] = {}
        self.drafts: dict[Cut, _Draft] = {}
        self.plans: dict[Cut, CondensedPlan | None] = {}

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in((*self.drafts.values(), *self.plans.values()))

    def forget_guesses(self, wrong: Cut) -> None:
        """Drops the drafts, and the samples of this cut's keys."""
        self.drafts.clear()
        self.samples = {cuts: reading for cuts, reading in self.samples.items() if cuts[0].of != wrong}

    def forget_rivals(self, winner: Cut) -> None:
        """Drops its draft, and those that were made in case it lost. Another call may yet want the others."""
        del self.drafts[winner]
        for cut in [cut for cut in self.drafts if self._is_rival(cut, winner)]:
            del self.drafts[cut]

    def _is_rival(self, cut: Cut, winner: Cut) -> bool:
        if winner.of:
            return cut.of == winner.of
        first, second = self.foreseen.get(cut.of or cut), self.foreseen.get(winner)
        return not (first and second and first.asker == second.asker)


class Drafter:
    """Serves a few questions in a row. The orders and the sorted slots that it needs for them go with it."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self._learn = notes, notes.learn or (lambda question, tiles: None)
        self._sources: dict[Cut | None, Source] = {None: notes.rows}
        self._orders: dict[tuple[str, Cut | None], Order] = {}

    def foresee(self, forecasts: Mapping[Question, Forecast]) -> FollowUp | None:
        """Launches all that these questions would read, and does not wait. Returns what launches the rest."""
        self._notes.foreseen, samples, unread = forecasts, [], []
        for question, (tiles, _) in forecasts.items():
            if not isinstance(question, Cut):
                samples.append(question)
            elif question.is_full:
                unread.append(question)
            else:
                self._draft(question, tiles)
        self._sample(samples)
        unread = [cut for cut in unread if cut.of in self._notes.drafts]
        return (lambda: [self._draft(cut, 0) for cut in unread]) if unread else None

    def tiles_per_item(self, cuts: Sample, likely_next: Sample = ()) -> list[float]:
        """From a sample of each cut's windows. Going by items, not windows, allows for hubs that it missed."""
        self._learn(cuts, 0)
        if cuts not in self._notes.samples:
            self._sample([cuts, likely_next] if likely_next and likely_next != cuts else [cuts])
        totals = self._notes.samples[cuts]()  # one of nothing suggests the worst
        return [tiles / items if items else 1 for tiles, items in zip(totals[::2], totals[1::2])]

    def has_at_most(self, cut: Cut, tiles: float) -> bool:
        if plan := self._notes.plans.get(cut):
            return plan.tiles <= tiles
        if (found := self._draft(cut, tiles / SPARE_ROOM).totals.tiles) > tiles:
            self._learn(cut, 0)
        return found <= tiles

    def plan(self, cut: Cut, expected: float) -> CondensedPlan | None:
        """None if a line lists a column twice. The tiles that are `expected` only save work."""
        notes = self._notes
        if cut in notes.plans:
            return notes.plans[cut]
        if cut not in notes.drafts:
            notes.forget_guesses(cut)
        written, totals = (draft := self._draft(cut, expected)).written, draft.totals
        if written.bits.shape[0] < totals.tiles:
            notes.forget_guesses(cut)
            written, totals = (draft := self._draft(cut, totals.tiles)).written, draft.totals
        self._learn(cut, totals.tiles)
        notes.plans[cut] = None if totals.flaws & REPEATS else self._finished(cut, written, totals)
        notes.forget_rivals(cut)
        return notes.plans[cut]

    def _finished(self, cut: Cut, written: Written, totals: Totals) -> CondensedPlan:
        rows, (room, height), tiles = self._notes.rows, written.bits.shape, totals.tiles
        tile_bytes = TILE * INT_BYTES + height * WORD_BYTES
        if room > tiles and tile_bytes * max((room - tiles) / MOST_SPARE_BYTES, room / MOST_BYTES) > rows.items:
            written = written._replace(columns=written.columns[:tiles].clone(), bits=written.bits[:tiles].clone())
        work = totals.work(written.lines.shape[0], written.pieces, written.siblings)
        known = {"ascends": not totals.flaws & UNSORTED, "keeps_order": cut.order == orders.GIVEN}
        return written.plan(work, cut.bands, rows.patterns, tiles, **known)

    def _sample(self, samples: list[Sample]) -> None:
        """Those of the same lines share a launch."""
        while samples:
            of = samples[0][0].of
            source, together = self._source(of), [cuts for cuts in samples if cuts[0].of == of][:SAMPLES_AT_ONCE]
            candidates = [
                Candidate(self._order(cut), cut.height, min(source.windows(cut.height), SAMPLE_BANDS // cut.bands))
                for cuts in together
                for cut in cuts
            ]
            address, readings = self._notes.readback.reserve(*[2 * len(cuts) for cuts in together])
            source.count_tiles(candidates, address)
            self._notes.samples.update(zip(together, readings))
            samples = [cuts for cuts in samples if cuts not in together]

    def _draft(self, cut: Cut, expected: float) -> _Draft:
        if (draft := self._notes.drafts.get(cut)) is None:
            draft = self._notes.drafts[cut] = self._new_draft(cut, expected)
        return draft

    def _new_draft(self, cut: Cut, expected: float) -> _Draft:
        source, order = self._source(cut.of), self._order(cut)
        windows, longest = source.windows(cut.height), -(-source.columns // TILE)
        most = min(windows * longest, self._notes.rows.items // TILE + windows)
        if cut.is_full:
            return _Draft(source.write_tiles(order, cut.height, most, UNCUT), lambda: [most, windows, 0, longest, 0])
        room = min(math.ceil(SPARE_ROOM * expected) + SPARE_TILES, most)
        totals, (reading,) = self._notes.readback.reserve(len(Totals._fields))
        return _Draft(source.write_tiles(order, cut.height, room, Cutting.with_room_for_any(windows), totals), reading)

    def _source(self, of: Cut | None) -> Source:
        if of not in self._sources:
            assert of is not None
            plan = self._notes.plans.get(of) or self._draft(of, 0).written
            self._sources[of] = sources.keys_of(self._notes.rows, plan, of.bands)
        return self._sources[of]

    def _order(self, cut: Cut) -> Order:
        """Keys borrow every order from the rows, but for their own."""
        key = name, of = cut.order, cut.of if cut.order == orders.BY_WINDOW else None
        if key not in self._orders:
            self._orders[key] = orders.MAKERS[name](self._source(of))
        return self._orders[key]
