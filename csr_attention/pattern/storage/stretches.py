"""Lays stretches of evenly spaced numbers end to end, as one int32 tensor and with no other of its size."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..limits import check_total
from ..scans import cumsum_, prefix_sums


def stretches(starts: Tensor, lengths: Tensor, step: int = 1) -> Tensor:
    """`start, start + step, ...` for each start in turn. `starts` broadcasts against `lengths`."""
    starts, lengths = (t.flatten() for t in torch.broadcast_tensors(starts, lengths))
    places = prefix_sums(lengths)
    return _counted(starts, places[:-1], check_total("entries", int(places[-1]), starts.device), step)


def stretches_by_head(starts: Tensor, offset: Tensor, slots: int) -> Tensor:
    """`[b, h, slots]` from `[b, h, K]` starts, each counting on from its `offset`. What follows the last is undefined.

    It does not wait for the device.
    """
    b, h, _ = starts.shape
    places = offset[..., :-1] if b * h == 1 else offset[..., :-1] + head_numbers(starts) * slots
    return _counted(starts.flatten(), places.flatten(), b * h * slots, 1).view(b, h, slots)


def index_of_rows(offset: Tensor, slots: int, batch: Tensor, head: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """The lengths of the rows at these indices, and their entries' places in the flattened `[b, h, slots]`."""
    starts = offset[batch, head, row].long()
    lengths = offset[batch, head, row + 1] - starts
    return lengths, stretches(starts + (batch * offset.shape[1] + head) * slots, lengths)


def as_positions(index: Tensor | range, device: torch.device) -> Tensor:
    if isinstance(index, Tensor):
        return index
    return torch.arange(len(index), device=device) * index.step + index.start


def head_numbers(like: Tensor) -> Tensor:
    """`[b, h, 1]`, int64, counting through the batch."""
    b, h = like.shape[:2]
    return torch.arange(b * h, device=like.device).view(b, h, 1)


def _counted(starts: Tensor, places: Tensor, total: int, step: int) -> Tensor:
    """A running sum of steps, with a jump where each stretch begins. The jumps of empty stretches add up."""
    moves = torch.full((total + 1,), step, dtype=torch.int32, device=starts.device)
    moves.index_add_(0, places, pad(starts.sub(places, alpha=step), (1, 0), value=step).diff().int())
    return cumsum_(moves[:total])
