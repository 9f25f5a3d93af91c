"""`Entries` from FlexAttention's `mask_mod` functions and block masks."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import conversions
from .checks import check_below
from .dependence import depends_on
from .limits import check_total
from .storage.entries import Entries, from_cells

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CALLER = 5
"""The user's frame, above the warning's, the builder's and the two of `index_work`."""


def from_rule(rule: Rule, position: Tensor, heads: int, num_keys: int) -> Entries:
    """Asks `rule` about every key, for queries at `position`, `[b, M]`, a few rows at a time."""
    batch, m = position.shape
    lengths = position.new_zeros(batch, heads, m)
    columns, total = [position.new_zeros(0, dtype=torch.int32)], 0
    keys = torch.arange(check_total("keys", num_keys, position.device, 16), device=position.device)
    step = max(conversions.CHUNK // max(num_keys, 1), 1)
    for b, h, row in itertools.product(range(batch), range(heads), range(0, m if num_keys else 0, step)):
        mask = _evaluate(rule, b, h, position[b, None, row : row + step], keys[None])[0]
        lengths[b, h, row : row + step], found = conversions.mask_rows(mask)
        total = check_total("entries", total + len(found), position.device, 8)
        columns.append(found)
    return Entries(lengths, torch.cat(columns), num_keys)


def from_block_mask(mask: Any) -> Entries:
    """Full blocks as they are, and what `mask_mod` keeps of the others."""
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(mask).__name__}; see Pattern.from_block_layout")
    m, n = mask.seq_lengths
    width = mask.BLOCK_SIZE[1]
    partial = _listed_blocks(mask.kv_num_blocks, mask.kv_indices, -(-n // width))
    cells = [partial.lengths.new_zeros(0), *_partial_cells(mask, partial)]
    if len(partial.columns):
        row, key = partial.rows()[0] % partial.shape[2] * mask.BLOCK_SIZE[0], partial.columns[0].long() * width
        unstated = {"B=": partial.shape[0] == 1, "H=": partial.shape[1] == 1}
        warn_of_unstated_sizes(mask.mask_mod, row.clamp(max=m - 1), key, unstated, "create the block mask with {}")
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, -(-n // width))
        cells.append(conversions.enlarged(full, mask.BLOCK_SIZE, m, n).cells())
    return from_cells(torch.cat(cells).unique(), (*partial.shape[:2], m, n))


def warn_of_unstated_sizes(rule: Rule, query: Tensor, key: Tensor, unstated: dict[str, bool], remedy: str) -> None:
    """`unstated` names the arguments for the batch and the heads, and says which were left out."""
    point = torch.zeros_like(query), torch.zeros_like(query), query, key
    for place, (word, (name, is_unstated)) in enumerate(zip(("batch element", "head"), unstated.items())):
        if is_unstated and depends_on(place, rule, point):
            message = f"mask_mod depends on the {word}, but every {word} will get the first one's mask"
            warnings.warn(f"{message}; {remedy.format(name)}", stacklevel=_CALLER)


def _listed_blocks(counts: Tensor, table: Tensor, limit: int) -> Entries:
    while table.dim() < 4:
        counts, table = counts[None], table[None]
    is_listed = torch.arange(table.shape[3], device=table.device) < counts[..., None]
    columns = table[is_listed]
    check_below("block_mask.kv_indices", columns, limit, "the number of key blocks")
    return Entries(is_listed.sum(3), columns.int(), limit)


def _partial_cells(mask: Any, blocks: Entries) -> Iterator[Tensor]:
    (m, n), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    _, heads, block_rows, _ = blocks.shape
    down, across = (torch.arange(side, device=blocks.columns.device) for side in (height, width))
    corners = torch.stack([blocks.rows() % max(block_rows, 1) * height, blocks.columns.long() * width], 1)
    for head, own in enumerate(corners.split(blocks.lengths.sum(2).flatten().tolist())):
        for chunk in own.split(max(conversions.CHUNK // (height * width), 1)) if len(own) else ():
            rows, keys = chunk[:, :1] + down, chunk[:, 1:] + across
            keep = _evaluate(mask.mask_mod, head // heads, head % heads, rows.clamp(max=m - 1), keys.clamp(max=n - 1))
            block, i, j = (keep & (rows < m)[:, :, None] & (keys < n)[:, None]).nonzero(as_tuple=True)
            yield (head * m + rows[block, i]) * n + keys[block, j]


def _evaluate(rule: Rule, b: int, h: int, rows: Tensor, keys: Tensor) -> Tensor:
    """`[blocks, R, C]` for `rows`, `[blocks, R]`, and `keys`, `[blocks, C]`. The rule sees scalars, as it expects."""
    from torch.nn.attention.flex_attention import create_mask

    def in_block(zero: Tensor, block: Tensor, i: Tensor, j: Tensor) -> Tensor:
        keep = rule(zero + b, zero + h, rows[block, i], keys[block, j])
        if not isinstance(keep, Tensor) or keep.dtype != torch.bool or keep.dim():
            got = f"{keep.dtype} of shape {list(keep.shape)}" if isinstance(keep, Tensor) else type(keep).__name__
            raise TypeError(f"mask_mod(batch, head, query, key) must return one boolean as a tensor, got {got}")
        return keep

    return create_mask(in_block, 1, len(rows), rows.shape[1], keys.shape[1], rows.device)[0]
