"""How many tiles a pattern has, going by its outline alone, so that planning need not wait for the device.

A guess chooses among plans and engines. No result depends on its being right.
"""

import math
from typing import NamedTuple

from .... import pattern as stored
from ....pattern import Pattern
from ..marks import Grid, has_loose_bounds
from .plan import TILE

SHORT_LINE = 16
"""Unchecked ranges for fewer rows than this are taken to form a band, and others to differ from line to line."""


class Guess(NamedTuple):
    """A band, or else blocks of `height` rows and `width` keys that are chosen at random."""

    density: float
    height: int = 1
    width: int = 1
    is_band: bool = False
    is_loose: bool = False  # then the density is only a bound, and may stand for far fewer entries
    waste: int = 1

    @staticmethod
    def of(pattern: Pattern) -> "Guess | None":
        """None for a pattern whose tiles are better counted."""
        storage, density = pattern.storage, pattern.outline.nnz / math.prod(pattern.shape)
        if not isinstance(storage, stored.Runs):
            return None if pattern.is_measured else Guess(min(density, 1))
        if has_loose_bounds(pattern):
            waste = 2 if storage.starts.shape[2] > storage.num_lines else 1  # ranges of a page table may be short
            return Guess(1, storage.height, storage.num_keys * TILE, storage.height < SHORT_LINE, True, waste)
        if pattern.is_measured:
            return Guess(density, is_band=True) if storage.is_band else None
        return Guess(density, storage.height, storage.width)

    def on_grid(self, grid: Grid) -> float:
        """The tiles of a marked plan."""
        if self.is_band:
            tiles = (self.density * grid.columns + min(grid.height, grid.lines) - 1) / TILE + 0.5
            return grid.windows * (self.waste * tiles if self.is_loose else min(tiles, grid.places))
        across = lines_met(min(TILE, grid.columns), self.height if grid.is_transposed else self.width)
        return grid.windows * grid.places * self._chance(across * self._blocks_along(grid))

    def condensed(self, grid: Grid) -> float:
        """The tiles of a condensed plan, with its lines in the given order."""
        return grid.windows * (grid.columns * self._chance(self._blocks_along(grid)) / TILE + 0.5)

    def _blocks_along(self, grid: Grid) -> float:
        return lines_met(min(grid.height, grid.lines), self.width if grid.is_transposed else self.height)

    def _chance(self, blocks: float) -> float:
        """That at least one of so many is chosen."""
        return self.waste * blocks if self.is_loose else 1 - (1 - self.density) ** blocks


def lines_met(size: int, side: int) -> float:
    """How many blocks of this `side` a window of this `size` meets, on average."""
    return (size + side - math.gcd(size, side)) / side
