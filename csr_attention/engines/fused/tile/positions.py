"""Leads from a condensed plan's bits to the caller's entries, for a bias and its gradient."""

import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.scans import prefix_sums
from .plan import CondensedPlan, Positions


def count_bits(words: Tensor) -> Tensor:
    """The number of ones in each int64."""
    words = words - (words >> 1 & 0x5555555555555555)
    words = (words & 0x3333333333333333) + (words >> 2 & 0x3333333333333333)
    return (words + (words >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


def find_positions(pattern: Pattern, plan: CondensedPlan, source: CondensedPlan | None = None) -> Positions:
    """For a transposed plan, `source` is the plan that it was made from, whose order of lines its slots follow."""
    if source is None and plan.ascends:
        return Positions(_first_places(pattern, plan), None)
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
    return Positions(first, (rank.flatten().argsort() % entries).int())


def _first_places(pattern: Pattern, plan: CondensedPlan) -> Tensor:
    """Each word's entries follow those of its line in the window's earlier tiles."""
    earlier = prefix_sums(count_bits(plan.bits).T.flatten())[:-1].view(plan.height, -1).T
    tiles = torch.arange(len(plan.bits), device=pattern.device)
    window = torch.searchsorted(plan.first_tiles[1:], tiles.int(), right=True)
    starts = pattern.indices()[0].flatten(0, 1)[window[:, None] // plan.windows_per_pattern, plan.lines[window]]
    return (starts + earlier - earlier[plan.first_tiles[window]]).int().contiguous()


def _places(plan: CondensedPlan) -> Tensor:
    """`[patterns, positions]`: where each line stands in its pattern's order."""
    lines = plan.lines.view(-1, plan.windows_per_pattern * plan.height)
    return torch.where(lines < 0, lines.shape[1], lines).argsort(dim=1)
