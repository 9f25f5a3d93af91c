"""Cuts long rows, or long windows of tiles, into pieces, so that none of them holds up a launch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WHOLE = -1
"""The part number of a piece that is a whole segment."""


class Split(NamedTuple):
    pieces: Tensor  # [parts, 4] int32: segment, begin, end, part
    segments: Tensor  # the segments that were cut
    first_parts: Tensor  # and for each of them, its first part
    part_counts: Tensor


def length_limit(total: int, segments: int, longest: int, *, shortest: int, busy: int) -> int:
    """The longest segment to leave whole.

    It is four times the mean, which bounds the memory for parts by half that of the results; but fewer than `busy`
    segments count as that many, so that a few long ones still fill the GPU. The square root balances a piece's work
    against the merge's.
    """
    return max(shortest, 4 * total // max(segments, busy), math.isqrt(longest))


def split(begins: Tensor, ends: Tensor, limit: int) -> Split:
    """Cuts each range longer than `limit` into nearly equal pieces that are not."""
    segments = (ends - begins > limit).nonzero().flatten()
    begins, lengths = begins[segments].long(), (ends - begins)[segments].long()
    counts = (lengths + limit - 1) // limit
    first_parts = counts.cumsum(0) - counts
    owner = torch.repeat_interleave(counts)
    part = torch.arange(len(owner), device=owner.device)
    step, begin, length, count = part - first_parts[owner], begins[owner], lengths[owner], counts[owner]
    pieces = [segments[owner], begin + length * step // count, begin + length * (step + 1) // count, part]
    return Split(torch.stack(pieces, dim=1).int(), segments, first_parts, counts)
