"""The planner for any pattern. It orders the lines by counting samples of windows, and condenses their columns.

A pattern made with `check=False` keeps its order, and its plans get the room that its bounds allow.
"""

import functools
import math
from typing import NamedTuple

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ..marks import Grid
from . import orders, sources
from .cuts import Cut, Sample, write_unread
from .drafter import Drafter
from .guess import Guess, lines_met
from .plan import TILE, CondensedPlan, Geometry, Positions, Tiling
from .positions import find_positions
from .precedents import drafter_for
from .schedule import BUSY_WINDOWS, Expected
from .sources import Laid

WELL_FILLED = 0.6
"""Above this fill, no other order is tried."""
REORDER_GAIN = 0.9
"""Another order scatters memory accesses, so it must leave at most this share of the tiles."""
TRANSPOSE_SLACK = 1.2
"""A transpose with at most this many times the forward's tiles is not worth rearranging."""


class Layout(NamedTuple):
    """How lines are arranged into windows, and what a sample says of the outcome."""

    cut: Cut
    tiles: float
    band_tiles: float  # the tiles of all bands, if each band were a window


class _Lines(NamedTuple):
    """A pattern's rows, or the keys of the plan that is cut as `of` says."""

    count: int  # type: ignore[assignment]
    items: int
    of: Cut | None = None


def survey(pattern: Pattern, geometry: Geometry) -> Layout:
    """The layout for the forward and the query pass. It costs far less than the plan."""

    def build() -> Layout:
        if guess := _guess(pattern):
            tiles = guess.condensed(Grid.of(pattern, geometry.height(1)))
            return Layout(Cut(orders.GIVEN, geometry.height(1)), tiles, tiles)
        rows = _Lines(pattern.shape[2], pattern.nnz)
        enough = rows.items * geometry.pack / (WELL_FILLED * TILE * TILE)
        return _choose_layout(drafter_for(pattern), rows, geometry, enough, orders.IN_STRIPS, orders.BY_MIN_HASH)

    return pattern.derived(("tile layout", geometry[:3]), build)


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    layout = survey(pattern, geometry)
    return Tiling(layout.cut.bands, layout.band_tiles)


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
        if not pattern.is_measured:
            grid = Grid.of(pattern, geometry.height(1))
            return _bounded_plan(pattern, grid, geometry.most_splits)
        layout = survey(pattern, geometry)
        return drafter_for(pattern).plan(layout.cut, layout.tiles)

    return pattern.derived(("tile plan", geometry[:3], _room(pattern, geometry)), build)


def transposed_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    """Most patterns are near enough symmetric that the forward's layout suits it too."""

    def build() -> CondensedPlan:
        (_, _, rows, keys), forward = pattern.shape, _existing_plan(pattern, geometry)
        if not pattern.is_measured:
            return _bounded_plan(pattern, Grid.of(pattern, TILE, True), geometry.most_splits, forward)
        drafter, of, for_keys = drafter_for(pattern), survey(pattern, geometry).cut, geometry.for_keys
        same, bands = of.order if rows == keys else orders.GIVEN, min(of.bands, for_keys.tall_bands)
        cut, tiles = Cut(same, for_keys.height(bands), bands, of), forward.tiles
        most = TRANSPOSE_SLACK * tiles * of.bands / bands
        if geometry.pack == 1 and _fits_full(Grid.of(pattern, cut.height, True), most):
            cut = cut._replace(order=orders.GIVEN, is_full=True)
        elif geometry.pack > 1 or not drafter.has_at_most(cut, most):
            enough, lines = TRANSPOSE_SLACK * unpacked_tiles(pattern, geometry), _Lines(keys, tiles * TILE, of)
            cut, most, _ = _choose_layout(drafter, lines, for_keys, enough, same, orders.BY_WINDOW)
        plan = drafter.plan(cut, most)
        assert plan is not None, "a key lists each of the forward's slots once"
        return plan

    return pattern.derived(("transposed tile plan", geometry._replace(most_splits=_room(pattern, geometry))), build)


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    layout = survey(pattern, geometry)
    if geometry.pack == 1:
        return layout.band_tiles
    if guess := _guess(pattern):
        return guess.condensed(Grid.of(pattern, TILE))
    cut, key = Cut(layout.cut.order, TILE), ("unpacked tiles", geometry[:3])
    return pattern.derived(key, lambda: pattern.nnz * drafter_for(pattern).tiles_per_item((cut,))[0])


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> Positions:
    forward = _existing_plan(pattern, geometry)
    plans = (transposed_plan(pattern, geometry), forward) if is_transposed else (forward,)
    key = "tile positions", geometry[:3], is_transposed
    return pattern.derived(key, lambda: find_positions(pattern, *[plan.trimmed() for plan in plans]))


def _fits_full(grid: Grid, tiles: float) -> bool:
    """Whether so many `tiles` would hold every column in every window, and the windows are too many to need cutting."""
    return grid.windows >= BUSY_WINDOWS and grid.windows * grid.places <= tiles


def _bounded_plan(
    pattern: Pattern, grid: Grid, most_splits: int, forward: CondensedPlan | None = None
) -> CondensedPlan:
    """Given the `forward`'s plan, its transpose."""
    room, of = _most_tiles(pattern, grid), (Laid.of(forward), forward.height) if forward else None
    expected = Expected(room, None if grid.is_transposed else room / grid.windows)
    written = write_unread(sources.rows_of(pattern), of, grid.height, room, expected.cutting(grid.windows, most_splits))
    return written.plan(expected.work(grid.windows, written.pieces, written.siblings), 1, grid.patterns, room)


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
    drafter: Drafter, lines: _Lines, geometry: Geometry, enough: float, likely: str, last_resort: str
) -> Layout:
    """Keeps the given order if it needs no more than `enough` tiles, or unless another clearly helps."""

    def measure(order: str, likely_next: Sample = ()) -> Layout:
        cuts = _cuts(order, geometry, lines.of)
        tiles = [lines.items * rate for rate in drafter.tiles_per_item(cuts, likely_next)]
        place = geometry.choices.index(geometry.tallest(tiles))
        return Layout(cuts[place], tiles[place], tiles[0])

    given = measure(orders.GIVEN, _cuts(likely, geometry, lines.of))
    if given.band_tiles > enough and lines.count > geometry.height(1):
        for order in (likely, last_resort):
            if (other := measure(order)).band_tiles <= REORDER_GAIN * given.band_tiles:
                return other
    return given


@functools.cache
def _cuts(order: str, geometry: Geometry, of: Cut | None) -> Sample:
    return tuple(Cut(order, geometry.height(bands), bands, of) for bands in geometry.choices)
