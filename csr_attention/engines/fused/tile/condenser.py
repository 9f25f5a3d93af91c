"""The planner for any pattern. It orders the lines by counting samples of windows, and condenses their columns.

A pattern made with `check=False` keeps its order, and its plans get the room that its bounds allow.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.repeats import has_repeats
from ..marks import Grid
from . import orders, sources
from .guess import Guess, lines_met
from .plan import TILE, CondensedPlan, Geometry, Positions, Tiling
from .positions import count_bits, find_positions
from .schedule import Expected, schedule, schedule_unseen
from .sources import Candidate, Order, Source

SAMPLE_BANDS = 128
WELL_FILLED = 0.6
"""Above this fill, no other order is tried."""
REORDER_GAIN = 0.9
"""Another order scatters memory accesses, so it must leave at most this share of the tiles."""
TRANSPOSE_SLACK = 1.2
"""A transpose with at most this many times the forward's tiles is not worth rearranging."""


class Layout(NamedTuple):
    """How lines are arranged into windows, and what a sample says of the outcome."""

    order: Order
    bands: int
    band_tiles: float  # the tiles of all bands, if each band were a window


def survey(pattern: Pattern, geometry: Geometry) -> Layout:
    """The layout for the forward and the query pass. It costs far less than the plan."""

    def build() -> Layout:
        if guess := _guess(pattern):
            return Layout(Order(), 1, guess.condensed(Grid.of(pattern, geometry.height(1))))
        enough = pattern.nnz * geometry.pack / (WELL_FILLED * TILE * TILE)
        rows = sources.rows_of(pattern)
        return _choose_layout(rows, geometry, enough, orders.by_grid(rows), partial(orders.by_min_hash, rows))

    return pattern.derived(("tile layout", geometry[:3]), build)


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    layout = survey(pattern, geometry)
    return Tiling(layout.bands, layout.band_tiles)


def refusal(pattern: Pattern, geometry: Geometry) -> str | None:
    if pattern.is_measured:
        tiles = survey(pattern, geometry).band_tiles if pattern.nnz > MAX_SIZE else 0
    else:
        tiles = _most_tiles(pattern, Grid.of(pattern, geometry.height(1)))
    if tiles * TILE > MAX_SIZE / 2:
        return "its plan would list over a billion columns"
    if pattern.may_repeat:
        return "unchecked edges may repeat, and a tile's bit cannot count repeats"
    if pattern.is_measured and forward_plan(pattern, geometry) is None:
        return "the pattern repeats a column within a row, and a tile's bit cannot count repeats"
    return None


def forward_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan | None:
    def build() -> CondensedPlan | None:
        source, layout = sources.rows_of(pattern), survey(pattern, geometry)
        if not pattern.is_measured:
            return _bounded_plan(pattern, source, Grid.of(pattern, geometry.height(1)), geometry.most_splits)
        plan = allocate_plan(source, geometry, layout)
        source.write_tiles(layout.order, plan)
        repeats = has_repeats(pattern, lambda: not plan.ascends and int(count_bits(plan.bits).sum()) != pattern.nnz)
        return None if repeats else plan

    return pattern.derived(("tile plan", geometry[:3], _room(pattern, geometry)), build)


def transposed_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    """Most patterns are near enough symmetric that the forward's layout suits it too."""

    def build() -> CondensedPlan:
        (_, _, rows, keys), forward = pattern.shape, _existing_plan(pattern, geometry)
        source, layout, for_keys = sources.keys_of(forward, keys), survey(pattern, geometry), geometry.for_keys
        if not pattern.is_measured:
            return _bounded_plan(pattern, source, Grid.of(pattern, TILE, True), geometry.most_splits)
        same = layout.order if rows == keys else Order()
        layout = layout._replace(order=same, bands=min(layout.bands, for_keys.tall_bands))
        plan = allocate_plan(source, for_keys, layout) if geometry.pack == 1 else None
        if plan is None or len(plan.bits) * plan.bands > TRANSPOSE_SLACK * len(forward.bits) * forward.bands:
            enough = TRANSPOSE_SLACK * unpacked_tiles(pattern, geometry)
            layout = _choose_layout(source, for_keys, enough, same, partial(orders.by_middle_slot, source))
            plan = allocate_plan(source, for_keys, layout)
        source.write_tiles(layout.order, plan)
        return plan

    return pattern.derived(("transposed tile plan", geometry._replace(most_splits=_room(pattern, geometry))), build)


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    layout = survey(pattern, geometry)
    if geometry.pack == 1:
        return layout.band_tiles
    if guess := _guess(pattern):
        return guess.condensed(Grid.of(pattern, TILE))
    ways = [(layout.order, TILE)]
    return pattern.derived(("unpacked tiles", geometry[:3]), lambda: estimate_tiles(sources.rows_of(pattern), ways)[0])


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> Positions:
    forward = _existing_plan(pattern, geometry)
    plans = (transposed_plan(pattern, geometry), forward) if is_transposed else (forward,)
    return pattern.derived(("tile positions", geometry[:3], is_transposed), lambda: find_positions(pattern, *plans))


def estimate_tiles(source: Source, ways: Sequence[tuple[Order, int]]) -> list[float]:
    """The tiles under each (order, window height), from samples, with one host sync."""
    lines = SAMPLE_BANDS * ways[0][1]
    candidates = [Candidate(order, height, min(source.windows(height), lines // height)) for order, height in ways]
    starts = [0, *itertools.accumulate(candidate.sample for candidate in candidates[:-1])]
    totals = np.add.reduceat(source.count_tiles(candidates).cpu().numpy(), starts, dtype=np.int64).tolist()
    # Scaling by items, not windows, allows for hubs that the sample missed. A sample of nothing suggests the worst.
    return [source.items * (tiles / items if items else 1) for tiles, items, _ in totals]


def allocate_plan(source: Source, geometry: Geometry, layout: Layout) -> CondensedPlan:
    """A plan that lacks only `Source.write_tiles`."""
    height = geometry.height(layout.bands)
    windows = source.windows(height)
    counts = source.count_tiles([Candidate(layout.order, height, windows)])
    lines, first_tiles = counts.new_empty(windows, height), counts.new_empty(windows + 1)
    work, tiles, ascends = schedule(counts, first_tiles)
    columns, bits = counts.new_empty(tiles, TILE), counts.new_empty(tiles, height, dtype=torch.int64)
    per_pattern = windows // source.patterns
    return CondensedPlan(work, layout.bands, height, per_pattern, lines, first_tiles, columns, bits, ascends)


def _bounded_plan(pattern: Pattern, source: Source, grid: Grid, most_splits: int) -> CondensedPlan:
    counts, room = source.count_tiles([Candidate(Order(), grid.height, grid.windows)]), _most_tiles(pattern, grid)
    lines, first_tiles = counts.new_empty(grid.windows, grid.height), counts.new_empty(grid.windows + 1)
    expected = Expected(room, None if grid.is_transposed else room / grid.windows)
    work = schedule_unseen(counts, expected, most_splits, first_tiles)
    columns, bits = counts.new_empty(room, TILE), counts.new_zeros(room, grid.height, dtype=torch.int64)
    plan = CondensedPlan(work, 1, grid.height, grid.windows_per_pattern, lines, first_tiles, columns, bits)
    source.write_tiles(Order(), plan)
    return plan


def _most_tiles(pattern: Pattern, grid: Grid) -> int:
    """A bound that holds whatever the pattern's table holds."""
    guess, longest = _guess(pattern), pattern.outline.longest_row
    assert guess is not None
    if not grid.is_transposed:
        lines = min(math.ceil(lines_met(grid.height, guess.height)), grid.lines)
        return grid.windows * min(-(-lines * longest // TILE), grid.places)
    windows_of_row = min(-(-longest // guess.width) * math.ceil(lines_met(guess.width, TILE)), longest)
    return min(grid.patterns * grid.columns * windows_of_row // TILE + grid.windows, grid.windows * grid.places)


def _guess(pattern: Pattern) -> Guess | None:
    return None if pattern.is_measured else Guess.of(pattern)


def _room(pattern: Pattern, geometry: Geometry) -> int:
    """A measured pattern's plans have just the splits that they need, and so serve any batch."""
    return 0 if pattern.is_measured else geometry.most_splits


def _existing_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    plan = forward_plan(pattern, geometry)
    assert plan is not None, "the choice of engine asks plan_refusal first"
    return plan


def _choose_layout(
    source: Source, geometry: Geometry, enough: float, likely: Order, last_resort: Callable[[], Order]
) -> Layout:
    """Keeps the given order if it needs no more than `enough` tiles, or unless another clearly helps."""
    choices = geometry.choices

    def measure(*tried: Order) -> Iterator[Layout]:
        tiles = estimate_tiles(source, [(order, geometry.height(bands)) for order in tried for bands in choices])
        for order, counts in zip(tried, np.reshape(tiles, (len(tried), -1)).tolist()):
            yield Layout(order, geometry.tallest(counts), counts[0])

    layouts = list(measure(Order()) if likely.is_given else measure(Order(), likely))
    given, other = layouts[0], layouts[-1]
    if given.band_tiles <= enough or source.lines <= geometry.height(1):
        return given
    if other.band_tiles > REORDER_GAIN * given.band_tiles:
        (other,) = measure(last_resort())
    return other if other.band_tiles <= REORDER_GAIN * given.band_tiles else given
