"""Lays the blocks of each block row side by side, as a dense strip that torch's own softmax and `bmm` can take.

Rows of similar length form a group and are padded to one width, so a layout costs a few launches however ragged it is.
Where launches cost more than padding, one group holds every row in order, and its results need no reordering.
Blocks and rows are numbered through the whole batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .layout import BlockLayout
from .words import as_words

GROUP_COST = {"cuda": 1 << 23, "cpu": 1 << 15}
"""The launches of one more group, or those of reordering rows, take about as long as this many elements of padding."""


class Group(NamedTuple):
    blocks: Tensor  # [strips, 1, width, 1]: the block in each slot; padding repeats the strip's first block
    targets: Tensor  # [strips, width]: the same, but padding names a spare block after the last
    padding: Tensor  # the rows of `strips.view(-1, block)` that are padding

    def gather(self, values: Tensor) -> Tensor:
        """From contiguous `[..., block, block]` to `[strips, block, width * block]`, in one pass."""
        words = as_words(values)
        strips, width = self.targets.shape
        block, length = words.shape[-2:]
        area = block * length
        side_by_side = words.as_strided((strips, block, words.numel() // area, length), (0, length, area, 1))
        picked = side_by_side.gather(2, self.blocks.expand(strips, block, width, length))
        return picked.view(strips, block, width * length).view(values.dtype)

    def scatter(self, strips: Tensor, values: Tensor) -> None:
        """The way back, into `[blocks + 1, block, block]`."""
        words = as_words(values)
        _, block, length = words.shape
        pieces = strips.view(words.dtype).view(strips.shape[0], block, -1, length)
        words.index_put_((self.targets,), pieces.transpose(1, 2))


class Strips(NamedTuple):
    """The slots of each group in turn. Padding repeats its strip's first slot, or any slot if the row is empty."""

    groups: tuple[Group, ...]
    blocks: Tensor  # the block in each slot
    columns: Tensor  # its block column
    padding: Tensor  # the slots that are padding
    empty: Tensor  # the block rows without a block
    places: Tensor | None  # each block row's strip, any if it is empty; None if every row has its own, in order

    def stacked(self, slots: Tensor) -> list[Tensor]:
        """From `[slots, block, K]` to each group's `[strips, width * block, K]`, as views."""
        sizes = [group.targets.numel() for group in self.groups]
        parts = slots.split_with_sizes(sizes) if len(sizes) > 1 else [slots]
        return [part.view(group.targets.shape[0], -1, slots.shape[2]) for part, group in zip(parts, self.groups)]


def strips_of(layout: BlockLayout, device: torch.device, batch: int, *, transposed: bool = False) -> Strips:
    """The strips of a layout with at least one block, or those of its transpose."""
    return layout.derived(device, ("strips", transposed), lambda: _plan(layout, device, batch, transposed), batch)


def _plan(layout: BlockLayout, device: torch.device, batch: int, transposed: bool) -> Strips:
    row, column = (t.numpy() for t in layout.lines(torch.device("cpu"), batch))
    rows, columns = batch * layout.heads * layout.rows, batch * layout.heads * layout.columns
    if transposed:
        row, column, rows, columns = column, row, columns, rows
    order, lengths = row.argsort(kind="stable"), np.bincount(row, minlength=rows)
    starts = lengths.cumsum() - lengths
    members = _members(lengths, GROUP_COST.get(device.type, 0) / layout.block**2)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.int64, device=device)

    groups, slot_blocks, slot_filled = [], [], []
    for member in members:
        slots = np.arange(lengths[member].max())
        filled = slots < lengths[member, None]
        blocks = order.take(starts[member, None] + slots * filled, mode="clip")  # an empty row may start at the end
        targets, padding = np.where(filled, blocks, len(row)), np.flatnonzero(~filled.repeat(layout.block, axis=0))
        groups.append(Group(tensor(blocks[:, None, :, None]), tensor(targets), tensor(padding)))
        slot_blocks.append(blocks)
        slot_filled.append(filled)
    blocks, filled, strip_rows = (np.concatenate(parts, axis=None) for parts in (slot_blocks, slot_filled, members))
    places = np.zeros_like(lengths)
    places[strip_rows] = np.arange(len(strip_rows))
    return Strips(
        tuple(groups),
        blocks=tensor(blocks),
        columns=tensor(column[blocks]),
        padding=tensor(np.flatnonzero(~filled)),
        empty=tensor(np.flatnonzero(lengths == 0)),
        places=None if len(members[0]) == rows else tensor(places),
    )


def _members(lengths: np.ndarray, group_cost: float) -> list[np.ndarray]:
    """The rows of each group: all of them in one if that is cheaper, else those with blocks, by length."""
    widths, cost = _widths(lengths, group_cost)
    if len(lengths) * widths[-1] <= cost:  # what the one group costs, the others spend on reordering
        return [np.arange(len(lengths))]
    return [np.flatnonzero((narrower < lengths) & (lengths <= width)) for narrower, width in zip([0, *widths], widths)]


def _widths(lengths: np.ndarray, group_cost: float) -> tuple[list[int], float]:
    """The ascending group widths with the least total of slots plus `group_cost` for each group, and that total."""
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
    return widths[::-1], best[-1]
