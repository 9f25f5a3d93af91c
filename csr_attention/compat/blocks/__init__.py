"""The block format that DeepSpeed, Triton and xFormers share, with its products and softmax.

A layout is `[H, R, C]`, nonzero where a block is stored. Values are `[B, nnz, block, block]`, in the order of
`layout.nonzero()`.
"""

from .layout import BlockLayout
from .products import check_mode, matmul
from .softmax import check_like, check_scale, softmax

__all__ = ["BlockLayout", "check_like", "check_mode", "check_scale", "matmul", "softmax"]
