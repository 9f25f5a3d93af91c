"""Adds or drops self loops without waiting for the device. The number of slots follows from the shapes."""

import torch
from torch import Tensor

from ..checks import listed
from ..scans import prefix_sums
from .csr import rows_of


def without_loops(offset: Tensor, columns: Tensor, *places: Tensor) -> list[Tensor]:
    """`offset` and `columns`, and the `places` of an origin if there is one."""
    slots = columns.shape[2]
    keep = listed(offset, columns) & (columns != rows_of(offset, slots))
    before = prefix_sums(keep, torch.int32)
    return [before.gather(2, offset.long()), *_moved(before[..., :-1].where(keep, slots), slots, columns, *places)]


def with_loops(offset: Tensor, columns: Tensor, *places: Tensor) -> list[Tensor]:
    (b, h, old), count, device = columns.shape, offset.shape[2] - 1, offset.device
    rows, is_entry, slots = rows_of(offset, old), listed(offset, columns), old + count
    lacks_loop = prefix_sums(is_entry & (columns == rows), torch.int32).gather(2, offset.long()).diff() == 0
    added = prefix_sums(lacks_loop, torch.int32)
    offset, own = offset + added, torch.arange(count, dtype=torch.int32, device=device).expand(b, h, count)
    shifted = torch.arange(old, dtype=torch.int32, device=device) + added.gather(2, rows.long())
    to = torch.cat([shifted.where(is_entry, slots), (offset[..., 1:] - 1).where(lacks_loop, slots)], 2)
    grown = [torch.cat([columns, own], 2), *(torch.cat([each, torch.full_like(own, -1)], 2) for each in places)]
    return [offset, *_moved(to, slots, *grown)]


def _moved(to: Tensor, slots: int, columns: Tensor, *places: Tensor) -> list[Tensor]:
    """What is dropped lands in a spare slot at the end."""
    pairs = zip((columns, *places), (0, -1))
    moved = (t.new_full((*t.shape[:2], slots + 1), padding).scatter_(2, to.long(), t) for t, padding in pairs)
    return [t[..., :slots].clone(memory_format=torch.contiguous_format) for t in moved]
