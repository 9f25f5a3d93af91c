"""A pattern's sparse products on `[B, H, ...]` tensors, on any device. Nothing here is differentiable."""

from types import ModuleType

import torch
from torch import Tensor

from ...pattern import Pattern
from ...runtime.gpus import runs_kernels
from . import cpu, cuda, plain
from .matrix import block_diagonal, without_repeats


def backend_for(tensor: Tensor) -> ModuleType:
    return cpu if tensor.is_cpu else cuda if runs_kernels(tensor.device) else plain


class Products:
    """For a pattern with entries, and operands that are not empty."""

    def __init__(self, pattern: Pattern, batch: int, heads: int, kv_heads: int) -> None:
        self._layout = (pattern, batch, heads, kv_heads)
        self._matrix = block_diagonal(*self._layout)
        self._backend = backend_for(self._matrix.columns)
        self._per_entry = (batch, heads, pattern.num_slots)
        self._per_row = (batch, heads, pattern.shape[2])

    def sample(self, a: Tensor, b: Tensor) -> Tensor:
        """SDDMM. cuSPARSE miscomputes repeated cells of a wide, fairly full matrix, so it gets each cell once."""
        matrix = self._matrix
        cells, places = without_repeats(*self._layout) if self._backend is cuda else (matrix, None)
        shape = self._per_entry if matrix.slots is None else matrix.slots.shape
        values = a.new_empty(shape if places is None else cells.columns.shape)
        self._backend.sddmm(values, cells, a.contiguous(), cells.make_room(b))
        return matrix.unpack(values if places is None else values[places.view(shape)], self._per_entry)

    def combine(self, values: Tensor, dense: Tensor, skip_zeros: bool) -> Tensor:
        """SpMM."""
        matrix, out = self._matrix, dense.new_empty((*self._per_row, dense.shape[3]))
        self._backend.spmm(out, matrix, matrix.pack(values), matrix.make_room(dense), skip_zeros=skip_zeros)
        return out


def in_transposed_order(values: Tensor, transpose: Pattern) -> Tensor:
    """`[B, H, E]` values of a pattern, as values of its transpose."""
    order, heads = transpose.order, values.shape[1]
    assert order is not None
    if order.dim() == 1 or order.shape[1] in (1, heads):
        return torch.gather(values, 2, order.expand_as(values))
    grouped = values.unflatten(1, (order.shape[1], heads // order.shape[1]))
    return grouped.gather(3, order[:, :, None].expand_as(grouped)).flatten(1, 2)


def summed_over_groups(per_head: Tensor, kv_heads: int) -> Tensor:
    return per_head if per_head.shape[1] == kv_heads else per_head.unflatten(1, (kv_heads, -1)).sum(2)
