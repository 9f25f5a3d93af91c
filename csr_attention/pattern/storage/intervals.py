"""Set operations on `Runs`. Laid end to end, with a gap after each line, all runs are intervals on one axis."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..limits import check_rows, check_total
from .ragged import Ragged
from .runs import CPU_CHUNK, RUN_BYTES, Runs

GPU_CHUNK = 1 << 25
"""About how many runs a GPU combines at a time."""


class Intervals(NamedTuple):
    """Key `j` of line `l` lies at `l * (N + 1) + j`."""

    starts: Tensor
    stops: Tensor

    @classmethod
    def of_lines(cls, starts: Ragged, stops: Ragged) -> "Intervals":
        origins = starts.rows().mul_(starts.num_keys + 1)
        return cls(origins + starts.columns, origins + stops.columns)

    def to_lines(self, shape: tuple[int, int, int, int]) -> tuple[Ragged, Ragged]:
        """For ascending intervals, and a `shape` that counts lines."""
        b, h, lines, n = shape
        origins = torch.arange(check_rows(b * h * lines, self.starts.device) + 1, device=self.starts.device) * (n + 1)
        counts = torch.searchsorted(self.starts, origins).diff().view(b, h, lines)
        starts = self.starts % (n + 1)
        return Ragged(counts, starts.int(), n), Ragged(counts, (self.stops - self.starts).add_(starts).int(), n)

    def where(self, keep: Tensor) -> "Intervals":
        index = keep.nonzero()[:, 0]
        return Intervals(self.starts[index], self.stops[index])

    def merged(self) -> "Intervals":
        """For starts and stops that each ascend: joins those that overlap or touch."""
        gaps = (self.starts[1:] > self.stops[:-1]).nonzero()[:, 0]
        return Intervals(
            torch.cat([self.starts[:1], self.starts[gaps + 1]]), torch.cat([self.stops[gaps], self.stops[-1:]])
        )


Operation = Callable[..., Intervals]


def union(*parts: Intervals) -> Intervals:
    """The parts may be in any order, and overlap themselves."""
    merged = _sorted(parts).merged()
    return merged.where(merged.starts < merged.stops)


def intersection(left: Intervals, right: Intervals) -> Intervals:
    starts, stops = _sorted([left, right])
    return Intervals(starts[1:], stops[:-1]).where(starts[1:] < stops[:-1]).merged()


def difference(left: Intervals, right: Intervals) -> Intervals:
    gaps = Intervals(pad(right.stops, (1, 0)), torch.cat([right.starts, right.starts.new_full((1,), 1 << 62)]))
    return intersection(left, gaps)


def _sorted(parts: Sequence[Intervals]) -> Intervals:
    """Pairing the starts and the stops anew, in order, covers each point as often as before."""
    return Intervals(*(torch.cat(ends).sort().values for ends in zip(*parts)))


def combined(operation: Operation, parts: Sequence[Runs], b: int, h: int) -> Runs:
    """`operation` on parts with equal rows and keys, whose batch and heads broadcast to `b` and `h`."""
    (_, _, m, n), device = parts[0].shape, parts[0].offset.device
    height = common_height(parts)
    lines = -(-m // height)
    total = check_rows(b * h * lines, device)
    most = sum(check_runs(part, b * h, height) for part in parts)  # no result has more runs than its parts
    step = max((CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) * total // max(most, total, 1), 1)

    counts = torch.empty(total, dtype=torch.int32, device=device)
    starts, stops, found = counts.new_empty(most), counts.new_empty(most), 0
    for first in range(0, total, step):
        index = torch.arange(first, min(first + step, total), device=device)[None, None]
        batch, head, row = index // (h * lines), index // lines % h, index % lines * height
        picks = (part.lines(batch % part.shape[0], head * part.shape[1] // h, row // part.height) for part in parts)
        begins, ends = operation(*(Intervals.of_lines(*pick) for pick in picks)).to_lines((1, 1, index.numel(), n))
        before, found = found, check_total("runs", found + len(begins.columns), device, RUN_BYTES)
        counts[first : first + step] = begins.lengths[0, 0]
        starts[before:found], stops[before:found] = begins.columns, ends.columns
    starts = starts[:found].clone()  # one at a time, which frees each one's room for the next
    stops = stops[:found].clone()
    counts = counts.view(b, h, lines)
    return Runs.of_lines(Ragged(counts, starts, n), Ragged(counts, stops, n), height, m)


def drained(pieces: list[Tensor]) -> Tensor:
    """`torch.cat(pieces)`, emptying the list as it goes so that each piece can be freed."""
    joined = pieces[0].new_empty(sum(map(len, pieces)))
    for part in reversed(joined.split([len(piece) for piece in pieces])):
        part.copy_(pieces.pop())
    return joined


def common_height(parts: Sequence[Runs], *cuts: int) -> int:
    """The tallest lines that straddle no boundary between the parts' lines, nor a row in `cuts`."""
    height = math.gcd(*cuts, *(part.height for part in parts if part.num_lines > 1))
    return height or max(1, *(part.num_rows for part in parts))


def check_runs(part: Runs, heads: int, height: int) -> int:
    """A bound on the runs of `part`, once spread over `heads` heads and lines of `height`. It refuses too many."""
    b, h, rows, _ = part.shape
    copies = heads // max(b * h, 1) * -(-min(part.height, rows) // height)
    if part.starts.numel() * copies <= GPU_CHUNK:
        return part.starts.numel() * copies
    return check_total("runs", int(part.offset[..., -1].sum()) * copies, part.offset.device, RUN_BYTES)


def of_entries(entries: Ragged, *, is_ascending: bool) -> Runs:
    """The set of keys that each row lists."""
    cells = entries._replace(num_keys=entries.num_keys + 1).cells()
    cells = cells if is_ascending else cells.sort().values
    return Runs.of_lines(*Intervals(cells, cells + 1).merged().to_lines(entries.shape), 1, entries.shape[2])
