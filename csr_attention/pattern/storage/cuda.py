"""Kernels on bare CSR indices, for the work that a never-seen pattern needs. See kernels/pattern/."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import Kernel

THREADS, MOST_BLOCKS = 1024, 256
LARGE_SORT = 4_000_000
"""A sort of this many keys hides the host's work of starting the next."""
TABLE_WARPS, WIDEST_TABLE = 4, 2048

_TYPES = {torch.int16: "short", torch.int32: "int", torch.int64: "i64"}


class Csr(NamedTuple):
    patterns: int
    rows: int
    entries: int
    keys: int
    group: int = 1


@functools.cache
def index_kernel(
    name: str,
    offset_dtype: torch.dtype = torch.int32,
    column_dtype: torch.dtype = torch.int32,
    key_dtype: torch.dtype = torch.int32,
) -> Kernel:
    types = {"OFFSET_TYPE": offset_dtype, "COLUMN_TYPE": column_dtype, "SORT_KEY": key_dtype}
    return Kernel("pattern/indices.cu", name, {macro: _TYPES[dtype] for macro, dtype in types.items()}, (Csr,))


@functools.cache
def table_kernel(name: str, dtype: torch.dtype) -> Kernel:
    return Kernel("pattern/top_k.cu", name, {"INDEX_TYPE": _TYPES[dtype]})


def copy_checked(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor, int, int] | None:
    """Int32 copies, the number of entries and the longest row; or None if the indices are no pattern."""
    offset, columns = offset.contiguous(), columns.contiguous()
    copies = offset.new_empty(offset.shape, dtype=torch.int32), columns.new_empty(columns.shape, dtype=torch.int32)
    reports = _reports(copies[0], max(offset.numel(), columns.numel()))
    index_kernel("copy_checked", offset.dtype, columns.dtype)(
        offset.device, reports.shape[0] // 3, THREADS, csr=_sizes(offset, columns, num_keys),
        offset=offset, columns=columns, own_offset=copies[0], own_columns=copies[1], reports=reports,
    )  # fmt: skip
    longest, entries, faults = _read(reports)
    return None if any(faults) else (*copies, sum(entries), max(longest))


def transposed(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `csr.transposed`, but each source counts from the start of some head, not always the first."""
    b, h, entries = columns.shape
    # 16-bit keys sort in half the passes, which is worth sorting a few heads at a time if those are large.
    group = min(2**16 // (num_keys + 1), b * h)
    is_short = group == b * h or group * entries >= LARGE_SORT
    group, key_dtype = (max(group, 1), torch.int16) if is_short else (b * h, torch.int32)

    reports = _reports(offset, b * h * max(entries, num_keys + 1))
    launch, csr = (offset.device, reports.shape[0] // 3, THREADS), _sizes(offset, columns, num_keys, group)
    start, finish = (index_kernel(f"{step}_transpose", key_dtype=key_dtype) for step in ("start", "finish"))
    keys, rows = columns.new_empty(b * h * entries, dtype=key_dtype), columns.new_empty(b * h * entries)
    start(*launch, csr=csr, offset=offset, columns=columns, sort_keys=keys, rows=rows)
    keys, source = _sorted_in_runs(keys, group * entries)
    offset, columns = offset.new_empty(b, h, num_keys + 1), columns.new_empty(b, h, entries)
    finish(
        *launch, csr=csr, sorted_keys=keys, source=source, rows=rows, offset=offset, columns=columns, reports=reports
    )
    return offset, columns, source, max(_read(reports)[0])


def from_table(table: Tensor) -> tuple[Tensor, Tensor]:
    """`offset` and `columns` for the distinct non-negative keys in each row of `[b, h, M, k]`, ascending."""
    b, h, rows, width = table.shape
    table = table.contiguous()
    ordered, counts = table.new_empty(table.shape, dtype=torch.int32), table.new_empty(b, h, rows, dtype=torch.int32)
    launch = (table.device, -(-b * h * rows // TABLE_WARPS), 32 * TABLE_WARPS)
    sort_rows, pack_rows = (table_kernel(name, table.dtype) for name in ("sort_rows", "pack_rows"))
    sort_rows(*launch, table=table, rows=b * h * rows, width=width, sorted=ordered, counts=counts)
    offset = torch.nn.functional.pad(counts.cumsum_(2), (1, 0))  # the limit on slots leaves under 2^30 rows
    columns = ordered.new_zeros(b, h, rows * width)
    pack_rows(
        *launch, sorted=ordered, rows=b * h * rows, rows_per_pattern=rows, width=width, offset=offset, columns=columns
    )
    return offset, columns


def _sorted_in_runs(keys: Tensor, run: int) -> tuple[Tensor, Tensor]:
    if keys.shape[0] <= run:
        return keys.sort(stable=True)
    ordered, source = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int64)
    for part, *results in zip(keys.split(run), ordered.split(run), source.split(run)):
        torch.sort(part, stable=True, out=tuple(results))
    return ordered, source


def _read(reports: Tensor) -> tuple[list[int], list[int], list[int]]:
    """Every block's longest row, entries and faults."""
    values = reports.tolist()
    return values[::3], values[1::3], values[2::3]


def _sizes(offset: Tensor, columns: Tensor, num_keys: int, group: int = 1) -> Csr:
    b, h, entries = columns.shape
    return Csr(patterns=b * h, rows=offset.shape[2] - 1, entries=entries, keys=num_keys, group=group)


def _reports(like: Tensor, items: int) -> Tensor:
    """One for each block of a launch over `items`."""
    return like.new_empty(min(items // (2 * THREADS) + 1, MOST_BLOCKS) * 3)
