"""A whole `TransformerConv` as one node of autograd's graph, where it would be twelve.

On a small graph the GPU waits for the host, and views, their nodes and repeated checks are a fifth of a step.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...call import checks, dropout
from ...call.core import Call
from ...call.options import PROJECTIONS
from ...call.projection import EdgeProjection
from ...dispatch.autograd import backward_of, forward_of
from ...engines.choice import choose
from ...pattern import Pattern
from ...runtime.private import direct_apply


class Attention(NamedTuple):
    """What a layer does between its projections and the sum with the root's."""

    pattern: Pattern
    engine: str
    heads: int
    dim: int

    def inputs(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Query, key and value, from `[n, 4 * H * D]`."""
        count, width = projected.shape
        shape, strides = (1, self.heads, count, self.dim), (count * width, self.dim, width, 1)
        return tuple([projected.as_strided(shape, strides, part * width // 4) for part in range(3)])


def output(
    attention: Attention, nodes: Tensor, weight: Tensor, bias: Tensor | None, edges: EdgeProjection | None, p: float
) -> Tensor | None:
    """`weight` and `bias` join those of query, key, value and root.

    None if nothing learns, or if the sizes or dtypes need the public call's checks.
    """
    width, options = attention.heads * attention.dim, dict[str, Any]()
    if weight.shape[0] != 4 * width or not (nodes.requires_grad or weight.requires_grad):
        return None
    tensors: tuple[Tensor, ...] = ()
    if edges is not None:
        features, *learnt = edges.tensors
        tensors, like = (features.unsqueeze(0), *learnt), (nodes.dtype, nodes.device, width)
        if features.dtype != nodes.dtype or any((t.dtype, t.device, t.shape[0]) != like for t in learnt):
            return None
        options = dict.fromkeys(PROJECTIONS, EdgeProjection(*tensors))
    if p != 0:
        checks.check_probability("dropout", p)
        options["dropout_p"] = dropout.draw(float(p), nodes.device)
    return _apply(attention, options, nodes, weight, bias, *tensors, *tensors)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: Attention, options: Mapping[str, Any], nodes: Tensor, weight: Tensor, bias: Any, *_: Tensor
    ) -> Tensor:
        """The last arguments are the options' operands."""
        projected = functional.linear(nodes, weight, bias)
        query, key, value = attention.inputs(projected)
        call = Call(query, key, value, attention.pattern, attention.dim**-0.5, options)
        result, tensors, ctx.rest = forward_of(choose(call, attention.engine), call)
        ctx.attention = attention
        ctx.save_for_backward(nodes, weight, bias, *tensors)
        count, width = nodes.shape[0], attention.heads * attention.dim
        return result.out.transpose(1, 2).reshape(count, width) + projected.narrow(1, 3 * width, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (nodes, weight, bias, *tensors), attention = ctx.saved_tensors, ctx.attention
        if torch.is_grad_enabled():  # the saved ones have no history
            tensors[:3] = attention.inputs(functional.linear(nodes, weight, bias))
        count = grad.shape[0]
        of_root = grad.reshape(1, count, attention.heads, attention.dim)
        of_inputs = backward_of(ctx.rest, tensors, of_root.transpose(1, 2), None)
        parts = [each.transpose(1, 2) for each in of_inputs[:3]]
        joined = torch.cat([*parts, of_root], 2).reshape(count, weight.shape[0])
        _, _, learns_nodes, learns_weight, learns_bias, *_ = ctx.needs_input_grad
        of_nodes = joined.mm(weight) if learns_nodes else None
        of_weight = joined.t().mm(nodes) if learns_weight else None
        return None, None, of_nodes, of_weight, joined.sum(0) if learns_bias else None, *of_inputs[3:]


_apply = direct_apply(_Whole)
