"""Orders of lines that may bring together lines with columns in common. See kernels/plan/orders.cu."""

import torch

from ....pattern.storage.radix import add_argsort
from ....runtime.recipe import Recipe
from ....runtime.structs import INT_BYTES, Pointer
from .plan import TILE
from .sources import FIND_MIDDLES, WORD_BYTES, SlotSource, Source, Windows, for_each_source

SAMPLE_DISTANCES, FIND_GRID, MIN_HASH, SAMPLE_ORDERS, SETTLE_ORDER = (
    for_each_source("plan/orders.cu", name, Windows)
    for name in ("sample_distances", "find_grid", "min_hash", "sample_orders", "settle_order")
)
THREADS, GRID_THREADS = 256, 1024
SAMPLING_BLOCKS, SAMPLING_THREADS = 64, 64
SAMPLE_BANDS = 128
SHORT_ROW, LONG_ROW = 64, 1024
SORTED_BITS = 31
"""Of a row's min-hash. A 64-bit one takes twice as long to sort."""

GIVEN, IN_STRIPS, BY_MIN_HASH, ORDERS = range(4)


def add_best_order(recipe: Recipe, rows: Source, found: Pointer) -> tuple[Pointer, Pointer]:
    """Keeps the given order unless another clearly helps. The device decides, and skips what it no longer needs.

    Returns the table of rows, which is the one output, and its inverse if keys can stand in the same order.
    """
    kind, count = type(rows.struct), rows.patterns * rows.lines
    table = recipe.output([rows.patterns, rows.lines], torch.int64).address
    positions = recipe.scratch(count * INT_BYTES) if rows.lines == rows.columns else None
    bands = rows.cut(TILE, table)._replace(grid=_add_grid(recipe, rows))

    def sample(first: int, end: int) -> None:
        blocks, threads = (end - first) * SAMPLE_BANDS, rows.sampling_threads(bands)
        recipe.launch(SAMPLE_ORDERS[kind], blocks, threads, source=rows.struct, bands=bands, first=first, found=found)

    sample(GIVEN, BY_MIN_HASH)
    _add_min_hash(recipe, rows, found, table)
    sample(BY_MIN_HASH, ORDERS)
    results = {"table": table, "positions": positions, "found": found}
    recipe.launch(SETTLE_ORDER[kind], -(-count // THREADS), THREADS, bands=bands, lines=count, **results)
    return table, positions


def _add_grid(recipe: Recipe, rows: Source) -> Pointer:
    """For images, structured meshes and dilated windows. The first head decides whether there is a grid."""
    kind, samples, grid = type(rows.struct), SAMPLING_BLOCKS * SAMPLING_THREADS, recipe.scratch(2 * INT_BYTES)
    shared = {"distances": recipe.scratch(samples * INT_BYTES), "rows": rows.lines}
    recipe.launch(SAMPLE_DISTANCES[kind], SAMPLING_BLOCKS, SAMPLING_THREADS, source=rows.struct, **shared)
    recipe.launch(FIND_GRID[kind], 1, GRID_THREADS, samples=samples, grid=grid, **shared)
    return grid


def _add_min_hash(recipe: Recipe, rows: Source, found: Pointer, table: Pointer) -> None:
    """Groups rows that share columns, wherever they are."""
    count = rows.patterns * rows.lines
    keys, ranges = recipe.scratch(count * INT_BYTES), recipe.scratch(2 * rows.patterns * INT_BYTES)
    lanes = 4 if rows.items < SHORT_ROW * count else 8 if rows.items < LONG_ROW * count else 32
    recipe.launch(
        MIN_HASH[type(rows.struct)], -(-count * lanes // THREADS), THREADS,
        source=rows.struct, patterns=rows.patterns, rows=rows.lines, lanes=lanes,
        spare_bits=SORTED_BITS - (rows.columns - 1).bit_length(), found=found, keys=keys, sorted=ranges,
    )  # fmt: skip
    add_argsort(recipe, keys, rows.patterns, rows.lines, SORTED_BITS, table, ranges)


def add_by_window(recipe: Recipe, keys: Source) -> Pointer:
    """For a transposed plan: a table that groups keys by a window that lists them."""
    assert isinstance(keys.struct, SlotSource)
    count, bits = keys.patterns * keys.lines, min((keys.items + 1).bit_length(), SORTED_BITS)
    middles, table = recipe.scratch(count * INT_BYTES), recipe.scratch(count * WORD_BYTES)
    recipe.launch(
        FIND_MIDDLES, -(-count // THREADS), THREADS, starts=keys.struct.starts, slots=keys.struct.slots, keys=count,
        bits=bits, middles=middles,
    )  # fmt: skip
    add_argsort(recipe, middles, keys.patterns, keys.lines, bits, table)
    return table
