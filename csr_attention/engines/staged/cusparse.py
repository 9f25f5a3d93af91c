"""SDDMM and SpMM through cuSPARSE, on CuPy's handle and bindings. Only SDDMM, which CuPy lacks, goes by ctypes."""

import ctypes
import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ...pattern.checks import MAX_SIZE
from ...pattern.scans import repeated
from ...runtime.cache import Cache
from ...runtime.dependencies import require
from ...runtime.gpus import cupy_stream, on_device, stream_handle
from ...runtime.launch import to_cupy
from ...runtime.private import empty_strided
from .matrix import Matrix, avoiding_zeros, row_count

_PLAIN, _TRANSPOSED = 0, 1
_ROW_MAJOR = 2
_ZERO_BASED = 0
_INDEX_TYPES = {torch.int32: 2, torch.int64: 3}
_DATA_TYPES = {torch.float32: 0, torch.float64: 1}
_SDDMM_DEFAULT, _SPMM_COO_ALG2, _SPMM_CSR_ALG2 = 0, 2, 6
_IGNORES_OLD_VALUES = 12600  # the oldest cuSPARSE whose SDDMM was seen to drop a NaN that beta = 0 multiplies
_ALIGNMENT = 16  # before CUDA 13.1, SpMM may go wrong on pointers aligned to less
_WIDEST_STRIP = 1 << 18  # before CUDA 13.1 Update 1, SpMM gives zeros if its columns need over 65,535 blocks

_ONE_AND_ZERO: dict[torch.dtype, Any] = {
    torch.float32: (ctypes.c_float * 2)(1, 0),
    torch.float64: (ctypes.c_double * 2)(1, 0),
}

_PRODUCTS_KEPT = 64


class _PerThread(threading.local):
    """As are CuPy's handles; and a CUDA backward runs on a thread of its own."""

    def __init__(self) -> None:
        self.products: Cache[_Product] = Cache(_PRODUCTS_KEPT)


_per_thread = _PerThread()


def sddmm(values: Tensor, matrix: Matrix, a: Tensor, b: Tensor) -> None:
    with on_device(a.device):
        if _version() < _IGNORES_OLD_VALUES:
            values.zero_()
        _multiply(_SDDMM_DEFAULT, matrix.offset, matrix.columns, values, a, b)


def spmm(out: Tensor, matrix: Matrix, values: Tensor, dense: Tensor, *, skip_zeros: bool) -> None:
    rows, columns, algorithm = matrix.offset, matrix.columns, _SPMM_CSR_ALG2
    if skip_zeros:  # without first looking for a NaN, which would take a host sync
        columns, dense = avoiding_zeros(columns, values, dense)
    if torch.are_deterministic_algorithms_enabled():  # the CSR algorithm documented as such is not, on CUDA 13.0
        rows, algorithm = repeated(rows.diff(), columns.shape[0]), _SPMM_COO_ALG2
    with on_device(out.device):
        if out.shape[-1] <= _WIDEST_STRIP:
            _multiply(algorithm, rows, columns, values, out, dense)
            return
        for out_strip, strip in zip(out.split(_WIDEST_STRIP, -1), dense.split(_WIDEST_STRIP, -1)):
            product = out.new_empty(out_strip.shape)
            _multiply(algorithm, rows, columns, values, product, strip.contiguous())
            out_strip.copy_(product)


def _multiply(algorithm: int, rows: Tensor, columns: Tensor, values: Tensor, by_row: Tensor, by_key: Tensor) -> None:
    """Either product, of a sparse matrix and two dense ones that have a line for each of its rows and of its keys."""
    height, width, dim = row_count(by_row), row_count(by_key), by_row.shape[-1]
    if max(height, width) * dim > MAX_SIZE:  # cuSPARSE addresses dense operands in the type of the indices
        rows, columns = rows.long(), columns.long()
    sizes = (height, width, dim)
    key = (algorithm, rows.data_ptr(), columns.data_ptr(), columns.shape, columns.dtype, sizes, values.dtype)
    arrays = [to_cupy(t.clone() if t.data_ptr() % _ALIGNMENT else t) for t in (values, by_row, by_key)]
    addresses = [array.data.ptr for array in arrays]
    product = _per_thread.products.get(
        (values.device, *key), lambda: _Product(algorithm, rows, columns, addresses, sizes, values.dtype)
    )
    product.run(addresses, values.device)


class _Product:
    """The descriptors of one product. They hold only sizes and addresses, so they serve again with new values."""

    def __init__(
        self,
        algorithm: int,
        rows: Tensor,
        columns: Tensor,
        addresses: list[int],
        sizes: tuple[int, int, int],
        dtype: torch.dtype,
    ) -> None:
        self._handle = require("cupy").cuda.device.get_cusparse_handle()
        self._api = api = require("cupy_backends.cuda.libs.cusparse")
        self._is_spmm = algorithm != _SDDMM_DEFAULT
        height, width, dim = sizes
        data_type, index_type = _DATA_TYPES[dtype], _INDEX_TYPES[columns.dtype]
        arrays = (columns.shape[0], to_cupy(rows).data.ptr, to_cupy(columns).data.ptr, addresses[0])
        if algorithm == _SPMM_COO_ALG2:
            sparse = api.createCoo(height, width, *arrays, index_type, _ZERO_BASED, data_type)
        else:
            sparse = api.createCsr(height, width, *arrays, index_type, index_type, _ZERO_BASED, data_type)
        by_row = api.createDnMat(height, dim, dim, addresses[1], data_type, _ROW_MAJOR)
        by_key = api.createDnMat(width, dim, dim, addresses[2], data_type, _ROW_MAJOR)
        self._descriptors = sparse, by_row, by_key
        for destroy, descriptor in zip((api.destroySpMat, api.destroyDnMat, api.destroyDnMat), self._descriptors):
            weakref.finalize(self, destroy, descriptor)

        one = ctypes.addressof(_ONE_AND_ZERO[dtype])
        zero = one + dtype.itemsize
        api.setStream(self._handle, stream_handle(columns.device))
        if algorithm == _SDDMM_DEFAULT:
            self._args = (self._handle, _PLAIN, _TRANSPOSED, one, by_row, by_key, zero, sparse, data_type, algorithm)
            size = ctypes.c_size_t()
            _library().cusparseSDDMM_bufferSize(*self._args, ctypes.byref(size))
            self._function, self._workspace_bytes = _library().cusparseSDDMM, size.value
        else:
            self._args = (self._handle, _PLAIN, _PLAIN, one, sparse, by_key, zero, by_row, data_type, algorithm)
            self._function, self._workspace_bytes = api.spMM, api.spMM_bufferSize(*self._args)

    def run(self, addresses: list[int], device: torch.device) -> None:
        api, (sparse, by_row, by_key) = self._api, self._descriptors
        api.spMatSetValues(sparse, addresses[0])
        api.dnMatSetValues(by_row, addresses[1])
        api.dnMatSetValues(by_key, addresses[2])
        workspace = empty_strided((self._workspace_bytes,), (1,), torch.uint8)
        if self._is_spmm:  # CuPy's bindings put the handle on CuPy's current stream
            with cupy_stream(device):
                self._function(*self._args, workspace.data_ptr())
        else:
            api.setStream(self._handle, stream_handle(device))
            self._function(*self._args, workspace.data_ptr())


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy of cuSPARSE that CuPy itself loaded."""
    library = ctypes.CDLL(require("cuda.pathfinder").load_nvidia_dynamic_lib("cusparse").abs_path)
    address, enum = ctypes.c_void_p, ctypes.c_int
    for function in (library.cusparseSDDMM, library.cusparseSDDMM_bufferSize):
        function.argtypes = [address, enum, enum, address, address, address, address, address, enum, enum, address]
        function.errcheck = _raise_on_failure
    return library


@functools.cache
def _version() -> int:
    return require("cupy_backends.cuda.libs.cusparse").getVersion(require("cupy").cuda.device.get_cusparse_handle())


def _raise_on_failure(status: Any, *_: Any) -> Any:
    if status != 0:
        raise require("cupy_backends.cuda.libs.cusparse").CuSparseError(status)
    return status
