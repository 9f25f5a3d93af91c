"""Orders of lines that may bring together lines with columns in common. The planner counts whether they do."""

from collections.abc import Callable

import torch

from ....runtime.launch import Kernel
from .sources import FIND_MIDDLES, EntrySource, Order, RunSource, SlotSource, Source

_SOURCES: tuple[type, ...] = (EntrySource, RunSource)
MIN_HASH, FIND_GRID = (
    {source: Kernel("plan/orders.cu", name, {"SOURCE": source.__name__}, (source,)) for source in _SOURCES}
    for name in ("min_hash", "find_grid")
)
THREADS, GRID_THREADS = 256, 1024
SHORT_ROW = 64

GIVEN, IN_STRIPS, BY_MIN_HASH, BY_WINDOW = "as given", "in strips of a grid", "by min-hash", "by window"


def by_min_hash(rows: Source) -> Order:
    """Groups rows that share columns, wherever they are."""
    keys = torch.empty(rows.patterns, rows.lines, dtype=torch.int64, device=rows.device)
    lanes = 4 if rows.items < SHORT_ROW * keys.numel() else 32
    MIN_HASH[type(rows.struct)](
        rows.device, -(-keys.numel() * lanes // THREADS), THREADS,
        source=rows.struct, patterns=rows.patterns, rows=rows.lines, lanes=lanes, keys=keys,
    )  # fmt: skip
    return Order(keys.argsort(dim=1, stable=True))


def by_grid(rows: Source) -> Order:
    """For images, structured meshes and dilated windows. The first head decides whether there is a grid."""
    grid = torch.empty(2, dtype=torch.int32, device=rows.device)
    FIND_GRID[type(rows.struct)](rows.device, 1, GRID_THREADS, source=rows.struct, rows=rows.lines, grid=grid)
    return Order(grid=grid)


def by_middle_slot(keys: Source) -> Order:
    """For a transposed plan: groups keys by a window that lists them."""
    assert isinstance(keys.struct, SlotSource)
    starts, slots, count = keys.struct.starts, keys.struct.slots, keys.patterns * keys.lines
    middles, bits = starts.new_empty(keys.patterns, keys.lines), max(keys.items, 1).bit_length()
    FIND_MIDDLES(
        keys.device, -(-count // THREADS), THREADS, starts=starts, slots=slots, keys=count, bits=bits, middles=middles
    )
    return Order(middles.argsort(dim=1, stable=True))


MAKERS: dict[str, Callable[[Source], Order]] = {
    GIVEN: lambda lines: Order(),
    IN_STRIPS: by_grid,
    BY_MIN_HASH: by_min_hash,
    BY_WINDOW: by_middle_slot,
}
