"""Joins any engine to autograd."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..call.core import Call, Forward, Gradients, Operands
from ..call.masks import Masks
from ..engines.staged import engine as staged
from ..runtime.private import apply, transforms_active


def attend(engine: ModuleType, call: Call, *, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, each row's log-sum-exp."""
    # `torch.func` always asks for a differentiable backward, which only `staged` has.
    if engine is staged or transforms_active():
        return staged.attend(call)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call.operands):
        return apply(_Fused, engine, call, with_lse, *call.operands)
    result = engine.forward(call, training=False)
    return result.out, result.lse if with_lse else None


def backward(engine: ModuleType, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    """A backward that is itself to be differentiated goes through `staged`."""
    return (staged if torch.is_grad_enabled() else engine).backward(call, saved, grad_out, grad_lse)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: ModuleType, call: Call, with_lse: bool, *operands: Tensor | None) -> Any:
        result = engine.forward(call, training=True)
        ctx.engine, ctx.pattern, ctx.scale, ctx.dropout = engine, call.pattern, call.scale, call.dropout
        # Masks are saved too, so that autograd notices one that changes before the backward.
        ctx.masks = [None if isinstance(mask, Tensor) else mask for mask in call.masks]
        ctx.save_for_backward(*operands, *result, *(mask if isinstance(mask, Tensor) else None for mask in call.masks))
        ctx.set_materialize_grads(False)
        return result.out, result.lse if with_lse else None

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        *operands, out, stats, residual, key_padding, attention, query_start = ctx.saved_tensors
        masks = Masks(key_padding, attention, ctx.masks[2] if query_start is None else query_start)
        call = Call(Operands(*operands), ctx.pattern, masks, ctx.scale, ctx.dropout)
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        return None, None, None, *backward(ctx.engine, call, Forward(out, stats, residual), grad_out, grad_lse)
