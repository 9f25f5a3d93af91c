"""Orders of lines that may bring together lines with columns in common. The planner counts which is best.

An order is `[patterns, lines]` int64, or `[1, lines]` if it serves every pattern.
"""

import numpy as np
import torch
from torch import Tensor

from ...backends.cuda.launch import Kernel
from ...pattern import Pattern
from .sources import Source

MIN_HASH = Kernel("min_hash.cu", "min_hash", {})
MIN_HASH_THREADS = 256

STENCIL_SAMPLE = 2048
"""How many entries are read to look for a grid."""
PATCH_WIDTH = 8
"""Strips this wide make square patches of 64 lines."""


def by_min_hash(pattern: Pattern) -> Tensor:
    """Groups rows that share columns, wherever they are."""
    offset, columns = pattern.indices()
    b, h, rows, _ = pattern.shape
    keys = offset.new_empty(b * h, rows, dtype=torch.int64)
    args = (offset.data_ptr(), columns.data_ptr(), b * h, rows, columns.shape[2], keys.data_ptr())
    MIN_HASH(pattern.device, -(-keys.numel() * 32 // MIN_HASH_THREADS), MIN_HASH_THREADS, *args)
    return keys.argsort(dim=1, stable=True)


def by_grid(pattern: Pattern) -> Tensor | None:
    """For images, structured meshes and dilated windows: walks the grid in vertical strips. None if there is none."""
    grid = find_grid(_sample_distances(pattern))
    rows = pattern.shape[2]
    if grid is None or 2 * grid[0] > rows:
        return None
    side, strip = grid
    return (torch.arange(rows, dtype=torch.int32, device=pattern.device) % side // strip).argsort(stable=True)[None]


def find_grid(distances: np.ndarray) -> tuple[int, int] | None:
    """The side of the grid and the width of its strips, from a sample of `|column - row|`.

    On a row-major grid the distances form a run at 0, the line's own neighbours, and then one around the side. With
    dilation there are no neighbours, and the next run is the dilation.
    """
    values, counts = np.unique(np.append(distances, 0), return_counts=True)
    starts = np.flatnonzero(np.diff(values) > 1) + 1
    if len(starts) == 0:
        return None
    second = slice(starts[0], starts[1] if len(starts) > 1 else None)
    if counts[second].sum() < 4:  # too few to tell from chance
        return None
    return round(np.average(values[second], weights=counts[second])), 1 if starts[0] == 1 else PATCH_WIDTH


def by_middle_slot(source: Source) -> Tensor:
    """For a transposed plan: groups keys by the window that lists them."""
    starts, slots = source.tensors[:2]
    middle = (starts[:-1] + starts.diff() // 2).clamp_(max=len(slots) - 1)
    return slots[middle].view(source.patterns, source.lines).argsort(dim=1, stable=True)


def _sample_distances(pattern: Pattern) -> np.ndarray:
    offset, columns = (t[0, 0] for t in pattern.indices())
    spread = np.random.default_rng(0).random(STENCIL_SAMPLE)
    entries = (torch.from_numpy(spread).to(offset.device) * offset[-1]).int()
    rows = torch.searchsorted(offset, entries, right=True) - 1
    return np.abs((columns[entries] - rows).cpu().numpy())
