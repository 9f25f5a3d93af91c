"""What passes between the public call and the engines."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern
from .masks import Masks

ROW_BYTES_LIMIT = 2**32
"""Kernels hold a row's stride in 32 bits, as bytes."""


class Operands(NamedTuple):
    """The differentiable inputs of a call. Per-entry ones may have size 1 along any dimension but the last two."""

    query: Tensor  # [B, H, M, D]
    key: Tensor  # [B, Hkv, N, D], with exactly the pattern's number of keys
    value: Tensor  # [B, Hkv, N, Dv]
    bias: Tensor | None = None  # [B, H, E], in the working dtype
    edge_key: Tensor | None = None  # [B, H, E, D]
    edge_value: Tensor | None = None  # [B, H, E, Dv]


class Dropout(NamedTuple):
    probability: float
    seed: Tensor  # one int64 on the call's device, so that a replayed CUDA graph draws a new one


class Call(NamedTuple):
    """A checked call."""

    operands: Operands
    pattern: Pattern
    masks: Masks
    scale: float
    dropout: Dropout | None = None

    @property
    def is_empty(self) -> bool:
        return self.pattern.nnz == 0 or self.operands.query.numel() == 0 or self.operands.value.numel() == 0


class Forward(NamedTuple):
    """What an engine's forward hands to its backward."""

    out: Tensor  # [B, H, M, Dv]
    stats: Tensor  # [B, H, M, 2]: each row's largest score, and the log of its sum relative to that
    residual: Tensor | None = None  # [B, H, M, Dv], bfloat16: what rounding took from `out`

    @property
    def lse(self) -> Tensor:
        return self.stats[..., 0] + self.stats[..., 1]


Gradients = tuple[Tensor | None, ...]
"""One for each of `Operands`, in its shape and dtype; None for an operand that is None."""


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that scores and sums are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


Layout = tuple[Sequence[int], Sequence[int]]
"""The shape and strides of a `[B, H, L, D]` tensor."""


def swaps_heads_and_rows(layout: Layout) -> bool:
    """Whether memory runs as `[B, L, H, D]`, "node-major", as projections and graph code leave it."""
    shape, strides = layout
    return strides[1] < strides[2] and shape[1] > 1 and shape[2] > 1


def is_node_major(tensor: Tensor) -> bool:
    return swaps_heads_and_rows((tensor.shape, tensor.stride()))


def row_strides(like: Layout | None, shape: Sequence[int]) -> tuple[int, int, int, int]:
    """The strides for a new tensor: node-major if `like` is, so that the caller's transpose back is free."""
    _, heads, length, dim = shape
    if like is not None and swaps_heads_and_rows(like) and heads * dim * torch.float32.itemsize < ROW_BYTES_LIMIT:
        return length * heads * dim, dim, heads * dim, 1
    return heads * length * dim, length * dim, dim, 1


def empty_rows(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, row_strides((like.shape, like.stride()), shape), dtype=dtype)
