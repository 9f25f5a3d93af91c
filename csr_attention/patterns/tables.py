"""Patterns in which each query chooses some keys."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..pattern import Pattern
from ..pattern.checks import MAX_SIZE, check_count
from ..pattern.entries import check_integers, check_total, with_batch_and_heads


def top_k(indices: Tensor, num_keys: int | None = None) -> Pattern:
    """Each query attends to the keys in its row of `indices`, `[M, k]` or `[b, h, M, k]`.

    A negative index means none. Rows come out sorted and without repeats. `columns` keeps `M * k` slots a head,
    so no shape depends on a value and `torch.compile` can trace this. `num_keys=None` means `M`.
    """
    table = with_batch_and_heads("indices", check_integers("indices", indices))
    b, h, m, k = table.shape
    num_keys = m if num_keys is None else check_count("num_keys", num_keys)
    check_total("slots", b * h * m * (k + 1))
    if table.dtype != torch.int32:
        table = table.clamp(-1, MAX_SIZE).int()  # too large stays too large
    if table.numel() == 0:
        return Pattern(table.new_zeros(b, h, m + 1), table.new_zeros(b, h, 0), num_keys)
    offset, columns = _compacted(table.contiguous().sort().values)
    try:
        return Pattern(offset, columns, num_keys)
    except ValueError:
        if (greatest := int(indices.max() if isinstance(indices, Tensor) else table.max())) < num_keys:
            raise
        raise ValueError(f"indices holds {greatest}, but there are {num_keys} keys; pass num_keys") from None


def _compacted(table: Tensor) -> tuple[Tensor, Tensor]:
    """`offset` and `columns` for the distinct keys in each sorted row."""
    b, h, m, k = table.shape
    keep = table >= 0
    keep[..., 1:] &= table[..., 1:] != table[..., :-1]
    # One scan through all heads: a GPU scans a few long rows far more slowly.
    rank = keep.flatten().cumsum(0, dtype=torch.int32).view(b, h, m, k)
    before_head = rank[..., :1, 0] - keep[..., :1, 0].int()
    offset = pad(rank[..., -1] - before_head, (1, 0))
    # What is dropped lands in one of `m` spare slots in front, so that rows do not contend for an address.
    spare = torch.arange(m, dtype=torch.int32, device=table.device)[:, None]
    slot = torch.where(keep, rank.add_(m - 1 - before_head[..., None]), spare)
    return offset, table.new_zeros(b, h, m * (k + 1)).scatter_(2, slot.flatten(2), table.flatten(2))[..., m:]
