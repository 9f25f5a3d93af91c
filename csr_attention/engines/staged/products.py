"""A pattern's sparse products on `[B, H, ...]` tensors, on any device.

Nothing here is differentiable, and neither the pattern nor an operand may be empty.
"""

from types import ModuleType

import torch
from torch import Tensor

from ...call.layouts import is_shared, unshared
from ...pattern import Pattern
from ...runtime.gpus import runs_kernels
from . import cpu, cuda, plain, row_products
from .matrix import block_diagonal, without_repeats


def backend_for(tensor: Tensor) -> ModuleType:
    return cpu if tensor.is_cpu else cuda if runs_kernels(tensor.device) else plain


def widened(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.itemsize < 4 else tensor).contiguous()


def widened_keys(tensor: Tensor) -> Tensor:
    return widened(tensor[:1]).expand_as(tensor) if is_shared(tensor) else widened(tensor)


def sample(a: Tensor, b: Tensor, pattern: Pattern) -> Tensor:
    """SDDMM. cuSPARSE miscomputes repeated cells of a wide, fairly full matrix, so it gets each cell once."""
    backend = backend_for(a)
    if backend is cuda and not pattern.is_measured:
        return row_products.sample(a, b, pattern)
    b, per_entry = unshared(b), (*a.shape[:2], pattern.num_slots)
    layout = pattern, a.shape[0], a.shape[1], b.shape[0], b.shape[1]
    matrix = block_diagonal(*layout)
    cells, places = without_repeats(*layout) if backend is cuda else (matrix, None)
    shape = per_entry if matrix.slots is None else matrix.slots.shape
    values = a.new_empty(shape if places is None else cells.columns.shape)
    backend.sddmm(values, cells, a.contiguous(), cells.make_room(b))
    return matrix.unpack(values if places is None else values[places.view(shape)], per_entry)


def combine(values: Tensor, dense: Tensor, pattern: Pattern, skip_zeros: bool = False) -> Tensor:
    """SpMM."""
    backend = backend_for(dense)
    if backend is cuda and not pattern.is_measured:
        return row_products.combine(values, dense, pattern, skip_zeros)
    dense, out = unshared(dense), dense.new_empty((*values.shape[:2], pattern.shape[2], dense.shape[3]))
    matrix = block_diagonal(pattern, *values.shape[:2], *dense.shape[:2])
    backend.spmm(out, matrix, matrix.pack(values), matrix.make_room(dense), skip_zeros=skip_zeros)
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
