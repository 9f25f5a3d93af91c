"""Marks the tiles of a fixed grid that a compact pattern reaches, without waiting. See kernels/plan/marks.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import pattern as stored
from ...pattern import Pattern
from ...runtime.launch import Kernel
from ...runtime.structs import Pointer
from .runs import Runs, runs_of

TILE, WORD_TILES = 64, 32
WARP, WARPS, THREADS = 32, 8, 256
BUSY_WARPS = 16_384
"""Windows share their words among warps until there are this many."""
FEW_LINES = 4
COUNT_INTS = 2
MOST_WORDS = 1 << 28


class MarkedTiles(NamedTuple):
    marks: Pointer = None  # [windows, words, 2] int32
    before: Pointer = None  # [windows, words + 1] int32
    first_bits: Pointer = None  # [windows, words] int32
    words: int = 0


class Marking(NamedTuple):
    counts: Tensor | None
    marks: Tensor | None
    patterns: int
    windows_per_pattern: int
    words: int


class Squares(NamedTuple):
    marks: Tensor
    windows: int
    words: int


class Numbering(NamedTuple):
    marks: Tensor
    before: Tensor
    first_bits: Tensor
    counts: Tensor
    partials: Tensor
    partial_count: Tensor
    windows: int
    words: int
    room: int


MARK_ROWS, MARK_FEW_LINES, MARK_KEYS, NUMBER_TILES, WRITE_BITS = (
    Kernel("plan/marks.cu", name, {}, (Runs, Marking, Squares, Numbering))
    for name in ("mark_rows", "mark_few_lines", "mark_keys", "number_tiles", "write_bits")
)


class Grid(NamedTuple):
    """Windows of `height` rows, or of keys, against tiles of the other kind."""

    patterns: int
    lines: int
    columns: int
    height: int
    is_transposed: bool

    @staticmethod
    def of(pattern: Pattern, height: int, is_transposed: bool = False) -> "Grid":
        b, h, rows, keys = pattern.shape
        lines, columns = (keys, rows) if is_transposed else (rows, keys)
        return Grid(b * h, lines, columns, height, is_transposed)

    @property
    def windows_per_pattern(self) -> int:
        return -(-self.lines // self.height)

    @property
    def windows(self) -> int:
        return self.patterns * self.windows_per_pattern

    @property
    def places(self) -> int:
        return -(-self.columns // TILE)

    @property
    def words(self) -> int:
        return -(-self.places // WORD_TILES)


class Numbered(NamedTuple):
    tiles: MarkedTiles
    counts: Tensor  # [windows, COUNT_INTS], as in kernels/plan/counts.cuh
    bits: Tensor  # [room, height] int64: those of the partial tiles that had room


def has_loose_bounds(pattern: Pattern) -> bool:
    """Whether it is made of unchecked ranges, which may have any length."""
    return not pattern.is_measured and isinstance(runs := pattern.storage, stored.Runs) and runs.known_width is None


def numbered(pattern: Pattern, grid: Grid, room: int = 0) -> Numbered:
    """With `room` for the bits of so many partial tiles."""

    def build() -> Numbered:
        marks = _marks(pattern, grid, squares_of(pattern) if grid.is_transposed else None)
        sizes = grid.words + 1, grid.words, COUNT_INTS
        before, first_bits, counts = (marks.new_empty(grid.windows, size) for size in sizes)
        numbering = Numbering(
            marks=marks, before=before, first_bits=first_bits, counts=counts, partials=marks.new_empty(room, 2),
            partial_count=marks.new_zeros(1, dtype=torch.int64), windows=grid.windows, words=grid.words, room=room,
        )  # fmt: skip
        NUMBER_TILES(pattern.device, -(-grid.windows // WARPS), THREADS, all=numbering)
        bits = marks.new_empty(room, grid.height, dtype=torch.int64)
        WRITE_BITS(
            pattern.device, room, grid.height + -grid.height % WARP,
            runs=runs_of(pattern, with_lengths=False), all=numbering, windows_per_pattern=grid.windows_per_pattern,
            height=grid.height, is_transposed=int(grid.is_transposed), bits=bits,
        )  # fmt: skip
        return Numbered(MarkedTiles(marks, before, first_bits, grid.words), counts, bits)

    return pattern.derived(("marks", grid, room), build)


def squares_of(pattern: Pattern, counts: Tensor | None = None) -> Squares:
    """The marks of windows of 64 rows."""
    grid = Grid.of(pattern, TILE)
    return Squares(_marks(pattern, grid, None, counts), grid.windows_per_pattern, grid.words)


def mark(pattern: Pattern, grid: Grid, squares: Squares | None, counts: Tensor | None, marks: Tensor | None) -> None:
    """Adds to `counts` and `marks`, which are zeros. Windows of keys are marked from the `squares`."""
    marking = Marking(counts, marks, grid.patterns, grid.windows_per_pattern, grid.words)
    if grid.is_transposed:
        blocks = -(-grid.patterns * -(-grid.windows_per_pattern // WARP) * grid.words // WARPS)
        MARK_KEYS(pattern.device, blocks, THREADS, squares=squares, bands=grid.height // TILE, marking=marking)
        return
    runs = runs_of(pattern, with_lengths=False)
    if min(grid.height, grid.lines) <= FEW_LINES * runs.height:
        blocks = -(-grid.windows * grid.words // THREADS)
        MARK_FEW_LINES(pattern.device, blocks, THREADS, runs=runs, height=grid.height, marking=marking)
    else:
        share = min(-(-grid.words * grid.windows // BUSY_WARPS), grid.words)
        blocks = -(-grid.windows * -(-grid.words // share) // WARPS)
        MARK_ROWS(pattern.device, blocks, THREADS, runs=runs, height=grid.height, share=share, marking=marking)


def _marks(pattern: Pattern, grid: Grid, squares: Squares | None, counts: Tensor | None = None) -> Tensor:
    if grid.windows * grid.words > MOST_WORDS:
        raise ValueError(
            f"a pattern of shape {pattern.shape} is too large to plan without a look at its values; "
            "build it with check=True, or split it by batch or heads"
        )
    marks = torch.zeros(grid.windows, grid.words, 2, dtype=torch.int32, device=pattern.device)
    mark(pattern, grid, squares, counts, marks)
    return marks
