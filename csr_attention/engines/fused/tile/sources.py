"""What kernels/plan/tiles.cu reads columns from: a CSR pattern, or the slots of a finished plan."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ....pattern import Pattern
from ....runtime.launch import Kernel, pointer, record
from .plan import TILE, Plan

THREADS = 512
MOST_CANDIDATES = 6
TRANSPOSE_THREADS = 256

COUNT_TILES = [Kernel("plan/tiles.cu", "count_tiles", {"FROM_SLOTS": from_slots}) for from_slots in (0, 1)]
WRITE_TILES = [Kernel("plan/tiles.cu", "write_tiles", {"FROM_SLOTS": from_slots}) for from_slots in (0, 1)]
TRANSPOSE_BITS = Kernel("plan/transpose.cu", "transpose_bits", {})
FIND_STARTS = Kernel("plan/transpose.cu", "find_starts", {})


class Order(NamedTuple):
    """An order of lines: as given, by a table, or in vertical strips of a row-major grid."""

    name: str = "as given"
    table: Tensor | None = None  # [patterns, lines] int64
    grid: Tensor | None = None  # [2] int32: its side, or 0 if none was found, and the width of a strip

    @property
    def is_given(self) -> bool:
        return self.table is None and self.grid is None


class Candidate(NamedTuple):
    """A way to cut lines into windows, and how many of those to count."""

    order: Order
    height: int
    sample: int


class Source(NamedTuple):
    """`patterns` lists of `lines` lines, each with some of `columns` columns."""

    patterns: int
    lines: int
    columns: int
    items: int  # what the kernels read: entries, or slots
    from_slots: bool
    struct: np.ndarray
    tensors: tuple[Tensor, ...]  # that the struct points to

    def windows(self, height: int) -> int:
        return self.patterns * -(-self.lines // height)

    def count_tiles(self, candidates: Sequence[Candidate]) -> Tensor:
        """`[windows, 3]`: the tiles, items and unsortedness of each candidate's sample of windows, in turn."""
        windows = sum(candidate.sample for candidate in candidates)
        counts = self.tensors[0].new_empty(windows, 3)
        ways = [self._describe(*candidate) for candidate in candidates]
        struct = record(itertools.chain(*ways, ways[0] * (MOST_CANDIDATES - len(ways))))
        COUNT_TILES[self.from_slots](counts.device, windows, THREADS, self.struct, struct, counts.data_ptr())
        return counts

    def write_tiles(self, order: Order, plan: Plan) -> None:
        """Fills in the plan's lines, columns and bits."""
        windows, height = plan.lines.shape
        arrays = [t.data_ptr() for t in (plan.first_tiles, plan.lines, plan.columns, plan.bits)]
        args = (self.struct, record(self._describe(order, height, windows)), *arrays)
        WRITE_TILES[self.from_slots](plan.lines.device, windows, THREADS, *args)

    def _describe(self, order: Order, height: int, sample: int) -> tuple[int, ...]:
        windows, words = self.windows(height), -(-self.columns // 64)
        arrangement = (pointer(order.table), pointer(order.grid))
        return (*arrangement, self.lines, windows // self.patterns, height, words, windows, sample)


def rows_of(pattern: Pattern) -> Source:
    offset, columns = pattern.indices()
    b, h, rows, keys = pattern.shape
    struct = record((offset.data_ptr(), columns.data_ptr(), columns.shape[2]))
    return Source(b * h, rows, keys, pattern.nnz, False, struct, (offset, columns))


def keys_of(plan: Plan, keys: int) -> Source:
    """The transpose of a plan. It sorts the plan's slots, which are far fewer than the pattern's entries."""
    tiles, windows = plan.tile_count, plan.lines.shape[0]
    patterns, positions = windows // plan.windows_per_pattern, plan.windows_per_pattern * plan.height
    bands = (plan.bands, plan.height // plan.bands)
    sort_keys, first_positions = plan.columns.new_empty(tiles * TILE), plan.columns.new_empty(tiles)
    masks = plan.bits.new_empty(tiles, plan.bands, TILE)
    arrays = (t.data_ptr() for t in (plan.first_tiles, plan.columns, plan.bits))
    args = record((*arrays, tiles, windows, plan.windows_per_pattern, *bands, keys))
    results = (t.data_ptr() for t in (sort_keys, masks, first_positions))
    TRANSPOSE_BITS(masks.device, -(-tiles * 32 // TRANSPOSE_THREADS), TRANSPOSE_THREADS, args, *results)

    sort_keys, slots = sort_keys.sort(stable=True)
    starts = sort_keys.new_empty(patterns * keys + 1)
    search = (sort_keys.data_ptr(), tiles * TILE, patterns * keys + 1, starts.data_ptr())
    FIND_STARTS(masks.device, patterns * keys // TRANSPOSE_THREADS + 1, TRANSPOSE_THREADS, *search)
    tensors = (starts, slots, masks, first_positions, plan.lines)
    struct = record((*(t.data_ptr() for t in tensors), positions, *bands))
    return Source(patterns, keys, positions, tiles * TILE, True, struct, tensors)
