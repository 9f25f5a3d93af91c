"""Operations on patterns however they are stored. Each stays in runs where it can, and else works on entries."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import algebra
from .indexing import parse_index
from .limits import check_rows, check_total
from .origin import Origin
from .storage import intervals, rectangles
from .storage.entries import Entries
from .storage.product import product
from .storage.protocol import Storage
from .storage.ragged import Ragged, from_csr
from .storage.runs import Runs, check_shape

Built = Runs | Ragged
SetOperation = Literal["union", "intersection", "difference"]


def ragged(storage: Storage, origin: Origin | None = None) -> Ragged:
    entries = storage.entries()
    is_padded = entries.summary.nnz < entries.columns.numel()
    return from_csr(entries.offset, entries.columns, entries.num_keys, origin, padded=is_padded)


def combined(operation: SetOperation, parts: Sequence[Storage]) -> Built:
    algebra.check_alike(parts, same_matrix=True)
    if not _is_mostly_runs(parts):
        return getattr(algebra, operation)(*map(ragged, parts))
    runs = list(map(_as_runs, parts))
    return intervals.combined(getattr(intervals, operation), runs, *(algebra.common_size(parts, dim) for dim in (0, 1)))


def multiplied(left: Storage, right: Storage) -> Runs:
    algebra.check_alike([left, right], same_matrix=False)
    if left.shape[3] != right.shape[2]:
        raise ValueError(
            f"a @ b needs a row of b for each key of a, got shapes {left.shape} and {right.shape}; "
            "build a with that num_keys, or transpose one"
        )
    b, h = (algebra.common_size([left, right], dim) for dim in (0, 1))
    check_shape(b, h, left.shape[2], right.shape[3])
    runs = _as_runs(left)
    return product(runs, runs if right is left else _as_runs(right), b, h)


def _as_runs(storage: Storage) -> Runs:
    """The set of keys that each row lists."""
    return storage if isinstance(storage, Runs) else intervals.of_entries(ragged(storage), is_ascending=False)


def _is_mostly_runs(parts: Sequence[Storage]) -> bool:
    """Otherwise spelling out the runs takes no more than the entries that are there already."""
    return sum(part.num_slots * (1 if isinstance(part, Runs) else -1) for part in parts) > 0 or all(
        isinstance(part, Runs) for part in parts
    )


def ascending_runs(storage: Storage) -> Runs | None:
    """The same pattern as runs, or None if they cannot hold its order of entries or its repeats."""
    if isinstance(storage, Runs):
        return storage
    entries = ragged(storage)
    cells = entries.cells()
    return intervals.of_entries(entries, is_ascending=True) if (cells[1:] > cells[:-1]).all() else None


def joined(parts: Sequence[Storage], origins: Sequence[Origin | None], dim: int) -> Built:
    """Along the batch (0), the heads (1) or the diagonal (2)."""
    algebra.check_alike(parts, same_matrix=dim < 2)
    join = algebra.block_diagonal if dim == 2 else lambda each: algebra.stacked(each, dim)
    found = list(itertools.takewhile(bool, map(ascending_runs, parts))) if _is_mostly_runs(parts) else []
    device = parts[0].offset.device
    if len(runs := [part for part in found if part]) < len(parts):
        check_total("entries", sum(part.summary.nnz for part in parts), device)
        return join([ragged(part, origin) for part, origin in zip(parts, origins)])
    rows = [part.num_rows for part in runs]
    height = intervals.common_height(runs, *rows[:-1] if dim == 2 else ())
    check_rows(sum(part.shape[0] * part.shape[1] * -(-part.num_rows // height) for part in runs), device)
    check_total("runs", sum(intervals.check_runs(part, part.shape[0] * part.shape[1], height) for part in runs), device)
    starts, stops = (join(ends) for ends in zip(*(_lines(part, height) for part in runs)))
    return Runs.of_lines(starts, stops, height, sum(rows) if dim == 2 else rows[0])


def _lines(runs: Runs, height: int) -> tuple[Ragged, Ragged]:
    batch, head = (torch.arange(size, device=runs.offset.device) for size in runs.shape[:2])
    rows = torch.arange(0, runs.num_rows, height, device=runs.offset.device)
    return runs.lines(batch[:, None, None], head[:, None], rows // runs.height)


def select(storage: Storage, origin: Origin | None, index: Any) -> Built:
    """`pattern[index]`. It reads only the rows that it returns."""
    chosen = parse_index(index, storage.shape, storage.offset.device)
    return storage.select(*chosen) if isinstance(storage, Runs) else algebra.select(storage.entries(), origin, *chosen)


def one_head(storage: Storage, batch: int, head: int) -> Storage:
    """A view."""
    offset, *others = (t[batch : batch + 1, head : head + 1] for t in storage.tensors())
    if isinstance(storage, Runs):
        return Runs(offset, others[0], others[1], storage.height, storage.num_rows, storage.num_keys)
    return Entries(offset, others[0], storage.shape[3])


def without_repeats(storage: Storage, origin: Origin | None) -> Built:
    if isinstance(storage, Runs):
        return Runs(
            storage.offset.clone(), storage.starts, storage.stops, storage.height, *storage.shape[2:], storage.sizes
        )
    return algebra.without_repeats(ragged(storage, origin))


def without_self_loops(storage: Storage, origin: Origin | None) -> Built:
    check_square(storage)
    if isinstance(storage, Runs):
        return combined("difference", [storage, _band(storage, 0, 1)])
    return algebra.without_self_loops(ragged(storage, origin))


def with_self_loops(storage: Storage, origin: Origin | None) -> Built:
    """A new loop comes last in its row, which runs can hold only if the row lists no later key."""
    check_square(storage)
    if isinstance(storage, Runs):
        b, h, m, _ = storage.shape
        loops, later = _band(storage, 0, 1), _band(storage, 1, m)
        missing = intervals.combined(intervals.difference, [loops, storage], b, h)
        if missing.summary.nnz == 0:
            return without_repeats(storage, None)
        ahead = intervals.combined(intervals.intersection, [later, storage], b, h)
        if not ((missing.row_lengths() > 0) & (ahead.row_lengths() > 0)).any():
            return combined("union", [storage, loops])
    return algebra.with_self_loops(ragged(storage, origin))


def _band(like: Runs, first: int, stop: int) -> Runs:
    """Row `i` lists the keys from `i + first` up to `i + stop`."""
    m, device = like.num_rows, like.offset.device
    row = torch.arange(check_rows(m, device), device=device).view(1, 1, m, 1)
    return Runs.of_ranges(row + first, row + stop, 1, m, m)


def check_square(storage: Storage) -> None:
    if storage.shape[2] != storage.shape[3]:
        raise ValueError(f"self loops need a pattern with as many keys as rows, got shape {storage.shape}")


def equal(left: Storage, right: Storage) -> bool:
    if left.shape != right.shape or left.summary != right.summary:
        return False
    device = left.offset.device
    if isinstance(left, Runs) and isinstance(right, Runs):
        right = right.with_tensors(*(t.to(device) for t in right.tensors()))
        return intervals.combined(intervals.difference, [left, right], *left.shape[:2]).summary.nnz == 0
    return all(torch.equal(own, other.to(device)) for own, other in zip(ragged(left)[:2], ragged(right)[:2]))


def transposed(storage: Storage, origin: Origin | None) -> tuple[Entries | Runs, Tensor | None, Origin | None]:
    """With its order, unless that is spelled out on demand, and its origin."""
    if isinstance(storage, Runs):
        return rectangles.transposed(storage), None, None
    entries, order = storage.entries().transposed(with_order=True)
    if origin is not None and order is not None:
        origin = origin.with_places(origin.places.gather(2, order.view_as(entries.columns)))
    return entries, order, origin
