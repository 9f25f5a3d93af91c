"""The softmax over all the stored blocks of each row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import checks
from ...functions import apply
from ..eager import eager
from .layout import BlockLayout
from .strips import strips_of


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
        scores, scale = values.to(torch.promote_types(values.dtype, torch.float32)) * scale, 1.0
    for term in add:
        scores = scores + term
    for hidden in hide:
        scores = torch.where(hidden, -torch.inf, scores)
    return apply(_Softmax, scores, layout, scale).to(values.dtype)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(scores: Tensor, layout: BlockLayout, scale: float) -> Tensor:
        if scores.numel() == 0:
            return torch.empty_like(scores)
        block = layout.block
        blocks = scores.contiguous().view(-1, block, block)
        weights = blocks.new_empty(blocks.shape[0] + 1, block, block)
        for group in strips_of(layout, scores.device, scores.shape[0]).groups:
            strips = group.gather(blocks)
            strips.view(-1, block).index_fill_(0, group.padding, -torch.inf)
            group.scatter(_dense_softmax(strips, scale), weights)
        return weights[:-1].view(scores.shape).detach()  # no view, so callers may overwrite it

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.layout, ctx.scale = inputs
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weights,) = ctx.saved_tensors
        layout, batch = ctx.layout, weights.shape[0]
        rows, _ = layout.lines(weights.device, batch)
        weighted = grad * weights
        sums = weighted.sum(3, dtype=torch.promote_types(weights.dtype, torch.float32)).flatten(0, 1)
        totals = sums.new_zeros(batch * layout.heads * layout.rows, layout.block).index_add_(0, rows, sums)
        delta = totals.to(weights.dtype).index_select(0, rows).view(*weights.shape[:3], 1)
        grad_scores = torch.addcmul(weighted, weights, delta, value=-1)
        return grad_scores if ctx.scale == 1 else grad_scores.mul_(ctx.scale), None, None


def _dense_softmax(scores: Tensor, scale: float) -> Tensor:
    """The softmax of `scores * scale`, with zeros for a row that is all -inf. It overwrites `scores`."""
    top = scores.amax(2, keepdim=True)
    empty = top.isneginf()
    if scale != 1:
        # Only a power of two scales without rounding. Otherwise the scores that matter are brought near 0 first,
        # where rounding is harmless even in half precision, and nothing can overflow upwards.
        if scale > 1 or math.frexp(scale)[0] != 0.5:
            scores.sub_(top.masked_fill_(empty, 0))
        scores.mul_(scale)
    # An empty row puts all its weight on its first entry, and loses it again: this spares a pass over the strips.
    scores[..., :1].masked_fill_(empty, 0)
    weights = scores.softmax(2, dtype=scores.dtype)
    weights[..., :1].masked_fill_(empty, 0)
    return weights
