"""The workloads' patterns as (rows, columns) pairs, and as rules. They are built without the library under test."""

import torch
from torch import Tensor

from ..reference import Rule

Pairs = tuple[Tensor, Tensor]

DOCUMENT_LENGTHS = (700, 3900, 150, 2300, 1250, 4050, 410, 1800, 924, 900)
PACK = sum(DOCUMENT_LENGTHS)


def to_csr(pairs: Pairs, n: int) -> tuple[Tensor, Tensor]:
    """Sorted int32 offsets and columns, without repeats."""
    rows, columns = pairs
    cells = torch.unique(rows * n + columns)
    return torch.searchsorted(cells, torch.arange(n + 1) * n).int(), (cells % n).int()


def from_table(columns: Tensor, keep: Tensor | None = None) -> Pairs:
    """Pairs from an `[n, k]` table of candidate columns; those outside `0..n-1` are dropped."""
    n = len(columns)
    inside = (columns >= 0) & (columns < n)
    keep = inside if keep is None else inside & keep
    return torch.arange(n)[:, None].expand_as(columns)[keep], columns[keep]


def join(*parts: Pairs) -> Pairs:
    return torch.cat([rows for rows, _ in parts]), torch.cat([columns for _, columns in parts])


def band(n: int, low: int, high: int, step: int = 1) -> Pairs:
    return from_table(torch.arange(n)[:, None] + torch.arange(low, high + 1) * step)


def band_rule(left: int, right: int = 0) -> Rule:
    return lambda i, j: (j - i <= right) & (i - j <= left)


def random(n: int, per_row: int) -> Pairs:
    return from_table(torch.randint(n, (n, per_row)))


def power_law(n: int, edges: int) -> Pairs:
    """An undirected graph with a few hubs, its nodes in no useful order, with self loops."""
    a, b = torch.randperm(n)[(torch.rand(2, edges // 2, dtype=torch.float64) ** 2.2 * n).long()]
    return join((a, b), (b, a), band(n, 0, 0))


def nearest(n: int, k: int) -> Pairs:
    """The `k` nearest neighbours among the points of a jittered square grid."""
    side = round(n**0.5)
    points = torch.stack([torch.arange(n) // side, torch.arange(n) % side], 1) + torch.rand(n, 2)
    near = _grid_window(n, 4)
    order = (points[near] - points[:, None]).square().sum(-1).topk(k, largest=False).indices
    return from_table(near.gather(1, order))


def image(n: int, reach: int) -> Pairs:
    return from_table(_grid_window(n, reach))


def image_rule(n: int, reach: int) -> Rule:
    side = round(n**0.5)

    def near(a: Tensor, b: Tensor) -> Tensor:
        return (a.clamp(reach, side - 1 - reach) - b).abs() <= reach

    return lambda i, j: near(i // side, j // side) & near(i % side, j % side)


def bigbird(n: int) -> Pairs:
    rows, columns = from_table(torch.arange(32).expand(n, 32))
    return join(band(n, -128, 128), (rows, columns), (columns, rows), random(n, 16))


def top_k_table(n: int, k: int) -> Tensor:
    """`[n, k]`: earlier positions in no order and with repeats, as a learned selector picks them."""
    return (torch.rand(n, k) * torch.arange(1, n + 1)[:, None]).long()


def document_lengths(n: int) -> Tensor:
    """Ten documents, shrunk to fit a shorter sequence and repeated to fill a longer one."""
    lengths = (torch.tensor(DOCUMENT_LENGTHS) * min(n, PACK) // PACK).repeat(-(-n // PACK))
    ends = lengths.cumsum(0).clamp(max=n)
    ends[-1] = n
    lengths = ends.diff(prepend=ends.new_zeros(1))
    return lengths[lengths > 0]


def documents(n: int) -> Pairs:
    columns = torch.arange(n)[:, None] - torch.arange(int(document_lengths(n).max()))
    return from_table(columns, columns >= _document_start(document_lengths(n))[:, None])


def documents_rule(lengths: Tensor) -> Rule:
    start = _document_start(lengths)
    return lambda i, j: (j <= i) & (j >= start[i])


def _document_start(lengths: Tensor) -> Tensor:
    return (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


def _grid_window(n: int, reach: int) -> Tensor:
    """Each cell's square neighbourhood on a row-major grid, shifted inward at the border."""
    side = round(n**0.5)
    line = torch.arange(side).clamp(reach, side - 1 - reach)[:, None] + torch.arange(-reach, reach + 1)
    return (line[:, None, :, None] * side + line[None, :, None, :]).reshape(n, -1)
