"""The planner for any pattern. It condenses the columns of each window, and never waits for a plan.

A measured pattern's survey decides the order of its lines and the height of its windows. One made with `check=False`
keeps its order, and its windows are one band high.
"""

from typing import NamedTuple

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ..marks import Grid
from . import drafts, extents
from .drafts import Cut, Request
from .extents import Extent
from .guess import Guess
from .plan import TILE, CondensedPlan, Geometry, Positions, Tiling
from .positions import find_positions
from .sources import Laid
from .survey import REPEATS, UNSORTED, Survey, survey_of

LOPSIDED, SCATTERED = 1.5, 0.5
"""Keys get an order of their own if they have so many times the rows' tiles, and this share of what any order could."""


class _Planned(NamedTuple):
    plan: CondensedPlan
    requests: tuple[Request, ...]  # its own comes last


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    def build() -> Tiling:
        heights = map(geometry.height, geometry.choices if pattern.is_measured else [1])
        return Tiling(geometry.tallest(tiles := _tiles(pattern, *heights)), tiles[0])

    return pattern.derived(("tiling", geometry[:3]), build)


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    return tiling(pattern, geometry).band_tiles if geometry.pack == 1 else _tiles(pattern, TILE)[0]


def refusal(pattern: Pattern, geometry: Geometry) -> str | None:
    if pattern.is_measured:
        tiles = tiling(pattern, geometry).band_tiles if pattern.nnz > MAX_SIZE else 0
    else:
        tiles = extents.from_bounds(pattern, Grid.of(pattern, geometry.height(1)), 0).room
    if tiles * TILE > MAX_SIZE / 2:
        return "its plan would list over a billion columns"
    if pattern.may_repeat:
        return "unchecked edges may repeat, and a tile's bit cannot count repeats"
    if pattern.is_measured and survey_of(pattern).found.flaws & REPEATS:
        return "the pattern repeats a column within a row, and a tile's bit cannot count repeats"
    return None


def forward_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    return _forward(pattern, geometry).plan


def _forward(pattern: Pattern, geometry: Geometry) -> _Planned:
    def build() -> _Planned:
        grid = Grid.of(pattern, geometry.height(bands := tiling(pattern, geometry).bands))
        if not pattern.is_measured:
            return _write(pattern, None, grid, bands, extents.from_bounds(pattern, grid, geometry.most_splits))
        survey = survey_of(pattern)
        return _write(pattern, survey, grid, bands, extents.of_rows(pattern, survey, grid))

    return pattern.derived(("tile plan", geometry[:3], _room(pattern, geometry)), build)


def transposed_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    """Most patterns are near enough symmetric that the order of the rows suits the keys too."""

    def build() -> _Planned:
        forward = _forward(pattern, geometry)
        if not pattern.is_measured:
            grid = Grid.of(pattern, TILE, True)
            return _write(pattern, None, grid, 1, extents.from_bounds(pattern, grid, geometry.most_splits), forward)
        survey, for_keys = survey_of(pattern), geometry.for_keys
        tiles = [extents.tiles_of_keys(pattern, survey, bands) for bands in for_keys.choices]
        grid = Grid.of(pattern, for_keys.height(bands := for_keys.tallest(tiles)), True)
        is_by_window = _needs_own_order(pattern, tiles[0], unpacked_tiles(pattern, geometry))
        extent = extents.of_keys(pattern, survey, grid, in_any_order=is_by_window)
        return _write(pattern, survey, grid, bands, extent, forward, is_by_window=is_by_window)

    return pattern.derived(("transposed tile plan", geometry[:3], _room(pattern, geometry)), build).plan


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> Positions:
    forward = forward_plan(pattern, geometry)
    plans = (transposed_plan(pattern, geometry), forward) if is_transposed else (forward,)
    return pattern.derived(("tile positions", geometry[:3], is_transposed), lambda: find_positions(pattern, *plans))


def _tiles(pattern: Pattern, *heights: int) -> list[float]:
    """Estimates, for windows of rows."""
    if pattern.is_measured:
        survey, nnz, rows = survey_of(pattern), pattern.outline.nnz, pattern.shape[2]
        return [nnz * survey.tiles_per_item(height, rows) for height in heights]
    guess = Guess.of(pattern)
    assert guess is not None
    return [guess.condensed(Grid.of(pattern, height)) for height in heights]


def _needs_own_order(pattern: Pattern, of_keys: float, of_rows: float) -> bool:
    """Given the tiles of windows of one band. The plan then needs room for any order."""
    if of_keys <= LOPSIDED * of_rows or pattern.shape[3] <= TILE:
        return False
    return of_keys >= SCATTERED * extents.most_tiles(Grid.of(pattern, TILE, True), pattern.outline.nnz)


def _room(pattern: Pattern, geometry: Geometry) -> int:
    """A measured pattern's plans have the splits that they need, and so serve any batch."""
    return 0 if pattern.is_measured else geometry.most_splits


def _write(
    pattern: Pattern,
    survey: Survey | None,
    grid: Grid,
    bands: int,
    extent: Extent,
    forward: _Planned | None = None,
    *,
    is_by_window: bool = False,
) -> _Planned:
    """Given the `forward`'s plan, its transpose."""
    (room, expected, cutting), order = extent, survey.order if survey else None
    request = Request(Cut(grid.height, bands, cutting, is_by_window), room, int(expected.tiles))
    requests, laid = ((*forward.requests, request), Laid.of(forward.plan)) if forward else ((request,), None)
    lines, first_tiles, columns, bits, pieces, siblings = drafts.write(pattern, order, requests, laid)
    plan = CondensedPlan(
        expected.work(grid.windows, pieces, siblings), bands, grid.height, grid.windows_per_pattern,
        lines, first_tiles, columns, bits,
        ascends=not forward and survey is not None and not survey.found.flaws & UNSORTED,
        keeps_order=not is_by_window and (order is None or (grid.is_transposed and grid.lines != grid.columns)),
    )  # fmt: skip
    return _Planned(plan, requests)
