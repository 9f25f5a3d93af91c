"""The dtypes and memory layouts of a call's results."""

from collections.abc import Sequence

import torch
from torch import Tensor

VECTOR_BYTES = 16
"""Kernels read rows in pieces of this size, which must be aligned to it."""
ROW_BYTES_LIMIT = 2**32
"""Kernels hold a row's stride in 32 bits, as bytes."""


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


def empty_rows(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None = None
) -> Tensor:
    return like.new_empty_strided(shape, row_strides((like.shape, like.stride()), shape), dtype=dtype, device=device)


def is_shared(tensor: Tensor) -> bool:
    """Whether all the batch elements of a call read one copy, as they do a pool of keys."""
    return tensor.stride(0) == 0 and tensor.shape[0] > 1


def unshared(tensor: Tensor) -> Tensor:
    """That copy, or else the tensor."""
    return tensor[:1] if is_shared(tensor) else tensor
