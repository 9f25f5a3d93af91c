"""Joins any engine to autograd."""

from typing import Any

import torch
from torch import Tensor

from ..call.core import DENSE, Call, Forward
from ..engines.choice import REFERENCE
from ..engines.interface import Engine
from ..runtime.private import apply, opaque, transforms_active


def attend(engine: Engine, call: Call, *, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, each row's log-sum-exp."""
    if transforms_active():  # `torch.func` always asks for a differentiable backward
        return REFERENCE.composite(call)
    if engine.composite is not None:
        return engine.composite(call)
    operands = call.operands.values()
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        return apply(_Attention, engine, call, with_lse, *operands)
    with opaque():
        result = engine.forward(call, training=False)
        return result.out, result.lse if with_lse else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, call: Call, with_lse: bool, *operands: Tensor) -> Any:
        out, stats, extras = result = engine.forward(call, training=True)
        # Masks are saved too, so that autograd notices one that changes before the backward.
        tensors = {name: value for name, value in call.options.items() if isinstance(value, Tensor)}
        others = {name: None if name in tensors else value for name, value in call.options.items()}
        ctx.rest = engine, call.pattern, call.scale, others, tuple(tensors), tuple(extras)
        ctx.save_for_backward(out, stats, *call[: len(DENSE)], *tensors.values(), *extras.values())
        ctx.set_materialize_grads(False)
        return out, result.lse if with_lse else None

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        engine, pattern, scale, others, option_names, extra_names = ctx.rest
        out, stats, query, key, value, *rest = ctx.saved_tensors
        call = Call(query, key, value, pattern, scale, {**others, **dict(zip(option_names, rest))})
        saved = Forward(out, stats, dict(zip(extra_names, rest[len(option_names) :])))
        if torch.is_grad_enabled():  # the backward is itself to be differentiated
            engine = REFERENCE
        gradients = engine.backward(call, saved, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        return None, None, None, *[gradients[name] for name in call.operands]
