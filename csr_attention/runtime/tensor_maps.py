"""Tensor maps, from which Hopper's copy engine fetches boxes of a tensor. See `TensorMap` in kernels/ptx/hopper.cuh."""

import array
import ctypes
import functools
from collections.abc import Sequence

import torch

from .dependencies import require
from .launch import enter_context, on_device
from .recipe import Slots, Stub

SLOTS = 16
ALIGNMENT = 8
"""A struct that holds a map is padded to a multiple of this many slots."""
_ELEMENT_BYTES = 2
_PROBES = (1 << 40, (1 << 41) + 16)


def tensor_map(device: torch.device, tensor: Stub, rows: int, channels: int) -> Slots | None:
    """For swizzled boxes of a 16-bit `[B, H, L, D]` tensor. None if the copy engine cannot read it."""
    layout = _layout(device, tuple(tensor.shape), tuple(tensor.strides), rows, channels)
    return None if layout is None else (tensor.address, *layout)


@functools.lru_cache(maxsize=256)
def _layout(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], rows: int, channels: int
) -> tuple[int, ...] | None:
    """All but the first slot. The format is not published, so two probes confirm that the address is just that slot."""
    with on_device(device):
        enter_context(device)
        first, second = (_encode(address, shape, strides, rows, channels) for address in _PROBES)
    if first is None or second is None or (first[0], second[0]) != _PROBES or first[1:] != second[1:]:
        return None
    return tuple(first[1:])


def _encode(
    address: int, shape: Sequence[int], strides: Sequence[int], rows: int, channels: int
) -> Sequence[int] | None:
    driver = require("cuda.bindings.driver")
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in shape[::-1]],
        [driver.cuuint64_t(stride * _ELEMENT_BYTES) for stride in strides[2::-1]],
        [driver.cuuint32_t(size) for size in (channels, rows, 1, 1)],
        [driver.cuuint32_t(1)] * len(shape),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{channels * _ELEMENT_BYTES}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status == driver.CUresult.CUDA_ERROR_INVALID_VALUE:
        return None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuTensorMapEncodeTiled failed with {status!r}")
    return array.array("q", ctypes.string_at(encoded.getPtr(), 8 * SLOTS))
