"""Paddle's two sparse attention functions."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..call import checks
from ..functional import sparse_attention as attend
from ..pattern import Pattern
from ..pattern.storage.csr import unexpanded
from .eager import bookkeeping

__all__ = ["attention", "sparse_attention"]

_known_indices = WeakTensorKeyDictionary()


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_csr_offset: Tensor,
    sparse_csr_columns: Tensor,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Stands in for `paddle.nn.functional.sparse_attention`.

    Args:
        query, key, value: `[B, H, L, D]`.
        sparse_csr_offset: `[B, H, L + 1]`, starting at 0 in each head.
        sparse_csr_columns: `[B, H, nnz]`.
        key_padding_mask: `[B, L]`. Zero hides a key; anything else, negative values included, keeps it.
        attn_mask: `[L, L]`, with the same rule.
        name: Ignored.
    """
    return attend(query, key, value, sparse_csr_offset, sparse_csr_columns, *_booleans(key_padding_mask, attn_mask))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_mask: Tensor | Pattern,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Stands in for `paddle.sparse.nn.functional.attention`.

    `sparse_mask` is a `torch.sparse_csr` tensor of shape `[B * H, L, L]`, in which every stored entry attends,
    whatever its value; or a `Pattern`. The other arguments are those of `sparse_attention`.
    """
    masks = _booleans(key_padding_mask, attn_mask)
    if isinstance(sparse_mask, Pattern):
        return attend(query, key, value, sparse_mask, None, *masks)
    if not isinstance(sparse_mask, Tensor) or sparse_mask.layout != torch.sparse_csr:
        raise TypeError("sparse_mask must be a torch.sparse_csr tensor or a Pattern; use sparse_mask.to_sparse_csr()")
    batch, heads, rows, _ = checks.check_dense("query", query).shape
    shape = [batch * heads, rows, checks.check_dense("key", key).shape[2]]
    if list(sparse_mask.shape) != shape:
        raise ValueError(
            f"sparse_mask must be [batch * heads, queries, keys], here {shape}, got {list(sparse_mask.shape)}"
        )
    checks.check_device("sparse_mask", sparse_mask.device, query.device)
    offset, columns = (t.unflatten(0, (batch, heads)) for t in _indices(sparse_mask))
    return attend(query, key, value, offset, columns, *masks)


@bookkeeping
def _indices(csr: Tensor) -> list[Tensor]:
    """The same two objects for as long as `csr` keeps its memory, so that the call finds their pattern again."""
    indices = [csr.crow_indices(), csr.col_indices()]
    known = _known_indices.get(csr)
    if known and all(old.is_set_to(new) for old, new in zip(known, indices)):
        return known
    _known_indices[csr] = indices
    return indices


def _booleans(key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Booleans skip the screening for additive masks, which Paddle does not have, and its host sync."""

    def keep(name: str, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else unexpanded(checks.check_tensor(name, mask)).bool().expand_as(mask)

    return keep("key_padding_mask", key_padding_mask), keep("attn_mask", attn_mask)
