"""What `FlopCounterMode` is told: the products that the pattern asks for, whatever else an engine computes."""

from collections.abc import Sequence

from ..call.core import Call
from ..pattern import Pattern

BACKWARD = 2
"""A product's backward is two products of its size."""


def product_flops(pattern: Pattern, shape: Sequence[int], dim: int) -> int:
    """Of an SDDMM or an SpMM on `[B, H, ...]` tensors."""
    b, h, _, _ = pattern.shape
    return 2 * dim * shape[0] * shape[1] * pattern.nnz // max(b * h, 1)


def attention_flops(call: Call, passes: int = 1) -> int:
    return passes * product_flops(call.pattern, call.query.shape, call.query.shape[3] + call.value.shape[3])
