"""The three public operators that attention is made of: `spmm(softmax(sddmm(q, k, p), p), p, v)`."""

from typing import Any

import torch
from torch import Tensor

from . import checks
from .compiled import run_stage
from .pattern import Pattern


def sddmm(a: Tensor, b: Tensor, pattern: Pattern) -> Tensor:
    """The dot product `a[row] . b[column]` of each entry, unscaled.

    Args:
        a: `[B, H, M, D]`.
        b: `[B, Hkv, N, D]`, where `Hkv` divides `H`.

    Returns:
        `[B, H, E]`, in the order of `pattern.columns`. Padding slots hold 0.
    """
    checks.check_dense("b", b, checks.check_dense("a", a).device)
    a, b = checks.autocast(a, b)
    checks.check_same_dtype(a=a, b=b)
    if a.shape[3] != b.shape[3]:
        raise ValueError(f"a and b must have the same last dimension, got {a.shape[3]} and {b.shape[3]}")
    batch = checks.common_size("batch sizes", a=a.shape[0], b=b.shape[0])
    checks.check_divides("b", b.shape[1], a.shape[1])
    checks.check_pattern(pattern, a.device)
    checks.check_pattern_fits("pattern", pattern.shape, batch, a.shape[1], a.shape[2], b.shape[2])
    operands = _widened(a, batch), _widened(b[:, :, : pattern.shape[3]], batch)
    return run_stage("sddmm", operands, pattern).to(a.dtype)


def softmax(
    values: Tensor,
    pattern: Pattern,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Tensor:
    """The softmax of `values * scale` over each row's entries.

    Args:
        values: `[B, H, E]`. A value of -inf hides its entry.
        key_padding_mask: `[B, N]`. Zero or False hides a key.
        attn_mask: `[M, N]` or `[B, H, M, N]`. Zero or False hides an entry.

    Returns:
        `[B, H, E]`. Hidden entries and padding slots hold 0, as does all of a row with nothing visible.
    """
    batch, heads = _check_values(values, pattern)
    rows, keys = pattern.shape[2:]
    for mask in (key_padding_mask, attn_mask):
        if isinstance(mask, Tensor) and mask.dim() > 0:
            keys = max(keys, mask.shape[-1])
    checks.check_pattern_fits("pattern", pattern.shape, batch, heads, rows, keys)
    masks = checks.check_masks(key_padding_mask, attn_mask, (batch, heads, rows, keys), values.device)
    weights = run_stage("softmax", [_widened(values, batch)], pattern, masks, checks.check_number("scale", scale))
    return weights.to(values.dtype)


def spmm(values: Tensor, pattern: Pattern, dense: Tensor) -> Tensor:
    """Each row's sum of `values[entry] * dense[column]`. A value of exactly 0 adds nothing, even against NaN.

    Args:
        values: `[B, H, E]`. Padding slots are ignored.
        dense: `[B, Hkv, N, Dv]`, where `Hkv` divides `H`.

    Returns:
        `[B, H, M, Dv]`.
    """
    _check_values(values, pattern)
    values, dense = checks.autocast(values, checks.check_dense("dense", dense, values.device))
    checks.check_same_dtype(values=values, dense=dense)
    batch = checks.common_size("batch sizes", values=values.shape[0], dense=dense.shape[0])
    heads = dense.shape[1] if values.shape[1] == 1 else values.shape[1]
    checks.check_divides("dense", dense.shape[1], heads)
    checks.check_pattern_fits("pattern", pattern.shape, batch, heads, pattern.shape[2], dense.shape[2])
    operands = _widened(values, batch).expand(-1, heads, -1), _widened(dense[:, :, : pattern.shape[3]], batch)
    return run_stage("spmm", operands, pattern).to(dense.dtype)


def _check_values(values: Any, pattern: Any) -> tuple[int, int]:
    checks.check_pattern(pattern, checks.check_float("values", values).device)
    entries = pattern.columns.shape[2]
    if values.dim() != 3 or values.shape[2] != entries:
        raise ValueError(
            f"values must be [batch, heads, {entries}], one for each slot of pattern.columns, got "
            f"{list(values.shape)}; pass values[None, None] for a single head"
        )
    return values.shape[0], values.shape[1]


def _widened(tensor: Tensor, batch: int) -> Tensor:
    """At least float32, and broadcast to the batch."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).expand(batch, *tensor.shape[1:])
