"""The product of two patterns, on runs.

A run of the left one picks consecutive lines of the right one. Those are united in pairs, fours and so on beforehand,
as in a segment tree, so a wide run picks few items, and the product of two windows costs `n log(width)`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import MAX_SIZE
from ..limits import check_rows, check_total
from ..scans import chunks_of, prefix_sums, repeated
from . import intervals
from .intervals import Intervals, drained
from .ragged import Ragged
from .runs import RUN_BYTES, Runs
from .stretches import stretches

WORTHWHILE = 0.75
"""A level is kept only if it has at most this share of the runs of the one below, which bounds the tree's memory."""


class Tree(NamedTuple):
    """Line `l` of level `k` unites the right pattern's lines from `l << k` on. All levels share two lists."""

    offsets: list[Tensor]  # [b, h, lines + 1] for each level, into the lists
    starts: Tensor
    stops: Tensor
    height: int


class Picks(NamedTuple):
    """Stretches of the tree's lists, and the lines of the result that they go to."""

    line: Tensor  # ascending from 0
    first: Tensor
    size: Tensor
    lines: int


def product(left: Runs, right: Runs, b: int, h: int) -> Runs:
    """The batch and heads of both broadcast to `b` and `h`."""
    device, keys = left.offset.device, right.num_keys
    check_rows(b * h * left.num_lines, device)
    if left.starts.numel() == 0 or right.starts.numel() == 0:
        nothing = left.starts.new_zeros(b, h, 0)
        return Runs(left.offset.new_zeros(b, h, left.num_lines + 1), nothing, nothing, left.height, left.num_rows, keys)
    chunk = intervals.CPU_CHUNK if device.type == "cpu" else intervals.GPU_CHUNK // 8
    tree = _tree(right, int((left.stops - left.starts).max()) // right.height)
    _refuse_at_once(left, right, tree, b, h, chunk)

    counts, starts, stops, found = [], [], [], 0
    for picks in _picks(left, tree, b, h, chunk):
        for part in _parts(picks, chunk):
            first_keys, last_keys = _united(part, tree, keys)
            found = check_total("runs", found + len(first_keys.columns), device, RUN_BYTES)
            counts.append(first_keys.lengths.flatten())
            starts.append(first_keys.columns)
            stops.append(last_keys.columns)
    lengths = torch.cat(counts).view(b, h, left.num_lines)
    first_keys, last_keys = (Ragged(lengths, drained(ends), keys) for ends in (starts, stops))
    return Runs.of_lines(first_keys, last_keys, left.height, left.num_rows)


def _tree(right: Runs, widest: int) -> Tree:
    """`widest` is about the most lines that one run picks."""
    (b, h, _, keys), lines, device = right.shape, right.num_lines, right.offset.device
    batch, head, line = (torch.arange(size, device=device) for size in (b, h, lines))
    levels = [right.lines(batch[:, None, None], head[:, None], line)]
    while 4 << len(levels) <= widest:
        pairs = pad(levels[-1][0].lengths, (0, lines % 2)).unflatten(2, (-1, 2)).sum(3)
        lines = pairs.shape[2]
        united = intervals.union(Intervals.of_lines(*(ends._replace(lengths=pairs) for ends in levels[-1])))
        if len(united.starts) > WORTHWHILE * len(levels[-1][0].columns):
            break
        levels.append(united.to_lines((b, h, lines, keys)))
    offsets, before = [], 0
    for level, _ in levels:
        offsets.append(prefix_sums(level.lengths) + level.starts()[..., :1] + before)
        before += len(level.columns)
    starts, stops = (torch.cat([ends.columns for ends in side]) for side in zip(*levels))
    return Tree(offsets, starts, stops, right.height)


def _picks(left: Runs, tree: Tree, b: int, h: int, chunk: int) -> Iterator[Picks]:
    """For some consecutive lines of the result at a time."""
    device, lines = left.offset.device, left.num_lines
    runs = left.offset.diff().expand(b, -1, -1).repeat_interleave(h // left.shape[1], 1).flatten()
    for begin, end in chunks_of(runs * len(tree.offsets) + 1, chunk):
        index = torch.arange(begin, end, device=device)
        batch, head = index // (h * lines), index // lines % h
        starts, stops = left.lines(batch[None, None] % left.shape[0], head * left.shape[1] // h, index % lines)
        line, (tree_batch, tree_heads, _) = starts.rows(), tree.offsets[0].shape
        batch, head = batch[line] % tree_batch, head[line] * tree_heads // h
        low, high = starts.columns.long() // tree.height, -(-stops.columns.long() // tree.height)
        spans = []
        for offset in tree.offsets[:-1]:  # what has no partner at either end is taken at this level
            inner_low = (low + low % 2).minimum(high)
            inner_high = (high - high % 2).maximum(inner_low)
            spans += [(offset, low, inner_low), (offset, inner_high, high)]
            low, high = inner_low // 2, inner_high // 2
        spans.append((tree.offsets[-1], low, high))
        first, last = (torch.stack([span[0][batch, head, span[side]] for span in spans], 1) for side in (1, 2))
        run, span = (first < last).nonzero(as_tuple=True)
        yield Picks(line[run], first[run, span], (last - first)[run, span], end - begin)


def _parts(picks: Picks, chunk: int) -> Iterator[Picks]:
    """Each takes about `chunk` runs from the tree, or is one line."""
    bounds = torch.searchsorted(picks.line, torch.arange(picks.lines + 1, device=picks.line.device))
    for begin, end in chunks_of(prefix_sums(picks.size)[bounds].diff(), chunk):
        own = slice(int(bounds[begin]), int(bounds[end]))
        yield Picks(picks.line[own] - begin, picks.first[own], picks.size[own], end - begin)


def _united(picks: Picks, tree: Tree, keys: int) -> tuple[Ragged, Ragged]:
    index = stretches(picks.first, picks.size)
    origins = (picks.line * (keys + 1))[repeated(picks.size, len(index))]
    taken = Intervals(origins + tree.starts.index_select(0, index), origins + tree.stops.index_select(0, index))
    return intervals.union(taken).to_lines((1, 1, picks.lines, keys))


def _refuse_at_once(left: Runs, right: Runs, tree: Tree, b: int, h: int, chunk: int) -> None:
    """If the result surely has too many entries, and would be united from too many runs as well."""
    if b * h * left.num_rows * right.num_keys <= MAX_SIZE:
        return
    keys_before, runs, entries = prefix_sums(tree.stops - tree.starts), 0, 0
    line_ends = torch.cat([offset.flatten() for offset in tree.offsets])
    for picks in _picks(left, tree, b, h, chunk):
        line_end = line_ends[torch.searchsorted(line_ends, picks.first, right=True)]
        keys = keys_before[line_end] - keys_before[picks.first]  # in the first line of each pick
        entries += int(keys.new_zeros(picks.lines).scatter_reduce_(0, picks.line, keys, "amax").sum())
        runs += int(picks.size.sum())
        if runs > MAX_SIZE:
            check_total("entries or more", entries)
