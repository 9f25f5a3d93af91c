"""What makes `offset` and `columns` a pattern. No kernel reads indices that have not passed through here."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.gpus import runs_kernels
from .storage.cuda import copy_checked

MAX_SIZE = 2_000_000_000
"""The most rows, keys or entries in a pattern, over all its heads. It leaves int32 arithmetic room to round up."""


class Summary(NamedTuple):
    """What the host knows about a checked pattern."""

    nnz: int
    longest_row: int


def check_count(name: str, value: Any) -> int:
    """`value` as an int from 0 to `MAX_SIZE`."""
    is_int = isinstance(value, (int, torch.SymInt))  # asked first, as a trace cannot look for `__index__`
    if isinstance(value, bool) or not (is_int or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = value if is_int else operator.index(value)
    if not 0 <= count <= MAX_SIZE:
        raise ValueError(f"{name} must be between 0 and {MAX_SIZE:,}, got {count}")
    return count


def check_positive(name: str, value: Any) -> int:
    count = check_count(name, value)
    if count == 0:
        raise ValueError(f"{name} must be at least 1, got 0")
    return count


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def check_below(name: str, indices: Tensor, limit: int, meaning: str) -> None:
    """Refuses indices outside `0 .. limit - 1`. `meaning` says where the limit comes from."""
    if indices.numel():
        check_extremes(name, torch.stack(torch.aminmax(indices)).tolist(), limit, meaning)


def check_extremes(name: str, extremes: Sequence[int], limit: int, meaning: str) -> None:
    """The same, given the least index and the greatest."""
    least, greatest = extremes
    if least < 0 or greatest >= limit:
        wrong = least if least < 0 else greatest
        raise ValueError(f"{name} holds {wrong}, but its values must be at least 0 and below {meaning}, {limit}")


def check_layout(offset: Any, columns: Any) -> tuple[Tensor, Tensor]:
    """Checks all that can be seen without reading a value. Returns 3-D views with equal batch and head sizes."""
    for name, indices in (("offset", offset), ("columns", columns)):
        if not isinstance(indices, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(indices).__name__}; use torch.as_tensor({name})")
        if indices.dtype not in (torch.int32, torch.int64) or indices.layout != torch.strided:
            raise TypeError(f"{name} must be a dense int32 or int64 tensor, got {indices.dtype}; use {name}.long()")
    if offset.device != columns.device:
        raise ValueError(f"offset is on {offset.device} but columns is on {columns.device}; move both to one device")
    if offset.dim() != columns.dim() or offset.dim() not in (1, 3):
        raise ValueError(
            "offset and columns must both be 1-D, or [batch, heads, rows + 1] and [batch, heads, entries]; got "
            f"{list(offset.shape)} and {list(columns.shape)}. Pass x[None] for a pattern per head, "
            "x[:, None] for one per batch element"
        )
    if offset.dim() == 1:
        offset, columns = offset[None, None], columns[None, None]
    if offset.shape[2] == 0:
        raise ValueError("offset is empty; it needs one value per row plus one, starting at 0")
    if offset.shape[:2] != columns.shape[:2]:
        sizes = list(zip(offset.shape[:2], columns.shape[:2]))
        if any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"offset {list(offset.shape)} and columns {list(columns.shape)} differ in batch or heads; "
                "those sizes must be equal or 1"
            )
        leading = [b if a == 1 else a for a, b in sizes]
        offset, columns = offset.expand(*leading, -1), columns.expand(*leading, -1)
    return offset, columns


def check_size(offset: Tensor, columns: Tensor, num_keys: int) -> None:
    """Refuses a pattern that 32-bit indices cannot address, before anything is allocated."""
    count = offset.shape[0] * offset.shape[1]
    keys = min(count, offset.shape[1]) * (num_keys + 1)  # the batch may share them
    for name, size in (("offset", count * offset.shape[2]), ("columns", count * columns.shape[2]), ("num_keys", keys)):
        if size > MAX_SIZE:
            raise ValueError(
                f"{name} is too large: {size:,} over all heads, and the limit is {MAX_SIZE:,}; "
                "share one pattern between heads, or split the call by batch, heads or rows"
            )


def listed(offset: Tensor, columns: Tensor) -> Tensor:
    """`[b, h, E]`: True for the slots of `columns` that are entries, False for padding."""
    return torch.arange(columns.shape[2], dtype=offset.dtype, device=offset.device) < offset[..., -1:]


def checked_copies(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor, Summary]:
    """As `check_values`, but returns int32 copies. On CUDA it takes one host sync."""
    if runs_kernels(offset.device) and (summary := (check := copy_checked(offset, columns, num_keys)).summary()):
        return check.offset, check.columns, Summary(*summary)
    columns, summary = check_values(offset, columns, num_keys)  # on CUDA, only to name the fault
    offset, columns = (t.to(torch.int32, memory_format=torch.contiguous_format, copy=True) for t in (offset, columns))
    return offset, columns, summary


@torch.library.custom_op("csr_attention::checked_indices", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def checked_when_run(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    """`checked_copies` as an operator. Whatever a graph computes from its results has to wait for the checks."""
    check_size(offset, columns, num_keys)
    return checked_copies(offset, columns, num_keys)[:2]


@checked_when_run.register_fake
def _checked_shapes(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    return offset.new_empty(offset.shape, dtype=torch.int32), columns.new_empty(columns.shape, dtype=torch.int32)


def check_values(offset: Tensor, columns: Tensor, num_keys: int) -> tuple[Tensor, Summary]:
    """Reads every index. Returns `columns`, its padding zeroed if that was out of range."""
    if offset.numel() == 0:
        return columns, Summary(0, 0)
    lengths = offset.diff() if offset.shape[2] > 1 else offset
    spans = (offset, lengths, columns if columns.numel() else offset.new_zeros(1))
    extremes = [int(extreme) for span in spans for extreme in torch.aminmax(span)]
    least_offset, last_offset, shortest, longest, least_column, last_column = extremes
    start, nnz = int(offset[..., 0].max()), int(offset[..., -1].sum())

    if start != 0 or least_offset < 0 or shortest < 0 or last_offset > columns.shape[2]:
        raise ValueError(_offset_fault(offset, columns.shape[2]))
    if least_column < 0 or last_column >= num_keys:
        is_entry = listed(offset, columns)
        outside = is_entry & ((columns < 0) | (columns >= num_keys))
        if outside.any():
            raise ValueError(
                f"{first_wrong('columns', columns, outside)}, but there are {num_keys} keys; columns must be at least "
                "0 and below the number of keys (for a Pattern that is not square, pass num_keys)"
            )
        columns = columns * is_entry
    return columns, Summary(nnz, longest)


def _offset_fault(offset: Tensor, entries: int) -> str:
    if (offset[..., 0] != 0).any():
        return f"{first_wrong('offset', offset, offset[..., :1] != 0)}, but offset must start at 0 in every head"
    falls = torch.nn.functional.pad(offset[..., 1:] < offset[..., :-1], (1, 0))
    if falls.any():
        return f"{first_wrong('offset', offset, falls)}, less than the value before it; offset must never decrease"
    return f"{first_wrong('offset', offset, offset > entries)}, past the end of columns, which has {entries} entries"


def first_wrong(name: str, indices: Tensor, wrong: Tensor) -> str:
    """Names the first wrong place and its value, as in `columns[0, 1, 4] is 3`."""
    place = [int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax().cpu(), wrong.shape)]
    return f"{name}{place} is {int(indices[tuple(place)])}"
