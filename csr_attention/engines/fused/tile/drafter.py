"""Answers the condenser's questions about a checked pattern: how many tiles a cut has, and what its plan is.

A question takes some launches and a wait. If it was foreseen, both have been made already: see `precedents.py`.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....pattern.storage.readback import Readback, Reading
from ....runtime.store import tensors_in
from . import orders, sources
from .plan import TILE, CondensedPlan, Work
from .schedule import Scheduled, Totals, schedule
from .sources import Candidate, Order, Source

SAMPLE_BANDS = 128
ROOMY_BYTES = 8
"""A plan keeps its spare room if it takes no more than this for each entry, which is twice what the CSR does."""


class Cut(NamedTuple):
    """A way to cut lines into windows: the pattern's rows, or the keys of the plan that is cut as `of` says."""

    order: str  # one of `orders.MAKERS`
    height: int
    bands: int = 1
    of: "Cut | None" = None


@dataclasses.dataclass
class Questions:
    """What was asked about a pattern, in turn."""

    samples: list[tuple[Cut, ...]] = dataclasses.field(default_factory=list)
    counts: list[Cut] = dataclasses.field(default_factory=list)
    plans: list[tuple[Cut, int]] = dataclasses.field(default_factory=list)  # with their tiles


class _Counted(NamedTuple):
    scheduled: Scheduled
    totals: Reading


class _Draft(NamedTuple):
    """A plan without its `work`, which is not written at all if it lacks room."""

    plan: CondensedPlan
    totals: Reading


class Notes:
    """What has been launched for one pattern."""

    def __init__(self, rows: Source, readback: Readback, size_class: Hashable = None) -> None:
        self.rows, self.readback, self.asked = rows, readback, Questions()
        self.size_class = size_class  # of the patterns for which it sets a precedent
        self.samples: dict[tuple[Cut, ...], Reading] = {}
        self.counts: dict[Cut, _Counted] = {}
        self.drafts: dict[Cut, _Draft] = {}
        self.plans: dict[Cut, _Draft] = {}  # those that were asked for, and are finished

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in((*self.counts.values(), *self.drafts.values(), *self.plans.values()))


class Drafter:
    """Serves a few questions in a row. The orders and the sorted slots that it needs for them go with it."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._sources: dict[Cut | None, Source] = {None: notes.rows}
        self._orders: dict[tuple[str, Cut | None], Order] = {}

    def foresee(self, questions: Questions) -> None:
        """Launches all that these would, and does not wait. Their plans' tiles are taken as the room to leave."""
        for cut, room in questions.plans:
            self._notes.drafts[cut] = self._draft(cut, room)
        for cut in questions.counts:
            self._count(cut)
        for cuts in questions.samples:
            self._sample(cuts)

    def tiles_per_item(self, *cuts: Cut) -> list[float]:
        """From a sample of each cut's windows. Going by items, not windows, allows for hubs that it missed."""
        self._notes.asked.samples.append(cuts)
        starts = [0, *itertools.accumulate(self._sample_sizes(cuts)[:-1])]
        totals = np.add.reduceat(self._sample(cuts)().reshape(-1, 3), starts, dtype=np.int64).tolist()
        return [tiles / items if items else 1 for tiles, items, _ in totals]  # a sample of nothing suggests the worst

    def count_tiles(self, cut: Cut) -> int:
        self._notes.asked.counts.append(cut)
        return Totals(*self._count(cut).totals().tolist()).tiles

    def plan(self, cut: Cut) -> CondensedPlan:
        return self._finished(cut).plan

    def finds_repeats(self, cut: Cut) -> bool:
        """Whether a line lists a column twice. If so, the plan is of no use, and is not kept."""
        plan, totals = self._finished(cut)
        if plan.ascends or not Totals(*totals().tolist()).repeats:
            return False
        del self._notes.plans[cut], self._notes.counts[cut]
        return True

    def _finished(self, cut: Cut) -> _Draft:
        notes = self._notes
        if cut in notes.plans:
            return notes.plans[cut]
        scheduled, reading = self._count(cut)
        totals, draft = Totals(*reading().tolist()), notes.drafts.pop(cut, None)
        if draft is None or draft.plan.bits.shape[0] < totals.tiles:
            self._forget_guesses(cut)
            draft = self._draft(cut, totals.tiles)
        notes.asked.plans.append((cut, totals.tiles))
        columns, bits = self._trimmed(draft.plan, totals.tiles)
        plan = dataclasses.replace(
            draft.plan, work=scheduled.work(totals), columns=columns, bits=bits, ascends=not totals.unsorted
        )
        notes.plans[cut] = _Draft(plan, draft.totals)
        return notes.plans[cut]

    def _trimmed(self, plan: CondensedPlan, tiles: int) -> tuple[Tensor, Tensor]:
        columns, bits = plan.columns, plan.bits
        if bits.shape[0] > tiles and columns.nbytes + bits.nbytes > ROOMY_BYTES * self._notes.rows.items:
            return columns[:tiles].clone(), bits[:tiles].clone()
        return columns[:tiles], bits[:tiles]

    def _forget_guesses(self, cut: Cut) -> None:
        """Once this cut's plan was not foreseen, or lacked room: the other drafts, and what was made of its keys."""
        notes = self._notes
        notes.drafts.clear()
        notes.counts = {other: counted for other, counted in notes.counts.items() if other.of != cut}
        notes.samples = {cuts: reading for cuts, reading in notes.samples.items() if cuts[0].of != cut}

    def _sample(self, cuts: tuple[Cut, ...]) -> Reading:
        notes = self._notes
        if cuts not in notes.samples:
            sizes = self._sample_sizes(cuts)
            candidates = [Candidate(self._order(cut), cut.height, size) for cut, size in zip(cuts, sizes)]
            notes.samples[cuts] = notes.readback.add(self._source(cuts[0].of).count_tiles(candidates).view(-1))
        return notes.samples[cuts]

    def _sample_sizes(self, cuts: tuple[Cut, ...]) -> list[int]:
        rows, sampled_lines = self._notes.rows, SAMPLE_BANDS * cuts[0].height
        lines = rows.lines if cuts[0].of is None else rows.columns
        return [min(rows.patterns * -(-lines // cut.height), sampled_lines // cut.height) for cut in cuts]

    def _count(self, cut: Cut) -> _Counted:
        notes = self._notes
        if cut not in notes.counts:
            source = self._source(cut.of)
            every_window = Candidate(self._order(cut), cut.height, source.windows(cut.height))
            scheduled = schedule(source.count_tiles([every_window]))
            notes.counts[cut] = _Counted(scheduled, notes.readback.add(scheduled.totals))
        return notes.counts[cut]

    def _draft(self, cut: Cut, room: int) -> _Draft:
        source, (first_tiles, pieces, _, totals) = self._source(cut.of), self._count(cut).scheduled
        windows = source.windows(cut.height)
        plan = CondensedPlan(
            Work(pieces, None, 0, 0), cut.bands, cut.height, windows // source.patterns,
            lines=totals.new_empty(windows, cut.height), first_tiles=first_tiles, columns=totals.new_empty(room, TILE),
            bits=totals.new_empty(room, cut.height, dtype=torch.int64),
        )  # fmt: skip
        source.write_tiles(self._order(cut), plan, totals)
        return _Draft(plan, self._notes.readback.add(totals))

    def _source(self, of: Cut | None) -> Source:
        if of not in self._sources:
            assert of is not None
            notes = self._notes
            self._sources[of] = sources.keys_of((notes.plans.get(of) or notes.drafts[of]).plan, notes.rows.columns)
        return self._sources[of]

    def _order(self, cut: Cut) -> Order:
        """Keys borrow every order from the rows, but for their own."""
        key = name, of = cut.order, cut.of if cut.order == orders.BY_WINDOW else None
        if key not in self._orders:
            self._orders[key] = orders.MAKERS[name](self._source(of))
        return self._orders[key]
