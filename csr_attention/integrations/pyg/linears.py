"""Several linear maps of the same nodes, more quickly than one after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.private import is_plain_backward, modes_active, transforms_active
from .fusion import is_linear_map

FEW_FEATURES = 1 << 21
"""Up to so many in a projection, a GPU waits for the host, and one product for all the maps is quicker."""


def applied(maps: Sequence[Any], nodes: Tensor) -> Sequence[Tensor] | None:
    """`[each(nodes) for each in maps]`; or None if that is as quick, or somebody could tell the difference."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or not (_is_on_gpu(nodes) and all(map(is_linear_map, maps)))
    ):
        return None
    weights, biases = [each.weight for each in maps], [each.bias for each in maps]
    sizes, absent = [weight.shape[0] for weight in weights], [bias is None for bias in biases]
    if nodes.shape[0] * sizes[0] <= FEW_FEATURES and (all(absent) or not any(absent)):
        joined = functional.linear(nodes, torch.cat(weights), None if absent[0] else torch.cat(biases))
        return joined.split_with_sizes(sizes, 1)
    if torch.is_autocast_enabled(nodes.device.type) or modes_active() or transforms_active():
        return None
    return _Apart.apply(nodes, *weights, *biases)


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
        for place, (grad, weight) in enumerate(zip(grads, weights), 1):
            if grad is None:
                continue
            if ctx.needs_input_grad[0]:
                add = Tensor.addmm_ if is_plain_backward(grad) else Tensor.addmm
                found[0] = grad @ weight if found[0] is None else add(found[0], grad, weight)
            if ctx.needs_input_grad[place]:
                found[place] = grad.T @ nodes
            if ctx.needs_input_grad[place + len(weights)]:
                found[place + len(weights)] = grad.sum(0)
        return tuple(found)
