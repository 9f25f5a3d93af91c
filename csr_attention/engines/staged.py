"""The `staged` engine: SDDMM, softmax and SpMM in turn. It serves every call, on every device, to any derivative."""

import torch
from torch import Tensor

from .. import stages
from ..masks import Masks
from ..pattern import Pattern
from ..pattern.csr import per_head
from . import dropout
from .call import Call, Forward, Gradients, Operands, working_dtype

NAME = "staged"

FEW_KEYS = 8
"""With this many times more keys than entries, as when decoding from a large cache, only listed keys are converted."""


def refusal(call: Call) -> str | None:
    return None


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The output and each row's log-sum-exp, differentiable by autograd."""
    call = _without_unlisted_keys(call)
    weights, lse = weigh(call)
    if call.dropout is not None:
        weights = dropout.drop(weights, call.dropout)
    value, edge_value = call.operands.value, call.operands.edge_value
    out = stages.spmm(weights, call.pattern, _widened(value), skip_zeros=_can_hide(call))
    if edge_value is not None:
        visible = _visible(call)
        messages = torch.where(visible, weights[..., None] * torch.where(visible, edge_value, 0), 0)
        out = out.scatter_add(2, _row_index(call, messages.shape[3]), messages)
    return out.to(value.dtype), lse


def weigh(call: Call) -> tuple[Tensor, Tensor]:
    """Each entry's probability before dropout, and each row's log-sum-exp, in the working dtype."""
    query, key, _, bias, edge_key, _ = call.operands
    query = _widened(query)
    scores = stages.sddmm(query, _widened(key), call.pattern, skip_zeros=_can_hide(call))
    if edge_key is not None:
        visible = _visible(call)
        queries = query.gather(2, _row_index(call, query.shape[3]))
        scores = scores + (torch.where(visible, queries, 0) * torch.where(visible, edge_key, 0)).sum(3)
    if bias is None:
        return stages.softmax(scores, call.pattern, call.masks, call.scale)
    scores = torch.where(bias == -torch.inf, -torch.inf, scores * call.scale + bias)
    return stages.softmax(scores, call.pattern, call.masks, 1.0)


def forward(call: Call, *, training: bool) -> Forward:
    out, lse = attend(call)
    return Forward(out, torch.stack([lse, torch.zeros_like(lse)], dim=3))


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    """Runs the forward again, so it needs nothing saved and can itself be differentiated."""
    given = {name: operand for name, operand in zip(Operands._fields, call.operands) if operand is not None}
    (_, lse), pull_back, *_ = torch.func.vjp(lambda inputs: attend(call._replace(operands=Operands(**inputs))), given)
    (gradients,) = pull_back((grad_out, torch.zeros_like(lse) if grad_lse is None else grad_lse))
    return tuple(gradients.get(name) for name in Operands._fields)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor.dtype)).contiguous()


def _can_hide(call: Call) -> bool:
    return call.masks.can_hide or call.operands.bias is not None


def _visible(call: Call) -> Tensor:
    """`[B, H, E, 1]`, to keep the features of hidden entries and of padding out of every product."""
    visible = call.masks.visible(call.pattern, call.operands.query.shape[1])
    bias = call.operands.bias
    return (visible if bias is None else visible & (bias != -torch.inf))[..., None]


def _row_index(call: Call, dim: int) -> Tensor:
    batch, heads = call.operands.query.shape[:2]
    return per_head(call.pattern.rows.long(), heads)[..., None].expand(batch, heads, -1, dim)


def _without_unlisted_keys(call: Call) -> Call:
    pattern, masks = call.pattern, call.masks
    if not 0 < pattern.columns.numel() * FEW_KEYS < pattern.shape[3]:
        return call
    if masks.attention is not None or masks.query_start is not None:  # these depend on a key's position
        return call

    def renumber() -> tuple[Tensor, Pattern]:
        keys, columns = pattern.columns.unique(return_inverse=True)
        return keys, Pattern(pattern.offset, columns, len(keys))

    keys, compact = pattern.derived("listed keys", renumber)
    if masks.key_padding is not None and masks.key_padding.shape[3] > 1:
        masks = Masks(masks.key_padding.index_select(3, keys))
    key, value = (t.index_select(2, keys) for t in call.operands[1:3])
    return call._replace(operands=call.operands._replace(key=key, value=value), pattern=compact, masks=masks)
