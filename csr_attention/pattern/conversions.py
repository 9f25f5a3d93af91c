"""Between patterns and dense masks, edge lists and block layouts."""

import math
from typing import Any

import torch
from torch import Tensor

from .arguments import check_array, with_batch_and_heads
from .checks import check_count
from .limits import check_memory, check_rows, check_total
from .operations import Built, ascending_runs, ragged
from .scans import prefix_sums
from .storage import intervals, rectangles
from .storage.csr import unexpanded
from .storage.protocol import Storage
from .storage.ragged import Ragged
from .storage.runs import Runs
from .storage.stretches import stretches

CHUNK = 1 << 24
"""How many cells of a dense mask are looked at in one step."""

_UNCOUNTED = 1 << 27
"""A mask of up to this many cells is not worth a pass to count its entries first."""


def from_dense(mask: Any, name: str = "mask") -> Ragged:
    mask = with_batch_and_heads(name, check_array(name, mask)).detach()
    if mask.is_floating_point() and mask.numel() and not unexpanded(mask).min() >= 0:
        raise ValueError(
            f"{name} has negative or NaN values, but here zero hides and the rest keeps; "
            f"for an additive mask pass {name} == 0, for a weighted matrix pass {name} != 0"
        )
    b, h, m, n = mask.shape
    check_count("the number of keys", n)
    check_rows(b * h * m, mask.device)
    if mask.numel() > _UNCOUNTED:
        check_total("entries", _count_nonzero(mask), mask.device, 8)
    # Head by head where joining them would copy the mask, as it would an expanded one.
    matrices = [mask.flatten(0, 2)] if mask.is_contiguous() else [head for batch in mask for head in batch]
    pieces = [_mask_rows(rows) for matrix in matrices for rows in matrix.split(max(CHUNK // max(n, 1), 1))]
    lengths, columns = (torch.cat(parts) for parts in zip(*pieces))
    return Ragged(lengths.view(b, h, m), columns, n)


def _count_nonzero(mask: Tensor) -> int:
    stored = unexpanded(mask)
    step = max(CHUNK // (stored.numel() // stored.shape[2]), 1)
    return int(sum(rows.count_nonzero() for rows in stored.split(step, 2))) * (mask.numel() // stored.numel())


def _mask_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The row lengths and the int32 columns of a 2-D mask."""
    rows, columns = mask.nonzero(as_tuple=True)
    bounds = torch.searchsorted(rows.contiguous(), torch.arange(len(mask) + 1, device=mask.device))
    return bounds.diff(), columns.int()


def to_edge_index(entries: Ragged) -> Tensor:
    check_single(entries, "an edge_index")
    check_memory("entries", len(entries.columns), entries.columns.device, 32)
    return torch.stack([entries.columns.long(), entries.rows()])


def check_single(entries: Ragged, target: str) -> None:
    if entries.shape[:2] != (1, 1):
        raise ValueError(
            f"{target} holds one matrix, but the pattern has shape {entries.shape}; pick one with pattern[b, h, :]"
        )


def from_block_layout(layout: Storage, block_size: Any, num_queries: int | None, num_keys: int | None) -> Built:
    height, width = check_block_size(block_size)
    m = covered("num_queries", num_queries, layout.shape[2], height)
    n = covered("num_keys", num_keys, layout.shape[3], width)
    if (runs := ascending_runs(layout)) is not None:
        return rectangles.enlarged(runs, (height, width), m, n)
    return _enlarged(ragged(layout), (height, width), m, n)


def layout_of(mask: Any) -> Runs:
    mask = check_array("layout", mask)
    return intervals.of_entries(from_dense(mask[None] if mask.dim() == 3 else mask, "layout"), is_ascending=True)


def _enlarged(blocks: Ragged, block_size: tuple[int, int], m: int, n: int) -> Ragged:
    """Turns each entry into a block, cut off at `m` rows and `n` keys. A row of blocks is spelled out once."""
    height, width = block_size
    check_rows(blocks.shape[0] * blocks.shape[1] * m, blocks.columns.device)
    first_keys = blocks.columns.long() * width
    widths = (n - first_keys).clamp(0, width)
    keys_before = prefix_sums(widths)
    starts = keys_before[blocks.starts()]
    lengths = keys_before[blocks.starts() + blocks.lengths] - starts
    heights = (m - height * torch.arange(blocks.shape[2], device=starts.device)).clamp(0, height)
    check_total("entries", int((lengths * heights).sum()), starts.device, 8)
    block_row = torch.arange(m, device=starts.device) // height
    return Ragged(lengths, stretches(first_keys, widths), n).copied(starts[..., block_row], lengths[..., block_row])


def to_block_layout(storage: Storage, block_size: Any, unit: str = "blocks") -> Tensor:
    height, width = check_block_size(block_size)
    b, h, m, n = storage.shape
    shape, device = (b * h, -(-m // height), -(-n // width)), storage.offset.device
    check_memory(unit, math.prod(shape), device, 1)
    if isinstance(storage, Runs) and (height, width) != (1, 1):
        return to_block_layout(rectangles.reduced(storage, (height, width)), 1)
    layout = torch.zeros(shape, dtype=torch.bool, device=device)
    step = max(CHUNK // max(b * h * storage.summary.longest_row, 1), 1)
    for first in range(0, m, step):
        entries = ragged(storage.entries(range(first, first + step)))
        rows, count = entries.rows(), entries.shape[2]
        layout[rows // count, (rows % count + first) // height, entries.columns // width] = True
    return layout.unflatten(0, (b, h))


def check_block_size(block_size: Any) -> tuple[int, int]:
    sides = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sides) != 2 or any(check_count("block_size", side) == 0 for side in sides):
        raise ValueError(f"block_size must be a positive integer or a pair of them, got {block_size!r}")
    return int(sides[0]), int(sides[1])


def covered(name: str, size: int | None, blocks: int, side: int) -> int:
    size = check_count(name, blocks * side if size is None else size)
    if size > blocks * side:
        raise ValueError(f"{name} is {size}, but {blocks} blocks of {side} cover only {blocks * side}")
    return size
