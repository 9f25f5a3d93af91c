"""Kernels on bare CSR indices, for the work that a never-seen pattern needs. See kernels/pattern/."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import Kernel

THREADS, MOST_BLOCKS = 1024, 256
LARGE_SORT = 4_000_000
"""A sort of this many keys hides the host's work of starting the next."""

TYPES = {torch.int16: "short", torch.int32: "int", torch.int64: "i64"}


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
    return Kernel("pattern/indices.cu", name, {macro: TYPES[dtype] for macro, dtype in types.items()}, (Csr,))


def copy_checked(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor, int, int] | None:
    """Int32 copies, the number of entries and the longest row; or None if the indices are no pattern."""
    offset, columns = offset.contiguous(), columns.contiguous()
    copies = offset.new_empty(offset.shape, dtype=torch.int32), columns.new_empty(columns.shape, dtype=torch.int32)
    reports = copies[0].new_empty(3 * _blocks(max(offset.numel(), columns.numel())))
    index_kernel("copy_checked", offset.dtype, columns.dtype)(
        offset.device, reports.shape[0] // 3, THREADS, csr=_sizes(offset, columns, num_keys),
        offset=offset, columns=columns, own_offset=copies[0], own_columns=copies[1], reports=reports,
    )  # fmt: skip
    summary = read_reports(reports)
    return summary and (*copies, *summary)


def transposed(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `csr.transposed`, but each source counts from the start of some head, not always the first."""
    b, h, entries = columns.shape
    # 16-bit keys sort in half the passes, which is worth sorting a few heads at a time if those are large.
    group = min(2**16 // (num_keys + 1), b * h)
    is_short = group == b * h or group * entries >= LARGE_SORT
    group, key_dtype = (max(group, 1), torch.int16) if is_short else (b * h, torch.int32)

    launch = offset.device, _blocks(b * h * max(entries, num_keys + 1)), THREADS
    csr = _sizes(offset, columns, num_keys, group)
    start, finish = (index_kernel(f"{step}_transpose", key_dtype=key_dtype) for step in ("start", "finish"))
    keys, rows = columns.new_empty(b * h * entries, dtype=key_dtype), columns.new_empty(b * h * entries)
    start(*launch, csr=csr, offset=offset, columns=columns, sort_keys=keys, rows=rows)
    keys, source = _sorted_in_runs(keys, group * entries)
    offset, columns = offset.new_empty(b, h, num_keys + 1), columns.new_empty(b, h, entries)
    finish(*launch, csr=csr, sorted_keys=keys, source=source, rows=rows, offset=offset, columns=columns)
    return offset, columns, source


def _sorted_in_runs(keys: Tensor, run: int) -> tuple[Tensor, Tensor]:
    if keys.shape[0] <= run:
        return keys.sort(stable=True)
    ordered, source = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int64)
    for part, *results in zip(keys.split(run), ordered.split(run), source.split(run)):
        torch.sort(part, stable=True, out=tuple(results))
    return ordered, source


def read_reports(reports: Tensor) -> tuple[int, int] | None:
    """The number of entries and the longest row, or None if a block met a fault. It waits for the device."""
    values = reports.tolist()
    return None if any(values[2::3]) else (sum(values[1::3]), max(values[::3]))


def _sizes(offset: Tensor, columns: Tensor, num_keys: int, group: int = 1) -> Csr:
    b, h, entries = columns.shape
    return Csr(patterns=b * h, rows=offset.shape[2] - 1, entries=entries, keys=num_keys, group=group)


def _blocks(items: int) -> int:
    return min(items // (2 * THREADS) + 1, MOST_BLOCKS)
