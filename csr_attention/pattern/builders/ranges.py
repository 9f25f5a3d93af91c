"""Patterns given as a table of runs, or of blocks, for each line of rows."""

from typing import Any

from torch import Tensor

from ...runtime.private import unseen
from .. import Pattern, unmeasured
from ..arguments import check_integers, with_batch_and_heads
from ..checks import check_positive, first_wrong
from ..conversions import check_block_size, covered
from ..limits import check_total, index_work
from ..storage.runs import Runs, check_shape
from .tables import TABLE_BYTES, number_of_keys


def ranges(
    starts: Tensor,
    stops: Tensor,
    num_keys: int | None = None,
    *,
    height: int = 1,
    num_queries: int | None = None,
    check: bool = True,
) -> Pattern:
    """Each line of `height` queries attends to the keys from each of its `starts` up to, but without, its stop.

    `starts` and `stops` are `[L]`, `[L, R]` or `[b, h, L, R]`. Ranges may be empty, unordered or overlapping; a key
    counts once. There are `L * height` queries, unless `num_queries` cuts the last short, and as many keys by default.
    With `check=False`, ranges are cut to `num_keys`, and nothing waits for the GPU.
    """
    with unseen():
        starts, stops = check_integers("starts", starts), check_integers("stops", stops)
        if starts.shape != stops.shape:
            raise ValueError(f"starts and stops must have one shape, got {list(starts.shape)} and {list(stops.shape)}")
        if starts.device != stops.device:
            raise ValueError(f"starts is on {starts.device} but stops is on {stops.device}; move both to one device")
        height = check_positive("height", height)
        m, n = _sizes(_as_table(starts), height, num_queries, num_keys, check)
        if check:
            return _ranges(starts, stops, height, m, n)
        table = [_lines(_as_table(ends), height, m) for ends in (starts, stops)]
        return unmeasured.make(Pattern, "ranges", table, unmeasured.Form(m, n, n if starts.numel() else 0, height))


@index_work
def _ranges(starts: Tensor, stops: Tensor, height: int, m: int, n: int) -> Pattern:
    is_wrong = (starts < stops) & ((starts < 0) | (stops > n))
    if is_wrong.any():
        raise ValueError(
            f"{first_wrong('starts', starts, is_wrong)} and {first_wrong('stops', stops, is_wrong)}, but there are "
            f"{n} keys; clamp the ranges, or pass num_keys"
        )
    first, last = (_lines(_as_table(ends), height, m) for ends in (starts, stops))
    return Pattern._of(Runs.of_ranges(first, last, height, m, n))


def blocks(
    indices: Tensor,
    block_size: int | tuple[int, int],
    *,
    num_queries: int | None = None,
    num_keys: int | None = None,
    check: bool = True,
) -> Pattern:
    """Each block of queries attends to the blocks of keys in its row of `indices`, `[L, K]` or `[b, h, L, K]`.

    A negative index means none, and a repeat counts once. `block_size` is an integer or `(height, width)`. There are
    `L * height` queries and as many keys, unless `num_queries` and `num_keys` say otherwise; they cut the last blocks.
    With `check=False`, blocks past `num_keys` mean none too, and nothing waits for the GPU.
    """
    with unseen():
        indices = check_integers("indices", indices)
        table, (height, width) = with_batch_and_heads("indices", indices), check_block_size(block_size)
        m, n = _sizes(table, height, num_queries, num_keys, check)
        if check:
            return _blocks(indices, height, width, m, n)
        form = unmeasured.Form(m, n, min(table.shape[3] * width, n), height, width)
        return unmeasured.make(Pattern, "blocks", [_lines(table, height, m)], form)


@index_work
def _blocks(indices: Tensor, height: int, width: int, m: int, n: int) -> Pattern:
    count = -(-n // width)
    if (is_wrong := indices >= count).any():
        raise ValueError(
            f"{first_wrong('indices', indices, is_wrong)}, but {n} keys make only {count} blocks of {width}; "
            "pass num_keys"
        )
    starts = _lines(with_batch_and_heads("indices", indices), height, m).clamp(-1, count).long() * width
    return Pattern._of(Runs.of_ranges(starts, starts + width, height, m, n, known_width=width))


def _as_table(ends: Tensor) -> Tensor:
    return with_batch_and_heads("starts", ends[:, None] if ends.dim() == 1 else ends)


def _lines(table: Tensor, height: int, rows: int) -> Tensor:
    lines = -(-rows // height)
    return table if lines == table.shape[2] else table[:, :, :lines]


def _sizes(table: Tensor, height: int, num_queries: int | None, num_keys: int | None, check: Any) -> tuple[int, int]:
    m = covered("num_queries", num_queries, table.shape[2], height)
    n = number_of_keys(num_keys, m, check)
    check_shape(table.shape[0], table.shape[1], m, n)
    check_total("runs", table.numel(), table.device, TABLE_BYTES)
    return m, n
