"""Cuts a pattern into chunks: panels where consecutive rows share keys, and tables of the other rows.

A row is in one chunk, or if it has too many keys for one, in several that follow each other. A plan holds something for
each chunk and row, and each panel's keys as runs, but nothing for each entry.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...pattern import Pattern
from ...runtime.cache import Cache
from ...runtime.store import Store
from .costs import Costs
from .survey import Integers, Shift, Survey

PLANS_KEPT = 4
STRIPS = 16
"""A band of rows is halved for as long as that pays, but into no more panels than this."""
ALIGNMENT = 16
"""Matrix products are a tenth quicker on a multiple of this many keys."""


class Panel(NamedTuple):
    """Consecutive rows, against every key that one of them lists."""

    rows: range
    items: range  # the rows' entries or runs in the storage
    span: range  # from the first key to the last
    width: int  # the number of keys
    jumps: Tensor | None  # [2, runs]: each run's length, and its first key less its first column; None for all the span
    is_full: bool  # whether every row lists every key
    diagonals: range | None  # each entry's column less its row, if the cells are a band
    is_piece: bool  # whether the rows have keys in other panels
    continues: bool  # whether the chunk before has the same rows
    copies: int = 1  # how often the same cells stand one below the other, as in a sliding window
    shift: Shift = Shift(0, 0)  # from one copy to the next
    slot_step: int = 0

    @property
    def slice_step(self) -> int:
        """From one copy's keys to the next one's if they are slices, or else 0."""
        return self.shift.step if self.jumps is None and not self.shift.fixed else 0


class Table(NamedTuple):
    """Rows of similar length, each against its own keys."""

    rows: Tensor
    skipped: int  # how many entries of each row are in the chunks before
    width: int

    @property
    def continues(self) -> bool:
        return self.skipped > 0


Plan = dict[tuple[int, int], tuple[Panel | Table, ...]]
"""The chunks of each batch element and head of the pattern."""


class _Part(NamedTuple):
    """Consecutive rows, and the cheapest way to serve them."""

    rows: range
    seconds: float
    keys: tuple[Integers, Integers] | None = None  # the starts and lengths of a panel's keys; None for a table
    recurs: bool = False  # whether the rows below repeat it


def plan_for(pattern: Pattern, costs: Costs) -> Plan:
    b, h, _, _ = pattern.shape
    heads = list(itertools.product(range(b), range(h)))

    def build() -> tuple[tuple[Panel | Table, ...], ...]:
        lengths = pattern.storage.line_lengths()
        return tuple(tuple(_chunks(pattern, Survey(pattern.storage, *head, lengths), costs)) for head in heads)

    plans: Cache[Store] = pattern.derived("chunks", lambda: Cache(PLANS_KEPT))
    return dict(zip(heads, plans.get(costs, lambda: Store(pattern.device)).get("plan", build)))


def estimate_seconds(pattern: Pattern, costs: Costs, samples: int) -> float:
    """From the bands that hold `samples` evenly spaced entries, so that it costs far less than a plan."""
    storage, (b, h, rows, _) = pattern.storage, pattern.shape
    lengths = storage.line_lengths()
    ends = lengths.flatten().cumsum(0).cpu().numpy()
    lines = np.searchsorted(ends, (np.arange(samples) + 0.5) * (ends[-1] / samples))
    entry_seconds = []
    for batch, head, line in zip(*np.unravel_index(lines, lengths.shape)):
        survey, first = Survey(storage, batch, head, lengths), line * storage.height // costs.rates.band
        band = range(rows)[first * costs.rates.band :][: costs.rates.band]
        seconds = sum(part.seconds for part in _parts(survey, band, costs))
        entry_seconds.append(seconds / survey.row_lengths(band).sum())
    return float(np.mean(entry_seconds)) * pattern.nnz + b * h * costs.least_seconds(rows)


def _chunks(pattern: Pattern, survey: Survey, costs: Costs) -> Iterator[Panel | Table]:
    rows, done = range(pattern.shape[2]), 0
    lengths, band = survey.row_lengths(rows), costs.rates.band
    while done < len(rows):
        for part in _parts(survey, rows[done : done - done % band + band], costs):
            done = part.rows.stop
            if part.keys is not None and not survey.has_repeats(part.rows):
                for panel in _panels(survey, part.rows, *part.keys, costs, pattern.device):
                    panel = _with_copies(survey, panel) if part.recurs and not panel.is_piece else panel
                    done = part.rows.start + panel.copies * len(part.rows)
                    yield panel
                lengths[part.rows.start : done] = 0
            if done > part.rows.stop:
                break
    yield from _tables(lengths, costs, pattern.device)


def _cut(rows: range, height: int) -> list[range]:
    return [rows[first : first + height] for first in range(0, len(rows), height)]


def _parts(survey: Survey, band: range, costs: Costs) -> list[_Part]:
    lengths = survey.row_lengths(band)
    table = _Part(band, costs.table_seconds(int(lengths.sum())))
    if table.seconds <= costs.rates.chunk_seconds:
        return [table]
    if len(survey.items(band)) > costs.rates.room:  # too many to look at together
        halves = _cut(band, -(-len(band) // 2))
        return [table] if len(band) == 1 else [part for half in halves for part in _parts(survey, half, costs)]
    strips = _cut(band, -(-len(band) // STRIPS))
    starts, widths, is_listed = survey.occupancy(strips)

    @cache
    def shift(height: int) -> Shift | None:
        return survey.shift(band[: max(survey.num_rows - height - band.start, 0)], height)

    def as_one(first: int, stop: int) -> list[_Part]:
        """These strips as a table, and as a panel unless that is too small to pay."""
        rows = range(strips[first].start, strips[stop - 1].stop)
        table = _Part(rows, costs.table_seconds(int(lengths[rows.start - band.start : rows.stop - band.start].sum())))
        if table.seconds <= costs.rates.chunk_seconds:
            return [table]
        used = np.flatnonzero(is_listed[first:stop].any(0))
        return [table, _as_panel(rows, starts[used], widths[used], shift(len(rows)), costs)]

    return _cheapest(as_one, 0, len(strips))


def _cheapest(as_one: Callable[[int, int], list[_Part]], first: int, stop: int) -> list[_Part]:
    ways, middle = [[part] for part in as_one(first, stop)], (first + stop) // 2
    if len(ways) > 1 and middle > first:
        ways.append(_cheapest(as_one, first, middle) + _cheapest(as_one, middle, stop))
    return min(ways, key=lambda parts: sum(part.seconds for part in parts))


def _as_panel(rows: range, starts: Integers, lengths: Integers, shift: Shift | None, costs: Costs) -> _Part:
    """A slice also takes the keys in the gaps, which may cost less than gathering."""
    span = starts[-1:] + lengths[-1:] - starts[:1]
    slides, recurs = shift is not None and not shift.fixed, shift is not None
    seconds = partial(costs.panel_seconds, len(rows))
    sliced = _Part(rows, seconds(int(span[0]), is_gathered=False, recurs=slides), (starts[:1], span), slides)
    gathered = _Part(rows, seconds(int(lengths.sum()), is_gathered=True, recurs=recurs), (starts, lengths), recurs)
    return sliced if sliced.seconds <= gathered.seconds else gathered


def _panels(
    survey: Survey, rows: range, starts: Integers, lengths: Integers, costs: Costs, device: torch.device
) -> Iterator[Panel]:
    """As few as hold these keys, of about one width."""
    count = int(lengths.sum())
    is_full, spare = bool((survey.row_lengths(rows) == count).all()), -count % ALIGNMENT
    if len(starts) == 1 and not is_full and spare * ALIGNMENT <= count <= survey.num_keys - spare:
        starts, lengths, count = np.maximum(starts - spare, 0), lengths + spare, count + spare
    before = np.cumsum(lengths) - lengths
    shifts, firsts = np.unique(starts - before, return_index=True)  # stretches that touch have one shift
    bounds = np.append(before[firsts], count)
    pieces = -(-count // costs.most_keys(len(rows)))
    for columns in _cut(range(count), -(-count // pieces)):
        kept = np.diff(bounds.clip(columns.start, columns.stop))
        runs = np.stack([kept, shifts + columns.start])[:, kept > 0]
        span = range(runs[1, 0], runs[1, -1] + len(columns))
        jumps = None if len(span) == len(columns) else torch.as_tensor(runs, dtype=torch.int32, device=device)
        diagonals = survey.diagonals(rows, span) if jumps is None and not is_full else None
        items, continues = survey.items(rows), columns.start > 0
        yield Panel(rows, items, span, len(columns), jumps, is_full, diagonals, pieces > 1, continues)


def _with_copies(survey: Survey, panel: Panel) -> Panel:
    """The panel, and every repeat of it that follows at an even step."""
    rows, copies = panel.rows, 1
    if (shift := survey.shift(rows, len(rows))) is None:
        return panel
    most = (survey.num_keys - panel.span.stop) // shift.step + 1
    while copies < most and survey.shift(rows, copies * len(rows)) == (copies * shift.step, shift.fixed):
        copies += 1
    return panel._replace(copies=copies, shift=shift, slot_step=int(survey.row_lengths(rows).sum()))


def _tables(lengths: Integers, costs: Costs, device: torch.device) -> Iterator[Table]:
    """The longest rows first, and much shorter ones beside them only while padding costs less than a chunk."""
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    rows, done, most = torch.as_tensor(order, device=device), 0, costs.most_keys(1)
    while done < len(order):
        longest = int(lengths[order[done]])
        count = max(most // longest, 1)
        similar = np.count_nonzero(2 * lengths[order[done : done + count]] > longest)
        count = min(count, max(int(similar), int(costs.rates.chunk_seconds / costs.table_seconds(longest))))
        for skipped in range(0, longest, most):
            yield Table(rows[done : done + count], skipped, min(most, longest - skipped))
        done += count
