"""How much room a condensed plan takes. The host never reads a plan, so the room has to be a true bound.

It follows from a measured pattern's survey, and otherwise from the pattern's bounds.
"""

import math
from typing import NamedTuple

from ....pattern import Pattern
from ....pattern.checks import Summary
from ..marks import Grid
from .guess import Guess, lines_met
from .plan import TILE
from .schedule import Cutting, Expected
from .survey import Survey, Totals

WINDOWS_TO_A_SPLIT = 16
"""Where nothing is known of the longest windows. The splits' sums then take an eighth of the memory of the results."""


class Extent(NamedTuple):
    room: int  # in tiles, which the plan is sure not to exceed
    expected: Expected
    cutting: Cutting


def of_rows(pattern: Pattern, survey: Survey, grid: Grid) -> Extent:
    """The survey has only counted bands."""
    bands, has_counted, nnz = survey.found.of_windows[0], survey.found.has_counted_rows, pattern.outline.nnz
    if has_counted and grid.height == TILE:
        return _counted(bands)
    room = most_tiles(grid, nnz)
    if has_counted:
        room = min(room, bands.tiles * _most_windows_met(grid.height))
    tiles = nnz * survey.tiles_per_item(grid.height, grid.lines)
    longest = min(_unevenness(grid, bands, pattern.outline) * tiles / grid.windows, grid.places)
    return _estimated(grid, room, Expected(tiles, longest), bands.splits)


def tiles_of_keys(pattern: Pattern, survey: Survey, bands: int) -> float:
    """Counted or estimated, with the keys in the order of the rows if they can be."""
    if survey.found.has_counted_keys:
        return survey.found.of_windows[bands].tiles
    grid, slots = Grid.of(pattern, bands * TILE, True), pattern.outline.nnz * survey.key_slots_per_item(bands)
    return min(slots / TILE + min(slots, grid.windows) / 2, grid.windows * grid.places)


def of_keys(pattern: Pattern, survey: Survey, grid: Grid, *, in_any_order: bool) -> Extent:
    bands, nnz = grid.height // TILE, pattern.outline.nnz
    if survey.found.has_counted_keys and not in_any_order:
        return _counted(survey.found.of_windows[bands])
    expected = Expected(tiles_of_keys(pattern, survey, bands), longest=grid.places)
    return _estimated(grid, most_tiles(grid, nnz), expected, min(grid.windows, nnz // TILE) // WINDOWS_TO_A_SPLIT)


def from_bounds(pattern: Pattern, grid: Grid, most_splits: int) -> Extent:
    """For a pattern made with `check=False`, whatever its table holds."""
    guess, longest = Guess.of(pattern), pattern.outline.longest_row
    assert guess is not None
    if grid.is_transposed:
        windows_of_row = min(-(-longest // guess.width) * math.ceil(lines_met(guess.width, TILE)), longest)
        room = most_tiles(grid, grid.patterns * grid.columns * windows_of_row)
    else:
        lines = min(math.ceil(lines_met(grid.height, guess.height)), grid.lines)
        room = grid.windows * min(-(-lines * longest // TILE), grid.places)
    expected = Expected(room, None if grid.is_transposed else room / grid.windows)
    return Extent(room, expected, expected.cutting(grid.windows, most_splits))


def _unevenness(grid: Grid, bands: Totals, outline: Summary) -> float:
    """The longest window over the mean. It is taken to be as for whole bands, or in lower windows as for rows."""
    of_bands = bands.longest * grid.patterns * max(grid.lines / TILE, 1) / max(bands.tiles, 1)
    of_rows = outline.longest_row * grid.patterns * grid.lines / max(outline.nnz, 1)
    return max(of_bands, of_rows if grid.height < TILE else 1)


def _counted(totals: Totals) -> Extent:
    return Extent(totals.tiles, Expected(totals.tiles, totals.longest), Cutting.with_room_for(totals.splits))


def _estimated(grid: Grid, room: int, expected: Expected, least_splits: int) -> Extent:
    splits = expected.splits(grid.windows)
    return Extent(room, expected, Cutting.with_room_for(splits and max(splits, least_splits)))


def most_tiles(grid: Grid, slots: int) -> int:
    """That so many slots can fill, however they lie."""
    return min(slots // TILE + min(grid.windows, slots), grid.windows * grid.places)


def _most_windows_met(height: int) -> int:
    """By one band. A window has no more tiles than the bands that it meets have together."""
    return -(-(TILE + height - math.gcd(TILE, height)) // height)
