"""Answers the condenser's questions about a checked pattern: how many tiles a cut has, and what its plan is.

A question takes some launches and a wait. If it was foreseen, both have been made already: see `precedents.py`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ....pattern.storage.readback import Readback, Reading
from ....runtime.store import tensors_in
from . import orders, sources
from .plan import TILE, CondensedPlan
from .schedule import REPEATS, UNSORTED, Cutting, Totals
from .sources import Candidate, Order, Source, Written

SAMPLE_BANDS = 128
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


class Questions(NamedTuple):
    """What was asked about a pattern, in turn."""

    samples: list[tuple[Cut, ...]]
    tiles: dict[Cut, float]  # of each plan, or 0 if they were only counted


class _Draft(NamedTuple):
    written: Written
    reading: Reading

    @property
    def totals(self) -> Totals:
        return Totals(*self.reading())


class Notes:
    """What has been launched for one pattern."""

    def __init__(self, rows: Source, readback: Readback) -> None:
        self.rows, self.readback, self.asked = rows, readback, Questions([], {})
        self.foreseen: dict[Cut, float] = {}
        self.samples: dict[tuple[Cut, ...], Reading] = {}
        self.drafts: dict[Cut, _Draft] = {}
        self.plans: dict[Cut, CondensedPlan | None] = {}

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in((*self.drafts.values(), *self.plans.values()))

    def forget_guesses(self, wrong: Cut) -> None:
        """Drops the drafts, and the samples of this cut's keys."""
        self.drafts.clear()
        self.samples = {cuts: reading for cuts, reading in self.samples.items() if cuts[0].of != wrong}


class Drafter:
    """Serves a few questions in a row. The orders and the sorted slots that it needs for them go with it."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._sources: dict[Cut | None, Source] = {None: notes.rows}
        self._orders: dict[tuple[str, Cut | None], Order] = {}

    def foresee(self, questions: Questions) -> None:
        """Launches all that these would, and does not wait."""
        self._notes.foreseen = questions.tiles
        for cut, tiles in questions.tiles.items():
            self._draft(cut, tiles)
        for cuts in questions.samples:
            self._sample(cuts)

    def tiles_per_item(self, *cuts: Cut) -> list[float]:
        """From a sample of each cut's windows. Going by items, not windows, allows for hubs that it missed."""
        self._notes.asked.samples.append(cuts)
        totals = self._sample(cuts)()  # one of nothing suggests the worst
        return [tiles / items if items else 1 for tiles, items in zip(totals[::2], totals[1::2])]

    def has_at_most(self, cut: Cut, tiles: float) -> bool:
        notes = self._notes
        if plan := notes.plans.get(cut):
            return plan.bits.shape[0] <= tiles
        notes.asked.tiles[cut] = 0
        return self._draft(cut, tiles / SPARE_ROOM).totals.tiles <= tiles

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
        notes.asked.tiles[cut] = totals.tiles
        notes.plans[cut] = None if totals.flaws & REPEATS else self._finished(cut, written, totals)
        del notes.drafts[cut]
        if cut.of:  # its rivals have lost
            notes.drafts = {other: draft for other, draft in notes.drafts.items() if other.of != cut.of}
        return notes.plans[cut]

    def _finished(self, cut: Cut, written: Written, totals: Totals) -> CondensedPlan:
        rows, (room, height), tiles = self._notes.rows, written.bits.shape, totals.tiles
        if room > tiles:
            columns, bits = written.columns[:tiles], written.bits[:tiles]
            tile_bytes = TILE * columns.itemsize + height * bits.itemsize
            if tile_bytes * max((room - tiles) / MOST_SPARE_BYTES, room / MOST_BYTES) > rows.items:
                columns, bits = columns.clone(), bits.clone()
            written = written._replace(columns=columns, bits=bits)
        work = totals.work(written.lines.shape[0], written.pieces, written.siblings)
        known = {"ascends": not totals.flaws & UNSORTED, "keeps_order": cut.order == orders.GIVEN}
        return written.plan(work, cut.bands, rows.patterns, **known)

    def _sample(self, cuts: tuple[Cut, ...]) -> Reading:
        notes = self._notes
        if cuts not in notes.samples:
            source, lines = self._source(cuts[0].of), SAMPLE_BANDS * cuts[0].height
            sizes = [min(source.windows(cut.height), lines // cut.height) for cut in cuts]
            candidates = [Candidate(self._order(cut), cut.height, size) for cut, size in zip(cuts, sizes)]
            notes.samples[cuts] = notes.readback.add(source.count_tiles(candidates))
        return notes.samples[cuts]

    def _draft(self, cut: Cut, expected: float) -> _Draft:
        notes = self._notes
        if cut not in notes.drafts:
            source = self._source(cut.of)
            windows = source.windows(cut.height)
            most = min(windows * -(-source.columns // TILE), notes.rows.items // TILE + windows)
            room = min(math.ceil(SPARE_ROOM * expected) + SPARE_TILES, most)
            written = source.write_tiles(self._order(cut), cut.height, room, Cutting.with_room_for_any(windows))
            notes.drafts[cut] = _Draft(written, notes.readback.add(written.totals))
        return notes.drafts[cut]

    def _source(self, of: Cut | None) -> Source:
        if of not in self._sources:
            assert of is not None
            notes = self._notes
            self._sources[of] = sources.keys_of(notes.rows, notes.plans.get(of) or notes.drafts[of].written, of.bands)
        return self._sources[of]

    def _order(self, cut: Cut) -> Order:
        """Keys borrow every order from the rows, but for their own."""
        key = name, of = cut.order, cut.of if cut.order == orders.BY_WINDOW else None
        if key not in self._orders:
            self._orders[key] = orders.MAKERS[name](self._source(of))
        return self._orders[key]
