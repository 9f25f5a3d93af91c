"""Orders of lines that may bring together lines with columns in common. The planner counts whether they do."""

import numpy as np
import torch

from ...backends.cuda.launch import Kernel
from ...pattern import Pattern
from .sources import Order, Source

MIN_HASH = Kernel("orders.cu", "min_hash", {})
SAMPLE_DISTANCES = Kernel("orders.cu", "sample_distances", {})
THREADS = 256

STENCIL_SAMPLE = 4096
"""How many entries are read to look for a grid."""
RARE = 0.15
"""Distances with less than this share of the top count come from borders, or from chance."""
PATCH_WIDTH = 8
"""Strips this wide make square patches of 64 lines."""


def by_min_hash(pattern: Pattern) -> Order:
    """Groups rows that share columns, wherever they are."""
    offset, columns = pattern.indices()
    b, h, rows, _ = pattern.shape
    keys = offset.new_empty(b * h, rows, dtype=torch.int64)
    args = (offset.data_ptr(), columns.data_ptr(), b * h, rows, columns.shape[2], keys.data_ptr())
    MIN_HASH(pattern.device, -(-keys.numel() * 32 // THREADS), THREADS, *args)
    return Order("by min-hash", keys.argsort(dim=1, stable=True))


def by_grid(pattern: Pattern) -> Order | None:
    """For images, structured meshes and dilated windows. None if the first head shows no grid."""
    offset, columns = pattern.indices()
    rows = pattern.shape[2]
    distances = offset.new_empty(STENCIL_SAMPLE)
    args = (offset.data_ptr(), columns.data_ptr(), rows, distances.data_ptr())
    SAMPLE_DISTANCES(pattern.device, STENCIL_SAMPLE // THREADS, THREADS, *args)
    grid = find_grid(distances.cpu().numpy())
    return None if grid is None or 2 * grid[0] > rows else Order("in strips of a grid", None, *grid)


def find_grid(distances: np.ndarray) -> tuple[int, int] | None:
    """The side of the grid and the width of its strips, from a sample of `|column - row|`.

    On a row-major grid the distances form a run at 0, the line's own neighbours, and then one around the side. With
    dilation there are no neighbours, and the next run is the dilation.
    """
    values, counts = np.unique(distances[distances > 0], return_counts=True)
    if not 0 < len(values) <= len(distances) // 4:  # a stencil's distances recur
        return None
    common = counts >= RARE * counts.max()
    values, counts = values[common], counts[common]
    starts = np.flatnonzero(np.diff(values, prepend=0) > 1)
    if len(starts) == 0:
        return None
    run = slice(starts[0], starts[1] if len(starts) > 1 else None)
    weights = np.minimum(counts[run], counts[run].max() / 2)  # a flat top takes the noise out of the centre
    return round(float(values[run] @ weights / weights.sum())), 1 if starts[0] == 0 else PATCH_WIDTH


def by_middle_slot(source: Source) -> Order:
    """For a transposed plan: groups keys by a window that lists them."""
    starts, slots = source.tensors[:2]
    middle = (starts[:-1] + starts.diff() // 2).clamp_(max=len(slots) - 1)
    return Order("by window", slots[middle].view(source.patterns, source.lines).argsort(dim=1, stable=True))
