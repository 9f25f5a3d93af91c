"""`torch.nn.MultiheadAttention` over a pattern."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .call import checks
from .functional import attention_weights, sparse_attention
from .pattern import Pattern
from .pattern.checks import check_positive

__all__ = ["SparseMultiheadAttention"]


class SparseMultiheadAttention(nn.Module):
    """Multi-head attention over a `Pattern`, batch first, with the parameters of `torch.nn.MultiheadAttention`.

    In torch's module True hides a key; here **True keeps it**. So that neither is taken for the other, the masks have
    other names, `keep_keys` and `keep_pairs`, and torch's names raise.

    Args:
        embed_dim: The width of the queries and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The probability of dropping each attention weight while training.
        bias: Whether the projections have a bias.
        kdim: The width of the keys; `embed_dim` by default.
        vdim: The width of the values; `embed_dim` by default.
        batch_first: Must be True.
        engine: As in `sparse_attention`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        engine: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.dropout, self.engine = embed_dim, num_heads, dropout, engine
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self._check_options(batch_first)

        def parameter(*shape: int, exists: bool) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if exists else None

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(3 * embed_dim, embed_dim, exists=packed)
        self.q_proj_weight = parameter(embed_dim, embed_dim, exists=not packed)
        self.k_proj_weight = parameter(embed_dim, self.kdim, exists=not packed)
        self.v_proj_weight = parameter(embed_dim, self.vdim, exists=not packed)
        self.in_proj_bias = parameter(3 * embed_dim, exists=bias)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the parameters from the same distributions as torch's module."""
        self.out_proj.reset_parameters()
        for weight in (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            if weight is not None:
                nn.init.xavier_uniform_(weight)
        if self.in_proj_bias is not None:
            nn.init.zeros_(self.in_proj_bias)
            nn.init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        pattern: Pattern | None = None,
        *,
        keep_keys: Tensor | None = None,
        keep_pairs: Tensor | None = None,
        bias: Tensor | None = None,
        is_causal: bool = False,
        query_start: int | Tensor | None = None,
        need_weights: bool = False,
        key_padding_mask: None = None,
        attn_mask: None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Attends from `query` to the keys that `pattern` lists.

        Args:
            query: `[B, M, embed_dim]`.
            key: `[B, N, kdim]`; `query` by default.
            value: `[B, N, vdim]`; `key` by default.
            pattern: Which keys each query attends to. Required.
            keep_keys: `[B, N]`, bool. **True keeps** a key: pass `~key_padding_mask` for torch's mask.
            keep_pairs: `[M, N]` or `[B, H, M, N]`, bool. **True keeps** a pair: pass `~attn_mask` for torch's mask.
            bias: `[E]` or `[B, H, E]`, added to each entry's score.
            is_causal: Also hides entries with `column > row + query_start`.
            query_start: The first query's position among the keys. Required if causal and `M != N`.
            need_weights: Whether to compute the weights.
            key_padding_mask: Refused; see `keep_keys`.
            attn_mask: Refused; see `keep_pairs`.

        Returns:
            The output, `[B, M, embed_dim]`, and None or each entry's weight before dropout, `[B, H, E]`.
        """
        _refuse_torch_mask("key_padding_mask", key_padding_mask, "keep_keys")
        _refuse_torch_mask("attn_mask", attn_mask, "keep_pairs")
        if pattern is None:
            raise TypeError(
                "pattern is required: call module(query, pattern=...) or module(query, key, value, pattern)"
            )
        key = query if key is None else key
        value = key if value is None else value
        self._check_inputs(query, key, value)
        checks.check_pattern(pattern, query.device)
        shape = (max(query.shape[0], key.shape[0]), self.num_heads, query.shape[1], key.shape[1])
        _check_masks(keep_keys, keep_pairs, shape, query.device)

        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in self._project(query, key, value))
        scoring: dict[str, Any] = {
            "key_padding_mask": keep_keys,
            "attn_mask": keep_pairs,
            "bias": bias,
            "is_causal": is_causal,
            "query_start": query_start,
        }
        dropout_p = self.dropout if self.training else 0.0
        out = sparse_attention(q, k, v, pattern, dropout_p=dropout_p, engine=self.engine, **scoring)
        weights = attention_weights(q, k, pattern, **scoring) if need_weights else None
        return self.out_proj(out.transpose(1, 2).flatten(2)), weights

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        weights: Any
        if self.in_proj_weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key and key is value:
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, dim=2)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None, None, None) if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return list(map(functional.linear, (query, key, value), weights, biases))

    def _check_options(self, batch_first: bool) -> None:
        for name in ("embed_dim", "num_heads", "kdim", "vdim"):
            check_positive(name, getattr(self, name))
        if self.embed_dim % self.num_heads:
            raise ValueError(f"num_heads must divide embed_dim, got {self.num_heads} and {self.embed_dim}")
        checks.check_probability("dropout", self.dropout)
        if not batch_first:
            raise ValueError("batch_first must be True; pass x.transpose(0, 1) for [length, batch, width] inputs")

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, x, width in (("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)):
            if checks.check_float(name, x).dim() != 3 or x.shape[2] != width:
                remedy = f"; pass {name}[None] for a single sequence" if x.dim() == 2 else ""
                raise ValueError(f"{name} must be [batch, length, {width}], got {list(x.shape)}{remedy}")


def _refuse_torch_mask(name: str, mask: Tensor | None, ours: str) -> None:
    if mask is not None:
        raise TypeError(
            f"{name} is refused, because True hides in torch.nn.MultiheadAttention but keeps in csr_attention; pass "
            f"{ours}=~{name} for a boolean mask made for torch, or {ours}=({name} == 0) for one of 0 and -inf"
        )


def _check_masks(keys: Tensor | None, pairs: Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    for name, mask in (("keep_keys", keys), ("keep_pairs", pairs)):
        if mask is not None and checks.check_tensor(name, mask, device).dtype != torch.bool:
            raise TypeError(
                f"{name} must be boolean, True where attention is allowed, got {mask.dtype}; "
                "pass mask == 1 for a mask of ones and zeros, or mask == 0 for one of 0 and -inf"
            )
    if keys is not None:
        checks.check_broadcasts("keep_keys", keys, (shape[0], shape[3]), "[batch, keys]")
    if pairs is not None:
        meaning = "[queries, keys] or [batch, heads, queries, keys]"
        checks.check_broadcasts("keep_pairs", pairs, shape[2:] if pairs.dim() == 2 else shape, meaning)
