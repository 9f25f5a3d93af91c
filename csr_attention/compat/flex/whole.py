"""A block mask inside a graph that may not break.

Converting a mask reads its values on the host. So here, as in FlexAttention, the pattern lists whole blocks, and the
rule becomes part of the score function.
"""

from typing import Any

import torch
from torch import Tensor

from ... import patterns
from ...pattern import Pattern
from .masks import check_mask


def by_blocks(mask: Any, score_mod: Any, shape: tuple[int, int, int, int], device: torch.device) -> tuple[Pattern, Any]:
    """The pattern and the `score_mod` for a call of this `(B, H, M, N)`."""
    batch, heads, rows, keys = shape
    if mask is None:
        start = torch.zeros(1, dtype=torch.int64, device=device)
        return patterns.ranges(start, start + keys, keys, height=rows, check=False), score_mod
    check_mask(mask, shape, device)
    (height, width), rule = mask.BLOCK_SIZE, mask.mask_mod
    columns = torch.arange(-(-keys // width), device=device)
    is_partial = _marked(mask.kv_num_blocks, mask.kv_indices, len(columns))
    is_full = torch.zeros_like(is_partial)
    if mask.full_kv_indices is not None:
        is_full = _marked(mask.full_kv_num_blocks, mask.full_kv_indices, len(columns))
    listed, skips_rule = columns.where(is_partial | is_full, -1), is_full.expand(batch, heads, -1, -1)

    def masked(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        is_kept = skips_rule[b, h, i // height, j // width] | rule(b, h, i, j)
        return torch.where(is_kept, score if score_mod is None else score_mod(score, b, h, i, j), -torch.inf)

    return patterns.blocks(listed, (height, width), num_queries=rows, num_keys=keys, check=False), masked


def _marked(counts: Tensor, table: Tensor, columns: int) -> Tensor:
    """`[b, h, rows, columns]`, True for the blocks that a table lists."""
    is_listed = torch.arange(table.shape[-1], device=table.device) < counts[..., None]
    marks = is_listed.new_zeros(*table.shape[:-1], columns + 1).scatter(
        -1, table.long().where(is_listed, columns), True
    )
    return marks[(None,) * (4 - marks.dim())][..., :columns]
