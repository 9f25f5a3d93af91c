"""Patterns given as a table of runs, or of blocks, for each line of rows."""

from torch import Tensor

from .. import Pattern
from ..arguments import check_integers, with_batch_and_heads
from ..checks import check_count, check_positive, first_wrong
from ..conversions import check_block_size, covered
from ..limits import check_total, index_work
from ..storage.runs import Runs, check_shape
from .tables import TABLE_BYTES


@index_work
def ranges(
    starts: Tensor, stops: Tensor, num_keys: int | None = None, *, height: int = 1, num_queries: int | None = None
) -> Pattern:
    """Each line of `height` queries attends to the keys from each of its `starts` up to, but without, its stop.

    `starts` and `stops` are `[L]`, `[L, R]` or `[b, h, L, R]`. Ranges may be empty, unordered or overlapping; a key
    counts once. There are `L * height` queries, unless `num_queries` cuts the last short, and as many keys by default.
    """
    starts, stops = check_integers("starts", starts), check_integers("stops", stops)
    if starts.shape != stops.shape:
        raise ValueError(f"starts and stops must have one shape, got {list(starts.shape)} and {list(stops.shape)}")
    if starts.device != stops.device:
        raise ValueError(f"starts is on {starts.device} but stops is on {stops.device}; move both to one device")
    first, last = (with_batch_and_heads("starts", t[:, None] if t.dim() == 1 else t) for t in (starts, stops))
    height = check_positive("height", height)
    m, n = _sizes(first, height, num_queries, num_keys)
    is_wrong = (starts < stops) & ((starts < 0) | (stops > n))
    if is_wrong.any():
        raise ValueError(
            f"{first_wrong('starts', starts, is_wrong)} and {first_wrong('stops', stops, is_wrong)}, but there are "
            f"{n} keys; clamp the ranges, or pass num_keys"
        )
    lines = -(-m // height)
    return Pattern._of(Runs.of_ranges(first[:, :, :lines], last[:, :, :lines], height, m, n))


@index_work
def blocks(
    indices: Tensor, block_size: int | tuple[int, int], *, num_queries: int | None = None, num_keys: int | None = None
) -> Pattern:
    """Each block of queries attends to the blocks of keys in its row of `indices`, `[L, K]` or `[b, h, L, K]`.

    A negative index means none, and a repeat counts once. `block_size` is an integer or `(height, width)`. There are
    `L * height` queries and as many keys, unless `num_queries` and `num_keys` say otherwise; they cut the last blocks.
    """
    indices = check_integers("indices", indices)
    table, (height, width) = with_batch_and_heads("indices", indices), check_block_size(block_size)
    m, n = _sizes(table, height, num_queries, num_keys)
    count = -(-n // width)
    if (is_wrong := indices >= count).any():
        raise ValueError(
            f"{first_wrong('indices', indices, is_wrong)}, but {n} keys make only {count} blocks of {width}; "
            "pass num_keys"
        )
    starts = table[:, :, : -(-m // height)].clamp(-1, count).long() * width
    return Pattern._of(Runs.of_ranges(starts, starts + width, height, m, n, known_width=width))


def _sizes(table: Tensor, height: int, num_queries: int | None, num_keys: int | None) -> tuple[int, int]:
    m = covered("num_queries", num_queries, table.shape[2], height)
    n = m if num_keys is None else check_count("num_keys", num_keys)
    check_shape(table.shape[0], table.shape[1], m, n)
    check_total("runs", table.numel(), table.device, TABLE_BYTES)
    return m, n
