"""The `staged` engine: SDDMM, softmax and SpMM in turn. It serves every option, on any device, to any derivative."""

import math
from typing import Any

import torch
from torch import Tensor

from ...call import dropout
from ...call.core import Call, Forward, Gradients
from ...call.layouts import unshared
from ...call.masks import NO_MASKS
from ...call.sinks import with_sinks
from ...pattern import Pattern
from ...runtime.private import apply, count_flops, is_transformed, opaque, transforms_active
from ...runtime.tracers import refuse_recording_backward
from ..flops import BACKWARD, attention_flops
from ..interface import LAST_RESORT, PLAIN_OPTIONS, Estimate
from . import by_head, stages
from .costs import cpu_seconds
from .products import backend_for, combine, in_transposed_order, sample, summed_over_groups, widened, widened_keys
from .scores import weigh, with_edge_values

FEW_KEYS = 8
"""With this many times more keys than entries, as when decoding from a large cache, only listed keys are converted."""
MOST_TERMS = 1 << 20
"""No more than one chunk of `chunked` holds."""


class Staged:
    name = "staged"
    options = PLAIN_OPTIONS

    def composite(self, call: Call) -> tuple[Tensor, Tensor]:
        return attend(call)

    def refusal(self, call: Call) -> str | None:
        """Higher derivatives do not ask, and so come here at any size."""
        if "product_mod" in call.options and _terms(call) > MOST_TERMS:
            return f"it would store every term of product_mod, and there are more than {MOST_TERMS:,}"
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        """It writes every score to memory and reads it back, so on a GPU any other engine is preferred."""
        return Estimate(cpu_seconds(call)) if call.query.is_cpu else LAST_RESORT

    def plan_refusal(self, call: Call) -> str | None:
        return None

    def forward(self, call: Call, *, training: bool) -> Forward:
        out, lse = attend(call)
        return Forward(out, torch.stack([lse, torch.zeros_like(lse)], dim=3))

    def backward(self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        return _by_running_again(call, grad_out, grad_lse)


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The output and each row's log-sum-exp, differentiable by autograd."""
    given, call = call.pattern, _without_unlisted_keys(call)
    if not call.options and not call.is_empty and torch.is_grad_enabled() and not transforms_active():
        count_flops(call.query, attention_flops, call)
        return apply(_Pipeline, call, call.query, call.key, call.value)
    if not call.is_empty and not transforms_active() and by_head.suits(call):
        count_flops(call.query, attention_flops, call)
        with opaque():
            return by_head.forward(call)[:2]
    weights, lse = weigh(call)
    if call.dropout is not None:
        weights = dropout.drop(weights, call.dropout, given)
    out = stages.spmm(weights, call.pattern, widened_keys(call.value), skip_zeros=call.can_hide)
    out = with_edge_values(out, weights, call)
    if (sinks := call.options.get("sink_logits")) is not None:
        share, lse = with_sinks(lse, sinks)
        out = out * share[..., None]
    return _narrowed(out, call.value), lse


def _by_running_again(call: Call, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    """A backward that needs nothing saved, and can itself be differentiated."""
    (_, lse), pull_back, *_ = torch.func.vjp(lambda operands: attend(call.having(**operands)), call.operands)
    (gradients,) = pull_back((grad_out, torch.zeros_like(lse) if grad_lse is None else grad_lse))
    return [gradients[name] for name in call.operands]


class _Pipeline(torch.autograd.Function):
    """The three stages as one node of the graph, which on a small problem saves a third of the step."""

    @staticmethod
    def forward(ctx: Any, call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        ctx.pattern, ctx.scale, ctx.is_by_head = call.pattern, call.scale, by_head.suits(call)
        ctx.set_materialize_grads(False)
        if ctx.is_by_head:
            out, lse, weights = by_head.forward(call)
            ctx.save_for_backward(query, key, value, query, key, value, weights)
            return out, lse
        q, k, v = widened(query), widened_keys(key), widened_keys(value)
        weights, lse = backend_for(q).softmax(sample(q, k, call.pattern), call.pattern, NO_MASKS, call.scale)
        ctx.save_for_backward(query, key, value, q, k, v, weights)
        return _narrowed(combine(weights, v, call.pattern), value), lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        query, key, value, q, k, v, weights = ctx.saved_tensors
        pattern = ctx.pattern
        grad_out = value.new_zeros(*q.shape[:3], v.shape[3]) if grad_out is None else grad_out
        call = Call(query, key, value, pattern, ctx.scale, {})
        refuse_recording_backward()
        count_flops(grad_out, attention_flops, call, BACKWARD)
        with opaque():
            if torch.is_grad_enabled() or is_transformed(grad_out, grad_lse):
                return None, *_by_running_again(call, grad_out, grad_lse)
            gradients = by_head.gradients if ctx.is_by_head else _gradients
            return None, *gradients(Call(q, k, v, pattern, ctx.scale, {}), weights, grad_out, grad_lse)


def _gradients(call: Call, weights: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    (q, k, v, pattern, scale, *_), grad = call, widened(grad_out)
    kv_heads, transpose = k.shape[1], pattern.private_transpose(with_order=True)
    grad_scores = backend_for(q).softmax_backward(weights, sample(grad, v, pattern), grad_lse, pattern, scale)
    grad_query = combine(grad_scores, k, pattern)
    grad_key = summed_over_groups(combine(in_transposed_order(grad_scores, transpose), q, transpose), kv_heads)
    grad_value = summed_over_groups(combine(in_transposed_order(weights, transpose), grad, transpose), kv_heads)
    return grad_query, grad_key, grad_value


def _terms(call: Call) -> int:
    batch, heads, _, dim = call.query.shape
    return batch * heads * call.pattern.num_slots * dim


def _narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)


def _without_unlisted_keys(call: Call) -> Call:
    pattern, masks = call.pattern, call.masks
    if not 0 < math.prod(pattern.shape[:2]) * pattern.num_slots * FEW_KEYS < pattern.shape[3]:
        return call
    if not (pattern.is_measured or call.query.is_cpu):  # finding the listed keys would wait
        return call
    if masks.attention is not None or masks.query_start is not None or "score_mod" in call.options:
        return call  # these depend on a key's position

    def renumber() -> tuple[Tensor, Pattern]:
        offset, columns = pattern.indices()
        keys, columns = columns.unique(return_inverse=True)
        return keys, Pattern(offset, columns, len(keys))

    keys, compact = pattern.derived("listed keys", renumber)
    padding = masks.key_padding
    if padding is not None and padding.shape[3] > 1:
        padding = padding.index_select(3, keys)
    key, value = (unshared(t).index_select(2, keys).expand(len(t), -1, -1, -1) for t in (call.key, call.value))
    return call.having(key=key, value=value, pattern=compact, key_padding_mask=padding)
