"""Between patterns and the sparse matrices of torch and SciPy. A stored zero is an entry unless it is dropped."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..runtime.private import uncoalesced
from .base import PatternBase
from .checks import check_below, check_count, check_size, check_values
from .conversions import check_single
from .limits import check_memory, check_rows, check_total, index_work
from .optional import require
from .scans import distinct
from .storage.ragged import Ragged, from_cells, from_csr

Made = TypeVar("Made", bound=PatternBase)

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def from_sparse(cls: type[Made], matrix: Any, drop_zeros: bool) -> Made:
    if not isinstance(matrix, Tensor) or matrix.layout not in (torch.sparse_coo, *_COMPRESSED):
        raise TypeError("matrix must be a sparse torch tensor; see also Pattern.from_dense and Pattern.from_scipy")
    if matrix.dim() not in (2, 4) or matrix.dense_dim():
        raise ValueError(
            f"matrix must be [M, N] or [batch, heads, M, N], with no dense dimension; got {list(matrix.shape)} "
            f"with {matrix.dense_dim()} dense. Add a missing dimension with matrix.to_sparse_coo().unsqueeze(dim)"
        )
    matrix = matrix.detach()
    b, h, m, n = (1, 1, *matrix.shape)[-4:]
    check_rows(b * h * m, matrix.device)
    check_count("the number of keys", n)
    if matrix.layout == torch.sparse_csr:
        offset, columns = (t.reshape(b, h, t.shape[-1]) for t in (matrix.crow_indices(), matrix.col_indices()))
        if not drop_zeros:
            _check_covered((pattern := cls(offset, columns, n)).nnz, columns)
            return pattern
        entries, values = _checked(offset, columns, n), matrix.values().flatten()
    else:
        cells, values = _coordinates(matrix) if matrix.layout == torch.sparse_coo else _blocks(matrix)
        cells, position = distinct(cells)
        entries = from_cells(cells, (b, h, m, n))
        if drop_zeros:  # values stored for one position add up
            values = values.new_zeros(len(cells)).index_put_((position,), values, accumulate=True)
    return cls._of(entries.where(values != 0) if drop_zeros else entries)


def _coordinates(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The cells and values of a COO tensor."""
    coordinates, values = uncoalesced(matrix)
    cells = coordinates.new_zeros(len(values))
    for indices, size in zip(coordinates, matrix.shape):
        check_below("matrix.indices()", indices, size, "the size of their dimension")
        cells = cells * size + indices
    return cells, values


def _blocks(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The cells and values of a CSC, BSR or BSC tensor. Torch's own conversions trust the indices, and batch none."""
    by_rows = matrix.layout == torch.sparse_bsr
    b, h, m, n = (1, 1, *matrix.shape)[-4:]
    height, width = (1, 1) if matrix.layout == torch.sparse_csc else matrix.values().shape[-2:]
    view = matrix if by_rows else matrix.mT
    offset, others = (t.reshape(b, h, t.shape[-1]) for t in (view.crow_indices(), view.col_indices()))
    blocks = _checked(offset, others, n // width if by_rows else m // height)
    check_total("entries", len(blocks.columns) * height * width, matrix.device, 24)
    lines, count = blocks.rows(), max(blocks.shape[2], 1)
    head, line, other = lines // count, lines % count, blocks.columns.long()
    row, column = (line, other) if by_rows else (other, line)
    inside = torch.arange(height, device=row.device)[:, None] * n + torch.arange(width, device=row.device)
    corners = (head * m + row * height) * n + column * width
    return (corners[:, None, None] + inside).flatten(), matrix.values().flatten()


def _checked(offset: Tensor, columns: Tensor, num_keys: int) -> Ragged:
    """Compressed indices that neither library has checked."""
    check_size(offset, columns, num_keys)
    columns, summary = check_values(offset, columns, num_keys)
    _check_covered(summary.nnz, columns)
    return from_csr(offset, columns.to(torch.int32, copy=True), num_keys, padded=False)


def _check_covered(nnz: int, columns: Tensor) -> None:
    if nnz != columns.numel():
        raise ValueError(f"matrix stores {columns.numel()} indices, but its offsets cover {nnz}")


def to_sparse(entries: Ragged, values: Tensor, layout: torch.layout, block_size: Any) -> Tensor:
    """`values` is `[nnz]`."""
    if layout not in (torch.sparse_coo, *_COMPRESSED):
        raise ValueError(f"layout must be a sparse layout, such as torch.sparse_csr, got {layout!r}")
    if (layout in (torch.sparse_bsr, torch.sparse_bsc)) != (block_size is not None):
        raise ValueError("block_size is required for the layouts sparse_bsr and sparse_bsc, and for no other")
    if layout != torch.sparse_coo:
        check_single(entries, f"a tensor of layout {layout}")
    b, h, m, n = entries.shape
    if layout == torch.sparse_csc:
        check_memory("keys", n, values.device, 8)
    if block_size is not None and (m % block_size[0] or n % block_size[1]):
        raise ValueError(f"block_size {block_size} must divide the pattern's {m} rows and {n} keys")
    indices = _indices_of(entries)
    shape = entries.shape[-len(indices) :]
    matrix = torch.sparse_coo_tensor(indices, values.clone(), shape, check_invariants=False).coalesce()
    return matrix if layout == torch.sparse_coo else matrix.to_sparse(layout=layout, blocksize=block_size)


@index_work
def _indices_of(entries: Ragged) -> Tensor:
    """`[2, nnz]`, or `[4, nnz]` for several heads."""
    b, h, m, _ = entries.shape
    check_memory("entries", len(entries.columns), entries.columns.device, 32)
    rows = entries.rows()
    indices = [rows % max(m, 1), entries.columns.long()]
    if (b, h) != (1, 1):
        indices = [rows // max(h * m, 1), rows // max(m, 1) % max(h, 1), *indices]
    return torch.stack(indices)


def from_scipy(matrix: Any, drop_zeros: bool) -> Ragged:
    if not require("scipy.sparse", "Pattern.from_scipy").issparse(matrix):
        raise TypeError(f"matrix must be a SciPy sparse array, got {type(matrix).__name__}; see Pattern.from_dense")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must be 2-D, got shape {matrix.shape}")
    for size in matrix.shape:
        check_count("each size of matrix", size)
    check_rows(matrix.shape[0], torch.device("cpu"))
    check_total("entries", matrix.nnz, torch.device("cpu"), 12)
    if matrix.format == "csc":  # SciPy's conversions trust the indices
        _scipy_indices(matrix, matrix.shape[0])
    elif matrix.format == "bsr":
        _scipy_indices(matrix, matrix.shape[1] // matrix.blocksize[1])
    matrix = matrix.tocsr()
    entries = _scipy_indices(matrix, matrix.shape[1])
    return entries.where(torch.from_numpy(matrix.data[: len(entries.columns)] != 0)) if drop_zeros else entries


def _scipy_indices(matrix: Any, limit: int) -> Ragged:
    arrays = (matrix.indptr, matrix.indices[: matrix.indptr[-1]])
    offset, columns = (torch.from_numpy(array.astype(np.int64))[None, None] for array in arrays)
    return _checked(offset, columns, limit)


def to_scipy(entries: Ragged, values: Tensor) -> Any:
    """`values` is `[nnz]`."""
    check_single(entries, "a SciPy array")
    offset, columns = (t.flatten().cpu().numpy() for t in entries.to_csr())
    values = values.float() if values.dtype in (torch.float16, torch.bfloat16) else values  # SciPy has neither
    sparse = require("scipy.sparse", "Pattern.to_scipy")
    return sparse.csr_array((values.numpy(force=True), columns, offset), shape=entries.shape[2:], copy=True)


def listed_values(values: Any, listed: Tensor) -> Tensor:
    """`[nnz]` from one value per slot of a pattern, or ones."""
    if values is None:
        return torch.ones(int(listed.sum()), device=listed.device)
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor, got {type(values).__name__}")
    if values.shape not in (listed.shape, listed.shape[2:]):
        raise ValueError(
            f"values must hold one value per entry, {list(listed.shape[2:])} or {list(listed.shape)}, "
            f"got {list(values.shape)}"
        )
    if values.device != listed.device:
        raise ValueError(f"values is on {values.device} but the pattern is on {listed.device}; move one with .to()")
    return values.expand_as(listed)[listed]
