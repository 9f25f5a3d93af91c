"""Turns the tile counts of a plan's windows into the pieces that kernels draw. See kernels/plan/schedule.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.launch import Kernel
from ....runtime.recipe import Recipe, routine_for
from ....runtime.structs import Pointer
from .plan import Work

THREADS = 1024
SHORTEST_PIECE, BUSY_WINDOWS, MOST_MEANS = 16, 64, 4
EVEN = 1.25
"""Windows count as even if the longest has at most this many times the mean."""
UNSORTED, REPEATS = 1, 2


class Cutting(NamedTuple):
    shortest_piece: int
    most_means: int
    busy_windows: int
    most_splits: int

    @staticmethod
    def with_room_for_any(windows: int) -> "Cutting":
        return Cutting(SHORTEST_PIECE, MOST_MEANS, BUSY_WINDOWS, max(windows, BUSY_WINDOWS))


UNCUT = Cutting(SHORTEST_PIECE, MOST_MEANS, BUSY_WINDOWS, 0)

SCHEDULE = Kernel("plan/schedule.cu", "schedule_windows", {}, (Cutting,))


class Totals(NamedTuple):
    """What the host reads of a schedule, if it waits for one."""

    tiles: int
    pieces: int
    splits: int
    longest: int
    flaws: int

    def work(self, windows: int, pieces: Tensor, siblings: Tensor) -> Work:
        even_tiles = _if_even(self.tiles / windows, self.longest, self.splits)
        return Work(pieces, siblings, self.pieces, self.splits, even_tiles)


class Expected(NamedTuple):
    """Tiles, counted or guessed, which a schedule that the host does not wait for goes by."""

    tiles: float
    longest: float | None  # in one window, if that is known
    partial: int = 0  # those of a marked plan whose bits are worth keeping

    def cutting(self, windows: int, most_splits: int) -> Cutting:
        """Unless no window is expected to be cut, it leaves room for `most_splits`."""
        (tiles, longest, _), busy = self, max(BUSY_WINDOWS, most_splits)
        is_whole = longest is not None and longest <= max(SHORTEST_PIECE, MOST_MEANS * tiles / max(windows, busy))
        return Cutting(SHORTEST_PIECE, MOST_MEANS, busy, 0 if is_whole else most_splits)

    def work(self, windows: int, pieces: Tensor, siblings: Tensor) -> Work:
        room = siblings.shape[0]
        return Work(pieces, siblings, windows + room, room, _if_even(self.tiles / windows, self.longest, room))


def _if_even(mean: float, longest: float | None, splits: int) -> int:
    return int(mean) if splits == 0 and longest is not None and longest <= EVEN * mean else 0


def add_schedule(
    recipe: Recipe, counts: Pointer, windows: int, cutting: Cutting, first_tiles: Pointer = None, totals: int = 0
) -> Recipe:
    """Its outputs are the pieces and their siblings. `totals` is the address for the `Totals`, if any."""
    pieces = recipe.output([windows + cutting.most_splits, 4], torch.int32).address
    siblings = recipe.output([cutting.most_splits, 2], torch.int32).address
    recipe.launch(
        SCHEDULE, 1, THREADS, counts=counts, windows=windows, cutting=cutting, first_tiles=first_tiles,
        pieces=pieces, siblings=siblings, totals=totals,
    )  # fmt: skip
    return recipe


def schedule_unseen(counts: Tensor, expected: Expected, most_splits: int) -> Work:
    """Does not wait. Each window's tiles count from 0."""
    device, windows = counts.device, counts.shape[0]
    sizes = counts, windows, expected.cutting(windows, most_splits)
    routine = routine_for(SCHEDULE, device, lambda *sizes: add_schedule(Recipe(device), *sizes), *sizes)
    return expected.work(windows, *routine.run([]))
