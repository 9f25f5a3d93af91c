"""Leads from a condensed plan's bits to the caller's entries, for a bias and its gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.scans import prefix_sums
from ....runtime.launch import Kernel
from .plan import TILE, CondensedPlan, Positions

THREADS, WARPS = 256, 8
WORD_KEYS, THIN_ENTRIES = 32, 128


class PlanBits(NamedTuple):
    first_tiles: Tensor
    columns: Tensor
    bits: Tensor
    tiles: int
    windows: int
    windows_per_pattern: int
    height: int


class SortedRows(NamedTuple):
    offset: Tensor
    columns: Tensor
    rows: int
    entries: int


FIND_COLUMN_WORDS, LIST_THIN_TILES = (
    Kernel("plan/positions.cu", name, {}, (PlanBits, SortedRows, Positions))
    for name in ("find_column_words", "list_thin_tiles")
)


def find_positions(pattern: Pattern, plan: CondensedPlan, source: CondensedPlan | None = None) -> Positions:
    """For a transposed plan, `source` is the plan that it was made from, whose order of lines its slots follow."""
    (tiles, height), device = plan.bits.shape, pattern.device
    plan.bits.masked_fill_(torch.arange(tiles, device=device)[:, None] >= plan.first_tiles[-1], 0)  # the spare room
    bits = PlanBits(plan.first_tiles, plan.columns, plan.bits, tiles, len(plan.lines), plan.windows_per_pattern, height)
    if source is None and plan.ascends:
        found = Positions(_first_places(pattern, plan))
    elif source is not None and source.ascends and plan.keeps_order:
        words = plan.columns.new_empty(tiles, height // WORD_KEYS, TILE, 2)
        rows = SortedRows(*pattern.indices(), pattern.shape[2], pattern.num_slots)
        FIND_COLUMN_WORDS(device, -(-tiles * height // THREADS), THREADS, plan=bits, rows=rows, words=words)
        found = Positions(by_column=words)
    else:
        found = by_table(pattern, plan, source)
    if plan.bands == plan.pack == 1:
        found = found._replace(thin=plan.columns.new_empty(tiles, THIN_ENTRIES + TILE // 4))
        LIST_THIN_TILES(device, -(-tiles // WARPS), THREADS, plan=bits, positions=found)
    return found


def count_bits(words: Tensor) -> Tensor:
    """The number of ones in each int64."""
    words = words - (words >> 1 & 0x5555555555555555)
    words = (words & 0x3333333333333333) + (words >> 2 & 0x3333333333333333)
    return (words + (words >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


def by_table(pattern: Pattern, plan: CondensedPlan, source: CondensedPlan | None = None) -> Positions:
    """For lines and entries in any order."""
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
    window = torch.searchsorted(plan.first_tiles[1:-1], tiles.int(), right=True)
    starts = pattern.indices()[0].flatten(0, 1)[window[:, None] // plan.windows_per_pattern, plan.lines[window]]
    return (starts + earlier - earlier[plan.first_tiles[window]]).int().contiguous()


def _places(plan: CondensedPlan) -> Tensor:
    """`[patterns, positions]`: where each line stands in its pattern's order."""
    lines = plan.lines.view(-1, plan.windows_per_pattern * plan.height)
    return torch.where(lines < 0, lines.shape[1], lines).argsort(dim=1)
