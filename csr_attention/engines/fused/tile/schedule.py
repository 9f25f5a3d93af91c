"""Turns the tile counts of a plan's windows into the pieces that kernels draw. See kernels/plan/schedule.cu."""

from typing import NamedTuple

from torch import Tensor

from ....runtime.launch import Kernel
from .plan import Work

SCHEDULE = Kernel("plan/schedule.cu", "schedule_windows", {})
THREADS = 1024
SHORTEST_PIECE, BUSY_WINDOWS, MOST_MEANS = 16, 64, 4


class Scheduled(NamedTuple):
    work: Work
    first_tiles: Tensor
    ascends: bool  # whether every line's columns do, strictly


def schedule(counts: Tensor, known: tuple[int, int] | None = None) -> Scheduled:
    """Waits for the device, unless the `known` tiles, of all windows and of the longest, show that none is cut."""
    windows = len(counts)
    most_splits = max(windows, BUSY_WINDOWS)
    first_tiles, totals = counts.new_empty(windows + 1), counts.new_empty(5)
    pieces, siblings = counts.new_empty(windows + most_splits, 4), counts.new_empty(most_splits, 2)
    SCHEDULE(
        counts.device, 1, THREADS,
        counts=counts, windows=windows, shortest_piece=SHORTEST_PIECE, busy_windows=BUSY_WINDOWS, most_means=MOST_MEANS,
        first_tiles=first_tiles, pieces=pieces, siblings=siblings, totals=totals,
    )  # fmt: skip
    if known and known[1] <= max(SHORTEST_PIECE, MOST_MEANS * known[0] // most_splits):
        (tiles, longest), piece_count, split_count, unsorted = known, windows, 0, False
    else:
        tiles, piece_count, split_count, longest, unsorted = totals.tolist()
    return Scheduled(Work(pieces, siblings, piece_count, split_count, tiles, longest), first_tiles, not unsorted)
