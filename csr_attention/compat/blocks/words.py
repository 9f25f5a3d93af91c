"""Moves and fills rows as 8-byte words where they fit, since torch's indexing kernels take one element a thread."""

import functools
import math

import torch
from torch import Tensor

from ..eager import bookkeeping


def as_words(tensor: Tensor) -> Tensor:
    """The bytes of a contiguous tensor as int64, or the tensor itself if its rows are not whole, aligned words."""
    granule = math.gcd(tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1]) * tensor.itemsize
    return tensor.view(torch.int64) if granule % 8 == 0 and tensor.data_ptr() % 8 == 0 else tensor


def fill_rows(tensor: Tensor, rows: Tensor, value: float) -> None:
    """`tensor[rows] = value`, for a contiguous floating tensor."""
    if rows.numel():
        words = as_words(tensor)
        words.index_fill_(0, rows, value if words is tensor else _word_of(value, tensor.dtype))


@functools.cache
@bookkeeping
def _word_of(value: float, dtype: torch.dtype) -> int:
    return int(torch.full((8 // dtype.itemsize,), value, dtype=dtype, device="cpu").view(torch.int64))
