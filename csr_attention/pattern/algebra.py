"""Set operations, selection and joining, on `Entries`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import check_below
from .limits import check_memory, check_rows, check_total
from .origin import Origin
from .scans import firsts
from .storage.entries import Entries, check_array, check_integers, from_cells, runs

_SORT_BYTES = 16
"""The least memory that comparing entries takes for each."""


def union(*parts: Entries) -> Entries:
    parts = _aligned(parts)
    check_memory("entries", sum(len(part.columns) for part in parts), parts[0].columns.device, _SORT_BYTES)
    cells = torch.cat([part.cells() for part in parts])
    return from_cells(_distinct(cells), parts[0].shape)


def without_repeats(entries: Entries) -> Entries:
    if entries.origin is None:
        return union(entries)
    cells, source = entries.cells().sort(stable=True)
    is_first = firsts(cells)
    origin = entries.origin.with_places(entries.origin.places[source[is_first]])
    return from_cells(cells[is_first], entries.shape)._replace(origin=origin)


def intersection(left: Entries, right: Entries) -> Entries:
    return _filtered(left, right, keep_shared=True)


def difference(left: Entries, right: Entries) -> Entries:
    return _filtered(left, right, keep_shared=False)


def _filtered(left: Entries, right: Entries, *, keep_shared: bool) -> Entries:
    left, right = _aligned((left, right))
    check_memory("entries", max(len(left.columns), len(right.columns)), left.columns.device, _SORT_BYTES)
    cells, others = _distinct(left.cells()), _distinct(right.cells())
    others = torch.nn.functional.pad(others, (0, 1), value=-1)  # what a search past the end finds
    is_shared = others.index_select(0, torch.searchsorted(others[:-1], cells, out_int32=True)) == cells
    return from_cells(cells[is_shared == keep_shared], left.shape)


def _distinct(cells: Tensor) -> Tensor:
    """`cells` in ascending order, each once."""
    if (cells[1:] > cells[:-1]).all():
        return cells
    cells = cells.sort().values
    return cells[firsts(cells)]


def select(offset: Tensor, columns: Tensor, num_keys: int, origin: Origin | None, index: Any) -> Entries:
    """`pattern[index]`. It reads only the rows that it returns."""
    b, h, slots = columns.shape
    if not isinstance(index, tuple):
        if isinstance(index, int):
            raise TypeError(f"a Pattern is sliced by rows; for one row use pattern[[{index}]]")
        index = (index,) if index is Ellipsis else (slice(None), slice(None), index)
    if index and index[0] is Ellipsis:
        index = (slice(None),) * (5 - len(index)) + index[1:]
    if len(index) == 4 and isinstance(index[3], slice) and index[3] == slice(None):
        index = index[:3]
    if len(index) != 3:
        raise IndexError("index a Pattern as pattern[rows] or pattern[batch, heads, rows]; keys cannot be sliced")
    sizes = {"batch": b, "heads": h, "rows": offset.shape[2] - 1}
    batch, head, row = (_chosen(name, part, size, offset.device) for (name, size), part in zip(sizes.items(), index))
    check_rows(len(batch) * len(head) * len(row), offset.device)
    batch, head = batch[:, None, None], head[:, None]
    starts = offset[batch, head, row].long()
    lengths = offset[batch, head, row + 1] - starts
    every_slot = Entries(offset, columns.flatten(), num_keys, origin and origin.with_places(origin.places.flatten()))
    return every_slot.copied(starts + (batch * h + head) * slots, lengths)


def _chosen(name: str, index: Any, size: int, device: torch.device) -> Tensor:
    """The positions that a slice, an integer, a list of integers or a boolean mask picks out of `size`."""
    if isinstance(index, slice):
        picked = range(size)[index]
        return torch.arange(len(picked), device=device) * picked.step + picked.start
    name = f"the index of {name}"
    index = check_array(name, index).to(device)
    if index.dim() > 1 or (index.dtype == torch.bool and index.shape != (size,)):
        raise IndexError(f"{name} must be a slice, 1-D integers or {size} booleans, got shape {list(index.shape)}")
    check_rows(index.numel(), device)
    if index.dtype == torch.bool:
        return index.nonzero()[:, 0]
    index = check_integers(name, index).long().reshape(-1)
    index = torch.where((index < 0) & (index >= -size), index + size, index)
    try:
        check_below(name, index, size, "their number")
    except ValueError as error:
        raise IndexError(*error.args) from None
    return index


def stacked(parts: Sequence[Entries], dim: int) -> Entries:
    """Joins along the batch (0) or the heads (1). The other of the two broadcasts."""
    _check_alike(parts, same_matrix=True)
    size = _common_size(parts, 1 - dim)
    _check_spread(parts, [size * part.shape[dim] for part in parts])
    parts = [_spread(p, size, p.shape[1]) if dim else _spread(p, p.shape[0], size) for p in parts]
    return _joined(parts, dim, parts[0].num_keys)


def block_diagonal(parts: Sequence[Entries]) -> Entries:
    """Joins along the rows, each part's keys following those of the part before."""
    _check_alike(parts, same_matrix=False)
    check_total("keys", sum(part.num_keys for part in parts))
    b, h = _common_size(parts, 0), _common_size(parts, 1)
    _check_spread(parts, [b * h] * len(parts))
    check_total("given edges", b * h * sum(part.origin.count for part in parts if part.origin))
    shifted, num_keys, given = [], 0, 0
    for part in parts:
        origin = part.origin and part.origin.shifted(given)
        shifted.append(_spread(part._replace(columns=part.columns + num_keys, origin=origin), b, h))
        num_keys, given = num_keys + part.num_keys, origin.count if origin else given
    return _joined(shifted, 2, num_keys)


def _joined(parts: Sequence[Entries], dim: int, num_keys: int) -> Entries:
    lengths, columns = torch.cat([p.lengths for p in parts], dim), torch.cat([p.columns for p in parts])
    origins, origin = [part.origin for part in parts if part.origin], None
    if len(origins) == len(parts):
        origin = Origin(torch.cat([each.places for each in origins]), max(each.count for each in origins))
    joined = Entries(lengths, columns, num_keys, origin)
    if lengths.shape[:dim].numel() == 1:
        return joined
    starts, before = [], 0
    for part in parts:
        starts.append(part.starts() + before)
        before += len(part.columns)
    return joined.copied(torch.cat(starts, dim), lengths)


def without_self_loops(entries: Entries) -> Entries:
    _check_square(entries)
    return entries.where(entries.rows() % max(entries.num_keys, 1) != entries.columns)


def with_self_loops(entries: Entries) -> Entries:
    """Appends its own key to each row that lacks it. Other entries keep their order and their repeats."""
    is_missing = without_self_loops(entries._replace(origin=None)).lengths == entries.lengths
    lengths = entries.lengths + is_missing
    starts = entries._replace(lengths=lengths).starts()
    total, old = check_total("entries", int(lengths.sum())), runs(starts, entries.lengths)
    grown = entries.rearranged(lengths, lambda values: values.new_full((total,), -1).index_put_((old,), values))
    grown.columns[(starts + entries.lengths)[is_missing]] = is_missing.nonzero()[:, 2].int()
    return grown


def _check_square(entries: Entries) -> None:
    if entries.shape[2] != entries.num_keys:
        raise ValueError(f"self loops need a pattern with as many keys as rows, got shape {entries.shape}")


def _aligned(parts: Sequence[Entries]) -> tuple[Entries, ...]:
    """The parts, brought to one shape."""
    _check_alike(parts, same_matrix=True)
    b, h = _common_size(parts, 0), _common_size(parts, 1)
    for part in parts:
        _check_spread([part], [b * h])
    return tuple(_spread(part, b, h) for part in parts)


def _check_spread(parts: Sequence[Entries], heads: Sequence[int]) -> None:
    """Refuses the parts if together they are too large, once each is spread over its number of `heads`."""
    device = parts[0].columns.device
    check_rows(sum(count * part.shape[2] for part, count in zip(parts, heads)), device)
    entries = (len(part.columns) * count // max(part.shape[0] * part.shape[1], 1) for part, count in zip(parts, heads))
    check_total("entries", sum(entries), device)


def _check_alike(parts: Sequence[Entries], *, same_matrix: bool) -> None:
    first = parts[0]
    for part in parts:
        if part.columns.device != first.columns.device:
            raise ValueError(
                f"the patterns are on {first.columns.device} and {part.columns.device}; move one with .to()"
            )
        if same_matrix and part.shape[2:] != first.shape[2:]:
            raise ValueError(
                f"the patterns must have the same rows and keys, got shapes {first.shape} and {part.shape}; "
                "build them with the same size and num_keys"
            )


def _common_size(parts: Sequence[Entries], dim: int) -> int:
    sizes = sorted({part.shape[dim] for part in parts} - {1}) or [1]
    if len(sizes) > 1 and (dim == 0 or any(size == 0 or sizes[-1] % size for size in sizes)):
        rule = "head counts must divide the largest" if dim else "batch sizes must be equal or 1"
        raise ValueError(f"the patterns' {rule}, got {sizes}")
    return sizes[-1]


def _spread(entries: Entries, b: int, h: int) -> Entries:
    """Repeats shared batch elements and heads; consecutive heads share."""
    if entries.shape[:2] == (b, h):
        return entries
    head = torch.arange(h, device=entries.columns.device) * entries.shape[1] // max(h, 1)
    starts, lengths = (t[:, head].expand(b, -1, -1) for t in (entries.starts(), entries.lengths))
    return entries.copied(starts, lengths)
