"""Attention whose keys and values gain a linear map of each edge's features, without computing that map per edge.

With `W` a head's map and `a` an edge's features,

    q . (k + W a)       = q . k + (W^T q) . a
    sum(p (v + W a))    = sum(p v) + W sum(p a)

so `W` is applied once per node, and the edges keep their own width and are shared by all heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...call.layouts import working_dtype
from ...functional import sddmm, softmax, spmm
from ...pattern import Pattern


class Edges(NamedTuple):
    features: Tensor  # [E, F], in the pattern's order
    weight: Tensor  # [H, F, D]


def attend_in_stages(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, edges: Edges, dropout_p: float
) -> tuple[Tensor, Tensor]:
    """The output and the weights before dropout. Memory grows with edges times heads, and not with channels."""
    dtype = query.dtype
    incidence = pattern.derived("incidence", lambda: _incidence(pattern))
    query, key, value, features, weight = (t.to(working_dtype(dtype)) for t in (query, key, value, *edges))
    features = features[None, None]
    with torch.autocast(query.device.type, enabled=False):
        scores = sddmm(query, key, pattern) + sddmm(query @ weight.mT, features, incidence)
        weights = softmax(scores, pattern, scale=query.shape[3] ** -0.5)
        kept = functional.dropout(weights, dropout_p)
        out = spmm(kept, pattern, value) + spmm(kept, incidence, features) @ weight
    return out.to(dtype), weights.to(dtype)


def _incidence(pattern: Pattern) -> Pattern:
    """Each row lists its own entries as keys."""
    entries = pattern.num_slots
    return Pattern(pattern.offset, torch.arange(entries, device=pattern.device)[None, None], entries)
