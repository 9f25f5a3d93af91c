"""The three stages of attention as differentiable functions of checked float32 or float64 tensors.

Each derivative, backward or forward, and each rule for `vmap` is written with the same three stages, so they compose in
any order and any number of times. Per-entry tensors are `[B, H, E]`; their padding is ignored on the way in and zero on
the way out.

With `skip_zeros`, an entry whose value is zero adds nothing to a product, even against NaN or Inf. That is how a
hidden key stays hidden; callers that hide nothing can spare its cost.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...call.checks import check_pattern_fits
from ...call.masks import NO_MASKS, Masks
from ...pattern import Pattern
from ...runtime.private import apply, batchable, count_flops, is_transformed, opaque, saved_primals, transforms_active
from ...runtime.tracers import refuse_recording_backward
from ..flops import product_flops
from . import products
from .products import backend_for, in_transposed_order, summed_over_groups


@dataclass
class _Fixed:
    """What a stage takes beside its operands. `torch.func` takes tuples and patterns apart, but not this."""

    pattern: Pattern
    skip_zeros: bool = True
    masks: Masks = NO_MASKS
    scale: float = 1.0


def sddmm(a: Tensor, b: Tensor, pattern: Pattern, *, skip_zeros: bool = True) -> Tensor:
    """Each entry's dot product of a row of `a`, `[B, H, M, D]`, and a row of `b`, `[B, Hkv, N, D]`."""
    values = apply(_Sddmm, a, b, _Fixed(pattern, skip_zeros))
    count_flops(values, product_flops, pattern, a.shape, a.shape[3])
    return values


def softmax(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
    """The weights of each row's visible entries, and the row's log-sum-exp. A value of -inf hides its entry."""
    if masks.can_hide and transforms_active():  # under `vmap` the masks may vary too
        values, masks = torch.where(masks.visible(pattern, values.shape[1]), values, -torch.inf), NO_MASKS
    return apply(_Softmax, values, _Fixed(pattern, masks=masks, scale=scale))


def spmm(values: Tensor, pattern: Pattern, dense: Tensor, *, skip_zeros: bool = True) -> Tensor:
    """Each row's sum of rows of `dense`, `[B, Hkv, N, D]`, weighted by `values`."""
    out = apply(_Spmm, values, dense, _Fixed(pattern, skip_zeros))
    count_flops(out, product_flops, pattern, values.shape, dense.shape[3])
    return out


def _sample(a: Tensor, b: Tensor, fixed: _Fixed) -> Tensor:
    return sddmm(a, b, fixed.pattern, skip_zeros=fixed.skip_zeros)


def _combine(values: Tensor, dense: Tensor, fixed: _Fixed) -> Tensor:
    return spmm(values, fixed.pattern, dense, skip_zeros=fixed.skip_zeros)


@batchable
def _combine_by_key(values: Tensor, dense: Tensor, kv_heads: int, fixed: _Fixed) -> Tensor:
    """Each key's weighted sum of rows of `dense`, `[B, H, M, D]`, over all the heads that share the key."""
    transpose = fixed.pattern.private_transpose(with_order=True)
    by_head = spmm(in_transposed_order(values, transpose), transpose, dense, skip_zeros=fixed.skip_zeros)
    return summed_over_groups(by_head, kv_heads)


class _Product(torch.autograd.Function):
    """Linear in an operand that has every head, and in one that has a row for each key."""

    run: Callable[[Tensor, Tensor, _Fixed], Tensor]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        *operands, ctx.fixed = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        with saved_primals(ctx) as (first, second):
            pairs = (tangents[0], second), (first, tangents[1])
            term, *others = (cls.run(a, b, ctx.fixed) for a, b in pairs if a is not None and b is not None)
            return sum(others, term)

    @classmethod
    def vmap(cls, info: Any, dims: Any, first: Tensor, second: Tensor, fixed: _Fixed) -> tuple[Tensor, int]:
        first = _examples_third(first, dims[0], info.batch_size)
        if dims[1] is not None:  # otherwise all examples share it, as a group of heads does
            second = _examples_third(second, dims[1], info.batch_size)
            if second.shape[1] != first.shape[1]:
                second = second.repeat_interleave(first.shape[1] // second.shape[1], dim=1)
            second = second.flatten(1, 2)
        return cls.run(_as_heads(first, fixed.pattern), second, fixed).unflatten(1, first.shape[1:3]), 2


class _Sddmm(_Product):
    run = staticmethod(_sample)

    @staticmethod
    def forward(a: Tensor, b: Tensor, fixed: _Fixed) -> Tensor:
        pattern, (batch, heads, _, _) = fixed.pattern, a.shape
        if pattern.outline.nnz == 0 or a.numel() == 0:
            return a.new_zeros(batch, heads, pattern.num_slots)
        return products.sample(a, b, pattern)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        refuse_recording_backward()
        if grad is None:
            return None, None, None
        (a, b), (needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad_a = _combine(grad, b, ctx.fixed) if needs_a else None
        return grad_a, _combine_by_key(grad, a, b.shape[1], ctx.fixed) if needs_b else None, None


class _Spmm(_Product):
    run = staticmethod(_combine)

    @staticmethod
    def forward(values: Tensor, dense: Tensor, fixed: _Fixed) -> Tensor:
        pattern, (batch, heads, _) = fixed.pattern, values.shape
        shape = (batch, heads, pattern.shape[2], dense.shape[3])
        if pattern.outline.nnz == 0 or 0 in shape:
            return dense.new_zeros(shape)
        return products.combine(values, dense, pattern, fixed.skip_zeros)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        refuse_recording_backward()
        if grad is None:
            return None, None, None
        (values, dense), (needs_values, needs_dense, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        grad_values = _sample(grad, dense, ctx.fixed) if needs_values else None
        return grad_values, _combine_by_key(values, grad, dense.shape[1], ctx.fixed) if needs_dense else None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, fixed: _Fixed) -> tuple[Tensor, Tensor]:
        pattern = fixed.pattern
        if pattern.outline.nnz == 0 or values.numel() == 0:
            return values.new_zeros(values.shape), values.new_full((*values.shape[:2], pattern.shape[2]), -torch.inf)
        return backend_for(values).softmax(values.contiguous(), pattern, fixed.masks, fixed.scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.pattern, ctx.scale = inputs[1].pattern, inputs[1].scale
        ctx.save_for_backward(output[0])
        ctx.save_for_forward(output[0])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> Any:
        refuse_recording_backward()
        (weights,), pattern = ctx.saved_tensors, ctx.pattern
        grad = torch.zeros_like(weights) if grad is None else grad.contiguous()
        if (
            torch.is_grad_enabled()
            or is_transformed(grad, grad_lse)
            or pattern.outline.nnz == 0
            or weights.numel() == 0
        ):
            return _softmax_derivative(weights, grad, grad_lse, pattern)[0] * ctx.scale, None
        with opaque():
            weights = torch.func.debug_unwrap(weights)  # its level of `torch.func` may have ended
            return backend_for(weights).softmax_backward(weights, grad, grad_lse, pattern, ctx.scale), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, Tensor]:
        with saved_primals(ctx) as (weights,):
            return _softmax_derivative(weights, tangent * ctx.scale, None, ctx.pattern)

    @staticmethod
    def vmap(info: Any, dims: Any, values: Tensor, fixed: _Fixed) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
        values = _examples_third(values, dims[0], info.batch_size)
        results = apply(_Softmax, _as_heads(values, fixed.pattern), fixed)
        return tuple(result.unflatten(1, values.shape[1:3]) for result in results), (2, 2)


def _softmax_derivative(
    weights: Tensor, change: Tensor, grad_lse: Tensor | None, pattern: Pattern
) -> tuple[Tensor, Tensor]:
    """The Jacobian, which is symmetric, times `change`; and each row's weighted mean of `change`.

    Products with a column of ones sum over each row, and spread a row's value over its entries.
    """
    visible = weights != 0
    change = torch.where(visible, change, 0)
    ones = torch.ones(weights.shape[0], 1, pattern.shape[3], 1, dtype=weights.dtype, device=weights.device)
    mean = apply(_Spmm, weights * change, ones, _Fixed(pattern))
    shift = apply(_Sddmm, mean if grad_lse is None else mean - grad_lse[..., None], ones, _Fixed(pattern))
    return weights * torch.where(visible, change - shift, 0), mean.squeeze(3)


def _examples_third(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    """`[B, H, V, ...]`, for the `V` examples that `vmap` holds along `dim`, if the tensor varies at all."""
    return (tensor.expand(count, *tensor.shape) if dim is None else tensor).movedim(dim or 0, 2)


def _as_heads(tensor: Tensor, pattern: Pattern) -> Tensor:
    """Each head's examples as consecutive heads, which share its pattern and its keys."""
    batch, heads, count = tensor.shape[:3]
    check_pattern_fits("pattern", pattern.shape, batch, heads * count, *pattern.shape[2:])
    return tensor.flatten(1, 2)
