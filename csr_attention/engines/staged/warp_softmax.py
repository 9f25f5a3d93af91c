"""The staged engine's softmax on CUDA: launches kernels/staged/softmax.cu on tensors passed by DLPack."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...call.masks import Masks
from ...pattern import Pattern
from ...runtime.launch import Kernel, double_slot, mask_slots, on_device, record, to_cupy

THREADS = 128
SHORT_ROW = 256
"""If no row is longer than this, four rows share each warp."""


@functools.cache
def kernel(name: str, dtype: torch.dtype, lanes: int, has_masks: bool) -> Kernel:
    real = "double" if dtype == torch.float64 else "float"
    return Kernel("staged/softmax.cu", name, {"REAL": real, "LANES": lanes, "HAS_MASKS": has_masks})


def softmax(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
    weights = _per_entry(values, pattern)
    lse = values.new_empty(*values.shape[:2], pattern.shape[2])
    _launch("softmax_forward", (weights, lse, values), pattern, scale, masks.can_hide, _mask_struct(masks))
    return weights, lse


def softmax_backward(weights: Tensor, grad: Tensor, grad_lse: Tensor | None, pattern: Pattern, scale: float) -> Tensor:
    grad_values = _per_entry(weights, pattern)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    _launch("softmax_backward", (grad_values, weights, grad, grad_lse), pattern, scale, False)
    return grad_values


def _mask_struct(masks: Masks) -> Any:
    tensors = [(t.data_ptr(), t.shape, t.stride()) if isinstance(t, Tensor) else None for t in masks]
    start = masks.query_start
    first = start if isinstance(start, int) else 0
    return record(mask_slots(tensors[0], tensors[1], tensors[2], first, is_causal=start is not None))


def _per_entry(like: Tensor, pattern: Pattern) -> Tensor:
    """The kernels write every entry, but not the padding."""
    return like.new_zeros(like.shape) if pattern.is_padded else like.new_empty(like.shape)


def _launch(name: str, tensors: tuple[Any, ...], pattern: Pattern, scale: float, has_masks: bool, *more: Any) -> None:
    result = tensors[0]
    batch, heads, entries = result.shape
    b, h, rows, _ = pattern.shape
    offset, columns = pattern.indices()
    lanes = 8 if pattern.longest_row <= SHORT_ROW else 32
    layout = record((offset.data_ptr(), columns.data_ptr(), batch, heads, rows, entries, b, h, double_slot(scale)))
    blocks = -(-batch * heads * rows * lanes // THREADS)
    with on_device(result.device):
        arrays = [to_cupy(tensor) for tensor in tensors]
        kernel(name, result.dtype, lanes, has_masks)(result.device, blocks, THREADS, *arrays, layout, *more)
