"""What kernels/plan/tiles.cu reads columns from: a pattern's entries or runs, or the slots of a finished plan."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....runtime.launch import Kernel
from ....runtime.recipe import Recipe
from ....runtime.structs import INT_BYTES, Pointer
from ..architectures import architecture_of
from ..runs import Runs, runs_of
from ..totals import cleared_scratch
from .plan import TILE, CondensedPlan, Work
from .schedule import Cutting, add_schedule

MOST_CANDIDATES = 9
TRANSPOSE_THREADS = 256
FEWEST_THREADS, FEWEST_SAMPLING_THREADS, MOST_THREADS, BUSY_THREADS = 128, 512, 1024, 1 << 18
THREAD_ENTRIES, THREAD_SLOTS = 48, 4
"""A window gets few threads, which waste little on its bitmap, unless the GPU would idle, or each thread had more than
this. Then the windows that run together would not fit in L2."""
WORD_BYTES, COUNT_INTS, SLOT_INTS = 8, 3, 8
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
    sample: int


class Candidates(NamedTuple):
    ways: Annotated[tuple[Windows, ...], MOST_CANDIDATES]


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


SOURCES: tuple[type, ...] = (EntrySource, RunSource, SlotSource)


@functools.cache
def kernel(name: str, source: type, shared_bytes: int = 0) -> Kernel:
    structs = source, Windows, Candidates, Output
    return Kernel("plan/tiles.cu", name, {"SOURCE": source.__name__}, structs, shared_bytes=shared_bytes)


def writing_kernel(source: type, device: torch.device) -> Kernel:
    return kernel("write_tiles", source, architecture_of(device).shared_bytes - WINDOW_BYTES)


COUNT_KEYS, SUM_COUNTS, PLACE_SLOTS, FIND_MIDDLES = (
    Kernel("plan/transpose.cu", name, {}, (Tiles,))
    for name in ("count_keys", "sum_counts", "place_slots", "find_middles")
)


class Order(NamedTuple):
    """An order of lines: as given, by a table, or in vertical strips of a row-major grid."""

    table: Pointer = None  # [patterns, lines] int64
    grid: Pointer = None  # [2] int32: its side, or 0 if none was found, and the width of a strip


class Candidate(NamedTuple):
    """A way to cut lines into windows, and how many of those to count."""

    order: Order
    height: int
    sample: int


class Laid(NamedTuple):
    """Where a plan lies, for the launches that transpose it."""

    lines: Pointer
    first_tiles: Pointer
    columns: Pointer
    bits: Pointer
    room: int

    @staticmethod
    def of(plan: "CondensedPlan | Written") -> "Laid":
        return Laid(plan.lines, plan.first_tiles, plan.columns, plan.bits, plan.bits.shape[0])


class Written(NamedTuple):
    """A plan's tensors, and its schedule's. Its `columns` and `bits` are of no use unless they have room for it."""

    lines: Tensor
    first_tiles: Tensor
    columns: Tensor
    bits: Tensor
    pieces: Tensor
    siblings: Tensor

    def plan(self, work: Work, bands: int, patterns: int, tiles: int, **known: Any) -> CondensedPlan:
        windows, height = self.lines.shape
        return CondensedPlan(work, bands, height, windows // patterns, *self[:4], tiles, **known)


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

    def cut(self, order: Order, height: int, sample: int) -> Windows:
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
    if pattern.is_compact:
        return Source(pattern.device, b * h, rows, keys, pattern.outline.nnz, RunSource(runs_of(pattern)))
    return of_entries(*pattern.indices(), keys)


def of_entries(offset: Tensor, columns: Tensor, keys: int) -> Source:
    b, h, slots = columns.shape
    return Source(offset.device, b * h, offset.shape[2] - 1, keys, b * h * slots, EntrySource(offset, columns, slots))


def add_keys(recipe: Recipe, rows: Source, plan: Laid, height: int, bands: int) -> Source:
    """The transpose of a plan for `rows`. It sorts the plan's slots, which are far fewer than the pattern's entries."""
    tiles = Tiles(
        first_tiles=plan.first_tiles, columns=plan.columns, bits=plan.bits, room=plan.room,
        windows=rows.windows(height), windows_per_pattern=-(-rows.lines // height), bands=bands,
        band_lines=height // bands, keys=rows.columns,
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


def add_count(recipe: Recipe, source: Source, candidates: Sequence[Candidate], samples: int) -> None:
    """Adds the tiles and the items of each candidate's sample of windows, in turn, to the int64 at `samples`."""
    ways, windows = [source.cut(*candidate) for candidate in candidates], sum(each.sample for each in candidates)
    padded = Candidates((*ways, *ways[:1] * (MOST_CANDIDATES - len(ways))))
    kind: Any = type(source.struct)
    threads = _threads(source, ways[0], FEWEST_SAMPLING_THREADS, busy=0)
    recipe.launch(
        kernel("count_tiles", kind), windows, threads, source=source.struct, candidates=padded, samples=samples
    )


def add_write(
    recipe: Recipe, source: Source, order: Order, height: int, room: int, cutting: Cutting, totals: int = 0
) -> Laid:
    """Its outputs are a `Written`. Without an address for the `Totals`, all of its `room` counts, so it is zeroed."""
    every_window = source.cut(order, height, windows := source.windows(height))
    threads = _threads(source, every_window, FEWEST_THREADS, BUSY_THREADS)
    staged_bytes = _staged_bytes(source.device, threads, (room // windows + 1) * height * WORD_BYTES)
    out = Output(
        posts=cleared_scratch(recipe, (windows + 1) * INT_BYTES),
        counts=recipe.scratch(windows * COUNT_INTS * INT_BYTES),
        lines=recipe.output([windows, height], torch.int32).address,
        first_tiles=recipe.output([windows + 1], torch.int32).address,
        columns=recipe.output([room, TILE], torch.int32).address,
        bits=recipe.output([room, height], torch.int64, zeroed=not totals).address,
        room=room,
        staged_words=staged_bytes // WORD_BYTES,
    )
    writer = writing_kernel(type(source.struct), source.device)
    recipe.launch(writer, windows, threads, staged_bytes, source=source.struct, all=every_window, out=out)
    add_schedule(recipe, out.counts, windows, cutting, out.first_tiles, totals)
    return Laid(out.lines, out.first_tiles, out.columns, out.bits, room)


def _staged_bytes(device: torch.device, threads: int, mean: int) -> int:
    """Shared memory for the bits of windows of up to twice the `mean` bytes, as far as it costs few blocks."""
    spare = architecture_of(device).shared_bytes * threads // MOST_THREADS - WINDOW_BYTES
    return min(2 * mean, max(spare, FEWEST_STAGED_BYTES))


def _threads(source: Source, windows: Windows, threads: int, busy: int) -> int:
    wanted = max(busy, source.items // (THREAD_SLOTS if isinstance(source.struct, SlotSource) else THREAD_ENTRIES))
    while threads < MOST_THREADS and (threads < windows.height or 2 * threads * windows.total <= wanted):
        threads *= 2
    return threads
