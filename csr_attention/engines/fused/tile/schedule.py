"""Turns the tile counts of a plan's windows into the pieces that kernels draw. See kernels/plan/schedule.cu."""

from typing import NamedTuple

from torch import Tensor

from ....runtime.launch import Kernel
from .plan import Work

THREADS = 1024
SHORTEST_PIECE, BUSY_WINDOWS, MOST_MEANS = 16, 64, 4
EVEN = 1.25
"""Windows count as even if the longest has at most this many times the mean."""


class Cutting(NamedTuple):
    shortest_piece: int
    most_means: int
    busy_windows: int
    most_splits: int


SCHEDULE = Kernel("plan/schedule.cu", "schedule_windows", {}, (Cutting,))


class Expected(NamedTuple):
    """Tiles, counted or guessed."""

    tiles: float
    longest: float | None  # in one window, if that is known
    partial: int = 0  # those of a marked plan whose bits are worth keeping


class Counted(NamedTuple):
    work: Work
    tiles: int
    ascends: bool  # whether every line's columns do, strictly


def schedule(counts: Tensor, first_tiles: Tensor) -> Counted:
    """Fills in `first_tiles`, and waits for the device."""
    windows = len(counts)
    pieces, siblings, totals = _launch(counts, first_tiles, BUSY_WINDOWS, max(windows, BUSY_WINDOWS))
    tiles, piece_count, split_count, longest, unsorted = totals.tolist()
    even_tiles = tiles / windows if not split_count and longest <= EVEN * tiles / windows else 0
    return Counted(Work(pieces, siblings, piece_count, split_count, even_tiles), tiles, not unsorted)


def schedule_unseen(counts: Tensor, expected: Expected, most_splits: int, first_tiles: Tensor | None = None) -> Work:
    """Does not wait. Unless no window is `expected` to be cut, it leaves room for `most_splits`."""
    (tiles, longest, _), windows, busy = expected, len(counts), max(BUSY_WINDOWS, most_splits)
    is_whole = longest is not None and longest <= max(SHORTEST_PIECE, MOST_MEANS * tiles / max(windows, busy))
    room = 0 if is_whole else most_splits
    pieces, siblings, _ = _launch(counts, first_tiles, busy, room)
    is_even = room == 0 and longest is not None and longest <= EVEN * tiles / windows
    return Work(pieces, siblings, windows + room, room, tiles / windows if is_even else 0)


def _launch(counts: Tensor, first_tiles: Tensor | None, busy: int, room: int) -> tuple[Tensor, Tensor, Tensor]:
    pieces, siblings, totals = counts.new_empty(len(counts) + room, 4), counts.new_empty(room, 2), counts.new_empty(5)
    SCHEDULE(
        counts.device, 1, THREADS,
        counts=counts, windows=len(counts), cutting=Cutting(SHORTEST_PIECE, MOST_MEANS, busy, room),
        first_tiles=first_tiles, pieces=pieces, siblings=siblings, totals=totals,
    )  # fmt: skip
    return pieces, siblings, totals
