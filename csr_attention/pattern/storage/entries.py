"""A pattern without its padding: the form in which patterns are built, combined and converted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import listed
from ..limits import check_rows, check_total
from ..origin import Origin
from ..scans import cumsum_, prefix_sums, repeated
from .csr import unexpanded


class Entries(NamedTuple):
    """Indices known to be in range, in tensors that no caller holds."""

    lengths: Tensor  # [b, h, M], int64
    columns: Tensor  # [nnz], int32, row after row
    num_keys: int
    origin: Origin | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        b, h, m = self.lengths.shape
        return b, h, m, self.num_keys

    def rows(self) -> Tensor:
        """`[nnz]`, int64: each entry's row, counted through all heads."""
        return repeated(self.lengths.flatten(), len(self.columns))

    def starts(self) -> Tensor:
        """`[b, h, M]`: where each row begins in `columns`."""
        return prefix_sums(self.lengths.flatten())[:-1].view_as(self.lengths)

    def cells(self) -> Tensor:
        """`[nnz]`, int64: each entry's position in the flattened dense mask."""
        return self.rows().mul_(self.num_keys).add_(self.columns)

    def where(self, keep: Tensor) -> "Entries":
        """The entries for which `keep`, `[nnz]`, is True."""
        kept_before = prefix_sums(keep, torch.int32)
        starts = self.starts()
        lengths = kept_before[starts + self.lengths] - kept_before[starts]
        return self.rearranged(lengths.long(), lambda values: values[keep])

    def rearranged(self, lengths: Tensor, pick: Callable[[Tensor], Tensor]) -> "Entries":
        """Rows of `lengths`, whose entries `pick` takes out of a tensor with one value for each of these."""
        origin = self.origin and self.origin.with_places(pick(self.origin.places))
        return Entries(lengths.contiguous(), pick(self.columns), self.num_keys, origin)

    def copied(self, starts: Tensor, lengths: Tensor) -> "Entries":
        """Rows that are stretches of these entries. `starts` broadcasts against `lengths`, `[b, h, M]`."""
        index = runs(starts, lengths)
        return self.rearranged(lengths, lambda values: values.index_select(0, index))

    def to_csr(self) -> tuple[Tensor, Tensor]:
        """3-D `offset` and `columns`, the shorter heads padded with zeros."""
        b, h = self.shape[:2]
        offset = prefix_sums(self.lengths)
        totals = offset[..., -1].flatten().tolist() if b * h != 1 else [len(self.columns)]
        slots = max(totals, default=0)
        check_total("entries", b * h * slots, offset.device)
        if b * h * slots == len(self.columns):
            return offset, self.columns.view(b, h, slots)
        heads = list(self.columns.split(totals))
        return offset, torch.nn.utils.rnn.pad_sequence(heads, batch_first=True).view(b, h, slots)


def from_csr(offset: Tensor, columns: Tensor, num_keys: int, origin: Origin | None = None, *, padded: bool) -> Entries:
    """The entries of checked 3-D indices."""
    is_entry = listed(offset, columns) if padded else None
    slots = Entries(offset, columns, num_keys, origin)
    return slots.rearranged(offset.diff().long(), lambda values: values[is_entry] if padded else values.flatten())


def from_cells(cells: Tensor, shape: tuple[int, int, int, int]) -> Entries:
    """The inverse of `Entries.cells`, for cells in ascending order."""
    b, h, m, n = shape
    check_rows(b * h * m, cells.device)
    bounds = torch.searchsorted(cells, torch.arange(b * h * m + 1, device=cells.device) * n)
    return Entries(bounds.diff().view(b, h, m), (cells % max(n, 1)).int(), n)


def runs(starts: Tensor, lengths: Tensor, step: int = 1) -> Tensor:
    """`start, start + step, ...` for each start in turn, as one int32 tensor and with no other of its size."""
    starts, lengths = torch.broadcast_tensors(starts, lengths)
    total = check_total("entries", int(lengths.sum()), starts.device)
    is_used = lengths > 0
    starts, lengths = starts[is_used], lengths[is_used]
    previous_end = torch.nn.functional.pad(starts + (lengths - 1) * step, (1, 0))[:-1]
    moves = torch.full((total,), step, dtype=torch.int32, device=starts.device)
    moves[prefix_sums(lengths)[:-1]] = (starts - previous_end).int()
    return cumsum_(moves)


def copied_runs(source: Tensor, starts: Tensor, lengths: Tensor, num_keys: int) -> Entries:
    """Entries in which each row is a stretch of `source`. `starts` broadcasts against `lengths`, `[b, h, M]`."""
    return Entries(lengths.contiguous(), source.index_select(0, runs(starts, lengths)).int(), num_keys)


def check_array(name: str, value: Any) -> Tensor:
    """`value` as a dense tensor; lists and arrays are converted."""
    if not isinstance(value, Tensor):
        try:
            array = torch.as_tensor(value)
            # A model built under `torch.device("meta")` still needs its pattern's values.
            value = torch.as_tensor(value, device="cpu") if array.is_meta else array
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor, an array or a list of numbers: {error}") from None
        return value if value.numel() else value.long()
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}; see Pattern.from_sparse")
    return value


def check_integers(name: str, value: Any) -> Tensor:
    """`value` as an int32 or int64 tensor."""
    tensor = check_array(name, value)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor if tensor.dtype in (torch.int32, torch.int64) else unexpanded(tensor).long().expand_as(tensor)


def with_batch_and_heads(name: str, matrix: Tensor) -> Tensor:
    """A 2-D or 4-D tensor as 4-D."""
    if matrix.dim() not in (2, 4):
        raise ValueError(
            f"{name} must be 2-D, or 4-D with batch and heads first; got {list(matrix.shape)}. For three "
            f"dimensions pass {name}[None] if the first is heads, {name}[:, None] if it is the batch"
        )
    return matrix[None, None] if matrix.dim() == 2 else matrix
