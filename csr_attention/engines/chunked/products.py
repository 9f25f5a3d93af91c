"""The three products over a chunk's cells, on tensors shaped as `Cells` has them. Each is one batch of matrices."""

import torch
from torch import Tensor


def batched(keys: Tensor) -> Tensor:
    """Copies keys whose matrices are not evenly spaced, once for all their products."""
    return keys.flatten(0, 2).view(keys.shape)


def dots(rows: Tensor, keys: Tensor) -> Tensor:
    return _by_head(torch.bmm(_by_group(rows, keys), keys.flatten(0, 2).mT), rows, keys)


def sum_over_keys(cells: Tensor, keys: Tensor) -> Tensor:
    return _by_head(torch.bmm(_by_group(cells, keys), keys.flatten(0, 2)), cells, keys)


def sum_over_rows(cells: Tensor, rows: Tensor, like_keys: Tensor) -> Tensor:
    cells, rows = _by_group(cells, like_keys).mT, _by_group(rows, like_keys)
    sums = cells * rows if rows.shape[1] == 1 else torch.bmm(cells, rows)
    return sums.view(*like_keys.shape[:4], -1)


def sum_over_sliding_rows(cells: Tensor, rows: Tensor, groups: int, step: int) -> Tensor:
    """`[keys, D]`, for one head, whose groups' keys each begin `step` after the last one's.

    A strip of every group's cells meets keys of its own, so the products add up in place. A sum for each group would be
    as many times larger as groups overlap.
    """
    cells, rows = cells.reshape(groups, -1, cells.shape[3]), rows.reshape(groups, -1, rows.shape[3])
    strips = cells.mT.split(step, 1)
    sums = rows.new_zeros(groups + len(strips) - 1, step, rows.shape[2])
    for first, strip in enumerate(strips):
        if strip.shape[1] == step:
            sums[first : first + groups].baddbmm_(strip, rows)
        else:  # torch would take these matrices one by one
            sums[first:, : strip.shape[1]].add_(torch.bmm(strip, rows))
    return sums.flatten(0, 1)[: (groups - 1) * step + cells.shape[2]]


def _by_group(tensor: Tensor, keys: Tensor) -> Tensor:
    """A matrix for each of the keys': the group's rows, of all the heads that share the key head."""
    (batch, heads, _, width), (_, kv_heads, groups, _, _) = tensor.shape, keys.shape
    if heads > kv_heads and groups > 1:
        tensor = tensor.reshape(batch, kv_heads, heads // kv_heads, groups, -1, width).transpose(2, 3)
    return tensor.reshape(batch * kv_heads * groups, -1, width)


def _by_head(matrices: Tensor, like: Tensor, keys: Tensor) -> Tensor:
    """The reverse of `_by_group`."""
    (batch, heads, rows, _), (_, kv_heads, groups, _, _) = like.shape, keys.shape
    if heads > kv_heads and groups > 1:
        matrices = matrices.view(batch, kv_heads, groups, heads // kv_heads, -1, matrices.shape[2]).transpose(2, 3)
    return matrices.reshape(batch, heads, rows, -1)
