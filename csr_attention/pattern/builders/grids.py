"""Patterns over a grid of any rank, whose cells are numbered in row-major order."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import Pattern, algebra
from ..checks import check_count, check_positive
from ..limits import check_rows, check_total, index_work
from ..storage import intervals, rectangles
from ..storage.ragged import Ragged
from ..storage.runs import RUN_BYTES, Runs
from .positions import Device, between, resolved

Axis = tuple[int, int, int]
"""Its side, and the size and the dilation of the box along it."""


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
    n, width, device = math.prod(shape), 1, resolved(device)
    while n and len(axes) > 1 and _is_whole(*axes[-1], border):  # the cells of such an axis act as one
        width *= axes.pop()[0]
    check_rows(max(n // width, *(side for side, _, _ in axes)), device)
    side, size, step = axes[-1]
    if n and step == 1 and min(side, size) * width > (4 if border == "wrap" else 2):
        box = _as_runs(axes, border, device)
    else:
        table = _table(axes, border, device)
        keep = table >= 0
        entries = Ragged(keep.sum(1)[None, None], table.flatten() if keep.all() else table[keep], n // width)
        if width == 1:
            return Pattern._of(entries)
        box = intervals.of_entries(entries, is_ascending=True)
    return Pattern._of(box if width == 1 else rectangles.enlarged(box, (width, width), n, n))


def _table(axes: Sequence[Axis], border: str, device: torch.device) -> Tensor:
    """`[cells, k]`, int32: each cell's neighbours, ascending, with -1 here and there for none."""
    check_total("entries", math.prod(axis[0] * _most(*axis, border) for axis in axes), device)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    for line in (_line(*axis, border, device) for axis in axes):
        # What is missing along either axis is made so negative that the sum is too.
        outer, inner = (table * len(line)).where(table >= 0, -len(line)), line.where(line >= 0, -len(table) * len(line))
        table = (outer[:, None, :, None] + inner[:, None]).clamp_(min=-1).flatten(2).flatten(0, 1)
    return table


def _as_runs(axes: Sequence[Axis], border: str, device: torch.device) -> Runs:
    """For each neighbour along the other axes, a run along the last, or two where it may wrap."""
    *others, (side, size, _) = axes
    n, count = math.prod(axis[0] for axis in axes), math.prod(_most(*axis, border) for axis in others)
    check_total("runs", n * count * (2 if border == "wrap" else 1), device, RUN_BYTES)
    first = torch.arange(side, device=device)[:, None] - size // 2
    if border == "wrap":
        first, size = first % side, min(size, side)
        first = torch.cat([first - side, first], 1)
    elif border == "shift":
        first = first.clamp(max=side - size).clamp(min=0)
    outer = _table(others, border, device).sort().values[:, None, :, None]
    starts, stops = (
        (outer * side + end.clamp(0, side).int()[:, None]).clamp_(min=0).reshape(1, 1, n, -1)
        for end in (first, first + size)
    )
    runs = Runs.of_table(starts, stops, 1, n, n)
    return runs if border == "shift" and all(axis[2] == 1 for axis in others) else runs.without_empty()


def _is_whole(side: int, size: int, step: int, border: str) -> bool:
    """Whether every cell attends to all of this axis."""
    return _most(side, size, step, border) == side and (border != "clip" or size >= 2 * side - 1)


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
    if n and len(axes) == 1 and math.prod(shape[axes[0] + 1 :]) == 1:
        side = shape[axes[0]]
        row = torch.arange(check_rows(n if causal else n // side, device), device=device).view(1, 1, -1, 1)
        starts, stops = (row - row % side, row + 1) if causal else (row * side, (row + 1) * side)
        return Pattern._of(Runs.of_table(starts, stops, 1 if causal else side, n, n))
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
