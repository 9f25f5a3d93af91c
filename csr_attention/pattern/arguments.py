"""Checks of the tensors that builders and conversions are given."""

from typing import Any

import torch
from torch import Tensor

from .storage.csr import unexpanded


def check_array(name: str, value: Any) -> Tensor:
    """`value` as a dense tensor; lists and arrays are converted."""
    if not isinstance(value, Tensor):
        try:
            array = torch.as_tensor(value)
            # A model built under `torch.device("meta")` still needs its pattern's values.
            value = torch.as_tensor(value, device="cpu") if array.is_meta else array
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor, an array or a list of numbers: {error}") from None
        return value if value.numel() else value.long()
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}; see Pattern.from_sparse")
    return value


def check_integers(name: str, value: Any) -> Tensor:
    """`value` as an int32 or int64 tensor."""
    tensor = check_array(name, value)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor if tensor.dtype in (torch.int32, torch.int64) else unexpanded(tensor).long().expand_as(tensor)


def with_batch_and_heads(name: str, matrix: Tensor) -> Tensor:
    """A 2-D or 4-D tensor as 4-D."""
    if matrix.dim() not in (2, 4):
        raise ValueError(
            f"{name} must be 2-D, or 4-D with batch and heads first; got {list(matrix.shape)}. For three "
            f"dimensions pass {name}[None] if the first is heads, {name}[:, None] if it is the batch"
        )
    return matrix[None, None] if matrix.dim() == 2 else matrix
