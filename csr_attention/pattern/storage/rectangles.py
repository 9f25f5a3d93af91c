"""What reads each run as a rectangle of rows and keys: transposing, scaling and counting."""

import torch
from torch import Tensor

from ..checks import listed
from ..scans import firsts, prefix_sums
from . import intervals
from .csr import rows_of
from .intervals import Intervals
from .ragged import Ragged
from .runs import Runs, check_shape


def transposed(runs: Runs) -> Runs:
    """A key's runs of rows begin and end in turn at the lines that differ, in that key, from the line above.

    It waits for the device twice. Time and memory follow the runs of the two patterns.
    """
    (_, _, m, n), width, device = runs.shape, runs.width, runs.offset.device
    groups = -(-n // width)
    # With lines laid end to end, the ends of a line and of the one above pair up, in order, around what differs.
    ends = torch.stack([runs.starts, runs.stops], 2).long().add_(width - 1).floor_divide_(width)
    ends = ends.add_(rows_of(runs.offset, runs.starts.shape[2])[:, :, None], alpha=groups + 1).flatten(2)
    ends = torch.cat([ends, ends + (groups + 1)], 2).sort().values
    origins = torch.arange(runs.num_lines + 2, device=device).mul_(groups + 1).repeat(*ends.shape[:2], 1)
    offset, ends = torch.searchsorted(ends, origins, out_int32=True) // 2, (ends % (groups + 1)).int()
    changes = Runs(offset, ends[..., ::2], ends[..., 1::2], 1, runs.num_lines + 1, groups).entries()
    by_key = changes.transposed(with_order=False)[0]
    rows = by_key.columns.long().mul_(runs.height).clamp_(max=m).int()
    starts, stops = rows[..., ::2].contiguous(), rows[..., 1::2].contiguous()
    return Runs(by_key.offset // 2, starts, stops, width, n, m, known_width=runs.height, is_transpose=True)


def order_of(transpose: Runs) -> Tensor:
    """Each entry's slot in the pattern that this one is the transpose of."""
    order = transposed(transpose).entries().transposed(with_order=True)[1]
    assert order is not None
    return order


def enlarged(blocks: Runs, block_size: tuple[int, int], m: int, n: int) -> Runs:
    """Turns each entry into a block, cut off at `m` rows and `n` keys."""
    check_shape(*blocks.shape[:2], m, n)
    height = min(blocks.height * block_size[0], max(m, 1))
    offset = blocks.offset[..., : -(-m // height) + 1]
    starts, stops = ((t.long() * block_size[1]).clamp_(max=n).int() for t in (blocks.starts, blocks.stops))
    runs = Runs(offset.clone(), starts, stops, height, m, n, known_width=block_size[1])
    if offset.shape == blocks.offset.shape and -(-n // block_size[1]) == blocks.num_keys:
        return runs
    return runs.with_tensors(runs.offset, starts, stops * listed(offset, stops)).without_empty()


def reduced(runs: Runs, block_size: tuple[int, int]) -> Runs:
    """An entry for each block that holds one."""
    (b, h, m, n), (height, width) = runs.shape, block_size
    bands, keys = -(-m // height), -(-n // width)
    starts, stops, band, _ = _in_bands(runs, (torch.arange(bands + 1, device=runs.offset.device) * height).clamp(max=m))
    piece = starts.rows()
    origins = (piece // max(len(band), 1) * bands + band[piece % max(len(band), 1)]) * (keys + 1)
    blocks = Intervals(origins + starts.columns // width, origins - -stops.columns // width)
    lines = intervals.union(blocks).to_lines((b, h, bands, keys))
    return Runs.of_lines(*lines, 1, bands)


def binned(head: Runs, row_edges: Tensor, key_edges: Tensor) -> Tensor:
    """The entries of a single head in each cell of a grid, as int64."""
    starts, stops, band, rows = _in_bands(head, row_edges)
    piece = starts.rows()
    # The entries left of an edge grow along straight lines, which bend at each start and stop.
    slopes, intercepts = row_edges.new_zeros(2, len(row_edges) - 1, len(key_edges))
    for keys, weight in ((starts.columns.long(), rows[piece]), (stops.columns.long(), -rows[piece])):
        cell = band[piece] * len(key_edges) + torch.searchsorted(key_edges, keys)
        slopes.view(-1).index_add_(0, cell, weight)
        intercepts.view(-1).index_add_(0, cell, weight * keys)
    return (prefix_sums(slopes)[:, 1:] * key_edges - prefix_sums(intercepts)[:, 1:]).diff()


def _in_bands(runs: Runs, edges: Tensor) -> tuple[Ragged, Ragged, Tensor, Tensor]:
    """Cuts the lines at the rows in `edges`. Returns the pieces' starts and stops, their bands and their heights."""
    batch, head, line = (torch.arange(size, device=edges.device) for size in (*runs.shape[:2], runs.num_lines))
    cuts = torch.cat([line * runs.height, edges]).sort().values
    cuts = cuts[firsts(cuts)]
    band = torch.searchsorted(edges, cuts[:-1], right=True) - 1
    return *runs.lines(batch[:, None, None], head[:, None], cuts[:-1] // runs.height), band, cuts.diff()
