"""The call."""

from typing import Any

import torch
import torch.nn.attention.flex_attention as original
from torch import Tensor

from ...call import checks
from ...call.layouts import working_dtype
from ...functional import attention_weights, sparse_attention
from ...pattern import Pattern
from ...pattern.storage.csr import per_head
from ...runtime.private import forbids_graph_breaks
from .masks import pattern_of
from .whole import by_blocks


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, computed by `sparse_attention`.

    `block_mask` may also be a `Pattern`. `kernel_options`, which tune Triton's kernels, are ignored.
    """
    checks.check_dense("key", key, checks.check_dense("query", query).device)
    (batch, heads, rows, _), (key_batch, key_heads, keys, _) = query.shape, key.shape
    if heads != key_heads and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {key_heads}; pass enable_gqa=True to share key heads")
    if return_lse and return_aux is not None:
        raise ValueError("pass either return_lse or return_aux; AuxRequest(lse=True) asks for the log-sum-exp")
    shape = (key_batch if batch == 1 else batch, heads, rows, keys)
    if isinstance(block_mask, Pattern):
        pattern = block_mask
    elif forbids_graph_breaks():
        pattern, score_mod = by_blocks(block_mask, score_mod, shape, query.device)
    else:
        pattern = pattern_of(block_mask, shape, query.device)
    options: dict[str, Any] = {"score_mod": score_mod, "scale": scale}
    if return_aux is None:
        return sparse_attention(query, key, value, pattern, return_lse=return_lse, **options)
    out, lse = sparse_attention(query, key, value, pattern, return_lse=True, **options)
    peaks = _max_scores(query, key, pattern, lse, options) if return_aux.max_scores else None
    return out, original.AuxOutput(lse=lse if return_aux.lse else None, max_scores=peaks)


@torch.no_grad()
def _max_scores(query: Tensor, key: Tensor, pattern: Pattern, lse: Tensor, options: dict[str, Any]) -> Tensor:
    """A row's greatest weight is `exp(score - lse)`."""
    query, key = (tensor.to(working_dtype(tensor.dtype)) for tensor in checks.autocast(query, key))
    with torch.autocast(query.device.type, enabled=False):
        weights = attention_weights(query, key, pattern, **options)
    rows = per_head(pattern.rows.long(), weights.shape[1]).expand_as(weights)
    return lse + torch.zeros_like(lse).scatter_reduce_(2, rows, weights, "amax").log()
