"""Indexing of captured tensors in plain PyTorch: negative indices wrap, and others out of range read 0."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def read(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """By indices of the first dimensions, which broadcast."""
    if not indices:
        return tensor.reshape(())
    inside, safe = _in_range(tensor.shape, indices)
    if 0 in tensor.shape[: len(indices)]:
        return tensor.sum(list(range(len(indices)))).to(tensor.dtype).expand(inside.shape + tensor.shape[len(safe) :])
    if tensor.dim() == len(indices) and tensor.is_contiguous():  # quicker, most of all in the backward
        values = tensor.view(-1).index_select(0, _flat(tensor.shape, safe).flatten()).view(inside.shape)
    else:
        values = tensor[tuple(index[None] for index in safe)][0]  # torch would ask a scalar index for its value
    return torch.where(inside[(..., *[None] * (tensor.dim() - len(indices)))], values, values.new_zeros(()))


def add_reads(total: Tensor, indices: Sequence[Tensor], values: Tensor) -> None:
    """The reverse of `read`, into a contiguous tensor."""
    if not indices:
        total.add_(values.sum())
    elif total.numel():
        inside, safe = _in_range(total.shape, indices)
        values = torch.where(inside, values.sum_to_size(inside.shape), 0).to(total.dtype)
        total.view(-1).index_add_(0, _flat(total.shape, safe).flatten(), values.flatten())


def item(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]` for any index that torch takes, of which the integer scalars go through `read`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    places = [place for place, part in enumerate(parts) if is_scalar_index(part)]
    if not places:
        return tensor[index]
    dims = _dims(parts, tensor.dim())
    leading = tensor.movedim([dims[place] for place in places], list(range(len(places))))
    rest = tuple(part for place, part in enumerate(parts) if place not in places)
    return read(leading, [parts[place].long() for place in places])[rest]


def is_scalar_index(part: Any) -> bool:
    if not isinstance(part, Tensor) or part.dim() > 0 or part.dtype == torch.bool:
        return False
    if part.is_floating_point():
        raise TypeError("a tensor is indexed with a value that is not an integer; use .long()")
    return True


def _flat(shape: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    flat = indices[0]
    for size, index in zip(shape[1:], indices[1:]):
        flat = flat * size + index
    return flat


def _dims(parts: Sequence[Any], rank: int) -> list[int]:
    """The dimension at which each part of an index starts."""
    named = sum(part is not None and part is not Ellipsis for part in parts)
    if named > rank:
        raise IndexError(f"too many indices for a captured tensor of {rank} dimensions")
    dims = [0]
    for part in parts:
        dims.append(dims[-1] + (rank - named if part is Ellipsis else part is not None))
    return dims


def _in_range(sizes: Sequence[int], indices: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    wrapped = [torch.where(index < 0, index + size, index) for size, index in zip(sizes, indices)]
    safe = [index.clamp(0, max(size - 1, 0)) for size, index in zip(sizes, wrapped)]
    inside = safe[0] == wrapped[0]
    for own, index in zip(safe[1:], wrapped[1:]):
        inside = inside & (own == index)
    return inside, safe
