"""All heads of a call as one block-diagonal CSR matrix, so that a sparse library serves them in one product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...pattern import Pattern
from ...pattern.checks import MAX_SIZE
from ...pattern.scans import distinct, prefix_sums, repeated
from ...pattern.storage.csr import per_head
from ...runtime.cache import Cache
from ...runtime.store import Store

LAYOUTS_KEPT = 4
"""A matrix costs an index per entry and head, so a pattern keeps only its latest few batch and head counts."""


class Matrix(NamedTuple):
    """`[B * H * M, B * Hkv * N]` in CSR, without values or padding. Keys that the batch shares stand once."""

    offset: Tensor
    columns: Tensor
    slots: Tensor | None  # each entry's place in a flattened [B, H, E] tensor; None if there is no padding
    missing_keys: int  # how many more would make as many cells as entries

    def pack(self, values: Tensor) -> Tensor:
        """`[B, H, E]` to contiguous values, one for each entry."""
        return values.contiguous() if self.slots is None else values.flatten().index_select(0, self.slots)

    def unpack(self, packed: Tensor, shape: Sequence[int]) -> Tensor:
        """Back to `[B, H, E]`, with 0 for padding."""
        if self.slots is None:
            return packed
        values = packed.new_zeros(shape)
        values.view(-1).index_copy_(0, self.slots, packed)
        return values

    def make_room(self, dense: Tensor) -> Tensor:
        """`dense`, contiguous, with zero rows added if repeats outnumber the cells, which both libraries refuse."""
        return with_zero_rows(dense, self.missing_keys) if self.missing_keys else dense.contiguous()


def row_count(dense: Tensor) -> int:
    """A dense operand of any rank counts as a matrix as wide as its last dimension."""
    return dense.numel() // dense.shape[-1]


def with_zero_rows(dense: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(dense.flatten(0, -2), (0, 0, 0, count)).contiguous()


def avoiding_zeros(columns: Tensor, values: Tensor, dense: Tensor) -> tuple[Tensor, Tensor]:
    """Columns and a dense operand in which entries of value 0 point to an added row of zeros, never to a NaN."""
    return torch.where(values.view(-1) == 0, row_count(dense), columns), with_zero_rows(dense, 1)


class Cells(NamedTuple):
    """A matrix's entries without repeats."""

    matrix: Matrix
    places: Tensor | None  # each entry's cell; None if entries and cells are the same


def block_diagonal(pattern: Pattern, *sizes: int) -> Matrix:
    """`sizes` are the batch and heads of the call, then those of its keys."""
    return _store_for(pattern, *sizes).get("matrix", lambda: _build(pattern, *sizes))


def without_repeats(pattern: Pattern, *sizes: int) -> Cells:
    """The block diagonal with each cell once. Finding it takes a host sync, and may take a sort."""

    def build() -> Cells:
        return _cells(block_diagonal(pattern, *sizes), sizes[2] * sizes[3] * pattern.shape[3])

    return _store_for(pattern, *sizes).get("cells", build)


def _store_for(pattern: Pattern, *sizes: int) -> Store:
    """The home of all that belongs to one batch and head count."""
    layouts: Cache[Store] = pattern.derived("block diagonals", lambda: Cache(LAYOUTS_KEPT))
    return layouts.get(sizes, lambda: Store(pattern.device))


def _cells(matrix: Matrix, width: int) -> Cells:
    cells = repeated(matrix.offset.diff(), len(matrix.columns)).long() * width + matrix.columns
    if (cells.diff() > 0).all():
        return Cells(matrix, None)
    kept, places = distinct(cells)
    if len(kept) == len(cells):
        return Cells(matrix, None)
    offset = torch.searchsorted(kept, torch.arange(len(matrix.offset), device=cells.device) * width)
    return Cells(Matrix(offset.to(matrix.offset.dtype), (kept % width).to(matrix.columns.dtype), None, 0), places)


def _build(pattern: Pattern, batch: int, heads: int, kv_batch: int, kv_heads: int) -> Matrix:
    offset, columns = pattern.indices()
    dtype = torch.int32 if batch * heads * columns.shape[2] <= MAX_SIZE else torch.int64

    def every_head(tensor: Tensor) -> Tensor:
        return per_head(tensor, heads).expand(batch, heads, -1)

    starts = prefix_sums(every_head(offset.diff()).flatten(), dtype)
    kv_head = (
        torch.arange(batch * heads, dtype=dtype, device=pattern.device) // (heads // kv_heads) % (kv_batch * kv_heads)
    )
    shifted = (every_head(columns) + kv_head.view(batch, heads, 1) * pattern.shape[3]).flatten()
    slots = every_head(pattern.listed).flatten().nonzero().flatten() if pattern.is_padded else None
    columns = shifted if slots is None else shifted[slots]
    missing_keys = max(-(-len(columns) // (len(starts) - 1)) - kv_batch * kv_heads * pattern.shape[3], 0)
    return Matrix(starts, columns, slots, missing_keys)
