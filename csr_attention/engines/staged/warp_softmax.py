"""The staged engine's softmax on CUDA: launches kernels/staged/softmax.cu on tensors passed by DLPack."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call.masks import Masks
from ...pattern import Pattern
from ...runtime.compiler import Defines
from ...runtime.gpus import on_device
from ...runtime.launch import Kernel, to_cupy
from ...runtime.recipe import TensorSpec
from ...runtime.structs import double_bits
from .. import structs

REALS = {torch.float32: "float", torch.float64: "double"}
THREADS = 128
SHORT_ROW = 256
"""If no row is longer than this, four rows share each warp."""


class Rows(NamedTuple):
    offset: Tensor
    columns: Tensor
    batches: int
    heads: int
    rows: int
    entries: int
    pattern_batches: int
    pattern_heads: int
    scale: int  # the bits of a double


@functools.cache
def kernel(name: str, dtype: torch.dtype, lanes: int, has_masks: bool) -> Kernel:
    defines: Defines = {"REAL": REALS[dtype], "LANES": lanes, "HAS_MASKS": has_masks}
    return Kernel("staged/softmax.cu", name, defines, (Rows, structs.Masks))


def rows_of(pattern: Pattern, per_entry: Sequence[int], scale: float = 1.0) -> Rows:
    (batch, heads, entries), (b, h, rows, _), (offset, columns) = per_entry, pattern.shape, pattern.indices()
    return Rows(
        offset=offset, columns=columns, batches=batch, heads=heads, rows=rows, entries=entries,
        pattern_batches=b, pattern_heads=h, scale=double_bits(scale),
    )  # fmt: skip


def softmax(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
    weights = _per_entry(values, pattern)
    lse = values.new_empty(*values.shape[:2], pattern.shape[2])
    tensors = {"weights": weights, "lse": lse, "values": values}
    _launch("softmax_forward", tensors, pattern, scale, masks.can_hide, masks=_mask_struct(masks))
    return weights, lse


def softmax_backward(weights: Tensor, grad: Tensor, grad_lse: Tensor | None, pattern: Pattern, scale: float) -> Tensor:
    grad_values = _per_entry(weights, pattern)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    tensors = {"grad_values": grad_values, "weights": weights, "grad_weights": grad, "grad_lse": grad_lse}
    _launch("softmax_backward", tensors, pattern, scale, False)
    return grad_values


def _mask_struct(masks: Masks) -> structs.Masks:
    options = masks.as_options().items()
    tensors = {name: TensorSpec(t, t.shape, t.stride(), t.dtype) for name, t in options if isinstance(t, Tensor)}
    start = masks.query_start
    return structs.masks(tensors, start if isinstance(start, int) else 0, is_causal=start is not None)


def _per_entry(like: Tensor, pattern: Pattern) -> Tensor:
    """The kernels write every entry, but not the padding."""
    return like.new_zeros(like.shape) if pattern.may_be_padded else like.new_empty(like.shape)


def _launch(name: str, tensors: dict[str, Any], pattern: Pattern, scale: float, has_masks: bool, **more: Any) -> None:
    weights = tensors["weights"]
    layout, lanes = rows_of(pattern, weights.shape, scale), 8 if pattern.outline.longest_row <= SHORT_ROW else 32
    blocks = -(-layout.batches * layout.heads * layout.rows * lanes // THREADS)
    with on_device(weights.device):
        arrays = {name: to_cupy(tensor) for name, tensor in tensors.items()}
        kernel(name, weights.dtype, lanes, has_masks)(weights.device, blocks, THREADS, **arrays, rows=layout, **more)
