"""Joins any engine to autograd."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call.core import Call, Forward, Gradients
from ..call.options import COMPOUND, TWINS, is_twin
from ..engines.choice import REFERENCE, choose
from ..engines.flops import BACKWARD, attention_flops
from ..engines.interface import Engine
from ..runtime.private import (
    count_flops,
    direct_apply,
    is_plain_backward,
    is_transformed,
    modes_active,
    opaque,
    transforms_active,
)
from ..runtime.tracers import refuse_recording_backward
from . import batching


def attend(engine: Engine, call: Call, *, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, each row's log-sum-exp."""
    if transforms_active():
        return _transformed(engine, call, with_lse)
    if engine.composite is not None:
        return engine.composite(call)
    if modes_active():
        count_flops(call.query, attention_flops, call)
        with opaque():
            return attend(engine, call, with_lse=with_lse)
    operands = call.operands.values() if call.options else call[:3]
    if torch.is_grad_enabled() and (call.query.requires_grad or any(map(_requires_grad, operands))):
        results = _apply(engine, call, with_lse, *operands)
        return results if with_lse else (results, None)
    result = engine.forward(call, training=False)
    return result.out, result.lse if with_lse else None


def _transformed(engine: Engine, call: Call, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    if not batching.can_join(call):
        return REFERENCE.composite(call)  # `torch.func` always asks for a differentiable backward
    return batching.attend_joined(lambda joined: attend(choose(joined, engine.name), joined, with_lse=with_lse), call)


def forward_of(engine: Engine, call: Call) -> tuple[Forward, tuple[Tensor, ...], Any]:
    """For an autograd function: the result, the tensors to save, and the rest that `backward_of` needs."""
    out, stats, extras, sequel = result = engine.forward(call, training=True)
    query, key, value, pattern, scale, options, _ = call
    # Masks are saved too, so that autograd notices one that changes before the backward.
    tensors, others = _without_tensors(options) if options else ((), options)
    rest = sequel, engine, pattern, scale, others, len(tensors)
    return result, (query, key, value, *tensors, out, stats, *extras), rest


def backward_of(rest: Any, tensors: Sequence[Tensor], grad_out: Tensor | None, grad_lse: Tensor | None) -> Gradients:
    sequel, engine, pattern, scale, others, count = rest
    is_usual = sequel and grad_lse is None and grad_out is not None and is_plain_backward(grad_out)
    if is_usual and (gradients := sequel.backward(tensors, grad_out)):
        return gradients
    (query, key, value, *own), (out, stats, *extras) = tensors[: 3 + count], tensors[3 + count :]
    call = Call(query, key, value, pattern, scale, _with_tensors(others, own))
    saved = Forward(out, stats, extras, sequel)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    if torch.is_grad_enabled() or is_transformed(grad_out, grad_lse):
        engine = REFERENCE  # whose backward can itself be differentiated and batched
    if not modes_active():
        return engine.backward(call, saved, grad_out, grad_lse)
    refuse_recording_backward()
    count_flops(grad_out, attention_flops, call, BACKWARD)
    with opaque():
        return engine.backward(call, saved, grad_out, grad_lse)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, call: Call, with_lse: bool, *operands: Tensor) -> Any:
        result, tensors, ctx.rest = forward_of(engine, call)
        ctx.save_for_backward(*tensors)
        if not with_lse:
            return result.out
        ctx.set_materialize_grads(False)
        return result.out, result.lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Any:
        return None, None, None, *backward_of(ctx.rest, ctx.saved_tensors, grad_out, grad_lse)


_apply = direct_apply(_Attention)
_requires_grad = operator.attrgetter("requires_grad")
_SAME = object()


def _without_tensors(options: Mapping[str, Any]) -> tuple[Sequence[Tensor], Mapping[str, Any]]:
    """The tensors, and the options without them. An edge term that is also the other is `_SAME`."""
    tensors: list[Tensor] = []
    others = dict(options)
    for name, value in options.items():
        if is_twin(name, options):
            others[name] = _SAME
        elif name in COMPOUND:
            if own := value.tensors:
                tensors += own
                others[name] = value.with_tensors([Ellipsis] * len(own))
        elif isinstance(value, Tensor):
            tensors.append(value)
            others[name] = None
    return tensors, others


def _with_tensors(others: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, Any]:
    options, twins, used = dict(others), [], 0
    for name, value in others.items():
        if value is None:
            options[name], used = tensors[used], used + 1
        elif value is _SAME:
            twins.append(name)
        elif name in COMPOUND:
            first, used = used, used + len(value.tensors)
            options[name] = value.with_tensors(tensors[first:used])
    for name in twins:
        options[name] = options[TWINS[name]]
    return options
