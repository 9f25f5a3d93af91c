"""A pattern stored as entries."""

import torch
from torch import Tensor

from ...runtime.gpus import runs_kernels
from ..checks import Summary
from ..limits import check_total
from . import csr, radix


class Entries:
    """A `Storage` in CSR: `offset`, `[b, h, M + 1]`, into `columns`, `[b, h, E]`, whose padding holds keys or zeros."""

    height = 1

    def __init__(
        self,
        offset: Tensor,
        columns: Tensor,
        num_keys: int,
        summary: Summary | None = None,
        bounds: Summary | None = None,
        may_repeat: bool = False,
        longest_column: int | None = None,
    ) -> None:
        self.offset, self.columns, self.num_keys = offset, columns, num_keys
        self._summary, self.bounds, self.may_repeat = summary, bounds, may_repeat
        self.longest_column = longest_column  # no key has more entries, if that happens to be known

    @property
    def shape(self) -> tuple[int, int, int, int]:
        b, h, segments = self.offset.shape
        return b, h, segments - 1, self.num_keys

    @property
    def summary(self) -> Summary:
        if self._summary is not None:
            return self._summary
        lengths = self.row_lengths()
        facts = torch.stack([self.offset[..., -1].sum(), lengths.max()]).tolist() if lengths.numel() else (0, 0)
        if self.bounds is None:
            self._summary = Summary(*facts)
        return Summary(*facts)

    @summary.setter
    def summary(self, found: Summary) -> None:
        self._summary = found

    @property
    def num_slots(self) -> int:
        return self.columns.shape[2]

    def tensors(self) -> tuple[Tensor, ...]:
        return self.offset, self.columns

    def with_tensors(self, offset: Tensor, columns: Tensor) -> "Entries":
        """The same entries, in copies of their tensors."""
        facts = self._summary, self.bounds, self.may_repeat, self.longest_column
        return Entries(offset, columns, self.num_keys, *facts)

    def line_lengths(self) -> Tensor:
        return self.offset.diff()

    row_lengths = line_lengths

    def entries(self, rows: range | None = None) -> "Entries":
        if rows is None:
            return self
        rows = range(self.shape[2])[rows.start : rows.stop]
        bounds = self.offset[..., rows.start : rows.start + len(rows) + 1]
        offset = bounds - bounds[..., :1]
        slot = torch.arange(int(offset[..., -1].max()) if offset.numel() else 0, device=offset.device)
        is_entry = slot < offset[..., -1:]
        return Entries(offset, self.columns.gather(2, (slot + bounds[..., :1]) * is_entry) * is_entry, self.num_keys)

    def transposed(self, *, with_order: bool) -> tuple["Entries", Tensor | None]:
        """Each key's rows, ascending, and if asked for, the `order` of `Pattern`. It does not wait for the device."""
        check_total("keys", self.shape[0] * self.shape[1] * (self.num_keys + 1))
        transpose = radix.transposed if runs_kernels(self.offset.device) else csr.transposed
        offset, columns, order = transpose(
            self.offset.contiguous(), self.columns.contiguous(), self.num_keys, with_order
        )
        if order is not None and self.shape[:2] == (1, 1):
            order = order.flatten()
        return Entries(offset, columns, self.shape[2]), order
