"""Turns the tile counts of a plan's windows into the pieces that kernels draw. See kernels/plan/schedule.cu."""

import math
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


class Cutting(NamedTuple):
    shortest_piece: int
    most_means: int
    busy_windows: int
    most_splits: int

    @staticmethod
    def with_room_for(splits: int) -> "Cutting":
        return Cutting(SHORTEST_PIECE, MOST_MEANS, BUSY_WINDOWS, splits)


SCHEDULE = Kernel("plan/schedule.cu", "schedule_windows", {}, (Cutting,))


class Expected(NamedTuple):
    """Tiles, counted or guessed, which the host goes by, since it never reads a schedule."""

    tiles: float
    longest: float | None  # in one window, if that is known
    partial: int = 0  # those of a marked plan whose bits are worth keeping

    def cutting(self, windows: int, most_splits: int) -> Cutting:
        """Unless no window is expected to be cut, it leaves room for `most_splits`."""
        (tiles, longest, _), busy = self, max(BUSY_WINDOWS, most_splits)
        is_whole = longest is not None and longest <= max(SHORTEST_PIECE, MOST_MEANS * tiles / max(windows, busy))
        return Cutting(SHORTEST_PIECE, MOST_MEANS, busy, 0 if is_whole else most_splits)

    def splits(self, windows: int) -> int:
        """About those of the longest window, or of all if even the mean is too long."""
        limit, mean = max(SHORTEST_PIECE, MOST_MEANS * self.tiles / max(windows, BUSY_WINDOWS)), self.tiles / windows
        if self.longest is None or self.longest <= limit:
            return 0
        return windows * math.ceil(EVEN * mean / limit) if mean > limit else math.ceil(EVEN * self.longest / limit)

    def work(self, windows: int, pieces: Tensor, siblings: Tensor) -> Work:
        room, mean = siblings.shape[0], self.tiles / windows
        is_even = room == 0 and self.longest is not None and self.longest <= EVEN * mean
        return Work(pieces, siblings, windows + room, room, int(mean) if is_even else 0)


def add_schedule(
    recipe: Recipe, counts: Pointer, windows: int, cutting: Cutting, first_tiles: Pointer = None
) -> Recipe:
    """Its outputs are the pieces and their siblings."""
    pieces = recipe.output([windows + cutting.most_splits, 4], torch.int32).address
    siblings = recipe.output([cutting.most_splits, 2], torch.int32).address
    recipe.launch(
        SCHEDULE, 1, THREADS, counts=counts, windows=windows, cutting=cutting, first_tiles=first_tiles,
        pieces=pieces, siblings=siblings,
    )  # fmt: skip
    return recipe


def schedule_unseen(counts: Tensor, expected: Expected, most_splits: int) -> Work:
    """Each window's tiles count from 0."""
    device, windows = counts.device, counts.shape[0]
    sizes = counts, windows, expected.cutting(windows, most_splits)
    routine = routine_for(SCHEDULE, device, lambda *sizes: add_schedule(Recipe(device), *sizes), *sizes)
    return expected.work(windows, *routine.run([]))
