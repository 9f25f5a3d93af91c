"""What `attention_weights` returns, in the working dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...call.core import Call
from ...call.options import OPTIONS
from ...call.projection import EdgeProjection
from ...call.sinks import with_sinks
from ...runtime.private import transforms_active
from .products import widened_keys
from .scores import row_of_each_entry, weigh


def of_each_head(call: Call, numbers: range | None = None) -> Tensor:
    """`[B, H, E]`. `numbers` are those that the functions are given for the heads."""
    weights, lse = weigh(call, numbers)
    if (sinks := call.options.get("sink_logits")) is None:
        return weights
    return weights * row_of_each_entry(with_sinks(lse, sinks)[0][..., None], call)[..., 0]


def summed(call: Call) -> Tensor:
    """`[B, h, E]`. Each turn takes one query head for each head of the pattern, and the backward takes it again."""
    heads, groups = call.query.shape[1], call.pattern.shape[1]
    if heads == groups:
        return of_each_head(call)
    if heads == 0:
        return of_each_head(call).sum(1, keepdim=True).expand(-1, groups, -1)
    turns = heads // groups
    shares = {"query": _shares(call.query, 1, groups), "key": _shares(widened_keys(call.key), 1, groups)}
    for name, value in call.options.items():
        if isinstance(value, EdgeProjection):
            shares[name] = _projections(value, heads, groups)
        elif "heads" in (dims := OPTIONS[name].dims):
            shares[name] = _shares(value, dims.index("heads"), groups)

    total: Any = None
    for turn in range(turns):
        own = {name: parts[turn * len(parts) // turns] for name, parts in shares.items()}
        arguments = call.having(**own, value=own["key"]), range(turn, heads, turns)
        if torch.is_grad_enabled() and not transforms_active():
            weights = checkpoint(of_each_head, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            weights = of_each_head(*arguments)
        total = weights if total is None else total + weights
    return total


def _shares(tensor: Tensor, dim: int, groups: int) -> Sequence[Any]:
    """The distinct tensors that the turns need, each with heads that divide `groups`."""
    heads = tensor.shape[dim]
    if groups % heads == 0:
        return [tensor]
    if heads % groups:
        tensor = tensor.repeat_interleave(math.lcm(heads, groups) // heads, dim)
    return tensor.unflatten(dim, (groups, -1)).unbind(dim + 1)


def _projections(projection: EdgeProjection, heads: int, groups: int) -> list[EdgeProjection]:
    features, *others = projection.tensors
    shares = [_shares(tensor.unflatten(0, (heads, len(tensor) // heads)), 0, groups) for tensor in others]
    return [EdgeProjection(features, *[tensor.flatten(0, 1) for tensor in own]) for own in zip(*shares)]
