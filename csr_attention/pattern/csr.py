"""Index arithmetic on checked `[b, h, M + 1]` offsets and `[b, h, E]` columns, on any device, with no host sync."""

import torch
from torch import Tensor

from .checks import listed


def segment_lengths(offset: Tensor, entries: int) -> Tensor:
    """`[b, h, M + 1]`: the length of each row, then of the head's padding."""
    return offset.diff(append=offset.new_full((*offset.shape[:2], 1), entries))


def rows_of(offset: Tensor, entries: int) -> Tensor:
    """`[b, h, E]`: each entry's row, and 0 for padding."""
    b, h, segments = offset.shape
    labels = torch.arange(segments, dtype=offset.dtype, device=offset.device) % max(segments - 1, 1)
    lengths = segment_lengths(offset, entries).flatten()
    return labels.repeat(b * h).repeat_interleave(lengths, output_size=b * h * entries).view(b, h, entries)


def transposed(offset: Tensor, columns: Tensor, num_keys: int, *, padded: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets and columns of the transpose, and each of its entries' position in the flattened source.

    One stable sort serves all heads, so the result is the same on every run. Padding stays at the end of its head.
    """
    b, h, entries = columns.shape
    every_key = torch.arange(b * h * (num_keys + 1), dtype=torch.int32, device=offset.device)
    if b * h == 1 and not padded:  # the same in a third of the launches, which on small graphs are the whole cost
        keys, source = columns.sort(stable=True)
        rows = torch.searchsorted(offset.view(-1)[1:], source.int(), right=True, out_int32=True)
        return torch.searchsorted(keys, every_key.view(1, 1, -1), out_int32=True), rows, source

    heads = torch.arange(b * h, dtype=torch.int32, device=offset.device).view(b, h, 1)
    keys = torch.where(listed(offset, columns), columns, num_keys) if padded else columns
    keys, source = (keys + heads * (num_keys + 1)).flatten().sort(stable=True)
    starts = torch.searchsorted(keys, every_key, out_int32=True).view(b, h, num_keys + 1)
    new_columns = rows_of(offset, entries).flatten()[source]
    return starts - heads * entries, new_columns.view(b, h, entries), source.view(b, h, entries)


def per_head(tensor: Tensor, heads: int) -> Tensor:
    """Repeats dimension 1, where consecutive heads share a value, so that it broadcasts against `heads`."""
    return tensor if tensor.shape[1] in (1, heads) else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


def unexpanded(tensor: Tensor) -> Tensor:
    """The view with size 1 along every dimension that `expand` stretched."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
