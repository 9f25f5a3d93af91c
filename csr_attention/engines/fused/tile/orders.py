"""Orders of lines that may bring together lines with columns in common. The planner counts whether they do."""

from collections.abc import Callable

from ....pattern.storage.radix import add_argsort
from ....runtime.launch import Kernel
from ....runtime.recipe import Recipe
from ....runtime.structs import INT_BYTES, Pointer
from .sources import FIND_MIDDLES, WORD_BYTES, EntrySource, Order, RunSource, SlotSource, Source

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


def by_min_hash(recipe: Recipe, rows: Source) -> Order:
    """Groups rows that share columns, wherever they are."""
    keys = recipe.scratch((count := rows.patterns * rows.lines) * INT_BYTES)
    lanes = 4 if rows.items < SHORT_ROW * count else 8 if rows.items < LONG_ROW * count else 32
    recipe.launch(
        MIN_HASH[type(rows.struct)], -(-count * lanes // THREADS), THREADS,
        source=rows.struct, patterns=rows.patterns, rows=rows.lines, lanes=lanes,
        spare_bits=SORTED_BITS - (rows.columns - 1).bit_length(), keys=keys,
    )  # fmt: skip
    return _sorted_by(recipe, rows, keys, SORTED_BITS)


def by_grid(recipe: Recipe, rows: Source) -> Order:
    """For images, structured meshes and dilated windows. The first head decides whether there is a grid."""
    kind, samples, grid = type(rows.struct), SAMPLING_BLOCKS * SAMPLING_THREADS, recipe.scratch(2 * INT_BYTES)
    shared = {"distances": recipe.scratch(samples * INT_BYTES), "rows": rows.lines}
    recipe.launch(SAMPLE_DISTANCES[kind], SAMPLING_BLOCKS, SAMPLING_THREADS, source=rows.struct, **shared)
    recipe.launch(FIND_GRID[kind], 1, GRID_THREADS, samples=samples, grid=grid, **shared)
    return Order(grid=grid)


def by_middle_slot(recipe: Recipe, keys: Source) -> Order:
    """For a transposed plan: groups keys by a window that lists them."""
    assert isinstance(keys.struct, SlotSource)
    middles = recipe.scratch((count := keys.patterns * keys.lines) * INT_BYTES)
    bits = min((keys.items + 1).bit_length(), SORTED_BITS)
    recipe.launch(
        FIND_MIDDLES, -(-count // THREADS), THREADS, starts=keys.struct.starts, slots=keys.struct.slots, keys=count,
        bits=bits, middles=middles,
    )  # fmt: skip
    return _sorted_by(recipe, keys, middles, bits)


def _sorted_by(recipe: Recipe, source: Source, numbers: Pointer, bits: int) -> Order:
    table = recipe.scratch(source.patterns * source.lines * WORD_BYTES)
    add_argsort(recipe, numbers, source.patterns, source.lines, bits, table)
    return Order(table)


MAKERS: dict[str, Callable[[Recipe, Source], Order]] = {
    GIVEN: lambda recipe, lines: Order(),
    IN_STRIPS: by_grid,
    BY_MIN_HASH: by_min_hash,
    BY_WINDOW: by_middle_slot,
}
