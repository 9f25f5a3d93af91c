"""Checks runs that come from outside: a file, a pickle or an exported program."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..checks import check_count, check_layout, check_positive, check_size, check_values, first_wrong, listed
from .csr import rows_of
from .runs import Runs, check_shape


def checked_runs(
    offset: Any, starts: Any, stops: Any, height: Any, num_rows: Any, num_keys: Any, is_transpose: bool = False
) -> Runs:
    """Returns copies. Sizes are checked first, and then every value."""
    height = check_positive("height", height)
    m, n = check_count("num_queries", num_rows), check_count("num_keys", num_keys)
    if not all(isinstance(t, Tensor) and t.dim() == 3 for t in (offset, starts, stops)) or not (
        starts.shape == stops.shape and offset.shape == (*starts.shape[:2], -(-m // height) + 1)
    ):
        raise ValueError(
            f"starts and stops must both be [batch, heads, runs], and offset [batch, heads, lines + 1], with a line "
            f"for every {height:,} of the {m:,} rows"
        )
    check_shape(offset.shape[0], offset.shape[1], m, n)
    for bounds in (starts, stops):
        check_size(*check_layout(offset, bounds), n)
    check_values(offset, starts.new_zeros(1).expand_as(starts), 1)
    offset, is_run = offset.to(torch.int32, memory_format=torch.contiguous_format, copy=True), listed(offset, starts)
    starts, stops, line = starts.where(is_run, 0), stops.where(is_run, 0), rows_of(offset, starts.shape[2])
    is_wrong = (starts < 0) | (is_run & (stops <= starts)) | (stops > n)
    is_wrong[..., 1:] |= is_run[..., 1:] & (line.diff() == 0) & (starts[..., 1:] < stops[..., :-1])
    if is_wrong.any():
        raise ValueError(
            f"{first_wrong('starts', starts, is_wrong)} and {first_wrong('stops', stops, is_wrong)}, but the runs of a "
            f"line must hold keys and ascend without overlap, from 0 to the number of keys, {n}"
        )
    return Runs(offset, starts.int(), stops.int(), height, m, n, is_transpose=is_transpose)


def with_slots(runs: Runs, slots: Any) -> Runs:
    """Keeps the padding of a pattern that was made with `check=False`, which its per-entry tensors have too."""
    if not isinstance(slots, int) or not runs.num_slots < slots <= runs.num_rows * runs.num_keys:
        return runs
    return dataclasses.replace(runs, known_sizes=runs.sizes._replace(num_slots=slots))
