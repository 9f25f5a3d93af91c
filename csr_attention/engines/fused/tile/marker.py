"""The planner for compact patterns whose runs fill the tiles of a fixed grid.

It guesses the tiles for each height of window, or else counts them with one host sync. Building a plan takes none.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .... import pattern as stored
from ....pattern import Pattern
from .. import marks
from ..marks import MOST_WORDS, Grid
from .guess import Guess
from .plan import TILE, Geometry, MarkedPlan, Tiling
from .schedule import Expected, schedule_unseen

LEAST_FILL = 0.8
"""Condensing could save no more than the rest. Thinner patterns have few tiles for each run, and cost it little."""
SHORTEST_RUN = 16
"""Shorter runs, on average, are not worth counting."""
WORD_ENTRIES, FEW_WORDS = 64, 1 << 20
"""The marks span the whole grid, so a large one must be paid for by this many entries to a word."""


class _Windows(NamedTuple):
    grid: Grid
    expected: Expected


class _Survey(NamedTuple):
    tiling: Tiling
    squares: float  # the tiles of windows of 64 rows
    rows: _Windows
    keys: _Windows


def suits(pattern: Pattern, geometry: Geometry) -> bool:
    if not (pattern.is_compact and isinstance(runs := pattern.storage, stored.Runs)):
        return False
    nnz, (b, h, rows, _) = pattern.outline.nnz, pattern.shape
    if marks.has_loose_bounds(pattern):
        return True
    finest = Grid.of(pattern, geometry.height(1)), Grid.of(pattern, TILE, True)
    if max(grid.windows * grid.words for grid in finest) > min(max(FEW_WORDS, nnz // WORD_ENTRIES), MOST_WORDS):
        return False
    if not pattern.is_measured:
        guess = Guess.of(pattern)
        return guess is not None and LEAST_FILL * guess.on_grid(finest[0]) <= guess.condensed(finest[0])
    if has_whole_tiles(pattern) and geometry.pack > 1:  # neither condensing nor another order of rows would help much
        return True
    if nnz < SHORTEST_RUN * runs.starts.shape[2] * min(runs.height, rows) * b * h:
        return False
    return nnz >= LEAST_FILL * _survey(pattern, geometry).squares * TILE * min(rows, TILE)


def has_whole_tiles(pattern: Pattern) -> bool:
    """Whether a row that lists one key of a tile is known to list them all."""
    storage = pattern.storage
    return isinstance(storage, stored.Runs) and (storage.known_width or 1) % TILE == 0


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    return _survey(pattern, geometry).tiling


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    return _survey(pattern, geometry).squares


def refusal(pattern: Pattern, geometry: Geometry) -> None:
    """It serves whatever it suits."""


def forward_plan(pattern: Pattern, geometry: Geometry) -> MarkedPlan:
    found = _survey(pattern, geometry)
    return _plan(pattern, geometry, found.rows, found.tiling.bands)


def transposed_plan(pattern: Pattern, geometry: Geometry) -> MarkedPlan:
    keys = _survey(pattern, geometry).keys
    return _plan(pattern, geometry, keys, keys.grid.height // TILE)


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> None:
    """Kernels work them out from the runs."""


def _survey(pattern: Pattern, geometry: Geometry) -> _Survey:
    def build() -> _Survey:
        for_keys, squares, guess = geometry.for_keys, Grid.of(pattern, TILE), Guess.of(pattern)
        rows = [Grid.of(pattern, geometry.height(bands)) for bands in geometry.choices]
        keys = [Grid.of(pattern, for_keys.height(bands), True) for bands in for_keys.choices]
        grids = list(dict.fromkeys([squares, *rows, *keys]))
        found = dict(
            zip(grids, [_guessed(pattern, guess, grid) for grid in grids] if guess else _count(pattern, grids))
        )
        bands = geometry.tallest([found[grid].tiles for grid in rows])
        key_bands = for_keys.tallest([found[grid].tiles for grid in keys])
        chosen = rows[geometry.choices.index(bands)], keys[for_keys.choices.index(key_bands)]
        windows = (_Windows(grid, found[grid]) for grid in chosen)
        return _Survey(Tiling(bands, found[rows[0]].tiles), found[squares].tiles, *windows)

    return pattern.derived(("marked tiles", geometry[:3]), build)


def _guessed(pattern: Pattern, guess: Guess, grid: Grid) -> Expected:
    tiles = guess.on_grid(grid)
    if not guess.is_band:
        return Expected(tiles, None if guess.is_loose or grid.is_transposed else tiles / grid.windows)
    longest = None if guess.is_loose else min((pattern.outline.longest_row + grid.height) / TILE + 1, grid.places)
    # Both edges of the band cross each window. Where it jumps, as between documents, a window has only partial tiles.
    partial = 2 * grid.windows * (grid.height // TILE + 2) + 3 * grid.patterns * grid.places
    return Expected(tiles, longest, partial if grid.lines > marks.FEW_LINES else 0)


def _count(pattern: Pattern, grids: Sequence[Grid]) -> list[Expected]:
    """The first grid is that of squares."""
    sizes = [grid.windows for grid in grids]
    counts = torch.zeros(sum(sizes), marks.COUNT_INTS, dtype=torch.int32, device=pattern.device)
    parts = counts.split(sizes)
    squares = marks.squares_of(pattern, parts[0])
    for grid, part in zip(grids[1:], parts[1:]):
        marks.mark(pattern, grid, squares, part, None)
    found, starts = counts.cpu().numpy(), [0, *itertools.accumulate(sizes[:-1])]
    tiles, partial = np.add.reduceat(found, starts, dtype=np.int64).T.tolist()
    longest = np.maximum.reduceat(found[:, 0], starts).tolist()
    return list(map(Expected, tiles, longest, [0] * len(grids) if has_whole_tiles(pattern) else partial))


def _plan(pattern: Pattern, geometry: Geometry, windows: _Windows, bands: int) -> MarkedPlan:
    grid = windows.grid

    def build() -> MarkedPlan:
        tiles, counts, bits = marks.numbered(pattern, grid, windows.expected.partial)
        work = schedule_unseen(counts, windows.expected, geometry.most_splits // bands)
        return MarkedPlan(work, bands, grid.height, grid.windows_per_pattern, tiles, bits)

    return pattern.derived(("marked plan", grid, bands, geometry.most_splits), build)
