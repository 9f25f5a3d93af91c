"""The softmax over all the stored blocks of each row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...call import checks
from ...call.layouts import working_dtype
from ...runtime.private import apply
from ..eager import eager
from .layout import BlockLayout
from .strips import strips_of
from .words import fill_rows


def check_scale(scale: Any) -> float:
    if isinstance(scale, Tensor) and scale.numel() == 1:
        if scale.requires_grad:
            raise ValueError("scale gets no gradient; to learn it, multiply the scores by it before the softmax")
        scale = scale.item()
    return checks.check_number("scale", scale)


def check_like(name: str, term: Any, values: Tensor) -> Tensor:
    """A term to add to `values`, on their device and in their dtype."""
    if checks.check_tensor(name, term, values.device).dtype != values.dtype:
        raise ValueError(f"{name} must have the scores' dtype, got {term.dtype}; use {name}.to({values.dtype})")
    return term


@eager
def softmax(
    values: Tensor, layout: BlockLayout, *, scale: float = 1.0, add: Sequence[Tensor] = (), hide: Sequence[Tensor] = ()
) -> Tensor:
    """The softmax of `values * scale + sum(add)`, leaving out what any of `hide` marks True.

    All broadcast to `values`, which is checked. A row with nothing visible gives zeros and zero gradients.
    """
    scores = values
    if add or scale <= 0:
        scores, scale = values.to(working_dtype(values.dtype)) * scale, 1.0
    for term in add:
        scores = scores + term
    for hidden in hide:
        scores = torch.where(hidden, -torch.inf, scores)
    weights = apply(_Softmax, scores, layout, scale)
    return weights if weights.dtype == values.dtype else weights.to(values.dtype)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(scores: Tensor, layout: BlockLayout, scale: float) -> Tensor:
        if scores.numel() == 0:
            return torch.empty_like(scores)
        if scale < 1 and math.frexp(scale)[0] == 0.5:  # a power of two scales without rounding
            scores, scale = scores * scale, 1.0
        batch, blocks, block, _ = scores.shape
        scores = scores.contiguous()
        weights = scores.new_empty(batch * blocks + 1, block, block)
        for group in strips_of(layout, scores.device, batch).groups:
            strips = group.gather(scores)
            fill_rows(strips.view(-1, block), group.padding, -torch.inf)
            group.scatter(_dense_softmax(strips, scale), weights)
        return weights.resize_(scores.shape)  # drops the spare block, and is no view, so callers may overwrite it

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.layout, ctx.scale = inputs
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weights,) = ctx.saved_tensors
        layout, batch = ctx.layout, weights.shape[0]
        rows, _ = layout.lines(weights.device, 1)
        weighted = grad * weights
        sums = weighted.sum(3, keepdim=True, dtype=working_dtype(weights.dtype))
        totals = sums.new_zeros(batch, layout.heads * layout.rows, layout.block, 1).index_add_(1, rows, sums)
        delta = totals.to(weights.dtype).index_select(1, rows)
        grad_scores = torch.addcmul(weighted, weights, delta, value=-1)
        return grad_scores if ctx.scale == 1 else grad_scores.mul_(ctx.scale), None, None


def _dense_softmax(scores: Tensor, scale: float) -> Tensor:
    """The softmax of `scores * scale`, with zeros for a row that is all -inf. It overwrites `scores`."""
    top = scores.amax(2, keepdim=True)
    empty = top.isneginf()
    if scale != 1:
        # The scores that matter are brought near 0 first, where rounding is harmless even in half precision, and
        # nothing can overflow upwards.
        scores.sub_(top.masked_fill_(empty, 0)).mul_(scale)
    # An empty row puts all its weight on its first entry, and loses it again: this spares a pass over the strips.
    scores[..., :1].masked_fill_(empty, 0)
    weights = scores.softmax(2, dtype=scores.dtype)
    weights[..., :1].masked_fill_(empty, 0)
    return weights
