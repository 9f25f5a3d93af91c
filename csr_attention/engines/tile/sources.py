"""What the planner's kernels read columns from: a CSR pattern, or the slots of a finished plan. See kernels/plan.cu."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends.cuda.launch import Kernel, pointer, record
from ...pattern import Pattern
from .plan import TILE, Plan

THREADS = 512
TRANSPOSE_THREADS = 256

COUNT_TILES = [Kernel("plan.cu", "count_tiles", {"FROM_SLOTS": from_slots}) for from_slots in (0, 1)]
WRITE_TILES = [Kernel("plan.cu", "write_tiles", {"FROM_SLOTS": from_slots}) for from_slots in (0, 1)]
TRANSPOSE_BITS = Kernel("plan_transpose.cu", "transpose_bits", {})


class Source(NamedTuple):
    """`patterns` lists of `lines` lines, each with some of `columns` columns."""

    patterns: int
    lines: int
    columns: int
    items: int  # what the kernels read: entries, or slots
    from_slots: bool
    struct: np.ndarray
    tensors: tuple[Tensor, ...]  # that the struct points to

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def windows_per_pattern(self, height: int) -> int:
        return -(-self.lines // height)

    def count(
        self, order: Tensor | None, height: int, sample: int, totals: Tensor, tiles: Tensor | None = None
    ) -> None:
        """Adds the tiles, items, longest window and unsortedness of `sample` windows to four int64 `totals`."""
        windows = self.patterns * self.windows_per_pattern(height)
        args = (self.struct, self._windows(order, height), windows, pointer(tiles), totals.data_ptr())
        COUNT_TILES[self.from_slots](self.device, min(sample, windows), THREADS, *args)

    def write(self, order: Tensor | None, first_tiles: Tensor, lines: Tensor, columns: Tensor, bits: Tensor) -> None:
        windows, height = lines.shape
        results = (t.data_ptr() for t in (first_tiles, lines, columns, bits))
        WRITE_TILES[self.from_slots](self.device, windows, THREADS, self.struct, self._windows(order, height), *results)

    def _windows(self, order: Tensor | None, height: int) -> np.ndarray:
        stride = 0 if order is None or len(order) == 1 else self.lines
        words = -(-self.columns // 64)
        return record((pointer(order), stride, self.lines, self.windows_per_pattern(height), height, words))


def rows_of(pattern: Pattern) -> Source:
    offset, columns = pattern.indices()
    b, h, rows, keys = pattern.shape
    struct = record((offset.data_ptr(), columns.data_ptr(), columns.shape[2]))
    return Source(b * h, rows, keys, pattern.nnz, False, struct, (offset, columns))


def keys_of(plan: Plan, keys: int) -> Source:
    """The transpose of a plan. It sorts the plan's slots, which are far fewer than the pattern's entries."""
    tiles, windows = len(plan.columns), len(plan.lines)
    patterns, positions = windows // plan.windows_per_pattern, plan.windows_per_pattern * plan.height
    bands = (plan.bands, plan.height // plan.bands)
    sort_keys, first_positions = plan.columns.new_empty(tiles * TILE), plan.columns.new_empty(tiles)
    masks = plan.bits.new_empty(tiles, plan.bands, TILE)
    arrays = (t.data_ptr() for t in (plan.first_tiles, plan.columns, plan.bits))
    args = record((*arrays, tiles, windows, plan.windows_per_pattern, *bands, keys))
    results = (t.data_ptr() for t in (sort_keys, masks, first_positions))
    TRANSPOSE_BITS(masks.device, -(-tiles * TILE // TRANSPOSE_THREADS), TRANSPOSE_THREADS, args, *results)

    sort_keys, slots = sort_keys.sort(stable=True)
    every_key = torch.arange(patterns * keys + 1, dtype=torch.int32, device=masks.device)
    tensors = (torch.searchsorted(sort_keys, every_key, out_int32=True), slots, masks, first_positions, plan.lines)
    struct = record((*(t.data_ptr() for t in tensors), positions, *bands))
    return Source(patterns, keys, positions, tiles * TILE, True, struct, tensors)
