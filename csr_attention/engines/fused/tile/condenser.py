"""The planner for any pattern. It condenses the columns of each window, and never waits for a plan.

A measured pattern's survey decides the order of its lines and the height of its windows. One made with `check=False`
keeps its order, and its windows are one band high.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....runtime.recipe import Recipe, routine_for
from ..marks import Grid
from . import extents, orders, sources
from .extents import Extent
from .guess import Guess
from .plan import TILE, CondensedPlan, Geometry, Positions, Tiling
from .positions import find_positions
from .schedule import Cutting
from .sources import Laid, Source
from .survey import REPEATS, UNSORTED, survey_of

LOPSIDED = 1.5
"""Keys that are far from condensed get an order of their own, if they have this many times the tiles of the rows."""


class _Order(NamedTuple):
    table: Tensor | None = None
    is_by_window: bool = False


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    def build() -> Tiling:
        if not pattern.is_measured:
            return Tiling(1, _tiles(pattern, geometry.height(1)))
        tiles = [_tiles(pattern, geometry.height(bands)) for bands in geometry.choices]
        return Tiling(geometry.tallest(tiles), tiles[0])

    return pattern.derived(("tiling", geometry[:3]), build)


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    return tiling(pattern, geometry).band_tiles if geometry.pack == 1 else _tiles(pattern, TILE)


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
    def build() -> CondensedPlan:
        grid = Grid.of(pattern, geometry.height(bands := tiling(pattern, geometry).bands))
        if not pattern.is_measured:
            return _write(pattern, grid, bands, extents.from_bounds(pattern, grid, geometry.most_splits), _Order())
        survey = survey_of(pattern)
        extent, ascends = extents.of_rows(pattern, survey, grid.height), not survey.found.flaws & UNSORTED
        return _write(pattern, grid, bands, extent, _Order(survey.order), ascends=ascends)

    return pattern.derived(("tile plan", geometry[:3], _room(pattern, geometry)), build)


def transposed_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    """Most patterns are near enough symmetric that the order of the rows suits the keys too."""

    def build() -> CondensedPlan:
        forward = forward_plan(pattern, geometry)
        if not pattern.is_measured:
            grid = Grid.of(pattern, TILE, True)
            return _write(pattern, grid, 1, extents.from_bounds(pattern, grid, geometry.most_splits), _Order(), forward)
        (_, _, rows, keys), survey, for_keys = pattern.shape, survey_of(pattern), geometry.for_keys
        choices = {bands: extents.of_keys(pattern, survey, bands) for bands in for_keys.choices}
        bands = for_keys.tallest(tiles := [extent.expected.tiles for extent in choices.values()])
        order = _Order(survey.order if rows == keys else None)
        if not survey.found.has_counted_keys and keys > TILE and tiles[0] > LOPSIDED * _tiles(pattern, TILE):
            order = _Order(is_by_window=True)
        return _write(pattern, Grid.of(pattern, bands * TILE, True), bands, choices[bands], order, forward)

    return pattern.derived(("transposed tile plan", geometry[:3], _room(pattern, geometry)), build)


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> Positions:
    forward = forward_plan(pattern, geometry)
    plans = (transposed_plan(pattern, geometry), forward) if is_transposed else (forward,)
    return pattern.derived(("tile positions", geometry[:3], is_transposed), lambda: find_positions(pattern, *plans))


def _tiles(pattern: Pattern, height: int) -> float:
    """An estimate, for windows of rows."""
    if pattern.is_measured:
        return pattern.nnz * survey_of(pattern).tiles_per_item(height, pattern.shape[2])
    guess = Guess.of(pattern)
    assert guess is not None
    return guess.condensed(Grid.of(pattern, height))


def _room(pattern: Pattern, geometry: Geometry) -> int:
    """A measured pattern's plans have the splits that they need, and so serve any batch."""
    return 0 if pattern.is_measured else geometry.most_splits


def _write(
    pattern: Pattern,
    grid: Grid,
    bands: int,
    extent: Extent,
    order: _Order,
    forward: CondensedPlan | None = None,
    *,
    ascends: bool = False,
) -> CondensedPlan:
    """Given the `forward`'s plan, its transpose."""
    rows, (room, expected, cutting) = sources.rows_of(pattern), extent
    key: Any = _declare, type(rows.struct), forward is None, order.table is None
    sizes = rows, forward and Laid.of(forward), order, grid.height, room, int(expected.tiles), cutting
    lines, first_tiles, columns, bits, *schedule = routine_for(key, rows.device, _declare, *sizes).run([])
    work, keeps_order = expected.work(grid.windows, *schedule), order.table is None and not order.is_by_window
    return CondensedPlan(
        work, bands, grid.height, grid.windows_per_pattern, lines, first_tiles, columns, bits, ascends, keeps_order
    )


def _declare(
    rows: Source, forward: Laid | None, order: _Order, height: int, room: int, expected: int, cutting: Cutting
) -> Recipe:
    recipe = Recipe(rows.device)
    lines = sources.add_keys(recipe, rows, forward) if forward else rows
    table = orders.add_by_window(recipe, lines) if order.is_by_window else order.table
    sources.add_write(recipe, lines, lines.cut(height, table), room, expected, cutting)
    return recipe
