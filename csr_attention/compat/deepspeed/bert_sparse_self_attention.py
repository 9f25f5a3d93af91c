"""BERT's self-attention layer over a block layout."""

from typing import Any

import torch
from torch import Tensor, nn

from ...call import checks
from .sparse_self_attention import DEFAULT_LENGTH, SparseSelfAttention
from .sparsity_config import SparsityConfig


class BertSparseSelfAttention(nn.Module):
    """The three projections and a `SparseSelfAttention`.

    Args:
        config: Anything with `hidden_size` and `num_attention_heads`.
        sparsity_config: By default `FixedSparsityConfig(num_heads=4)`, whose one layout serves any number of heads.
        max_seq_length: The longest input.
    """

    def __init__(
        self, config: Any, sparsity_config: SparsityConfig | None = None, *, max_seq_length: int = DEFAULT_LENGTH
    ) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        if heads < 1 or hidden % heads:
            raise ValueError(f"config.hidden_size, {hidden}, must be a multiple of config.num_attention_heads, {heads}")
        self.num_attention_heads, self.attention_head_size, self.all_head_size = heads, hidden // heads, hidden
        self.query, self.key, self.value = (nn.Linear(hidden, hidden) for _ in range(3))
        self.sparse_self_attention = SparseSelfAttention(sparsity_config, max_seq_length=max_seq_length)

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """From `[B, L, hidden]` to `[B, H, L, D]`."""
        return x.unflatten(2, (self.num_attention_heads, self.attention_head_size)).transpose(1, 2)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Any:
        """Maps `[B, L, hidden]` to the same shape. `attention_mask`, `[B, L]` or `[B, 1, 1, L]`, is additive."""
        context = self.sparse_self_attention(*self._project(hidden_states), key_padding_mask=attention_mask)
        return context.transpose(1, 2).flatten(2)

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if checks.check_float("hidden_states", hidden_states).shape[2:] != (self.all_head_size,):
            raise ValueError(
                f"hidden_states must be [batch, length, {self.all_head_size}], got {list(hidden_states.shape)}"
            )
        query, key, value = (self.transpose_for_scores(p(hidden_states)) for p in (self.query, self.key, self.value))
        return query, key, value


class TransformersSparseSelfAttention(BertSparseSelfAttention):
    """The same layer, with the arguments, masks and pair of results that transformers' encoders use."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        mask, mode = attention_mask, "mul"
        if mask is not None and not isinstance(mask, Tensor):
            raise TypeError(
                f"attention_mask is a {type(mask).__name__}; load the model with attn_implementation='sdpa'"
            )
        if mask is not None and mask.is_floating_point():
            mask, mode = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf), "add"
        masks = (None, mask) if mask is not None and mask.dim() == 4 and mask.shape[1:3] != (1, 1) else (mask, None)
        context = self.sparse_self_attention._attend(*self._project(hidden_states), None, masks, (mode, mode))
        return context.transpose(1, 2).flatten(2), None
