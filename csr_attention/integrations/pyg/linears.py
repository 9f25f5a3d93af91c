"""Several linear maps of the same nodes, more quickly than one after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...call.checks import autocast_kind
from ...runtime.private import is_plain_backward, modes_active, transforms_active
from .fusion import is_linear_map

FEW_FEATURES = 1 << 21
"""Up to so many in a projection, a GPU waits for the host, and one product for all the maps is quicker."""


def applied(maps: Sequence[Any], nodes: Tensor) -> Sequence[Tensor] | None:
    """`[each(nodes) for each in maps]`; or None if that is as quick, or somebody could tell the difference."""
    if parameters := joined(maps, nodes):
        return functional.linear(nodes, *parameters).split_with_sizes([each.weight.shape[0] for each in maps], 1)
    if is_unwatched(nodes) and all(map(is_linear_map, maps)):
        return _Apart.apply(nodes, *[each.weight for each in maps], *[each.bias for each in maps])
    return None


def joined(maps: Sequence[Any], nodes: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of one map for them all, where that pays."""
    if not (_is_eager_on_gpu(nodes) and all(map(is_linear_map, maps))):
        return None
    weights, biases = [each.weight for each in maps], [each.bias for each in maps]
    biases = [bias for bias in biases if bias is not None]
    if nodes.shape[0] * weights[0].shape[0] > FEW_FEATURES or 0 < len(biases) < len(maps):
        return None
    return torch.cat(weights), torch.cat(biases) if biases else None


def is_unwatched(nodes: Tensor) -> bool:
    """Whether operations on these nodes may hide in an autograd function: nothing casts, transforms or records them."""
    if not _is_eager_on_gpu(nodes) or type(nodes) not in (Tensor, torch.nn.Parameter):
        return False
    return not (torch.is_autocast_enabled(autocast_kind(nodes)) or modes_active() or transforms_active())


def _is_eager_on_gpu(nodes: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_on_gpu(nodes)


def _is_on_gpu(nodes: Tensor) -> bool:
    return nodes.is_cuda


class _Apart(torch.autograd.Function):
    """A product for each map. Those of the backward add up the nodes' gradient as they go, which saves its passes."""

    @staticmethod
    def forward(ctx: Any, nodes: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        ctx.save_for_backward(nodes, *weights)
        ctx.set_materialize_grads(False)
        return tuple(functional.linear(nodes, weight, bias) for weight, bias in zip(weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        nodes, *weights = ctx.saved_tensors
        found: list[Any] = [None] * len(ctx.needs_input_grad)
        ones = nodes.new_ones(len(nodes)) if any(ctx.needs_input_grad[1 + len(weights) :]) else None
        for place, (grad, weight) in enumerate(zip(grads, weights), 1):
            if grad is None:
                continue
            if ctx.needs_input_grad[0]:
                add = Tensor.addmm_ if is_plain_backward(grad) else Tensor.addmm
                found[0] = grad @ weight if found[0] is None else add(found[0], grad, weight)
            if ctx.needs_input_grad[place]:
                found[place] = grad.T @ nodes
            if ctx.needs_input_grad[place + len(weights)]:
                found[place + len(weights)] = grad.T @ ones  # `sum` is several times slower down long columns
        return tuple(found)
