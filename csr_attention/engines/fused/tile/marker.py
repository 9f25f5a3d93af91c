"""The planner for compact patterns whose runs fill the tiles of a fixed grid. See kernels/plan/marks.cu.

It counts every height of window with one host sync, and then builds plans without another unless a window is cut.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.scans import prefix_sums
from ....runtime.launch import Kernel
from ..runs import Runs, runs_of
from .plan import TILE, Geometry, MarkedPlan, Tiling
from .schedule import schedule

WORD_TILES = 32
WARP, WARPS, THREADS = 32, 8, 256
BUSY_WARPS = 16_384
"""Windows share their words among warps until there are this many."""

LEAST_FILL = 0.8
"""Condensing could save no more than the rest. Thinner patterns have few tiles for each run, and cost it little."""
SHORTEST_RUN = 16
"""Shorter runs, on average, are not worth counting."""
WORD_ENTRIES, FEW_WORDS, MOST_WORDS = 64, 1 << 20, 1 << 28
"""The marks span the whole grid, so a large one must be paid for by this many entries to a word."""


class Marking(NamedTuple):
    counts: Tensor | None = None
    marks: Tensor | None = None
    sizes: Tensor | None = None
    first_bits: Tensor | None = None
    partials: Tensor | None = None
    partial_count: Tensor | None = None
    patterns: int = 0
    windows_per_pattern: int = 0
    words: int = 0


class Squares(NamedTuple):
    marks: Tensor
    windows: int
    words: int


MARK_ROWS, MARK_KEYS, WRITE_BITS = (
    Kernel("plan/marks.cu", name, {}, (Runs, Marking, Squares)) for name in ("mark_rows", "mark_keys", "write_bits")
)


class _Grid(NamedTuple):
    """Windows of `height` rows, or of keys, against tiles of the other kind."""

    patterns: int
    lines: int
    columns: int
    height: int
    is_transposed: bool

    @staticmethod
    def of(pattern: Pattern, height: int, *, is_transposed: bool = False) -> "_Grid":
        b, h, rows, keys = pattern.shape
        lines, columns = (keys, rows) if is_transposed else (rows, keys)
        return _Grid(b * h, lines, columns, height, is_transposed)

    @property
    def windows_per_pattern(self) -> int:
        return -(-self.lines // self.height)

    @property
    def windows(self) -> int:
        return self.patterns * self.windows_per_pattern

    @property
    def words(self) -> int:
        return -(-self.columns // (WORD_TILES * TILE))


class _Counted(NamedTuple):
    grid: _Grid
    counts: Tensor  # [windows, 3], as in kernels/plan/counts.cuh
    tiles: int
    partial_tiles: int
    longest: int


class _Survey(NamedTuple):
    tiling: Tiling
    squares: int  # the tiles of windows of 64 rows
    rows: _Counted
    keys: _Counted


def suits(pattern: Pattern, geometry: Geometry) -> bool:
    runs = runs_of(pattern)
    if runs is None or pattern.nnz < SHORTEST_RUN * runs.slots * runs.height * pattern.shape[0] * pattern.shape[1]:
        return False
    finest = _Grid.of(pattern, geometry.height(1)), _Grid.of(pattern, TILE, is_transposed=True)
    if max(grid.windows * grid.words for grid in finest) > min(max(FEW_WORDS, pattern.nnz // WORD_ENTRIES), MOST_WORDS):
        return False
    found = _survey(pattern, geometry)
    is_filled = pattern.nnz >= LEAST_FILL * found.squares * TILE * min(runs.rows, TILE)
    return is_filled and max(found.rows.tiles, found.keys.tiles) <= MAX_SIZE


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    return _survey(pattern, geometry).tiling


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    return _survey(pattern, geometry).squares


def forward_plan(pattern: Pattern, geometry: Geometry) -> MarkedPlan:
    found = _survey(pattern, geometry)
    return pattern.derived(("marked plan", geometry), lambda: _plan(pattern, found.rows, found.tiling.bands))


def transposed_plan(pattern: Pattern, geometry: Geometry) -> MarkedPlan:
    keys = _survey(pattern, geometry).keys
    return pattern.derived(("transposed marked plan", geometry), lambda: _plan(pattern, keys, keys.grid.height // TILE))


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> None:
    """Kernels work them out from the runs."""


def _survey(pattern: Pattern, geometry: Geometry) -> _Survey:
    def build() -> _Survey:
        for_keys = geometry.for_keys
        squares = _Grid.of(pattern, TILE)
        rows = [_Grid.of(pattern, geometry.height(bands)) for bands in geometry.choices]
        keys = [_Grid.of(pattern, for_keys.height(bands), is_transposed=True) for bands in for_keys.choices]
        found = _count(pattern, list(dict.fromkeys([squares, *rows, *keys])))
        bands = geometry.tallest([found[grid].tiles for grid in rows])
        key_bands = for_keys.tallest([found[grid].tiles for grid in keys])
        chosen = found[rows[geometry.choices.index(bands)]], found[keys[for_keys.choices.index(key_bands)]]
        return _Survey(Tiling(bands, found[rows[0]].tiles), found[squares].tiles, *chosen)

    return pattern.derived(("marked tiles", geometry), build)


def _count(pattern: Pattern, grids: Sequence[_Grid]) -> dict[_Grid, _Counted]:
    """The first grid is that of squares."""
    sizes = [grid.windows for grid in grids]
    counts = torch.zeros(sum(sizes), 3, dtype=torch.int32, device=pattern.device)
    parts = counts.split(sizes)
    squares = _squares(pattern, parts[0])
    for grid, part in zip(grids[1:], parts[1:]):
        _mark(pattern, grid, Marking(counts=part), squares)
    found, starts = counts.cpu().numpy(), [0, *itertools.accumulate(sizes[:-1])]
    tiles, partial_tiles = (np.add.reduceat(found[:, field], starts, dtype=np.int64).tolist() for field in range(2))
    longest = np.maximum.reduceat(found[:, 0], starts).tolist()
    return dict(zip(grids, map(_Counted, grids, parts, tiles, partial_tiles, longest)))


def _plan(pattern: Pattern, counted: _Counted, bands: int) -> MarkedPlan:
    grid, words, like = counted.grid, counted.grid.windows * counted.grid.words, counted.counts
    marks, sizes, first_bits, partial_count = like.new_zeros(4 * words + 1).split([2 * words, words, words, 1])
    partials = like.new_empty(counted.partial_tiles, 2)
    marking = Marking(None, marks, sizes, first_bits, partials, partial_count)
    _mark(pattern, grid, marking, _squares(pattern) if grid.is_transposed else None)

    bits = like.new_empty(counted.partial_tiles + 1, grid.height, dtype=torch.int64)
    WRITE_BITS(
        pattern.device, len(bits), grid.height + -grid.height % WARP,
        runs=runs_of(pattern), partials=partials, windows_per_pattern=grid.windows_per_pattern, height=grid.height,
        is_transposed=int(grid.is_transposed), bits=bits,
    )  # fmt: skip
    return MarkedPlan(
        work=schedule(counted.counts, (counted.tiles, counted.longest)).work,
        bands=bands,
        height=grid.height,
        windows_per_pattern=grid.windows_per_pattern,
        bits=bits,
        marks=marks.view(grid.windows, grid.words, 2),
        before=prefix_sums(sizes, torch.int32),
        first_bits=first_bits,
    )


def _squares(pattern: Pattern, counts: Tensor | None = None) -> Squares:
    grid = _Grid.of(pattern, TILE)
    marks = torch.zeros(grid.windows, grid.words, 2, dtype=torch.int32, device=pattern.device)
    _mark(pattern, grid, Marking(counts, marks), None)
    return Squares(marks, grid.windows_per_pattern, grid.words)


def _mark(pattern: Pattern, grid: _Grid, marking: Marking, squares: Squares | None) -> None:
    """Windows of keys are marked from the `squares`."""
    marking = marking._replace(patterns=grid.patterns, windows_per_pattern=grid.windows_per_pattern, words=grid.words)
    if grid.is_transposed:
        blocks = -(-grid.patterns * -(-grid.windows_per_pattern // WARP) * grid.words // WARPS)
        MARK_KEYS(pattern.device, blocks, THREADS, squares=squares, bands=grid.height // TILE, marking=marking)
    else:
        share = min(-(-grid.words * grid.windows // BUSY_WARPS), grid.words)
        blocks, runs = -(-grid.windows * -(-grid.words // share) // WARPS), runs_of(pattern)
        MARK_ROWS(pattern.device, blocks, THREADS, runs=runs, height=grid.height, share=share, marking=marking)
