"""Orders of lines that may bring together lines with columns in common. The planner counts whether they do."""

import torch

from ....pattern import Pattern
from ....runtime.launch import Kernel
from .sources import Order, SlotSource, Source

MIN_HASH = Kernel("plan/orders.cu", "min_hash", {})
FIND_GRID = Kernel("plan/orders.cu", "find_grid", {})
THREADS, GRID_THREADS = 256, 1024


def by_min_hash(pattern: Pattern) -> Order:
    """Groups rows that share columns, wherever they are."""
    offset, columns = pattern.indices()
    b, h, rows, _ = pattern.shape
    keys = offset.new_empty(b * h, rows, dtype=torch.int64)
    MIN_HASH(
        pattern.device, -(-keys.numel() * 32 // THREADS), THREADS,
        offset=offset, columns=columns, patterns=b * h, rows=rows, entries=pattern.num_slots, keys=keys,
    )  # fmt: skip
    return Order("by min-hash", keys.argsort(dim=1, stable=True))


def by_grid(pattern: Pattern) -> Order:
    """For images, structured meshes and dilated windows. The first head decides whether there is a grid."""
    offset, columns = pattern.indices()
    grid = offset.new_empty(2)
    FIND_GRID(pattern.device, 1, GRID_THREADS, offset=offset, columns=columns, rows=pattern.shape[2], grid=grid)
    return Order("in strips of a grid", grid=grid)


def by_middle_slot(source: Source) -> Order:
    """For a transposed plan: groups keys by a window that lists them."""
    assert isinstance(source.struct, SlotSource)
    starts, slots = source.struct.starts, source.struct.slots
    middle = (starts[:-1] + starts.diff() // 2).clamp_(max=len(slots) - 1)
    return Order("by window", slots[middle].view(source.patterns, source.lines).argsort(dim=1, stable=True))
