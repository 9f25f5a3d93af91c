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


def cell_operations(call: Call) -> int:
    """How many operations the call's functions take for one entry of one head, for the engines' estimates."""
    functions = (call.options.get("score_mod"), 1), (call.options.get("product_mod"), call.query.shape[3])
    return sum(function.program.size * times for function, times in functions if function is not None)
