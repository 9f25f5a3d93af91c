"""The two tensors of `xformers.sparse`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import functional
from ...call import checks
from ...pattern import Pattern
from ...pattern.checks import check_count
from .. import blocks
from ..eager import bookkeeping
from .base import SparseTensor

__all__ = ["BlockSparseTensor", "SparseCSRTensor"]


class BlockSparseTensor(SparseTensor):
    """`[B, H, R * block, C * block]`, from `values` `[B, nnz, block, block]` and a `layout` `[H, R, C]`."""

    _structure: blocks.BlockLayout

    def __new__(cls, values: Tensor, layout: Tensor) -> "BlockSparseTensor":
        if checks.check_tensor("values", values).dim() != 4:
            raise ValueError(f"values must be [batch, blocks, block, block], got {list(values.shape)}")
        structure = blocks.BlockLayout(layout, values.shape[3])
        return cls._wrap(structure.check_values("values", values), structure, (len(values), *structure.shape))

    def _dense(self, values: Tensor) -> Tensor:
        return self._structure.to_dense(values)

    def _sampled(self, a: Tensor, b: Tensor) -> "BlockSparseTensor":
        return self._with(blocks.matmul(a, b, self._structure, "sdd"))

    def _times(self, dense: Tensor) -> Tensor:
        return blocks.matmul(self._data, dense, self._structure, "dsd")

    def _softmax(self, values: Tensor) -> Tensor:
        return blocks.softmax(values, self._structure)


class SparseCSRTensor(SparseTensor):
    """`shape` is `(B, M, N)`: `row_offsets` `[M + 1]` and `column_indices` `[nnz]` serve all of `values` `[B, nnz]`."""

    _structure: Pattern

    def __new__(
        cls, row_offsets: Tensor, column_indices: Tensor, values: Tensor, shape: Sequence[int]
    ) -> "SparseCSRTensor":
        if len(shape) != 3:
            raise ValueError(f"shape must be (batch, rows, columns), got {tuple(shape)}")
        batch, rows, columns = (check_count("shape", size) for size in shape)
        device = checks.check_tensor("values", values).device
        if checks.check_tensor("row_offsets", row_offsets, device).shape != (rows + 1,):
            raise ValueError(f"row_offsets must be [{rows + 1}] for {rows} rows, got {list(row_offsets.shape)}")
        pattern = Pattern(row_offsets, checks.check_tensor("column_indices", column_indices, device), columns)
        if column_indices.shape != (pattern.nnz,) or values.shape != (batch, pattern.nnz):
            raise ValueError(
                f"row_offsets ends at {pattern.nnz}, so column_indices must be [{pattern.nnz}] and values "
                f"[{batch}, {pattern.nnz}], got {list(column_indices.shape)} and {list(values.shape)}"
            )
        return cls._wrap(values, pattern, (batch, rows, columns))

    @classmethod
    def from_dense(cls, matrix: Tensor) -> "SparseCSRTensor":
        """The nonzeros of `matrix`, `[B, M, N]`, which must lie at the same places throughout the batch."""
        if checks.check_tensor("matrix", matrix).dim() != 3:
            raise ValueError(f"matrix must be [batch, rows, columns], got {list(matrix.shape)}; try matrix[None]")
        stored, pattern = _shared_pattern(matrix != 0)
        return cls._wrap(matrix[:, stored], pattern, matrix.shape)

    @property
    def _csr_row_offsets(self) -> Tensor:
        return self._structure.offset[0, 0]

    @property
    def _csr_column_indices(self) -> Tensor:
        return self._structure.columns[0, 0]

    @property
    def _csr_row_indices(self) -> Tensor:
        """The rows, longest first."""
        return self._csr_row_offsets.diff().argsort(descending=True, stable=True).int()

    def _dense(self, values: Tensor) -> Tensor:
        batch, rows, columns = self.shape
        places = self._structure.rows[0, 0].long() * columns + self._csr_column_indices
        return values.new_zeros(batch, rows * columns).index_add(1, places, values).view(self.shape)

    def transpose(self, dim0: int, dim1: int) -> "SparseCSRTensor":  # type: ignore[override]
        if {dim + 3 if dim < 0 else dim for dim in (dim0, dim1)} != {1, 2}:
            raise ValueError(f"only the last two dimensions can be transposed, got {dim0} and {dim1}")
        pattern = self._structure.transpose()
        return self._wrap(self._data[:, pattern.order], pattern, (len(self), *pattern.shape[2:]))

    def add(self, other: Any, *, alpha: Any = 1) -> "SparseCSRTensor":  # type: ignore[override]
        return self._with(torch.add(self._data, self._matching(other), alpha=alpha))

    def mul(self, other: Any) -> "SparseCSRTensor":  # type: ignore[override]
        is_scalar = isinstance(other, numbers.Real) or (isinstance(other, Tensor) and other.dim() == 0)
        return self._with(self._data * (other if is_scalar else self._matching(other)))

    def logical_and(self, other: Tensor) -> "SparseCSRTensor":  # type: ignore[override]
        dense = checks.check_tensor("other", other, self.device).to_dense()
        return self.from_dense(torch.logical_and(self.to_dense(), dense))

    __add__ = __radd__ = add  # type: ignore[assignment]
    __mul__ = __rmul__ = mul  # type: ignore[assignment]
    __and__ = __rand__ = logical_and  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func not in _METHODS:
            return super().__torch_function__(func, types, args, kwargs)
        first, *rest = args if isinstance(args[0], cls) else args[::-1]  # the binary ones commute
        return _METHODS[func](first, *rest, **(kwargs or {}))

    def _matching(self, other: Any) -> Tensor:
        if not self._same_pattern(other):
            raise NotImplementedError("both operands must be sparse, with one shape and pattern; use .to_dense()")
        return other.values()

    def _structure_on(self, device: torch.device) -> Pattern:
        return self._structure.to(device)

    # The batch shares one pattern, so to the operators it is the heads of one batch element.

    def _sampled(self, a: Tensor, b: Tensor) -> "SparseCSRTensor":
        _, rows, columns = self.shape
        if a.dim() != 3 or b.shape != (len(a), a.shape[2], columns) or a.shape[1] != rows:
            raise ValueError(
                f"a and b must be [batch, {rows}, k] and [batch, k, {columns}], got {list(a.shape)} and {list(b.shape)}"
            )
        return self._with(functional.sddmm(a[None], b.mT[None], self._structure)[0])

    def _times(self, dense: Tensor) -> Tensor:
        batch, _, columns = self.shape
        if dense.dim() != 3 or dense.shape[1] != columns or (batch != 1 and len(dense) not in (1, batch)):
            raise ValueError(f"the dense operand must be [{batch}, {columns}, any], got {list(dense.shape)}")
        return functional.spmm(self._data[None], self._structure, dense[None])[0]

    def _softmax(self, values: Tensor) -> Tensor:
        return functional.softmax(values[None], self._structure)[0]


@bookkeeping
def _shared_pattern(nonzero: Tensor) -> tuple[Tensor, Pattern]:
    stored = nonzero.any(0)
    if not (nonzero == stored).all():
        raise ValueError("matrix must have its nonzeros at the same places in every batch element")
    return stored, Pattern.from_dense(stored)


_METHODS: dict[Any, Any] = {
    getattr(owner, name): getattr(SparseCSRTensor, name)
    for owner in (torch, Tensor)
    for name in ("add", "mul", "logical_and", "transpose")
}
