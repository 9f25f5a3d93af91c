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

from . import private
from .compiler import Defines, cubin_file
from .dependencies import require

_NO_CHANGE = contextlib.nullcontext()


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

    def launch_packed(self, device: torch.device, blocks: int, threads: int, stream: int, arguments: int) -> None:
        """A quicker launch, given the address of a table of the arguments' addresses, after `enter_context`."""
        function = self._loaded.get(device.index) or self._load(device)
        driver = require("cupy_backends.cuda.api.driver")
        driver.launchKernel(function.ptr, blocks, 1, 1, threads, 1, 1, self.shared_bytes, stream, arguments, 0)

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
    return _NO_CHANGE if private.current_device() == device.index else torch.cuda.device(device)


def enter_context(device: torch.device) -> None:
    """Binds the current device's context to this thread. Autograd's worker has none until it first calls CUDA."""
    require("cupy_backends.cuda.api.runtime").setDevice(device.index)


def stream_handle(device: torch.device) -> int:
    return private.stream_handle(device.index)


def current_stream(device: torch.device) -> Any:
    """Torch's current stream as a CuPy stream."""
    return _cupy_stream(device.index, stream_handle(device))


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


@functools.lru_cache(maxsize=64)
def float_slot(value: float) -> int:
    return int.from_bytes(array.array("f", (value,)).tobytes(), "little")


def double_slot(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def mask_slots(key_padding: Any, attention: Any, query_starts: Any, query_start: Any, *, is_causal: bool) -> list[Any]:
    """The `Masks` of kernels/common/masks.cuh. Each of the three tensors is None, or its address, shape and strides."""
    slots = [0, 0, 0] if key_padding is None else [key_padding[0], *broadcast_strides(*key_padding[1:])[::3]]
    slots += [0, 0, 0, 0, 0] if attention is None else [attention[0], *broadcast_strides(*attention[1:])]
    slots += [0, 0] if query_starts is None else [query_starts[0], broadcast_strides(*query_starts[1:])[0]]
    return [*slots, query_start, is_causal]


def broadcast_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(shape, strides)]
