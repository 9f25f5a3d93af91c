"""Turns the arguments of `sparse_attention` into a checked `Call`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.cache import cached_pattern, uncached_pattern
from ..pattern.checks import MAX_SIZE
from ..pattern.storage.csr import per_head
from ..runtime.private import is_traced
from . import checks, dropout
from .core import Call, Operands, working_dtype


def check_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offset: Tensor | Pattern,
    columns: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    query_start: int | Tensor | None = None,
    dropout_p: float = 0.0,
) -> Call:
    query, key, value = _check_dense(query, key, value)
    batch, heads, rows, dim = query.shape
    shape, device = (batch, heads, rows, key.shape[2]), query.device
    pattern = _check_pattern(offset, columns, shape, device)
    masks = checks.check_masks(key_padding_mask, attn_mask, shape, device)
    if is_causal or query_start is not None:
        masks = masks._replace(query_start=_check_query_start(query_start, is_causal, shape, device))

    keys = pattern.shape[3]
    if keys < shape[3]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    operands = Operands(
        query,
        key,
        value,
        None if bias is None else _check_bias(bias, query, pattern),
        None if edge_key is None else _check_edge("edge_key", edge_key, query, pattern, dim),
        None if edge_value is None else _check_edge("edge_value", edge_value, query, pattern, value.shape[3]),
    )
    scale = max(dim, 1) ** -0.5 if scale is None else checks.check_number("scale", scale)
    checks.check_probability("dropout_p", dropout_p)
    return Call(operands, pattern, masks, scale, dropout.draw(float(dropout_p), device) if dropout_p > 0 else None)


def _check_dense(query: Any, key: Any, value: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The three tensors in one dtype, broadcast to one batch size, with as many key heads as value heads."""
    device = checks.check_dense("query", query).device
    key, value = checks.check_dense("key", key, device), checks.check_dense("value", value, device)
    query, key, value = checks.autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        checks.check_same_dtype(query=query, key=key, value=value)
    q, k, v = query.shape, key.shape, value.shape
    if k[3] != q[3]:
        raise ValueError(f"query and key must have the same head dimension, got {q[3]} and {k[3]}")
    if k[2] != v[2]:
        raise ValueError(f"key and value must have the same length, got {k[2]} and {v[2]}")
    if q[0] != k[0] or k[0] != v[0] or k[1] != v[1]:
        batch = checks.common_size("batch sizes", query=q[0], key=k[0], value=v[0])
        kv_heads = checks.common_size("key and value heads", key=k[1], value=v[1])
        query = query.expand(batch, -1, -1, -1)
        key, value = key.expand(batch, kv_heads, -1, -1), value.expand(batch, kv_heads, -1, -1)
        k = key.shape
    checks.check_divides("key", k[1], q[1])
    return query, key, value


def _check_pattern(offset: Any, columns: Any, shape: Sequence[int], device: torch.device) -> Pattern:
    if isinstance(offset, Pattern):
        if columns is not None:
            raise TypeError("columns must be left out when offset is a Pattern; pass masks by keyword")
        checks.check_device("the pattern passed as offset", offset.device, device)
        checks.check_pattern_fits("the pattern passed as offset", offset.shape, *shape)
        return offset
    if columns is None:
        raise TypeError(
            "columns is required unless offset is a Pattern; to make one from a mask or a sparse matrix, "
            "use Pattern.from_dense or Pattern.from_sparse"
        )
    checks.check_tensor("offset", offset, device)
    checks.check_tensor("columns", columns, device)
    pattern = (uncached_pattern if is_traced(offset) else cached_pattern)(offset, columns, shape[3])
    checks.check_pattern_fits("offset", pattern.shape, *shape)
    return pattern


def _check_query_start(start: Any, is_causal: bool, shape: Sequence[int], device: torch.device) -> Tensor | int:
    batch, _, rows, keys = shape
    if not is_causal:
        raise ValueError("query_start only has a meaning with is_causal=True; set that, or leave query_start out")
    if start is None:
        if rows != keys:
            raise ValueError(
                f"query_start is required with is_causal=True when there are {rows} queries and {keys} keys: pass "
                f"query_start={keys - rows} if the last query is at the last key, or 0 if the first is at the first"
            )
        return 0
    if isinstance(start, Tensor):
        if start.is_floating_point() or start.is_complex() or start.dtype == torch.bool:
            raise TypeError(f"query_start must hold integers, got {start.dtype}; use query_start.long()")
        checks.check_tensor("query_start", start, device)
        checks.check_broadcasts("query_start", torch.atleast_1d(start), (batch,), "an int or [batch]")
        return start.long().reshape(-1, 1, 1)
    if isinstance(start, bool) or not isinstance(start, int | numbers.Integral | torch.SymInt):
        raise TypeError(f"query_start must be an int or a [batch] tensor, got {type(start).__name__}")
    return max(-MAX_SIZE, min(int(start), MAX_SIZE))  # further out changes nothing


def _check_bias(bias: Any, query: Tensor, pattern: Pattern) -> Tensor:
    batch, heads = query.shape[:2]
    entries = pattern.columns.shape[2]
    if checks.check_float("bias", bias, query.device).dim() == 1:
        bias = bias[None, None]
    elif bias.dim() == 3 and bias.shape[1] == pattern.shape[1]:  # as `Pattern.gather` returns it
        bias = per_head(bias, heads)
    meaning = "one value per entry (see Pattern.gather): [entries] or [batch, heads, entries]"
    checks.check_broadcasts("bias", bias, (batch, heads, entries), meaning)
    bias = bias.to(working_dtype(query.dtype))
    return bias if bias.shape[2] == entries else bias.expand(-1, -1, entries)  # even an idle view costs a graph node


def _check_edge(name: str, features: Any, query: Tensor, pattern: Pattern, dim: int) -> Tensor:
    (features,) = checks.autocast(checks.check_float(name, features, query.device))
    checks.check_same_dtype(**{"query": query, name: features})
    entries = pattern.columns.shape[2]
    checks.check_broadcasts(name, features, (*query.shape[:2], entries, dim), "[batch, heads, entries, dim]")
    return features if features.shape[2:] == (entries, dim) else features.expand(-1, -1, entries, dim)
