"""Moves values between the edges that the user gave and a pattern's slots."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ..runtime.private import unseen
from .base import PatternBase
from .origin import Origin
from .storage.csr import per_head

Fill = Tensor | float


class Aligned(PatternBase):
    """The part of `Pattern` that carries per-edge values along."""

    def align(self, values: Tensor, *, dim: int = 0, fill: Fill = 0) -> Tensor:
        """One value for each of the `E` slots, from one for each edge as first given. Differentiable.

        Args:
            values: Along `dim`, in the order of the edges given to `from_edge_index`, `load` or `top_k`, whatever
                transposes, selections, joins and changes of loops or repeats came after. If `b` or `h` exceeds 1,
                the first two dimensions are `[b, h]`, and the default `dim` is the next.
            dim: The dimension that counts edges.
            fill: For added entries and padding: a number, or `[M, ...]`, a value for each row.
        """
        origin = self._required_origin()
        dim = _check_values(values, dim, self.shape[:2], origin.count, "given edge", self.device)
        fill = _check_fill(fill, values, dim, self.shape[2])
        if origin.is_order:
            return values.index_select(dim, self._kept("given places", lambda: origin.places[0, 0]))
        if fill.shape[dim] != 1:
            fill = _picked(fill, dim, self.rows)
        return _moved(values, dim, *self._kept("given places", lambda: _route(origin.places)), fill)

    def unalign(self, values: Tensor, *, dim: int = 0, fill: Fill = 0) -> Tensor:
        """The reverse of `align`: each given edge gets the value of its first slot, or `fill` if it has none."""
        origin = self._required_origin()
        dim = _check_values(values, dim, self.shape[:2], self.num_slots, "slot of the pattern", self.device)
        fill = _check_fill(fill, values, dim, 1)
        return _moved(values, dim, *self._kept("given slots", lambda: _route(origin.slots())), fill)

    def _required_origin(self) -> Origin:
        origin = self._find_origin()
        if origin is None:
            raise ValueError(
                "this pattern has no given order of edges; only from_edge_index, top_k and loaded edge lists "
                "give one, and |, &, - and @ lose it. Give values in the order of pattern.columns, or use "
                "pattern.gather"
            )
        return origin


def _route(index: Tensor) -> tuple[Tensor, Tensor]:
    """An index that is safe to read with, and where it was not -1."""
    return index.clamp(min=0), index >= 0


def _moved(values: Tensor, dim: int, index: Tensor, is_found: Tensor, fill: Tensor) -> Tensor:
    values = _picked(values, dim, index)
    return torch.where(_spread(is_found, values, dim), values, fill)


def _check_values(values: Any, dim: Any, heads: tuple[int, int], size: int, unit: str, device: torch.device) -> int:
    """The dimension, counted from 0, along which `values` has one of `size` values for each `unit`."""
    if not isinstance(values, Tensor) or values.layout != torch.strided:
        raise TypeError(f"values must be a dense tensor, got {type(values).__name__}; use torch.as_tensor(values)")
    if values.device != device:
        raise ValueError(f"values is on {values.device} but the pattern is on {device}; move one with .to()")
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    shape, (b, h) = list(values.shape), heads
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"dim is {dim}, but values has shape {shape}")
    along = dim % len(shape)
    if heads != (1, 1):
        along = 2 if dim == 0 else along
        fits = (
            len(shape) > along >= 2 and (b == 1 or shape[0] in (1, b)) and (shape[1] == 1 or shape[1] % max(h, 1) == 0)
        )
        if not fits:
            raise ValueError(
                f"values must start with the pattern's batch and heads, [{b}, {h}], and dim must come after them; "
                f"got shape {shape} and dim={dim}"
            )
    if shape[along] != size:
        raise ValueError(f"values must have one value for each {unit}, {size}, along dim {along}; got shape {shape}")
    return along


def _check_fill(fill: Any, values: Tensor, dim: int, rows: int) -> Tensor:
    """`fill` in the dtype and rank of `values`, with size 1 or `rows` along `dim`."""
    if not isinstance(fill, Tensor):
        if not isinstance(fill, numbers.Number):
            raise TypeError(f"fill must be a number or a tensor, got {type(fill).__name__}")
        if not (values.is_floating_point() or values.is_complex()) and fill % 1 != 0:  # type: ignore[operator]
            raise TypeError(f"fill is {fill}, which values of dtype {values.dtype} cannot hold")
        return values.new_full([1] * values.dim(), fill)  # type: ignore[arg-type]
    if not torch.can_cast(fill.dtype, values.dtype):
        raise TypeError(f"fill is {fill.dtype}, which values of dtype {values.dtype} cannot hold")
    if fill.dim() and fill.device != values.device:
        raise ValueError(f"fill is on {fill.device} but values is on {values.device}; move one with .to()")
    full = [*values.shape[:dim], rows, *values.shape[dim + 1 :]]
    shape = list(fill.shape)
    if len(shape) < len(full):
        shape = [1] * dim + shape + [1] * (len(full) - dim - len(shape))
    if len(shape) != len(full) or any(size != 1 and size != wanted for size, wanted in zip(shape, full)):
        raise ValueError(f"fill must be a number, or a tensor that broadcasts to {full}; got {list(fill.shape)}")
    return fill.to(values).reshape(shape)


def _picked(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """`values` at `index`, `[b, h, size]`, along `dim`. With nothing to pick from, zeros."""
    if values.shape[dim] == 0:
        values = values.sum(dim, keepdim=True, dtype=values.dtype)
    is_shared, index = index.shape[:2] == (1, 1), _spread(index, values, dim)
    if is_shared:
        return values.index_select(dim, index.flatten())
    shape = [
        other if size == 1 and d != dim else size for d, (size, other) in enumerate(zip(index.shape, values.shape))
    ]
    return values.expand(*shape[:dim], -1, *shape[dim + 1 :]).gather(dim, index.long().expand(shape))


def _spread(index: Tensor, values: Tensor, dim: int) -> Tensor:
    """`[b, h, size]` in a shape that broadcasts against `values`, with `size` along `dim`."""
    shape = [1] * values.dim()
    with unseen():
        if index.shape[:2] != (1, 1):
            index = index if values.shape[1] == 1 else per_head(index, values.shape[1])
            shape[:2] = index.shape[:2]
        shape[dim] = index.shape[2]
        return index.reshape(shape)
