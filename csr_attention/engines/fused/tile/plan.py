"""The three formats of a tile plan, and what a planner is.

The lines of each pattern (its rows, or its keys in a transposed plan) are cut into windows. A window is `bands` bands
high, and a band is the 64 rows that one warpgroup computes: 64 lines, or fewer when several heads are packed as rows.
A window's tiles have 64 columns each, and every entry is a cell of exactly one tile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ....pattern import Pattern
from ....runtime.store import tensors_in
from ..marks import TILE, MarkedTiles

MOST_BANDS = 3
TALL_WASTE = 1.15
"""Tall windows load each tile once for all their bands, so the tallest are taken that hold at most this many times
the cells."""


class Geometry(NamedTuple):
    """What a call's shapes decide about its plan."""

    pack: int  # heads that become rows of one band
    tall_bands: int  # the most bands in a window
    key_bands: int = MOST_BANDS  # and in a window of the key pass, if fewer
    most_splits: int = 0  # of one band, where windows are cut without the host's seeing how long they are

    @property
    def for_keys(self) -> "Geometry":
        """The key pass cannot pack heads."""
        return Geometry(1, min(self.tall_bands, self.key_bands))

    @property
    def choices(self) -> list[int]:
        """The numbers of bands that are worth counting."""
        return sorted({1, min(self.tall_bands, self.key_bands), self.tall_bands})

    def height(self, bands: int) -> int:
        return bands * TILE // self.pack

    def tallest(self, tiles: Sequence[float]) -> int:
        """The best of the `choices`, given the tiles that each needs."""
        return max(bands for bands, count in zip(self.choices, tiles) if count * bands <= TALL_WASTE * tiles[0])


class Tiling(NamedTuple):
    """What a planner knows before it builds the forward's plan."""

    bands: int
    band_tiles: float  # the tiles of all bands, if each band were a window


class Work(NamedTuple):
    """The ranges of tiles that kernels draw. A long window is cut into several, its splits."""

    pieces: Tensor  # [piece_count or more, 4] int32: window, first tile, end tile, split; in the order to run them
    siblings: Tensor | None  # [split_count or more, 2] int32: the first split of each one's window, and their number
    piece_count: int  # this and the next may be bounds, and then the spare pieces have a window of -1
    split_count: int
    even_tiles: int = 0  # about how many every window has, if they are even and none is cut


@dataclass(frozen=True)
class Plan:
    work: Work
    bands: int
    height: int  # the lines in a window
    windows_per_pattern: int

    @property
    def pack(self) -> int:
        return TILE * self.bands // self.height

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in(tuple(vars(self).values()))


@dataclass(frozen=True)
class CondensedPlan(Plan):
    """For any pattern. Lines stand in any order, and a window's distinct columns fill the slots of its tiles.

    It may have room for more tiles than its windows have, and that room holds anything.
    """

    lines: Tensor  # [windows, height] int32; -1 pads a pattern's last window
    first_tiles: Tensor  # [windows + 1] int32
    columns: Tensor  # [room, 64] int32; a window's spare slots repeat its last column, and have no bits
    bits: Tensor  # [room, height] int64; bit s says whether the line lists the column in slot s
    ascends: bool = False  # whether every line is known to list its columns in the order of their slots
    keeps_order: bool = False  # whether the lines are known to stand as given


@dataclass(frozen=True)
class MarkedPlan(Plan):
    """For long runs. Lines stand as given, and the tile at place `p` has the columns from `64 p` on.

    Two marks for each place say whether its tile holds an entry, and whether it is full. The tiles between, the
    partial ones, have bits of their own as far as there is room, and kernels find the others' from the runs.
    """

    tiles: MarkedTiles
    bits: Tensor  # [room, height] int64, as in a condensed plan


@dataclass(frozen=True)
class ListedPlan(Plan):
    """For the key pass, where rows pick whole tiles of keys. A window is such a tile, and lists the rows that have it.

    Packed heads become columns, so a tile has only a few rows. A window has pieces for each chunk of the rows, and
    they run chunk by chunk.
    """

    rows: Tensor  # [tiles, rows in a tile] int32; -1 pads a list's last tile

    @property
    def pack(self) -> int:
        return TILE // self.rows.shape[1]


class Positions(NamedTuple):
    """Each cell's entry in a condensed plan, as its position in its head's `columns`. See kernels/plan/positions.cuh.

    Either a word's entries have consecutive numbers; or the plan is transposed, and a column's are consecutive.
    """

    first: Tensor | None = None  # [tiles, height] int32: the number of each word's first entry
    entries: Tensor | None = None  # int32: the position for each number; None if they are the same
    by_column: Tensor | None = None  # [tiles, height / 32, 64] of `ColumnWord`, in place of the two
    thin: Tensor | None = None  # [tiles] of `ThinTile`, besides, if a window is one band of unpacked lines


class Planner(Protocol):
    """Each result is kept with the pattern."""

    def tiling(self, pattern: Pattern, geometry: Geometry) -> Tiling: ...

    def unpacked_tiles(self, pattern: Pattern, geometry: Geometry) -> float:
        """An estimate of the transposed plan's tiles. The key pass cannot pack heads, and visits these for each."""

    def refusal(self, pattern: Pattern, geometry: Geometry) -> str | None: ...

    def forward_plan(self, pattern: Pattern, geometry: Geometry) -> Plan:
        """For the forward and the query pass, unless there is a `refusal`."""

    def transposed_plan(self, pattern: Pattern, geometry: Geometry) -> Plan:
        """For the key pass."""

    def positions(self, pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> Positions | None:
        """None if kernels find them from the runs."""
