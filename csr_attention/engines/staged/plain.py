"""The stages in dense PyTorch operations, for devices that have neither cuSPARSE nor the CPU's sparse ones."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..sums import add_at
from . import cpu
from .matrix import Matrix

GATHERED = 1 << 24
"""The most elements that a product gathers at a time."""


def sddmm(values: Tensor, matrix: Matrix, a: Tensor, b: Tensor) -> None:
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    for rows, columns, part in _slabs(matrix, values, a.shape[1]):
        torch.sum(a.index_select(0, rows).mul_(b.index_select(0, columns)), 1, out=part)


def spmm(out: Tensor, matrix: Matrix, values: Tensor, dense: Tensor, *, skip_zeros: bool) -> None:
    out, dense = out.flatten(0, -2).zero_(), dense.flatten(0, -2)
    for rows, columns, part in _slabs(matrix, values, dense.shape[1]):
        terms = dense.index_select(0, columns).mul_(part[:, None])
        add_at(out, 0, rows, terms.masked_fill_(part[:, None] == 0, 0) if skip_zeros else terms)


def _slabs(matrix: Matrix, values: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The rows, columns and values of some entries at a time."""
    size = max(GATHERED // dim, 1)
    for number, (columns, part) in enumerate(zip(matrix.columns.split(size), values.view(-1).split(size))):
        entries = torch.arange(len(columns), dtype=matrix.offset.dtype, device=columns.device).add_(number * size)
        yield torch.searchsorted(matrix.offset, entries, right=True).sub_(1), columns, part


class _Rows(cpu.Rows):
    def sum(self, values: Tensor) -> Tensor:
        """Padding counts towards row 0, so it must hold 0."""
        batch, heads, _ = values.shape
        total = values.new_zeros(batch, heads, self.count)
        firsts = torch.arange(batch * heads, device=values.device).view(batch, *self.groups, 1) * self.count
        add_at(total.view(-1), 0, (self.index + firsts).flatten(), values.flatten())
        return total


softmax = partial(cpu.softmax, rows_of=_Rows)
softmax_backward = partial(cpu.softmax_backward, rows_of=_Rows)
