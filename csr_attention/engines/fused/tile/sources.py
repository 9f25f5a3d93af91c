"""What the condenser's kernels read columns from: a pattern's entries or runs, or the slots of a finished plan."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....runtime.launch import Kernel
from ....runtime.recipe import Recipe
from ....runtime.structs import INT_BYTES, Pointer
from ..architectures import architecture_of
from ..marks import COUNT_INTS
from ..runs import Runs, runs_of
from ..totals import cleared_scratch
from .plan import TILE, CondensedPlan
from .schedule import Cutting, add_schedule

TRANSPOSE_THREADS = 256
FEWEST_THREADS, FEWEST_SAMPLING_THREADS, MOST_THREADS, BUSY_THREADS = 128, 512, 1024, 1 << 18
THREAD_ENTRIES, THREAD_SLOTS = 48, 4
"""A window gets few threads, which waste little on its bitmap, unless the GPU would idle, or each thread had more than
this. Then the windows that run together would not fit in L2."""
WORD_BYTES, SLOT_INTS = 8, 8
WINDOW_BYTES, FEWEST_STAGED_BYTES = 30 << 10, 4 << 10
"""The shared memory that a block takes in any case, at most; and what it may always have on top."""


class EntrySource(NamedTuple):
    offset: Tensor
    columns: Tensor
    entries: int


class RunSource(NamedTuple):
    runs: Runs


class SlotSource(NamedTuple):
    starts: Pointer
    slots: Pointer
    source_lines: Pointer
    positions: int
    band_lines: int


class Windows(NamedTuple):
    order: Pointer
    grid: Pointer
    lines: int
    per_pattern: int
    height: int
    words: int
    total: int


class Tiles(NamedTuple):
    first_tiles: Pointer
    columns: Pointer
    bits: Pointer
    room: int
    windows: int
    windows_per_pattern: int
    bands: int
    band_lines: int
    keys: int


class Output(NamedTuple):
    posts: Pointer
    counts: Pointer
    lines: Pointer
    first_tiles: Pointer
    columns: Pointer
    bits: Pointer
    room: int
    staged_words: int


ROW_SOURCES: tuple[type, ...] = (EntrySource, RunSource)


def for_each_source(file: str, name: str, *structs: type) -> dict[type, Kernel]:
    return {kind: Kernel(file, name, {"SOURCE": kind.__name__}, (kind, *structs)) for kind in ROW_SOURCES}


@functools.cache
def write_tiles(kind: type, shared_bytes: int = 0) -> Kernel:
    structs = kind, Windows, Output
    return Kernel("plan/tiles.cu", "write_tiles", {"SOURCE": kind.__name__}, structs, shared_bytes=shared_bytes)


def writing_kernel(kind: type, device: torch.device) -> Kernel:
    return write_tiles(kind, architecture_of(device).shared_bytes - WINDOW_BYTES)


COUNT_KEYS, SUM_COUNTS, PLACE_SLOTS, FIND_MIDDLES = (
    Kernel("plan/transpose.cu", name, {}, (Tiles,))
    for name in ("count_keys", "sum_counts", "place_slots", "find_middles")
)


class Laid(NamedTuple):
    """A plan, for the launches that transpose it."""

    lines: Pointer
    first_tiles: Pointer
    columns: Pointer
    bits: Pointer
    room: int
    height: int
    bands: int

    @staticmethod
    def of(plan: CondensedPlan) -> "Laid":
        return Laid(plan.lines, plan.first_tiles, plan.columns, plan.bits, plan.bits.shape[0], plan.height, plan.bands)


class Source(NamedTuple):
    """`patterns` lists of `lines` lines, each with some of `columns` columns."""

    device: torch.device
    patterns: int
    lines: int
    columns: int
    items: int  # entries or slots, at most
    struct: EntrySource | RunSource | SlotSource

    def cut(self, height: int, order: Pointer = None) -> Windows:
        """`order` is `[patterns, lines]`, int64: the line at each position."""
        per_pattern, words = -(-self.lines // height), -(-self.columns // 64)
        return Windows(order, None, self.lines, per_pattern, height, words, self.patterns * per_pattern)

    def threads(self, windows: Windows, fewest: int = FEWEST_THREADS, busy: int = BUSY_THREADS) -> int:
        """For a block that takes one of these."""
        wanted = max(busy, self.items // (THREAD_SLOTS if isinstance(self.struct, SlotSource) else THREAD_ENTRIES))
        threads = fewest
        while threads < MOST_THREADS and (threads < windows.height or 2 * threads * windows.total <= wanted):
            threads *= 2
        return threads

    def sampling_threads(self, windows: Windows) -> int:
        return self.threads(windows, FEWEST_SAMPLING_THREADS, busy=0)


def rows_of(pattern: Pattern) -> Source:
    b, h, rows, keys = pattern.shape
    if pattern.is_compact:
        return Source(pattern.device, b * h, rows, keys, pattern.outline.nnz, RunSource(runs_of(pattern)))
    return of_entries(*pattern.indices(), keys)


def of_entries(offset: Tensor, columns: Tensor, keys: int) -> Source:
    b, h, slots = columns.shape
    return Source(offset.device, b * h, offset.shape[2] - 1, keys, b * h * slots, EntrySource(offset, columns, slots))


def add_keys(recipe: Recipe, rows: Source, plan: Laid) -> Source:
    """The transpose of a plan for `rows`. It sorts the plan's slots, which are far fewer than the pattern's entries."""
    height, windows = plan.height, rows.cut(plan.height)
    tiles = Tiles(
        first_tiles=plan.first_tiles, columns=plan.columns, bits=plan.bits, room=plan.room, windows=windows.total,
        windows_per_pattern=windows.per_pattern, bands=plan.bands, band_lines=height // plan.bands, keys=rows.columns,
    )  # fmt: skip
    quads, positions = (rows.patterns * rows.columns + 2) // 4 + 1, tiles.windows_per_pattern * height
    by_tiles, by_quads = (-(-threads // TRANSPOSE_THREADS) for threads in (32 * plan.room, quads))
    starts, posts = (cleared_scratch(recipe, ints * INT_BYTES) for ints in (4 * quads, by_quads + 1))
    slots = recipe.scratch(plan.room * TILE * SLOT_INTS * INT_BYTES)
    recipe.launch(COUNT_KEYS, by_tiles, TRANSPOSE_THREADS, tiles=tiles, starts=starts)
    recipe.launch(SUM_COUNTS, by_quads, TRANSPOSE_THREADS, posts=posts, quads=quads, counts=starts)
    recipe.launch(PLACE_SLOTS, by_tiles, TRANSPOSE_THREADS, tiles=tiles, starts=starts, slots=slots)
    struct = SlotSource(starts, slots, plan.lines, positions, tiles.band_lines)
    return Source(rows.device, rows.patterns, rows.columns, positions, plan.room * TILE, struct)


def add_write(
    recipe: Recipe, source: Source, windows: Windows, bands: int, room: int, expected: int, cutting: Cutting
) -> Laid:
    """Its outputs are a plan's four tensors, and its schedule's two. The tiles that are `expected` only save work."""
    count, height, threads = windows.total, windows.height, source.threads(windows)
    staged_bytes = _staged_bytes(source.device, threads, (expected // count + 1) * height * WORD_BYTES)
    out = Output(
        posts=cleared_scratch(recipe, (count + 1) * INT_BYTES),
        counts=recipe.scratch(count * COUNT_INTS * INT_BYTES),
        lines=recipe.output([count, height], torch.int32).address,
        first_tiles=recipe.output([count + 1], torch.int32).address,
        columns=recipe.output([room, TILE], torch.int32).address,
        bits=recipe.output([room, height], torch.int64).address,
        room=room,
        staged_words=staged_bytes // WORD_BYTES,
    )
    writer = writing_kernel(type(source.struct), source.device)
    recipe.launch(writer, count, threads, staged_bytes, source=source.struct, all=windows, out=out)
    add_schedule(recipe, out.counts, count, cutting, out.first_tiles)
    return Laid(out.lines, out.first_tiles, out.columns, out.bits, room, height, bands)


def _staged_bytes(device: torch.device, threads: int, mean: int) -> int:
    """Shared memory for the bits of windows of up to twice the `mean` bytes, as far as it costs few blocks."""
    spare = architecture_of(device).shared_bytes * threads // MOST_THREADS - WINDOW_BYTES
    return min(2 * mean, max(spare, FEWEST_STAGED_BYTES))
