"""Orders of lines that may bring together lines with columns in common. The planner counts whether they do."""

from collections.abc import Callable

import torch

from ....runtime.launch import Kernel
from ....runtime.recipe import Recipe
from .sources import FIND_MIDDLES, INT_BYTES, EntrySource, Order, RunSource, SlotSource, Source

_SOURCES: tuple[type, ...] = (EntrySource, RunSource)
MIN_HASH, SAMPLE_DISTANCES, FIND_GRID = (
    {source: Kernel("plan/orders.cu", name, {"SOURCE": source.__name__}, (source,)) for source in _SOURCES}
    for name in ("min_hash", "sample_distances", "find_grid")
)
THREADS, GRID_THREADS = 256, 1024
SAMPLING_BLOCKS, SAMPLING_THREADS = 64, 64
SHORT_ROW, LONG_ROW = 64, 1024
SORTED_BITS = 31
"""Of a row's min-hash. A 64-bit one takes twice as long to sort."""

GIVEN, IN_STRIPS, BY_MIN_HASH, BY_WINDOW = "as given", "in strips of a grid", "by min-hash", "by window"


def by_min_hash(rows: Source) -> Order:
    """Groups rows that share columns, wherever they are."""
    return Order(rows.run(_hash)[0].argsort(dim=1, stable=True))


def by_grid(rows: Source) -> Order:
    """For images, structured meshes and dilated windows. The first head decides whether there is a grid."""
    return Order(grid=rows.run(_find_grid)[0])


def by_middle_slot(keys: Source) -> Order:
    """For a transposed plan: groups keys by a window that lists them."""
    return Order(keys.run(_find_middles)[0].argsort(dim=1, stable=True))


def _hash(rows: Source) -> Recipe:
    recipe, count = Recipe(rows.device), rows.patterns * rows.lines
    keys = recipe.output([rows.patterns, rows.lines], torch.int32)
    lanes = 4 if rows.items < SHORT_ROW * count else 8 if rows.items < LONG_ROW * count else 32
    recipe.launch(
        MIN_HASH[type(rows.struct)], -(-count * lanes // THREADS), THREADS,
        source=rows.struct, patterns=rows.patterns, rows=rows.lines, lanes=lanes,
        spare_bits=SORTED_BITS - (rows.columns - 1).bit_length(), keys=keys.address,
    )  # fmt: skip
    return recipe


def _find_grid(rows: Source) -> Recipe:
    recipe, kind, samples = Recipe(rows.device), type(rows.struct), SAMPLING_BLOCKS * SAMPLING_THREADS
    grid = recipe.output([2], torch.int32)
    shared = {"distances": recipe.scratch(samples * INT_BYTES), "rows": rows.lines}
    recipe.launch(SAMPLE_DISTANCES[kind], SAMPLING_BLOCKS, SAMPLING_THREADS, source=rows.struct, **shared)
    recipe.launch(FIND_GRID[kind], 1, GRID_THREADS, samples=samples, grid=grid.address, **shared)
    return recipe


def _find_middles(keys: Source) -> Recipe:
    assert isinstance(keys.struct, SlotSource)
    recipe, count = Recipe(keys.device), keys.patterns * keys.lines
    recipe.launch(
        FIND_MIDDLES, -(-count // THREADS), THREADS, starts=keys.struct.starts, slots=keys.struct.slots, keys=count,
        bits=min((keys.items + 1).bit_length(), 31),
        middles=recipe.output([keys.patterns, keys.lines], torch.int32).address,
    )  # fmt: skip
    return recipe


MAKERS: dict[str, Callable[[Source], Order]] = {
    GIVEN: lambda lines: Order(),
    IN_STRIPS: by_grid,
    BY_MIN_HASH: by_min_hash,
    BY_WINDOW: by_middle_slot,
}
