"""All that a `TransformerConv` does after its projections, as one node of autograd's graph where it would be eleven.

On a small graph the GPU waits for the host, which spends its time on views, their nodes, and repeated checks.
The benchmark's molecules step takes 7% longer through the public call.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call import checks, dropout
from ...call.core import Call
from ...call.options import PROJECTIONS
from ...call.projection import EdgeProjection
from ...dispatch.autograd import backward_of, forward_of
from ...engines.choice import choose
from ...pattern import Pattern
from ...runtime.private import direct_apply
from .routes import heads_first


class Attention(NamedTuple):
    pattern: Pattern
    engine: str
    heads: int
    dim: int
    dropout_p: float


def output(attention: Attention, projected: Tensor, edges: EdgeProjection | None) -> Tensor | None:
    """The attention plus the root. `projected` is a new tensor that joins query, key, value and root.

    None if nothing learns, or if the sizes or dtypes need the public call's checks.
    """
    width, options = attention.heads * attention.dim, dict[str, Any]()
    if projected.shape[1] != 4 * width or not projected.requires_grad:
        return None
    tensors: tuple[Tensor, ...] = ()
    if edges is not None:
        features, *learnt = edges.tensors
        tensors, like = (features.unsqueeze(0), *learnt), (projected.dtype, projected.device, width)
        if features.dtype != projected.dtype or any((t.dtype, t.device, t.shape[0]) != like for t in learnt):
            return None
        options = dict.fromkeys(PROJECTIONS, EdgeProjection(*tensors))
    if attention.dropout_p != 0:
        checks.check_probability("dropout", attention.dropout_p)
        options["dropout_p"] = dropout.draw(float(attention.dropout_p), projected.device)
    return _apply(attention, options, projected, *tensors, *tensors)


class _Rooted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, options: Mapping[str, Any], projected: Tensor, *_: Tensor) -> Tensor:
        """The last arguments are the options' operands."""
        heads, dim = attention.heads, attention.dim
        count, width = projected.shape[0], heads * dim
        layout = (1, heads, count, dim), (4 * width * count, dim, 4 * width, 1)
        query, key, value = [projected.as_strided(*layout, part * width) for part in range(3)]
        call = Call(query, key, value, attention.pattern, dim**-0.5, options)
        result, tensors, ctx.rest = forward_of(choose(call, attention.engine), call)
        ctx.sizes = count, heads, dim
        ctx.save_for_backward(projected, *tensors)
        return result.out.transpose(1, 2).reshape(count, width) + projected.narrow(1, 3 * width, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (projected, *tensors), (count, heads, dim) = ctx.saved_tensors, ctx.sizes
        if torch.is_grad_enabled():  # the saved views have no history
            tensors[:3] = [heads_first(rows, heads) for rows in projected.chunk(4, 1)[:3]]
        of_root = grad.reshape(1, count, heads, dim)
        found = backward_of(ctx.rest, tensors, of_root.transpose(1, 2), None)
        joined = torch.cat([*[each.transpose(1, 2) for each in found[:3]], of_root], 2)
        return None, None, joined.reshape(projected.shape), *found[3:]


_apply = direct_apply(_Rooted)
