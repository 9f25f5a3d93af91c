"""The GPUs of this machine, their contexts and their streams."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from . import private
from .cache import Cache
from .dependencies import require

STREAMS_KEPT = 256

_NO_CHANGE = contextlib.nullcontext()
_cupy_streams: Cache[Any] = Cache(STREAMS_KEPT)


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def target(self) -> str:
        """What NVRTC compiles for. Hopper's `wgmma` needs the suffix."""
        major, minor = self.capability
        return "sm_90a" if self.capability == (9, 0) else f"sm_{major}{minor}"


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu((properties.major, properties.minor), properties.multi_processor_count)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` current, for torch and CuPy alike."""
    return _NO_CHANGE if private.current_device() == device.index else torch.cuda.device(device)


def enter_context(device: torch.device) -> None:
    """Binds the current device's context to this thread. Autograd's worker has none until it first calls CUDA."""
    require("cupy_backends.cuda.api.runtime").setDevice(device.index)


def stream_handle(device: torch.device) -> int:
    return private.stream_handle(device.index)


def cupy_stream(device: torch.device) -> Any:
    """Torch's current stream as a CuPy stream."""
    return _cupy_streams.get(
        (device.index, stream_handle(device)),
        lambda: require("cupy").cuda.Stream.from_external(torch.cuda.current_stream(device)),
    )
