"""What kernels/plan/tiles.cu reads columns from: a pattern's entries or runs, or the slots of a finished plan."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....runtime.launch import Kernel
from ..runs import Runs, is_compact, runs_of
from .plan import TILE, CondensedPlan

THREADS = 512
MOST_CANDIDATES = 6
TRANSPOSE_THREADS = 256


class EntrySource(NamedTuple):
    offset: Tensor
    columns: Tensor
    entries: int


class RunSource(NamedTuple):
    runs: Runs


class SlotSource(NamedTuple):
    starts: Tensor
    slots: Tensor
    masks: Tensor
    first_positions: Tensor
    source_lines: Tensor
    positions: int
    bands: int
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
    total: int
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
TRANSPOSE_BITS = Kernel("plan/transpose.cu", "transpose_bits", {}, (Tiles,))
FIND_STARTS = Kernel("plan/transpose.cu", "find_starts", {}, (Tiles,))


class Order(NamedTuple):
    """An order of lines: as given, by a table, or in vertical strips of a row-major grid."""

    name: str = "as given"
    table: Tensor | None = None  # [patterns, lines] int64
    grid: Tensor | None = None  # [2] int32: its side, or 0 if none was found, and the width of a strip

    @property
    def is_given(self) -> bool:
        return self.table is None and self.grid is None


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
    items: int  # entries, or slots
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

    def write_tiles(self, order: Order, plan: CondensedPlan) -> None:
        """Fills in the plan's lines, columns and bits."""
        windows, height = plan.lines.shape
        WRITE_TILES[type(self.struct)](
            plan.lines.device, windows, THREADS, source=self.struct, all=self._cut(order, height, windows),
            first_tiles=plan.first_tiles, lines=plan.lines, columns=plan.columns, bits=plan.bits,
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
    struct = RunSource(runs_of(pattern)) if is_compact(pattern) else EntrySource(*pattern.indices(), pattern.num_slots)
    return Source(pattern.device, b * h, rows, keys, pattern.outline.nnz, struct)


def keys_of(plan: CondensedPlan, keys: int) -> Source:
    """The transpose of a plan. It sorts the plan's slots, which are far fewer than the pattern's entries."""
    count, windows, device = len(plan.bits), plan.lines.shape[0], plan.lines.device
    patterns, positions = windows // plan.windows_per_pattern, plan.windows_per_pattern * plan.height
    bands = {"bands": plan.bands, "band_lines": plan.height // plan.bands}
    sort_keys, first_positions = plan.columns.new_empty(count * TILE), plan.columns.new_empty(count)
    masks = plan.bits.new_empty(count, plan.bands, TILE)
    tiles = Tiles(
        first_tiles=plan.first_tiles, columns=plan.columns, bits=plan.bits, total=count,
        windows=windows, windows_per_pattern=plan.windows_per_pattern, keys=keys, **bands,
    )  # fmt: skip
    TRANSPOSE_BITS(
        device, -(-count * 32 // TRANSPOSE_THREADS), TRANSPOSE_THREADS,
        tiles=tiles, sort_keys=sort_keys, masks=masks, first_positions=first_positions,
    )  # fmt: skip

    sort_keys, slots = sort_keys.sort(stable=True)
    starts = sort_keys.new_empty(patterns * keys + 1)
    FIND_STARTS(
        device, patterns * keys // TRANSPOSE_THREADS + 1, TRANSPOSE_THREADS,
        sorted_keys=sort_keys, count=count * TILE, keys=patterns * keys + 1, starts=starts,
    )  # fmt: skip
    struct = SlotSource(
        starts=starts, slots=slots, masks=masks, first_positions=first_positions,
        source_lines=plan.lines, positions=positions, **bands,
    )  # fmt: skip
    return Source(device, patterns, keys, positions, count * TILE, struct)
