"""Loads compiled kernels as CuPy `RawKernel`s and launches them on torch's current stream."""

import array
import contextlib
import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ...masks import Masks
from .compiler import Defines, cubin_file
from .dependencies import require

_NO_CHANGE = contextlib.nullcontext()
_ABSENT_VIEW = (0, 0, 0, 0)


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def architecture(self) -> str:
        major, minor = self.capability
        return "sm_90a" if self.capability == (9, 0) else f"sm_{major}{minor}"


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu((properties.major, properties.minor), properties.multi_processor_count)


class Kernel:
    """One variant of a kernel. It is compiled when it is first launched."""

    def __init__(self, source: str, name: str, defines: Defines, *, shared_bytes: int = 0) -> None:
        self.source, self.name, self.defines, self.shared_bytes = source, name, defines, shared_bytes
        self._loaded: dict[int, Any] = {}

    def __call__(self, device: torch.device, blocks: int, threads: int, *args: Any) -> None:
        if blocks == 0:
            return
        with on_device(device):
            function = self._loaded.get(device.index) or self._load(device)
            function((blocks,), (threads,), args, self.shared_bytes, current_stream(device))

    def _load(self, device: torch.device) -> Any:
        cupy = require("cupy")
        path = cubin_file(self.source, self.defines, describe(device).architecture)
        kernel = cupy.RawModule(path=str(path)).get_function(self.name)
        if self.shared_bytes:
            kernel.max_dynamic_shared_size_bytes = self.shared_bytes
        self._loaded[device.index] = kernel.kernel  # the RawKernel's function on this device, which takes a stream
        return self._loaded[device.index]


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` current, for torch and CuPy alike."""
    return _NO_CHANGE if torch._C._cuda_getDevice() == device.index else torch.cuda.device(device)


def current_stream(device: torch.device) -> Any:
    """Torch's current stream as a CuPy stream."""
    return _cupy_stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@functools.lru_cache(maxsize=256)
def _cupy_stream(device_index: int, handle: int) -> Any:
    return require("cupy").cuda.Stream.from_external(torch.cuda.current_stream(device_index))


def to_cupy(tensor: Tensor | None) -> Any:
    """The same memory as a CuPy array. A DLPack capsule involves no stream, so use it only on torch's."""
    return None if tensor is None else require("cupy").from_dlpack(to_dlpack(tensor))


def record(slots: Iterable[int]) -> np.ndarray:
    """A struct to pass by value, in which every field takes an 8-byte slot."""
    packed = array.array("q", slots)
    return np.frombuffer(packed, _opaque_dtype(len(packed)))


@functools.cache
def _opaque_dtype(slots: int) -> np.dtype:
    return np.dtype(f"V{8 * slots}")


def float_slot(value: float) -> int:
    return int.from_bytes(array.array("f", (value,)).tobytes(), "little")


def double_slot(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def view_slots(tensor: Tensor | None) -> Sequence[int]:
    """A `View` of a tensor that has the call's full shape."""
    return _ABSENT_VIEW if tensor is None else (tensor.data_ptr(), *tensor.stride()[:3])


def struct_view_slots(tensor: Tensor) -> Sequence[int]:
    """A `View` whose scalar is a struct, made of the tensor's last dimension."""
    batch, head, row, _ = tensor.stride()
    width = tensor.shape[3]
    return tensor.data_ptr(), batch // width, head // width, row // width


def broadcast_view_slots(tensor: Tensor | None) -> Sequence[int]:
    """A `View` of a tensor whose dimensions of size 1 broadcast."""
    return _ABSENT_VIEW if tensor is None else (tensor.data_ptr(), *_broadcast_strides(tensor)[:3])


def mask_slots(masks: Masks) -> Sequence[int]:
    """The `Masks` of kernels/masks.cuh."""
    key_padding, attention, start = masks
    slots = [0, 0, 0] if key_padding is None else [key_padding.data_ptr(), *_broadcast_strides(key_padding)[::3]]
    slots += [0, 0, 0, 0, 0] if attention is None else [attention.data_ptr(), *_broadcast_strides(attention)]
    if isinstance(start, Tensor):
        return [*slots, start.data_ptr(), _broadcast_strides(start)[0], 0, True]
    return [*slots, 0, 0, start or 0, start is not None]


def _broadcast_strides(tensor: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride())]
