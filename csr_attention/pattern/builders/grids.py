"""Patterns over a grid of any rank, whose cells are numbered in row-major order."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import Pattern, algebra
from ..checks import check_count, check_positive
from ..limits import check_rows, check_total, index_work
from ..storage.entries import Entries
from .positions import Device, between, resolved


@index_work
def neighborhood(
    shape: Sequence[int],
    size: int | Sequence[int],
    *,
    dilation: int | Sequence[int] = 1,
    border: Literal["shift", "clip", "wrap"] = "shift",
    device: Device = None,
) -> Pattern:
    """Each cell attends to a box around itself, `size` cells along each axis, `dilation` apart.

    An even size reaches one cell further back than ahead. At a border the box is shifted inward, as in
    Neighborhood Attention, or clipped, or wrapped around.
    """
    shape = _check_shape(shape)
    if border not in ("shift", "clip", "wrap"):
        raise ValueError(f"border must be 'shift', 'clip' or 'wrap', got {border!r}")
    axes = list(zip(shape, _per_axis("size", size, len(shape)), _per_axis("dilation", dilation, len(shape))))
    device = resolved(device)
    check_total("entries", math.prod(axis[0] * _most(*axis, border) for axis in axes), device)
    check_rows(max(math.prod(shape), *shape), device)
    lines = [_line(*axis, border, device) for axis in axes]
    table, keep = lines[0], lines[0] >= 0
    for line in lines[1:]:
        table = (table[:, None, :, None] * len(line) + line[:, None]).flatten(2).flatten(0, 1)
        keep = (keep[:, None, :, None] & (line >= 0)[:, None]).flatten(2).flatten(0, 1)
    columns = table.flatten() if keep.all() else table[keep]
    lengths = (lines[0] >= 0).sum(1)
    for line in lines[1:]:
        lengths = torch.outer(lengths, (line >= 0).sum(1)).flatten()
    return Pattern._of(Entries(lengths[None, None], columns, math.prod(shape)))


def _most(side: int, size: int, step: int, border: str) -> int:
    """The most neighbours that a cell has along one axis."""
    return min(size, side // math.gcd(side, step) if border == "wrap" else -(-side // step))


def _line(side: int, size: int, step: int, border: str, device: torch.device) -> Tensor:
    """`[side, k]`, int32: each cell's neighbours along one axis, ascending, with -1 for none."""
    k = _most(side, size, step, border)
    check_total("entries", side * k, device, 16)
    cell = torch.arange(side, device=device)[:, None]
    slot = torch.arange(k, device=device)
    if border == "wrap":
        return ((cell + (slot - size // 2) * step) % max(side, 1)).int().sort().values
    # Cells `step` apart form a line of their own, `count` long, on which the box starts at `first`.
    phase, first = cell % step, cell // step - size // 2
    count = (side - 1 - phase) // step + 1
    if border == "shift":
        first = torch.minimum(first, count - size).clamp(min=0)
    place = first.clamp(min=0) + slot
    return torch.where(place < torch.minimum(first + size, count), phase + place * step, -1).int()


@index_work
def axial(shape: Sequence[int], *, axis: int | None = None, causal: bool = False, device: Device = None) -> Pattern:
    """Each cell attends along the lines through it: along every axis, or along `axis`; with `causal`, only back."""
    shape = _check_shape(shape)
    if axis is not None and not (hasattr(axis, "__index__") and -len(shape) <= axis < len(shape)):
        raise ValueError(f"axis must be one of the {len(shape)} axes of shape, got {axis!r}")
    n, device = math.prod(shape), resolved(device)
    axes = range(len(shape)) if axis is None else [axis % len(shape)]
    check_total("entries", n + n * sum(shape[along] - 1 for along in axes) // (2 if causal else 1), device)
    cell = torch.arange(check_rows(n, device), device=device)[None, None]
    parts = []
    for along in axes:
        side, step = max(shape[along], 1), max(math.prod(shape[along + 1 :]), 1)
        first = cell - cell // step % side * step
        parts.append(between(first, cell if causal else first + (side - 1) * step, n, step))
    return Pattern._of(algebra.union(*parts) if len(parts) > 1 else parts[0])


def _check_shape(shape: Any) -> list[int]:
    if not isinstance(shape, Sequence) or len(shape) == 0:
        raise TypeError(f"shape must list the grid's sizes, such as (32, 32), got {shape!r}")
    sizes = [check_count("each size in shape", side) for side in shape]
    check_total("rows", math.prod(sizes))
    return sizes


def _per_axis(name: str, value: Any, rank: int) -> list[int]:
    values = value if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be an integer or one for each of the {rank} axes, got {value!r}")
    return [check_positive(name, each) for each in values]
