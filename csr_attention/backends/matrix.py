"""All heads of a call as one block-diagonal CSR matrix, so that a sparse library serves them in one product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.checks import MAX_SIZE
from ..pattern.csr import per_head

LAYOUTS_KEPT = 4
"""A matrix costs an index per entry and head, so a pattern keeps only its latest few batch and head counts."""


class Matrix(NamedTuple):
    """`[B * H * M, B * Hkv * N]` in CSR, without values or padding."""

    offset: Tensor
    columns: Tensor
    slots: Tensor | None  # each entry's place in a flattened [B, H, E] tensor; None if there is no padding

    def pack(self, values: Tensor) -> Tensor:
        """`[B, H, E]` to one value per entry."""
        flat = values.contiguous().view(-1)
        return flat if self.slots is None else flat.index_select(0, self.slots)

    def unpack(self, flat: Tensor, shape: Sequence[int]) -> Tensor:
        """One value per entry to `[B, H, E]`, with 0 for padding."""
        if self.slots is None:
            return flat.view(shape).detach()
        values = flat.new_zeros(shape)
        values.view(-1).index_copy_(0, self.slots, flat)
        return values

    def make_room(self, dense: Tensor) -> Tensor:
        """`dense` with enough zero rows added that repeats do not outnumber the cells, which both libraries refuse."""
        missing = -(-len(self.columns) // (len(self.offset) - 1)) - len(dense)
        return torch.nn.functional.pad(dense, (0, 0, 0, missing)) if missing > 0 else dense.contiguous()


def block_diagonal(pattern: Pattern, batch: int, heads: int, kv_heads: int) -> Matrix:
    key = ("block diagonal", batch, heads, kv_heads)

    def build() -> Matrix:
        kept: list[tuple[str, int, int, int]] = pattern.derived("block diagonal layouts", list)
        kept.append(key)
        if len(kept) > LAYOUTS_KEPT:
            pattern.store.discard(kept.pop(0))
        return _build(pattern, batch, heads, kv_heads)

    return pattern.derived(key, build)


def _build(pattern: Pattern, batch: int, heads: int, kv_heads: int) -> Matrix:
    offset, columns = pattern.indices()
    dtype = torch.int32 if batch * heads * columns.shape[2] <= MAX_SIZE else torch.int64

    def every_head(tensor: Tensor) -> Tensor:
        return per_head(tensor, heads).expand(batch, heads, -1)

    ends = every_head(offset.diff()).flatten().cumsum(0, dtype=dtype)
    kv_head = torch.arange(batch * heads, dtype=dtype, device=pattern.device) // (heads // kv_heads)
    shifted = (every_head(columns) + kv_head.view(batch, heads, 1) * pattern.shape[3]).flatten()
    slots = every_head(pattern.listed).flatten().nonzero().flatten() if pattern.is_padded else None
    return Matrix(torch.nn.functional.pad(ends, (1, 0)), shifted if slots is None else shifted[slots], slots)
