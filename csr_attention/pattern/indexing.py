"""Reads the index in `pattern[index]`."""

from typing import Any

import torch
from torch import Tensor

from .arguments import check_array, check_integers
from .checks import check_below
from .limits import check_rows
from .storage.stretches import as_positions


def parse_index(index: Any, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor | range]:
    """The chosen batch elements, heads and rows."""
    if not isinstance(index, tuple):
        if isinstance(index, int):
            raise TypeError(f"a Pattern is sliced by rows; for one row use pattern[[{index}]]")
        index = (index,) if index is Ellipsis else (slice(None), slice(None), index)
    if index and index[0] is Ellipsis:
        index = (slice(None),) * (5 - len(index)) + index[1:]
    if len(index) == 4 and isinstance(index[3], slice) and index[3] == slice(None):
        index = index[:3]
    if len(index) != 3:
        raise IndexError("index a Pattern as pattern[rows] or pattern[batch, heads, rows]; keys cannot be sliced")
    batch, head, rows = (_chosen(*part, device) for part in zip(("batch", "heads", "rows"), index, shape))
    return as_positions(batch, device), as_positions(head, device), rows


def _chosen(name: str, index: Any, size: int, device: torch.device) -> Tensor | range:
    """The positions that a slice, an integer, a list of integers or a boolean mask picks out of `size`."""
    if isinstance(index, slice):
        return range(size)[index]
    name = f"the index of {name}"
    index = check_array(name, index).to(device)
    if index.dim() > 1 or (index.dtype == torch.bool and index.shape != (size,)):
        raise IndexError(f"{name} must be a slice, 1-D integers or {size} booleans, got shape {list(index.shape)}")
    if index.dtype == torch.bool:
        return index.nonzero()[:, 0]
    check_rows(index.numel(), device)
    index = check_integers(name, index).long().reshape(-1)
    index = torch.where((index < 0) & (index >= -size), index + size, index)
    try:
        check_below(name, index, size, "their number")
    except ValueError as error:
        raise IndexError(*error.args) from None
    return index
