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


class Totals(NamedTuple):
    tiles: int
    pieces: int
    splits: int
    longest: int
    unsorted: int
    repeats: int  # which only `Source.write_tiles` finds


class Scheduled(NamedTuple):
    """A schedule with room for any counts. The host has yet to read its `Totals`."""

    first_tiles: Tensor
    pieces: Tensor
    siblings: Tensor
    totals: Tensor

    def work(self, totals: Totals) -> Work:
        mean = totals.tiles / (self.first_tiles.shape[0] - 1)
        is_even = not totals.splits and totals.longest <= EVEN * mean
        return Work(self.pieces, self.siblings, totals.pieces, totals.splits, mean if is_even else 0)


def schedule(counts: Tensor) -> Scheduled:
    windows = counts.shape[0]
    first_tiles = counts.new_empty(windows + 1)
    return Scheduled(first_tiles, *_launch(counts, first_tiles, BUSY_WINDOWS, max(windows, BUSY_WINDOWS)))


def schedule_unseen(counts: Tensor, expected: Expected, most_splits: int, first_tiles: Tensor | None = None) -> Work:
    """Does not wait. Unless no window is `expected` to be cut, it leaves room for `most_splits`."""
    (tiles, longest, _), windows, busy = expected, len(counts), max(BUSY_WINDOWS, most_splits)
    is_whole = longest is not None and longest <= max(SHORTEST_PIECE, MOST_MEANS * tiles / max(windows, busy))
    room = 0 if is_whole else most_splits
    pieces, siblings, _ = _launch(counts, first_tiles, busy, room)
    is_even = room == 0 and longest is not None and longest <= EVEN * tiles / windows
    return Work(pieces, siblings, windows + room, room, tiles / windows if is_even else 0)


def _launch(counts: Tensor, first_tiles: Tensor | None, busy: int, room: int) -> tuple[Tensor, Tensor, Tensor]:
    windows, totals = counts.shape[0], counts.new_empty(len(Totals._fields))
    pieces, siblings = counts.new_empty(windows + room, 4), counts.new_empty(room, 2)
    SCHEDULE(
        counts.device, 1, THREADS,
        counts=counts, windows=windows, cutting=Cutting(SHORTEST_PIECE, MOST_MEANS, busy, room),
        first_tiles=first_tiles, pieces=pieces, siblings=siblings, totals=totals,
    )  # fmt: skip
    return pieces, siblings, totals
