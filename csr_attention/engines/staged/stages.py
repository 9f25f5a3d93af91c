"""The three stages of attention as differentiable functions of checked float32 or float64 tensors.

Each backward is written with the same three stages, so they differentiate any number of times. Per-entry tensors are
`[B, H, E]`; their padding is ignored on the way in and zero on the way out.

With `skip_zeros`, an entry whose value is zero adds nothing to a product, even against NaN or Inf. That is how a
hidden key stays hidden; callers that hide nothing can spare its cost.
"""

from typing import Any

import torch
from torch import Tensor

from ...call.masks import Masks
from ...pattern import Pattern
from ...runtime.private import apply, opaque
from .products import Products, backend_for, in_transposed_order, summed_over_groups


def sddmm(a: Tensor, b: Tensor, pattern: Pattern, *, skip_zeros: bool = True) -> Tensor:
    """Each entry's dot product of a row of `a`, `[B, H, M, D]`, and a row of `b`, `[B, Hkv, N, D]`."""
    return apply(_Sddmm, a, b, pattern, skip_zeros)


def softmax(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
    """The weights of each row's visible entries, and the row's log-sum-exp. A value of -inf hides its entry."""
    return apply(_Softmax, values, pattern, masks, scale)


def spmm(values: Tensor, pattern: Pattern, dense: Tensor, *, skip_zeros: bool = True) -> Tensor:
    """Each row's sum of rows of `dense`, `[B, Hkv, N, D]`, weighted by `values`."""
    return apply(_Spmm, values, pattern, dense, skip_zeros)


def _spmm_transposed(values: Tensor, pattern: Pattern, dense: Tensor, kv_heads: int, skip_zeros: bool) -> Tensor:
    """Each key's weighted sum of rows of `dense`, `[B, H, M, D]`, over all the heads that share the key."""
    transpose = pattern.private_transpose(with_order=True)
    return summed_over_groups(
        spmm(in_transposed_order(values, transpose), transpose, dense, skip_zeros=skip_zeros), kv_heads
    )


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, pattern: Pattern, skip_zeros: bool) -> Tensor:
        batch, heads, _, _ = a.shape
        if pattern.nnz == 0 or a.numel() == 0:
            return a.new_zeros(batch, heads, pattern.num_slots)
        return Products(pattern, batch, heads, b.shape[1]).sample(a, b)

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
        return Products(pattern, batch, heads, dense.shape[1]).combine(values, dense, skip_zeros)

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
        return backend_for(values).softmax(values.contiguous(), pattern, masks, scale)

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
    with opaque():
        return backend_for(weights).softmax_backward(torch.func.debug_unwrap(weights), grad, grad_lse, pattern, scale)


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
