"""Tensor maps, by which Hopper's TMA fetches boxes of a tensor. See `TensorMap` in kernels/ptx/hopper.cuh."""

import array
import ctypes
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch

from .cache import Cache
from .dependencies import require
from .gpus import enter_context, on_device
from .recipe import TensorSpec
from .sizes import untraced
from .structs import SLOT_BYTES, Number, Pointer

_WORDS = 16
_ELEMENT_BYTES = 2
_PROBES = (1 << 40, (1 << 41) + 16)
_LAYOUTS_KEPT = 256

_layouts: Cache[tuple[int, ...] | None] = Cache(_LAYOUTS_KEPT)


class TensorMap(NamedTuple):
    words: Annotated[tuple[Number | Pointer, ...], _WORDS] = (0,) * _WORDS


def tensor_map(device: torch.device, tensor: TensorSpec, rows: int, channels: int) -> TensorMap | None:
    """For swizzled boxes of a 16-bit `[B, H, L, D]` tensor. None if TMA cannot read it."""
    layout = untraced(_kept_layout, device, tuple(tensor.shape), tuple(tensor.strides), rows, channels)
    return None if layout is None else TensorMap((tensor.address, *layout))


def _kept_layout(*key: Any) -> tuple[int, ...] | None:
    return _layouts.get(key, lambda: _layout(*key))


def _layout(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], rows: int, channels: int
) -> tuple[int, ...] | None:
    """All but the first word. The format is not published, so two probes confirm that the address is just that word."""
    with on_device(device):
        enter_context(device.index)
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
    return array.array("q", ctypes.string_at(encoded.getPtr(), SLOT_BYTES * _WORDS))
