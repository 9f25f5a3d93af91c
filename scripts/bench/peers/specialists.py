"""Two specialists that are written in Triton."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..case import Contestant, by_autograd, node_major
from . import require


def fla(qkv: Sequence[Tensor], table: Tensor, block: int) -> Contestant:
    """The selection branch of native sparse attention. `table`, `[B, Hkv, M, S]`, holds blocks, or -1 for none."""
    function = require("fla.ops.nsa.parallel", "fla-core==0.6.2").ParallelNSAFunction
    indices, scale = table.transpose(1, 2).int().contiguous(), qkv[0].shape[3] ** -0.5

    def attend(*qkv: Tensor) -> Tensor:
        views = (t.transpose(1, 2) for t in qkv)
        return function.apply(*views, indices, indices.shape[3], block, scale, None).transpose(1, 2)

    return by_autograd(attend, node_major(qkv))


def anemoi(edge_index: Tensor, features: Tensor, nodes: int) -> Callable[[Any, Tensor], Tensor]:
    """Applies a `TransformerConv` with Anemoi's kernel as its attention. The edges are sorted beforehand."""
    conv = require("anemoi.models.triton.gt", "--no-deps anemoi-models==0.19.0").graph_transformer_attention_conv
    targets, order = edge_index[1].sort(stable=True)
    sources, features = edge_index[0, order], features[order]
    sorted_sources, by_source = sources.sort(stable=True)
    bounds = torch.arange(nodes + 1, device=targets.device)
    incoming = sources, torch.searchsorted(targets, bounds)
    outgoing = torch.searchsorted(sorted_sources, bounds), by_source, targets

    def apply(layer: Any, x: Tensor) -> Tensor:
        projected = layer.lin_query(x), layer.lin_key(x), layer.lin_value(x), layer.lin_edge(features)
        out = conv(*(t.unflatten(1, (layer.heads, -1)) for t in projected), incoming, outgoing)
        return out.flatten(1) + layer.lin_skip(x)

    return apply
