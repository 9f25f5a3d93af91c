"""The three stages of attention as differentiable functions of checked float32 or float64 tensors.

Each backward is written with the same three stages, so they differentiate any number of times. Per-entry tensors are
`[B, H, E]`; their padding is ignored on the way in and zero on the way out.

With `skip_zeros`, an entry whose value is zero adds nothing to a product, even against NaN or Inf. That is how a
hidden key stays hidden; callers that hide nothing can spare its cost.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .backends import cpu
from .backends.cuda import stages as cuda
from .backends.matrix import block_diagonal
from .functions import apply
from .masks import Masks
from .pattern import Pattern


def sddmm(a: Tensor, b: Tensor, pattern: Pattern, *, skip_zeros: bool = True) -> Tensor:
    """Each entry's dot product of a row of `a`, `[B, H, M, D]`, and a row of `b`, `[B, Hkv, N, D]`."""
    return apply(_Sddmm, a, b, pattern, skip_zeros)


def softmax(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
    """The weights of each row's visible entries, and the row's log-sum-exp. A value of -inf hides its entry."""
    return apply(_Softmax, values, pattern, masks, scale)


def spmm(values: Tensor, pattern: Pattern, dense: Tensor, *, skip_zeros: bool = True) -> Tensor:
    """Each row's sum of rows of `dense`, `[B, Hkv, N, D]`, weighted by `values`."""
    return apply(_Spmm, values, pattern, dense, skip_zeros)


def _backend(tensor: Tensor) -> ModuleType:
    return cuda if tensor.is_cuda else cpu


def _spmm_transposed(values: Tensor, pattern: Pattern, dense: Tensor, kv_heads: int, skip_zeros: bool) -> Tensor:
    """Each key's weighted sum of rows of `dense`, `[B, H, M, D]`, over all the heads that share the key."""
    transpose = pattern.private_transpose(with_order=True)
    order = transpose.order
    assert order is not None
    heads = values.shape[1]
    if order.dim() == 1 or order.shape[1] in (1, heads):
        reordered = values.gather(2, order.expand_as(values))
    else:
        grouped = values.unflatten(1, (order.shape[1], heads // order.shape[1]))
        reordered = grouped.gather(3, order[:, :, None].expand_as(grouped)).flatten(1, 2)
    sums = spmm(reordered, transpose, dense, skip_zeros=skip_zeros)
    return sums if kv_heads == heads else sums.unflatten(1, (kv_heads, -1)).sum(2)


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, pattern: Pattern, skip_zeros: bool) -> Tensor:
        batch, heads, _, _ = a.shape
        shape = (batch, heads, pattern.columns.shape[2])
        if pattern.nnz == 0 or a.numel() == 0:
            return a.new_zeros(shape)
        matrix = block_diagonal(pattern, batch, heads, b.shape[1])
        values = a.new_zeros(shape if matrix.slots is None else matrix.slots.shape)
        _backend(a).sddmm(values, matrix, a.contiguous(), matrix.make_room(b))
        return matrix.unpack(values, shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        a, b, ctx.pattern, ctx.skip_zeros = inputs
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b = ctx.saved_tensors
        needs_a, needs_b = ctx.needs_input_grad[:2]
        grad_a = spmm(grad, ctx.pattern, b, skip_zeros=ctx.skip_zeros) if needs_a else None
        grad_b = _spmm_transposed(grad, ctx.pattern, a, b.shape[1], ctx.skip_zeros) if needs_b else None
        return grad_a, grad_b, None, None


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, pattern: Pattern, dense: Tensor, skip_zeros: bool) -> Tensor:
        batch, heads, _ = values.shape
        shape = (batch, heads, pattern.shape[2], dense.shape[3])
        if pattern.nnz == 0 or 0 in shape:
            return dense.new_zeros(shape)
        matrix = block_diagonal(pattern, batch, heads, dense.shape[1])
        out = dense.new_empty(shape)
        _backend(dense).spmm(out, matrix, matrix.pack(values), matrix.make_room(dense), skip_zeros=skip_zeros)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        values, ctx.pattern, dense, ctx.skip_zeros = inputs
        ctx.save_for_backward(values, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, dense = ctx.saved_tensors
        needs_values, _, needs_dense, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_values = sddmm(grad, dense, ctx.pattern, skip_zeros=ctx.skip_zeros) if needs_values else None
        grad_dense = (
            _spmm_transposed(values, ctx.pattern, grad, dense.shape[1], ctx.skip_zeros) if needs_dense else None
        )
        return grad_values, None, grad_dense, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
        if pattern.nnz == 0 or values.numel() == 0:
            return values.new_zeros(values.shape), values.new_full((*values.shape[:2], pattern.shape[2]), -torch.inf)
        return _backend(values).softmax(values.contiguous(), pattern, masks, scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        _, ctx.pattern, _, ctx.scale = inputs
        ctx.save_for_backward(output[0])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> Any:
        (weights,) = ctx.saved_tensors
        grad = torch.zeros_like(weights) if grad is None else grad.contiguous()
        fused = not torch.is_grad_enabled() and ctx.pattern.nnz > 0 and weights.numel() > 0
        backward = _fused_softmax_backward if fused else _differentiable_softmax_backward
        return backward(weights, grad, grad_lse, ctx.pattern, ctx.scale), None, None, None


def _fused_softmax_backward(
    weights: Tensor, grad: Tensor, grad_lse: Tensor | None, pattern: Pattern, scale: float
) -> Tensor:
    return _backend(weights).softmax_backward(torch.func.debug_unwrap(weights), grad, grad_lse, pattern, scale)


def _differentiable_softmax_backward(
    weights: Tensor, grad: Tensor, grad_lse: Tensor | None, pattern: Pattern, scale: float
) -> Tensor:
    """Products with a column of ones sum over each row, and spread a row's value over its entries."""
    visible = weights != 0
    grad = torch.where(visible, grad, 0)
    ones = weights.new_ones(weights.shape[0], 1, pattern.shape[3], 1)
    delta = spmm(weights * grad, pattern, ones)
    if grad_lse is not None:
        delta = delta - grad_lse[..., None]
    return weights * torch.where(visible, grad - sddmm(delta, ones, pattern), 0) * scale
