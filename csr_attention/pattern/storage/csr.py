"""Index arithmetic on offsets and columns, in plain torch."""

import torch
from torch import Tensor

from ..checks import listed
from ..limits import check_memory
from ..scans import repeated


def segment_lengths(offset: Tensor, entries: int) -> Tensor:
    """`[b, h, M + 1]`: the length of each row, then of the head's padding."""
    return offset.diff(append=offset.new_full((*offset.shape[:2], 1), entries))


def rows_of(offset: Tensor, entries: int) -> Tensor:
    """`[b, h, E]`: each entry's row, and 0 for padding."""
    b, h, segments = offset.shape
    labels = torch.arange(segments, dtype=offset.dtype, device=offset.device) % max(segments - 1, 1)
    segment = repeated(segment_lengths(offset, entries).flatten(), b * h * entries)
    return labels.repeat(b * h).index_select(0, segment).view(b, h, entries)


def transposed(
    offset: Tensor, columns: Tensor, num_keys: int, with_order: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The transpose's offsets and columns, and if asked for, each of its entries' slot in the source's head.

    One stable sort serves all heads, so the result is the same on every run. Padding stays at the end of its head.
    """
    b, h, entries = columns.shape
    check_memory("keys", b * h * num_keys, offset.device, 12)
    check_memory("entries", b * h * entries, offset.device, 20)
    heads = torch.arange(b * h, dtype=torch.int32, device=offset.device).view(b, h, 1)
    keys = torch.where(listed(offset, columns), columns, num_keys) + heads * (num_keys + 1)
    keys, source = keys.flatten().sort(stable=True)
    every_key = torch.arange(b * h * (num_keys + 1), dtype=torch.int32, device=offset.device)
    starts = torch.searchsorted(keys, every_key, out_int32=True).view(b, h, num_keys + 1) - heads * entries
    new_columns = rows_of(offset, entries).flatten()[source].view(b, h, entries)
    order = source.view(b, h, entries).sub_(heads * entries) if with_order else None
    return starts, new_columns, order


def per_head(tensor: Tensor, heads: int) -> Tensor:
    """Repeats dimension 1, where consecutive heads share a value, so that it broadcasts against `heads`."""
    return tensor if tensor.shape[1] in (1, heads) else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


def unexpanded(tensor: Tensor) -> Tensor:
    """The view with size 1 along every dimension that `expand` stretched."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
