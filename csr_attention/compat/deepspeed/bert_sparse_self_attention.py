"""BERT's self-attention layer over a block layout."""

from typing import Any

import torch
from torch import Tensor, nn

from ...call import checks
from .sparse_self_attention import DEFAULT_LENGTH, SparseSelfAttention
from .sparsity_config import SparsityConfig

_NOT_FOR_ATTENTION = {
    *("position_ids", "cache_position", "use_cache", "output_hidden_states", "return_dict", "num_items_in_batch"),
    *("labels", "special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping", "length"),
}
"""transformers hands a model's spare keywords to every layer. These bear on no encoder's attention."""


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

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **others: Any) -> Any:
        for name, value in others.items():
            if value is not None and value is not False and name not in _NOT_FOR_ATTENTION:
                raise NotImplementedError(f"a converted layer cannot honour {name}; call the model without it")
        mask, mode = attention_mask, "mul"
        if mask is not None and not isinstance(mask, Tensor):
            raise TypeError(
                f"attention_mask is a {type(mask).__name__}; load the model with attn_implementation='sdpa'"
            )
        if mask is not None and mask.is_floating_point():
            mask, mode = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf), "add"
        masks = (None, mask) if mask is not None and mask.dim() == 4 and mask.shape[1:3] != (1, 1) else (mask, None)
        context = self.sparse_self_attention(*self._project(hidden_states), None, *masks, _modes=(mode, mode))
        return context.transpose(1, 2).flatten(2), None
