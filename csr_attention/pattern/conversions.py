"""Between `Entries` and dense masks, edge lists and block layouts."""

import math
from typing import Any

import torch
from torch import Tensor

from .checks import check_below, check_count
from .limits import check_memory, check_rows, check_total
from .scans import prefix_sums
from .storage.csr import unexpanded
from .storage.entries import Entries, check_array, check_integers, copied_runs, from_cells, runs, with_batch_and_heads

CHUNK = 1 << 24
"""How many cells of a dense mask are looked at in one step."""

_UNCOUNTED = 1 << 27
"""A mask of up to this many cells is not worth a pass to count its entries first."""


def from_dense(mask: Any, name: str = "mask") -> Entries:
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
    pieces = [mask_rows(rows) for matrix in matrices for rows in matrix.split(max(CHUNK // max(n, 1), 1))]
    lengths, columns = (torch.cat(parts) for parts in zip(*pieces))
    return Entries(lengths.view(b, h, m), columns, n)


def _count_nonzero(mask: Tensor) -> int:
    stored = unexpanded(mask)
    step = max(CHUNK // (stored.numel() // stored.shape[2]), 1)
    return int(sum(rows.count_nonzero() for rows in stored.split(step, 2))) * (mask.numel() // stored.numel())


def mask_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The row lengths and the int32 columns of a 2-D mask."""
    rows, columns = mask.nonzero(as_tuple=True)
    bounds = torch.searchsorted(rows.contiguous(), torch.arange(len(mask) + 1, device=mask.device))
    return bounds.diff(), columns.int()


def from_edge_index(edge_index: Any, num_queries: int, num_keys: int | None) -> tuple[Entries, Tensor]:
    """The entries, sorted, and each one's position in `edge_index`."""
    edge_index = check_integers("edge_index", edge_index).as_subclass(Tensor)
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(
            f"edge_index must be [2, edges], sources above targets, got {list(edge_index.shape)}; "
            "for a list of pairs pass its transpose"
        )
    m = check_count("num_queries", num_queries)
    n = m if num_keys is None else check_count("num_keys", num_keys)
    check_rows(m, edge_index.device)
    check_total("entries", edge_index.shape[1], edge_index.device, 24)
    source, target = edge_index
    check_below("edge_index[0] (the sources)", source, n, "num_keys")
    check_below("edge_index[1] (the targets)", target, m, "num_queries")
    cells, order = (target.long() * n + source).sort(stable=True)
    return from_cells(cells, (1, 1, m, n)), order


def to_edge_index(entries: Entries) -> Tensor:
    check_single(entries, "an edge_index")
    check_memory("entries", len(entries.columns), entries.columns.device, 32)
    return torch.stack([entries.columns.long(), entries.rows()])


def check_single(entries: Entries, target: str) -> None:
    if entries.shape[:2] != (1, 1):
        raise ValueError(
            f"{target} holds one matrix, but the pattern has shape {entries.shape}; pick one with pattern[b, h, :]"
        )


def from_block_layout(layout: Any, block_size: Any, num_queries: int | None, num_keys: int | None) -> Entries:
    blocks = layout
    if not isinstance(layout, Entries):
        layout = check_array("layout", layout)
        blocks = from_dense(layout[None] if layout.dim() == 3 else layout, "layout")
    height, width = check_block_size(block_size)
    m = _covered("num_queries", num_queries, blocks.shape[2], height)
    n = _covered("num_keys", num_keys, blocks.num_keys, width)
    return enlarged(blocks, (height, width), m, n)


def enlarged(blocks: Entries, block_size: tuple[int, int], m: int, n: int) -> Entries:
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
    return copied_runs(runs(first_keys, widths), starts[..., block_row], lengths[..., block_row], n)


def to_block_layout(entries: Entries, block_size: Any) -> Tensor:
    height, width = check_block_size(block_size)
    b, h, m, n = entries.shape
    shape = b * h, -(-m // height), -(-n // width)
    check_memory("blocks", math.prod(shape), entries.columns.device, 1)
    layout = torch.zeros(shape, dtype=torch.bool, device=entries.columns.device)
    rows = entries.rows()
    layout[rows // max(m, 1), rows % max(m, 1) // height, entries.columns // width] = True
    return layout.unflatten(0, (b, h))


def check_block_size(block_size: Any) -> tuple[int, int]:
    sides = block_size if isinstance(block_size, tuple | list) else (block_size, block_size)
    if len(sides) != 2 or any(check_count("block_size", side) == 0 for side in sides):
        raise ValueError(f"block_size must be a positive integer or a pair of them, got {block_size!r}")
    return int(sides[0]), int(sides[1])


def _covered(name: str, size: int | None, blocks: int, side: int) -> int:
    size = check_count(name, blocks * side if size is None else size)
    if size > blocks * side:
        raise ValueError(f"{name} is {size}, but the layout's {blocks} blocks of {side} cover only {blocks * side}")
    return size
