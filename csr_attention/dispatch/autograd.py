"""Joins any engine to autograd."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.core import Call, Forward
from ..engines.choice import REFERENCE
from ..engines.interface import Engine
from ..runtime.private import direct_apply, opaque, transforms_active


def attend(engine: Engine, call: Call, *, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, each row's log-sum-exp."""
    if transforms_active():  # `torch.func` always asks for a differentiable backward
        return REFERENCE.composite(call)
    if engine.composite is not None:
        return engine.composite(call)
    operands = call.operands.values()
    with opaque():
        if torch.is_grad_enabled() and any(map(_requires_grad, operands)):
            results = _apply(engine, call, with_lse, *operands)
            return results if with_lse else (results, None)
        result = engine.forward(call, training=False)
        return result.out, result.lse if with_lse else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, call: Call, with_lse: bool, *operands: Tensor) -> Any:
        out, stats, extras = result = engine.forward(call, training=True)
        query, key, value, pattern, scale, options = call
        # Masks are saved too, so that autograd notices one that changes before the backward.
        tensors, others = _without_tensors(options) if options else ((), options)
        ctx.rest = engine, pattern, scale, others, len(extras)
        ctx.save_for_backward(query, key, value, out, stats, *extras, *tensors)
        ctx.set_materialize_grads(False)
        return (out, result.lse) if with_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Any:
        engine, pattern, scale, options, extras = ctx.rest
        query, key, value, out, stats, *rest = ctx.saved_tensors
        call = Call(query, key, value, pattern, scale, _with_tensors(options, rest[extras:]) if options else options)
        saved = Forward(out, stats, rest[:extras])
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        if torch.is_grad_enabled():  # the backward is itself to be differentiated
            return None, None, None, *REFERENCE.backward(call, saved, grad_out, grad_lse)
        with opaque():
            return None, None, None, *engine.backward(call, saved, grad_out, grad_lse)


_apply = direct_apply(_Attention)
_requires_grad = operator.attrgetter("requires_grad")


def _without_tensors(options: Mapping[str, Any]) -> tuple[Sequence[Tensor], Mapping[str, Any]]:
    """The tensors, and the options with None in their places."""
    tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    return list(tensors.values()), {**options, **dict.fromkeys(tensors)}


def _with_tensors(options: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, Any]:
    remaining = iter(tensors)
    return {name: next(remaining) if value is None else value for name, value in options.items()}
