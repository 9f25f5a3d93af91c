"""A single query that sees a whole stretch of the cache has no use for a pattern, and its step is bound by Python."""

from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from ...runtime.private import flash_attention, is_traced
from .layer import Layer

FLASH_ALIGNMENT = 8
"""Of the heads' dimension."""


def attend_densely(layer: Layer, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor | None:
    """`[B, 1, H, Dv]` from torch's dense attention on that stretch, or None for any other call.

    On a GPU torch's quick kernels take no mask, so a padded batch is another call. Finding that out waits for the
    device once a token, as `sdpa` does. A static cache is another call too: its steps may be captured, so never wait.
    """
    rule, (batch, heads, rows, dim), groups = layer.mask.rule, query.shape, key.shape[1]
    if rows != 1 or is_traced(query) or query.requires_grad or layer.chooses or layer.has_lengths:
        return None
    if not rule.reach.is_band or value.shape[1] != groups:
        return None
    if query.is_cpu or not (layer.mask.step or isinstance(rule.query_start, Tensor)):
        rule = rule.settled()
    if not (query.is_cpu or rule.is_plain):
        return None
    place, padding = rule.query_start - rule.key_start, rule.held_padding(query.device)
    first, last = max(place - rule.reach.back, 0), min(place + rule.reach.ahead + 1, rule.num_keys)
    if first >= last or not query.dtype == key.dtype == value.dtype:
        return None
    if last - first < rule.num_keys:
        key, value = key[:, :, first:last], value[:, :, first:last]
    if not query.is_cpu:
        return _on_accelerator(query, key, value, scale)
    keep = None if padding is None else padding[:, None, None, first:last]
    as_rows = query.reshape(batch, groups, -1, dim)  # so that heads which share keys read them once
    return scaled_dot_product_attention(as_rows, key, value, keep, scale=scale).reshape(batch, 1, heads, -1)


def _on_accelerator(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor | None:
    """Never by cuDNN, which torch prefers on Hopper: it makes a plan for each new length, in some 40 ms."""
    is_grouped = key.shape[1] < query.shape[1]
    if query.is_cuda:
        call = cuda.SDPAParams(query, key, value, None, 0.0, False, is_grouped)
        if cuda.can_use_flash_attention(call) and query.shape[3] % FLASH_ALIGNMENT == 0:
            return flash_attention(query, key, value, scale).transpose(1, 2)
        if cuda.can_use_cudnn_attention(call):
            return None
    return scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=is_grouped).transpose(1, 2)
