"""PyTorch's `flex_attention` and `create_block_mask`. Every other name, such as `and_masks`, is torch's own."""

from typing import Any

import torch.nn.attention.flex_attention as original

from .attention import flex_attention
from .masks import create_block_mask

__all__ = ["create_block_mask", "flex_attention"]


def __getattr__(name: str) -> Any:
    return getattr(original, name)
