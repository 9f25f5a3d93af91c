"""Set operations, selection and joining, on entries. `operations` has checked that the parts are alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .limits import check_memory, check_rows, check_total
from .origin import Origin
from .scans import firsts
from .storage.entries import Entries
from .storage.protocol import Storage
from .storage.ragged import Ragged, from_cells
from .storage.stretches import as_positions, index_of_rows, stretches

_SORT_BYTES = 16
"""The least memory that comparing entries takes for each."""


def union(*parts: Ragged) -> Ragged:
    parts = _aligned(parts)
    check_memory("entries", sum(len(part.columns) for part in parts), parts[0].columns.device, _SORT_BYTES)
    cells = torch.cat([part.cells() for part in parts])
    return from_cells(_distinct(cells), parts[0].shape)


def without_repeats(entries: Ragged) -> Ragged:
    if entries.origin is None:
        return union(entries)
    cells, source = entries.cells().sort(stable=True)
    is_first = firsts(cells)
    origin = entries.origin.with_places(entries.origin.places[source[is_first]])
    return from_cells(cells[is_first], entries.shape)._replace(origin=origin)


def intersection(left: Ragged, right: Ragged) -> Ragged:
    return _filtered(left, right, keep_shared=True)


def difference(left: Ragged, right: Ragged) -> Ragged:
    return _filtered(left, right, keep_shared=False)


def _filtered(left: Ragged, right: Ragged, *, keep_shared: bool) -> Ragged:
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


def select(entries: Entries, origin: Origin | None, batch: Tensor, head: Tensor, rows: Tensor | range) -> Ragged:
    offset, device = entries.offset, entries.offset.device
    check_rows(len(batch) * len(head) * len(rows), device)
    lengths, index = index_of_rows(
        offset, entries.num_slots, batch[:, None, None], head[:, None], as_positions(rows, device)
    )
    every_slot = Ragged(offset, entries.columns, entries.num_keys, origin)
    return every_slot.rearranged(lengths, lambda values: values.flatten().index_select(0, index))


def stacked(parts: Sequence[Ragged], dim: int) -> Ragged:
    """Joins along the batch (0) or the heads (1). The other of the two broadcasts."""
    size = common_size(parts, 1 - dim)
    _check_spread(parts, [size * part.shape[dim] for part in parts])
    parts = [_spread(p, size, p.shape[1]) if dim else _spread(p, p.shape[0], size) for p in parts]
    return _joined(parts, dim, parts[0].num_keys)


def block_diagonal(parts: Sequence[Ragged]) -> Ragged:
    """Joins along the rows, each part's keys following those of the part before."""
    check_total("keys", sum(part.num_keys for part in parts))
    b, h = common_size(parts, 0), common_size(parts, 1)
    _check_spread(parts, [b * h] * len(parts))
    check_total("given edges", b * h * sum(part.origin.count for part in parts if part.origin))
    shifted, num_keys, given = [], 0, 0
    for part in parts:
        origin = part.origin and part.origin.shifted(given)
        shifted.append(_spread(part._replace(columns=part.columns + num_keys, origin=origin), b, h))
        num_keys, given = num_keys + part.num_keys, origin.count if origin else given
    return _joined(shifted, 2, num_keys)


def _joined(parts: Sequence[Ragged], dim: int, num_keys: int) -> Ragged:
    lengths, columns = torch.cat([p.lengths for p in parts], dim), torch.cat([p.columns for p in parts])
    origins, origin = [part.origin for part in parts if part.origin], None
    if len(origins) == len(parts):
        origin = Origin(torch.cat([each.places for each in origins]), max(each.count for each in origins))
    joined = Ragged(lengths, columns, num_keys, origin)
    if lengths.shape[:dim].numel() == 1:
        return joined
    starts, before = [], 0
    for part in parts:
        starts.append(part.starts() + before)
        before += len(part.columns)
    return joined.copied(torch.cat(starts, dim), lengths)


def without_self_loops(entries: Ragged) -> Ragged:
    return entries.where(entries.rows() % max(entries.num_keys, 1) != entries.columns)


def with_self_loops(entries: Ragged) -> Ragged:
    """Appends its own key to each row that lacks it. Other entries keep their order and their repeats."""
    is_missing = without_self_loops(entries._replace(origin=None)).lengths == entries.lengths
    lengths = entries.lengths + is_missing
    starts = entries._replace(lengths=lengths).starts()
    total, old = check_total("entries", int(lengths.sum())), stretches(starts, entries.lengths)
    grown = entries.rearranged(lengths, lambda values: values.new_full((total,), -1).index_put_((old,), values))
    grown.columns[(starts + entries.lengths)[is_missing]] = is_missing.nonzero()[:, 2].int()
    return grown


def _aligned(parts: Sequence[Ragged]) -> tuple[Ragged, ...]:
    """The parts, brought to one shape."""
    b, h = common_size(parts, 0), common_size(parts, 1)
    for part in parts:
        _check_spread([part], [b * h])
    return tuple(_spread(part, b, h) for part in parts)


def _check_spread(parts: Sequence[Ragged], heads: Sequence[int]) -> None:
    """Refuses the parts if together they are too large, once each is spread over its number of `heads`."""
    device = parts[0].columns.device
    check_rows(sum(count * part.shape[2] for part, count in zip(parts, heads)), device)
    entries = (len(part.columns) * count // max(part.shape[0] * part.shape[1], 1) for part, count in zip(parts, heads))
    check_total("entries", sum(entries), device)


def check_alike(parts: Sequence[Storage], *, same_matrix: bool) -> None:
    first = parts[0]
    for part in parts:
        if part.offset.device != first.offset.device:
            raise ValueError(f"the patterns are on {first.offset.device} and {part.offset.device}; move one with .to()")
        if same_matrix and part.shape[2:] != first.shape[2:]:
            raise ValueError(
                f"the patterns must have the same rows and keys, got shapes {first.shape} and {part.shape}; "
                "build them with the same size and num_keys"
            )


def common_size(parts: Sequence[Ragged | Storage], dim: int) -> int:
    sizes = sorted({part.shape[dim] for part in parts} - {1}) or [1]
    if len(sizes) > 1 and (dim == 0 or any(size == 0 or sizes[-1] % size for size in sizes)):
        rule = "head counts must divide the largest" if dim else "batch sizes must be equal or 1"
        raise ValueError(f"the patterns' {rule}, got {sizes}")
    return sizes[-1]


def _spread(entries: Ragged, b: int, h: int) -> Ragged:
    """Repeats shared batch elements and heads; consecutive heads share."""
    if entries.shape[:2] == (b, h):
        return entries
    head = torch.arange(h, device=entries.columns.device) * entries.shape[1] // max(h, 1)
    starts, lengths = (t[:, head].expand(b, -1, -1) for t in (entries.starts(), entries.lengths))
    return entries.copied(starts, lengths)
