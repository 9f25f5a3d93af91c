"""Picks each entry's value out of a dense tensor."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.private import unseen
from .checks import listed
from .storage.csr import per_head, rows_of


def gather(dense: Tensor, offset: Tensor, columns: Tensor, num_keys: int, *, may_be_padded: bool) -> Tensor:
    """`[B, H, E]`, with 0 for padding, from checked indices and a tensor that `check_dense` has returned."""
    counts = (columns.shape[1], dense.shape[1])
    heads = 0 if min(counts) == 0 else max(counts)
    with unseen():
        is_entry = per_head(listed(offset, columns), heads)
    if columns.numel() == 0 or offset.shape[2] == 1 or num_keys == 0:  # nothing to index, but a gradient to connect
        zeros = per_head(dense[:, :, :0].sum((2, 3), dtype=dense.dtype), heads)
        return torch.where(is_entry, zeros[..., None], dense.new_zeros(()))
    with unseen():
        rows, columns = (per_head(t, heads) for t in (rows_of(offset, columns.shape[2]), columns))
        batch = torch.arange(dense.shape[0], device=dense.device)[:, None, None]
        head = per_head(torch.arange(dense.shape[1], device=dense.device)[None, :, None], heads)
        columns = columns * is_entry if may_be_padded else columns
        rows, columns = (index if size > 1 else index * 0 for index, size in zip((rows, columns), dense.shape[2:]))
    picked = dense[batch, head, rows, columns]
    return torch.where(is_entry, picked, dense.new_zeros(())) if may_be_padded else picked


def check_dense(dense: Any, shape: tuple[int, int, int, int], device: torch.device) -> Tensor:
    """`dense` as a 4-D tensor that fits a pattern of this shape."""
    if not isinstance(dense, Tensor):
        raise TypeError(f"dense must be a tensor, got {type(dense).__name__}")
    if dense.layout != torch.strided:
        raise TypeError(f"dense must be a dense tensor, got layout {dense.layout}; use dense.to_dense()")
    if dense.device != device:
        raise ValueError(f"dense is on {dense.device} but the pattern is on {device}; move one with .to()")
    full = dense[None, None] if dense.dim() == 2 else dense
    b, h, m, n = shape
    if not (
        full.dim() == 4
        and (b == 1 or full.shape[0] in (1, b))
        and max(h, full.shape[1]) % max(min(h, full.shape[1]), 1) == 0
        and full.shape[2] in (1, m)
        and (full.shape[3] == 1 or full.shape[3] >= n)
    ):
        raise ValueError(
            f"dense must be [{m}, {n}] or [batch, heads, {m}, {n}] to fit a pattern of shape {shape}, "
            f"got {list(dense.shape)}"
        )
    return full
