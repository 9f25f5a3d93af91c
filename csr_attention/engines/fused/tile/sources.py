"""What kernels/plan/tiles.cu reads columns from: a pattern's entries or runs, or the slots of a finished plan."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.scans import cumsum_
from ....runtime.launch import Kernel
from ..runs import Runs, is_compact, runs_of
from .plan import TILE, CondensedPlan

THREADS = 512
MOST_CANDIDATES = 6
TRANSPOSE_THREADS = 256
SLOT_WORDS = 8


class EntrySource(NamedTuple):
    offset: Tensor
    columns: Tensor
    entries: int


class RunSource(NamedTuple):
    runs: Runs


class SlotSource(NamedTuple):
    starts: Tensor
    slots: Tensor
    source_lines: Tensor
    positions: int
    band_lines: int


class Windows(NamedTuple):
    order: Tensor | None
    grid: Tensor | None
    lines: int
    per_pattern: int
    height: int
    words: int
    total: int
    sample: int


class Candidates(NamedTuple):
    ways: Annotated[tuple[Windows, ...], MOST_CANDIDATES]


class Tiles(NamedTuple):
    first_tiles: Tensor
    columns: Tensor
    bits: Tensor
    room: int
    windows: int
    windows_per_pattern: int
    bands: int
    band_lines: int
    keys: int


COUNT_TILES, WRITE_TILES = (
    {
        source: Kernel("plan/tiles.cu", name, {"SOURCE": source.__name__}, (source, Windows, Candidates))
        for source in (EntrySource, RunSource, SlotSource)
    }
    for name in ("count_tiles", "write_tiles")
)
COUNT_KEYS, PLACE_SLOTS, FIND_MIDDLES = (
    Kernel("plan/transpose.cu", name, {}, (Tiles,)) for name in ("count_keys", "place_slots", "find_middles")
)


class Order(NamedTuple):
    """An order of lines: as given, by a table, or in vertical strips of a row-major grid."""

    table: Tensor | None = None  # [patterns, lines] int64
    grid: Tensor | None = None  # [2] int32: its side, or 0 if none was found, and the width of a strip


class Candidate(NamedTuple):
    """A way to cut lines into windows, and how many of those to count."""

    order: Order
    height: int
    sample: int


class Source(NamedTuple):
    """`patterns` lists of `lines` lines, each with some of `columns` columns."""

    device: torch.device
    patterns: int
    lines: int
    columns: int
    items: int  # entries or slots, at most
    struct: EntrySource | RunSource | SlotSource

    def windows(self, height: int) -> int:
        return self.patterns * -(-self.lines // height)

    def count_tiles(self, candidates: Sequence[Candidate]) -> Tensor:
        """`[windows, 3]`: the tiles, items and unsortedness of each candidate's sample of windows, in turn."""
        windows = sum(candidate.sample for candidate in candidates)
        counts = torch.empty(windows, 3, dtype=torch.int32, device=self.device)
        ways = [self._cut(*candidate) for candidate in candidates]
        padded = Candidates((*ways, *ways[:1] * (MOST_CANDIDATES - len(ways))))
        count = COUNT_TILES[type(self.struct)]
        count(counts.device, windows, THREADS, source=self.struct, candidates=padded, counts=counts)
        return counts

    def write_tiles(self, order: Order, plan: CondensedPlan, totals: Tensor | None = None) -> None:
        """Fills in the plan's lines, columns and bits, if it has room for them, and the repeats in `totals`."""
        windows, height = plan.lines.shape
        WRITE_TILES[type(self.struct)](
            self.device, windows, THREADS, source=self.struct, all=self._cut(order, height, windows),
            first_tiles=plan.first_tiles, room=len(plan.bits), lines=plan.lines, columns=plan.columns, bits=plan.bits,
            totals=totals,
        )  # fmt: skip

    def _cut(self, order: Order, height: int, sample: int) -> Windows:
        return Windows(
            order=order.table,
            grid=order.grid,
            lines=self.lines,
            per_pattern=-(-self.lines // height),
            height=height,
            words=-(-self.columns // 64),
            total=self.windows(height),
            sample=sample,
        )


def rows_of(pattern: Pattern) -> Source:
    b, h, rows, keys = pattern.shape
    if is_compact(pattern):
        return Source(pattern.device, b * h, rows, keys, pattern.outline.nnz, RunSource(runs_of(pattern)))
    return of_entries(*pattern.indices(), keys)


def of_entries(offset: Tensor, columns: Tensor, keys: int) -> Source:
    b, h, slots = columns.shape
    return Source(offset.device, b * h, offset.shape[2] - 1, keys, b * h * slots, EntrySource(offset, columns, slots))


def keys_of(plan: CondensedPlan, keys: int) -> Source:
    """The transpose of a plan. It sorts the plan's slots, which are far fewer than the pattern's entries."""
    room, windows, device = plan.bits.shape[0], plan.lines.shape[0], plan.lines.device
    patterns, positions = windows // plan.windows_per_pattern, plan.windows_per_pattern * plan.height
    tiles = Tiles(
        first_tiles=plan.first_tiles, columns=plan.columns, bits=plan.bits, room=room, windows=windows,
        windows_per_pattern=plan.windows_per_pattern, bands=plan.bands, band_lines=plan.height // plan.bands, keys=keys,
    )  # fmt: skip
    starts, slots = plan.lines.new_zeros(patterns * keys + 2), plan.lines.new_empty(room * TILE, SLOT_WORDS)
    launch = device, -(-room * 32 // TRANSPOSE_THREADS), TRANSPOSE_THREADS
    COUNT_KEYS(*launch, tiles=tiles, starts=starts)
    PLACE_SLOTS(*launch, tiles=tiles, starts=cumsum_(starts), slots=slots)
    struct = SlotSource(starts, slots, plan.lines, positions, tiles.band_lines)
    return Source(device, patterns, keys, positions, room * TILE, struct)
