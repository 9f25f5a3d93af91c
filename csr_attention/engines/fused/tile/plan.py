"""The format of a tile plan.

The lines of each pattern (its rows, or its keys in a transposed plan) are put in some order and cut into windows. A
window is `bands` bands high, and a band is the 64 rows that one warpgroup computes: 64 lines, or fewer when several
heads are packed as rows. The distinct columns of a window fill the slots of its tiles, 64 to a tile, and one bit for
each line and slot says whether that is an entry. So every entry is exactly one bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.scans import prefix_sums

TILE = 64


class Plan(NamedTuple):
    lines: Tensor  # [windows, height] int32; -1 pads a pattern's last window
    first_tiles: Tensor  # [windows + 1] int32
    columns: Tensor  # [tiles, 64] int32; a window's spare slots repeat its last column, and have no bits
    bits: Tensor  # [tiles, height] int64; bit s is slot s
    pieces: Tensor  # [piece_count or more, 4] int32: window, first tile, end tile, split; in the order to run them
    siblings: Tensor  # [split_count or more, 2] int32: the first split of each split's window, and how many it has
    piece_count: int
    split_count: int
    longest: int  # the most tiles in a window
    bands: int
    windows_per_pattern: int

    @property
    def height(self) -> int:
        return self.lines.shape[1]

    @property
    def tile_count(self) -> int:
        return self.columns.shape[0]


class Positions(NamedTuple):
    """Leads from a plan's bits to the caller's entries, for what is given per entry: bias and dropout."""

    first: Tensor  # [tiles, height] int32: where the entries of each word start in `entries`
    entries: Tensor  # int32: each entry's place in its head's `columns`, then a spare 0 that kernels may read


def count_bits(words: Tensor) -> Tensor:
    """The number of ones in each int64."""
    words = words - (words >> 1 & 0x5555555555555555)
    words = (words & 0x3333333333333333) + (words >> 2 & 0x3333333333333333)
    return (words + (words >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


def find_positions(pattern: Pattern, plan: Plan, source: Plan | None = None) -> Positions:
    """For a transposed plan, `source` is the plan that it was made from, whose order of lines its slots follow."""
    (b, h, _, _), entries = pattern.shape, pattern.num_slots
    rows, columns = (index.view(b * h, entries).long() for index in (pattern.rows, pattern.indices()[1]))
    if source is None:
        place, slot_order, span = _places(plan).gather(1, rows), columns, pattern.shape[3]
    else:
        places = _places(source)
        place, slot_order, span = _places(plan).gather(1, columns), places.gather(1, rows), places.shape[1]

    # Entries are ranked by their line's place within a window, then window, then slot: as `bits.T` lies in memory.
    window = place // plan.height + torch.arange(b * h, device=place.device)[:, None] * plan.windows_per_pattern
    rank = (place % plan.height * len(plan.lines) + window) * span + slot_order
    rank.masked_fill_(~pattern.listed.view_as(rank), torch.iinfo(torch.int64).max)
    counts = count_bits(plan.bits).T.flatten()
    first = prefix_sums(counts)[:-1].int().view(plan.height, -1).T.contiguous()
    return Positions(first, torch.nn.functional.pad((rank.flatten().argsort() % entries).int(), (0, 1)))


def _places(plan: Plan) -> Tensor:
    """`[patterns, positions]`: where each line stands in its pattern's order."""
    lines = plan.lines.view(-1, plan.windows_per_pattern * plan.height)
    return torch.where(lines < 0, lines.shape[1], lines).argsort(dim=1)
