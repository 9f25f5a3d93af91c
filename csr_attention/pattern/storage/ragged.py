"""A pattern without its padding: the form in which patterns are built, combined and converted."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import listed
from ..limits import check_rows, check_total
from ..origin import Origin
from ..scans import prefix_sums, repeated
from .stretches import stretches


class Ragged(NamedTuple):
    """Indices known to be in range, in tensors that no caller holds."""

    lengths: Tensor  # [b, h, M]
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

    def where(self, keep: Tensor) -> "Ragged":
        """The entries for which `keep`, `[nnz]`, is True."""
        kept_before = prefix_sums(keep, torch.int32)
        starts = self.starts()
        lengths = kept_before[starts + self.lengths] - kept_before[starts]
        return self.rearranged(lengths.long(), lambda values: values[keep])

    def rearranged(self, lengths: Tensor, pick: Callable[[Tensor], Tensor]) -> "Ragged":
        """Rows of `lengths`, whose entries `pick` takes out of a tensor with one value for each of these."""
        origin = self.origin and self.origin.with_places(pick(self.origin.places))
        return Ragged(lengths.contiguous(), pick(self.columns), self.num_keys, origin)

    def copied(self, starts: Tensor, lengths: Tensor) -> "Ragged":
        """Rows that are stretches of these entries. `starts` broadcasts against `lengths`, `[b, h, M]`."""
        index = stretches(starts, lengths)
        return self.rearranged(lengths, lambda values: values.index_select(0, index))

    def to_csr(self) -> tuple[Tensor, Tensor]:
        """3-D int32 `offset` and `columns`, the shorter heads padded with zeros."""
        b, h = self.shape[:2]
        check_total("entries", len(self.columns))
        offset = prefix_sums(self.lengths, torch.int32)
        totals = offset[..., -1].flatten().tolist() if b * h != 1 else [len(self.columns)]
        slots = max(totals, default=0)
        check_total("entries", b * h * slots, offset.device)
        if b * h * slots == len(self.columns):
            return offset, self.columns.view(b, h, slots)
        heads = list(self.columns.split(totals))
        return offset, torch.nn.utils.rnn.pad_sequence(heads, batch_first=True).view(b, h, slots)


def from_csr(offset: Tensor, columns: Tensor, num_keys: int, origin: Origin | None = None, *, padded: bool) -> Ragged:
    """The entries of checked 3-D indices."""
    is_entry = listed(offset, columns) if padded else None
    slots = Ragged(offset, columns, num_keys, origin)
    return slots.rearranged(offset.diff().long(), lambda values: values[is_entry] if padded else values.flatten())


def from_cells(cells: Tensor, shape: tuple[int, int, int, int]) -> Ragged:
    """The inverse of `Ragged.cells`, for cells in ascending order."""
    b, h, m, n = shape
    check_rows(b * h * m, cells.device)
    bounds = torch.searchsorted(cells, torch.arange(b * h * m + 1, device=cells.device) * n)
    return Ragged(bounds.diff().view(b, h, m), (cells % max(n, 1)).int(), n)
