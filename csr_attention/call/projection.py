"""Edge terms that are a linear map of a few features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class EdgeProjection:
    """Stands for `linear(features, weight, bias)` split into heads, as `edge_key` or `edge_value`.

    That product is never stored, so memory grows with `E * F`. All three tensors get gradients.

    Args:
        features: `[E, F]` or `[B, E, F]`, in the order of the pattern's entries.
        weight: `[H * D, F]`, for the query's `H` heads.
        bias: `[H * D]`.
    """

    features: Tensor
    weight: Tensor
    bias: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.features, self.weight) if self.bias is None else (self.features, self.weight, self.bias)

    @property
    def learnt(self) -> Sequence[int]:
        """The places of the tensors that engines return gradients for."""
        return (0, 1) if self.bias is None else (0, 1, 2)

    def with_tensors(self, tensors: Sequence[Any]) -> "EdgeProjection":
        return EdgeProjection(*tensors)


def matrices_of(projection: EdgeProjection, heads: int, dtype: torch.dtype) -> Tensor:
    """`[H, D, F]`, with the bias as one more feature's weights."""
    weight, bias = projection.weight, projection.bias
    weight = weight if bias is None else torch.cat([weight, bias[:, None]], dim=1)
    return weight.to(dtype).reshape(heads, len(weight) // max(heads, 1), weight.shape[1])


def with_ones(projection: EdgeProjection, features: Tensor) -> Tensor:
    """Some of its features, as `matrices_of` takes them."""
    return features if projection.bias is None else torch.nn.functional.pad(features, (0, 1), value=1)


def spelled_out(projection: EdgeProjection, heads: int) -> Tensor:
    """The `[b, H, E, D]` that a checked projection stands for."""
    return torch.nn.functional.linear(*projection.tensors).unflatten(2, (heads, -1)).transpose(1, 2)
