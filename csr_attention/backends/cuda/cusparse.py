"""SDDMM and SpMM through cuSPARSE, on CuPy's handle and bindings. Only SDDMM, which CuPy lacks, goes by ctypes."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ...pattern.checks import MAX_SIZE
from ..matrix import Matrix
from .dependencies import require
from .launch import current_stream, on_device, to_cupy

_PLAIN, _TRANSPOSED = 0, 1
_ROW_MAJOR = 2
_ZERO_BASED = 0
_INDEX_TYPES = {torch.int32: 2, torch.int64: 3}
_DATA_TYPES = {torch.float32: 0, torch.float64: 1}
_SDDMM_DEFAULT, _SPMM_COO_ALG2, _SPMM_CSR_ALG2 = 0, 2, 6
_ALIGNMENT = 16  # before CUDA 13.1, SpMM may go wrong on pointers aligned to less

_ONE_AND_ZERO = {torch.float32: (ctypes.c_float * 2)(1, 0), torch.float64: (ctypes.c_double * 2)(1, 0)}


def sddmm(matrix: Matrix, a: Tensor, b: Tensor) -> Tensor:
    b = matrix.make_room(b)
    values = a.new_zeros(matrix.columns.shape)  # cuSPARSE multiplies what is there by beta, which keeps a NaN
    with on_device(a.device), _Product(a) as product:
        sampled = product.csr(matrix.offset, matrix.columns, values, b.shape[0])
        args = product.arguments(_TRANSPOSED, product.dense(a), product.dense(b), sampled, _SDDMM_DEFAULT)
        library, size = _library(), ctypes.c_size_t()
        library.cusparseSDDMM_bufferSize(*args, ctypes.byref(size))
        library.cusparseSDDMM(*args, product.workspace(size.value))
    return values


def spmm(matrix: Matrix, values: Tensor, dense: Tensor, *, skip_zeros: bool) -> Tensor:
    columns, dense = matrix.columns, matrix.make_room(dense)
    if skip_zeros:  # point zeros at an added row of zeros, which needs no host sync
        columns = torch.where(values == 0, dense.shape[0], columns)
        dense = torch.nn.functional.pad(dense, (0, 0, 0, 1))
    out = dense.new_zeros(matrix.offset.shape[0] - 1, dense.shape[1])
    with on_device(dense.device), _Product(dense) as product:
        # The one CSR algorithm documented as deterministic is not, on CUDA 13.0.
        if torch.are_deterministic_algorithms_enabled():
            rows = torch.repeat_interleave(matrix.offset.diff(), output_size=columns.shape[0])
            sparse, algorithm = product.coo(rows, columns, values, out.shape[0], dense.shape[0]), _SPMM_COO_ALG2
        else:
            sparse, algorithm = product.csr(matrix.offset, columns, values, dense.shape[0]), _SPMM_CSR_ALG2
        args = product.arguments(_PLAIN, sparse, product.dense(dense), product.dense(out), algorithm)
        product.api.spMM(*args, product.workspace(product.api.spMM_bufferSize(*args)))
    return out


class _Product:
    """The descriptors of one product, and the arrays behind them, which live until it has been launched."""

    def __init__(self, like: Tensor) -> None:
        # The handle belongs to the thread, and backward runs on another, so it is fetched every time.
        self._handle = require("cupy").cuda.device.get_cusparse_handle()
        self.api = require("cupy_backends.cuda.libs.cusparse")
        self.api.setStream(self._handle, current_stream(like.device).ptr)
        self._like = like
        self._data_type = _DATA_TYPES[like.dtype]
        self._held: list[Any] = []
        self._descriptors: list[tuple[Any, int]] = []

    def __enter__(self) -> "_Product":
        return self

    def __exit__(self, *_: object) -> None:
        for destroy, descriptor in self._descriptors:
            destroy(descriptor)

    def dense(self, tensor: Tensor) -> int:
        rows, width = tensor.shape
        descriptor = self.api.createDnMat(rows, width, width, self._address(tensor), self._data_type, _ROW_MAJOR)
        self._descriptors.append((self.api.destroyDnMat, descriptor))
        return descriptor

    def csr(self, offset: Tensor, columns: Tensor, values: Tensor, width: int) -> int:
        height = offset.shape[0] - 1
        arrays, index_type = self._sparse_arrays(offset, columns, values, max(height, width))
        descriptor = self.api.createCsr(height, width, *arrays, index_type, index_type, _ZERO_BASED, self._data_type)
        self._descriptors.append((self.api.destroySpMat, descriptor))
        return descriptor

    def coo(self, rows: Tensor, columns: Tensor, values: Tensor, height: int, width: int) -> int:
        arrays, index_type = self._sparse_arrays(rows, columns, values, max(height, width))
        descriptor = self.api.createCoo(height, width, *arrays, index_type, _ZERO_BASED, self._data_type)
        self._descriptors.append((self.api.destroySpMat, descriptor))
        return descriptor

    def arguments(self, second_operation: int, first: int, second: int, result: int, algorithm: int) -> tuple[int, ...]:
        """What both products take before their workspace, for `result = first @ second`."""
        one = ctypes.addressof(_ONE_AND_ZERO[self._like.dtype])
        zero = one + self._like.element_size()
        return self._handle, _PLAIN, second_operation, one, first, second, zero, result, self._data_type, algorithm

    def workspace(self, size: int) -> int:
        self._held.append(self._like.new_empty(size, dtype=torch.uint8))
        return self._held[-1].data_ptr()

    def _sparse_arrays(self, rows: Tensor, columns: Tensor, values: Tensor, side: int) -> tuple[list[int], int]:
        if side * self._like.shape[1] > MAX_SIZE:  # cuSPARSE addresses dense operands in the type of the indices
            rows, columns = rows.long(), columns.long()
        return [columns.shape[0], *map(self._address, (rows, columns, values))], _INDEX_TYPES[columns.dtype]

    def _address(self, tensor: Tensor) -> int:
        if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self._held.append(to_cupy(tensor))
        return self._held[-1].data.ptr


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy of cuSPARSE that CuPy itself loaded."""
    library = ctypes.CDLL(require("cuda.pathfinder").load_nvidia_dynamic_lib("cusparse").abs_path)
    address, enum = ctypes.c_void_p, ctypes.c_int
    for function in (library.cusparseSDDMM, library.cusparseSDDMM_bufferSize):
        function.argtypes = [address, enum, enum, address, address, address, address, address, enum, enum, address]
        function.errcheck = _raise_on_failure
    return library


def _raise_on_failure(status: Any, *_: Any) -> Any:
    if status != 0:
        raise require("cupy_backends.cuda.libs.cusparse").CuSparseError(status)
    return status
