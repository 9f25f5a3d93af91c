"""The three ways to hide an entry that a pattern lists: key padding, an attention mask, and causality."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.storage.csr import per_head


class Masks(NamedTuple):
    """Checked masks. True keeps an entry, and dimensions of size 1 broadcast."""

    key_padding: Tensor | None = None  # [B, 1, 1, N], bool
    attention: Tensor | None = None  # [B, H, M, N], bool
    query_start: Tensor | int | None = None  # int64 [B, 1, 1] or a number; None unless the call is causal

    @staticmethod
    def among(options: Mapping[str, Any]) -> "Masks":
        start = options.get("query_start", 0) if "is_causal" in options else None
        return Masks(options.get("key_padding_mask"), options.get("attn_mask"), start)

    @property
    def can_hide(self) -> bool:
        return self.key_padding is not None or self.attention is not None or self.query_start is not None

    def as_options(self) -> dict[str, Any]:
        """The reverse of `among`, with None for what is not in use."""
        is_causal = True if self.query_start is not None else None
        options = {"key_padding_mask": self.key_padding, "attn_mask": self.attention}
        return {**options, "is_causal": is_causal, "query_start": self.query_start}

    def visible(self, pattern: Pattern, heads: int) -> Tensor:
        """Broadcasts to `[B, H, E]`: True for entries that no mask hides, False for the rest and for padding."""
        visible = per_head(pattern.listed, heads)
        for mask in (self.key_padding, self.attention):
            if mask is not None:
                visible = visible & per_head(pattern.gather(mask), heads)
        if self.query_start is not None:
            distance = per_head(pattern.columns - pattern.rows, heads)
            visible = visible & (distance <= torch.as_tensor(self.query_start, device=pattern.device))
        return visible


NO_MASKS = Masks()
