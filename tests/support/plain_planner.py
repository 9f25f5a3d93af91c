"""The condensing planner again, in plain torch on the CPU. It is told the order of the lines, and cuts no window."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from csr_attention.engines.fused.tile.plan import TILE, CondensedPlan, Work


class Entries(NamedTuple):
    """Every entry of a pattern, as it lies in `columns`. Batch elements count as heads."""

    head: torch.Tensor
    place: torch.Tensor  # in the head's `columns`
    row: torch.Tensor
    key: torch.Tensor


def entries_of(pattern):
    offset, columns = (t.cpu().long().flatten(0, 1) for t in (pattern.offset, pattern.columns))
    head, place = (torch.arange(columns.shape[1]) < offset[:, -1:]).nonzero(as_tuple=True)
    row = torch.arange(pattern.shape[2]).repeat(len(offset)).repeat_interleave(offset.diff().flatten())
    return Entries(head, place, row, columns[head, place])


def in_strips(lines, side, width):
    """The lines of a row-major grid, strip by vertical strip, and then those of an unfinished last row."""
    line = torch.arange(lines)
    return torch.where(line < lines // side * side, line % side // width, side).argsort(stable=True)


def forward_plan(pattern, order, height, bands):
    """`order` is `[heads, M]`: the row at each position. A window's slots hold its keys, ascending."""
    head, _, row, key = entries_of(pattern)
    every_key = torch.arange(pattern.shape[3]).expand(len(order), -1)
    return _plan(head, row, key, order, every_key, height, bands)


def transposed_plan(pattern, forward_order, order, height, bands):
    """`order` is `[heads, N]`. A window's slots hold its rows, in the order of the forward plan's lines."""
    head, _, row, key = entries_of(pattern)
    return _plan(head, key, row, order, forward_order, height, bands)


def _plan(head, line, column, line_order, column_order, height, bands):
    (heads, length), span = line_order.shape, column_order.shape[1]
    per_head = -(-length // height)
    lines = pad(line_order, (0, per_head * height - length), value=-1).view(-1, height)
    position, rank = line_order.argsort(1)[head, line], column_order.argsort(1)[head, column]
    window = head * per_head + position // height

    distinct, number = (window * span + rank).unique(return_inverse=True)
    starts = pad((distinct // span).bincount(minlength=heads * per_head).cumsum(0), (1, 0))
    first_tiles = pad((-(-starts.diff() // TILE)).cumsum(0), (1, 0))

    owner = torch.arange(len(lines)).repeat_interleave(first_tiles.diff() * TILE)
    held = torch.minimum(starts[owner] + torch.arange(len(owner)) - first_tiles[owner] * TILE, starts[owner + 1] - 1)
    columns = column_order[owner // per_head, distinct[held] % span].view(-1, TILE)

    slot = first_tiles[window] * TILE + number - starts[window]
    bits = torch.zeros(len(columns), height, dtype=torch.int64)
    bits.index_put_((slot // TILE, position % height), 1 << slot % TILE, accumulate=True)

    whole = torch.full((len(lines),), -1)
    pieces = torch.stack([torch.arange(len(lines)), first_tiles[:-1], first_tiles[1:], whole], 1).int()
    work = Work(pieces, pieces.new_empty(0, 2), len(pieces), 0)
    return CondensedPlan(work, bands, height, per_head, lines.int(), first_tiles.int(), columns.int(), bits)
