"""Orders of lines that may bring together lines with columns in common. The planner counts whether they do."""

import collections
import itertools

import torch

from ...backends.cuda.launch import Kernel
from ...pattern import Pattern
from .sources import Order, Source

MIN_HASH = Kernel("orders.cu", "min_hash", {})
SAMPLE_DISTANCES = Kernel("orders.cu", "sample_distances", {})
THREADS = 256

STENCIL_SAMPLE = 2048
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
    grid = find_grid(distances.tolist())
    return None if grid is None or 2 * grid[0] > rows else Order("in strips of a grid", None, *grid)


def find_grid(distances: list[int]) -> tuple[int, int] | None:
    """The side of the grid and the width of its strips, from a sample of `|column - row|`.

    On a row-major grid the distances form a run at 0, the line's own neighbours, and then one around the side. With
    dilation there are no neighbours, and the next run is the dilation.
    """
    counts = collections.Counter(distances)
    del counts[0]
    if not 0 < len(counts) <= len(distances) // 4:  # a stencil's distances recur
        return None
    least = RARE * max(counts.values())
    common = {distance for distance, count in counts.items() if count >= least}
    start = min((distance for distance in common if distance > 1 and distance - 1 not in common), default=None)
    if start is None:
        return None
    run = list(itertools.takewhile(common.__contains__, itertools.count(start)))
    cap = max(counts[distance] for distance in run) / 2  # a flat top takes the noise out of the centre
    weights = {distance: min(counts[distance], cap) for distance in run}
    side = round(sum(distance * weight for distance, weight in weights.items()) / sum(weights.values()))
    return side, PATCH_WIDTH if 1 in common else 1


def by_middle_slot(source: Source) -> Order:
    """For a transposed plan: groups keys by a window that lists them."""
    starts, slots = source.tensors[:2]
    middle = (starts[:-1] + starts.diff() // 2).clamp_(max=len(slots) - 1)
    return Order("by window", slots[middle].view(source.patterns, source.lines).argsort(dim=1, stable=True))
