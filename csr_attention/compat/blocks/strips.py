"""Lays the blocks of each block row side by side, as a dense strip that torch's own softmax and `bmm` can take.

Rows of similar length form a group and are padded to one width, so a layout costs a few launches however ragged it is.
Blocks and rows are numbered through the whole batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .layout import BlockLayout

GROUP_COST = {"cuda": 1 << 23, "cpu": 1 << 15}
"""The launches of one more group take about as long as this many elements of padding."""


class Group(NamedTuple):
    blocks: Tensor  # [strips, width]: the block in each slot; padding repeats the strip's first block
    targets: Tensor  # [strips, width]: the same, but padding names a spare block after the last
    padding: Tensor  # the rows of `strips.view(-1, block)` that are padding

    def gather(self, values: Tensor) -> Tensor:
        """From contiguous `[blocks, block, block]` to `[strips, block, width * block]`, in one pass."""
        words = _words(values)
        strips, width = self.blocks.shape
        _, block, length = words.shape
        index = self.blocks[:, None, :, None].expand(strips, block, width, length)
        picked = words.transpose(0, 1).expand(strips, -1, -1, -1).gather(2, index)
        return picked.view(strips, block, width * length).view(values.dtype)

    def scatter(self, strips: Tensor, values: Tensor) -> None:
        """The way back, into `[blocks + 1, block, block]`."""
        words = _words(values)
        pieces = strips.view(words.dtype).view(len(strips), words.shape[1], -1, words.shape[2])
        words.index_put_((self.targets,), pieces.transpose(1, 2))


class Strips(NamedTuple):
    groups: tuple[Group, ...]
    columns: Tensor  # the block column in each slot of each group in turn; padding names a spare one after the last
    places: Tensor  # each block row's place among all the strips; an empty row names a spare one after the last
    total: int  # the number of strips


def strips_of(layout: BlockLayout, device: torch.device, batch: int, *, transposed: bool = False) -> Strips:
    """The strips of a layout with at least one block, or those of its transpose."""
    return layout.derived(device, ("strips", batch, transposed), lambda: _plan(layout, device, batch, transposed))


def _plan(layout: BlockLayout, device: torch.device, batch: int, transposed: bool) -> Strips:
    row, column = (t.numpy() for t in layout.lines(torch.device("cpu"), batch))
    rows, columns = batch * layout.heads * layout.rows, batch * layout.heads * layout.columns
    if transposed:
        row, column, rows, columns = column, row, columns, rows
    order, lengths = row.argsort(kind="stable"), np.bincount(row, minlength=rows)
    starts = lengths.cumsum() - lengths
    widths = _widths(lengths, GROUP_COST.get(device.type, 0) / layout.block**2)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.int64, device=device)

    groups, slot_columns, members = [], [], []
    for narrower, width in zip([0, *widths], widths):
        members.append(np.flatnonzero((narrower < lengths) & (lengths <= width)))
        filled = np.arange(width) < lengths[members[-1], None]
        blocks = order[starts[members[-1], None] + np.arange(width) * filled]
        padding = np.flatnonzero(~filled.repeat(layout.block, axis=0))
        groups.append(Group(tensor(blocks), tensor(np.where(filled, blocks, len(row))), tensor(padding)))
        slot_columns.append(np.where(filled, column[blocks], columns).ravel())
    total = int(np.count_nonzero(lengths))
    places = np.full(rows, total)
    places[np.concatenate(members)] = np.arange(total)
    return Strips(tuple(groups), tensor(np.concatenate(slot_columns)), tensor(places), total)


def _widths(lengths: np.ndarray, group_cost: float) -> list[int]:
    """The ascending group widths with the least total of slots plus `group_cost` for each group."""
    sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
    shorter = np.concatenate([[0], counts.cumsum()])
    best, cuts = np.zeros(len(sizes) + 1), [0]  # for the rows of the first `end` sizes
    for end, size in enumerate(sizes, 1):
        costs = best[:end] + (shorter[end] - shorter[:end]) * size + group_cost
        cuts.append(int(costs.argmin()))
        best[end] = costs.min()
    widths, end = [], len(sizes)
    while end:
        widths.append(int(sizes[end - 1]))
        end = cuts[end]
    return widths[::-1]


def _words(values: Tensor) -> Tensor:
    """The same bytes as 8-byte words, where they fit: torch's indexing kernels move one element a thread."""
    size = values.element_size()
    fits = values.shape[2] * size % 8 == 0 and values.storage_offset() * size % 8 == 0 and values.data_ptr() % 8 == 0
    return values.view(-1).view(torch.int64).view(*values.shape[:2], -1) if fits else values
