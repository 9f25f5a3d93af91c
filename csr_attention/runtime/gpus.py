"""The GPUs of this machine, their contexts and their streams."""

import contextlib
import functools
import os
import threading
import warnings
from typing import Any, NamedTuple

import torch

from . import private
from .cache import Cache
from .compiler import target_for
from .dependencies import missing_extra, require
from .private import allows_tf32 as allows_tf32

STREAMS_KEPT = 256
OLDEST_CAPABILITY = (7, 5)
"""Of the GPUs that the kernels serve."""
PRETENDED = {"75": (7, 5), "80": (8, 0), "86": (8, 6)}
"""The values of CSR_ATTENTION_ARCH, with which a newer GPU runs the code for these."""

_NO_CHANGE = contextlib.nullcontext()
_cupy_streams: Cache[Any] = Cache(STREAMS_KEPT)


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    cache_bytes: int  # of L2
    is_pretended: bool = False

    @property
    def target(self) -> str:
        """What NVRTC compiles for."""
        return target_for(self.capability, is_pretended=self.is_pretended)


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    gpu = Gpu((properties.major, properties.minor), properties.multi_processor_count, properties.L2_cache_size)
    if not (name := os.environ.get("CSR_ATTENTION_ARCH")):
        return gpu
    if name not in PRETENDED:
        raise ValueError(f"CSR_ATTENTION_ARCH must be one of {', '.join(PRETENDED)}, or unset; got {name!r}")
    if PRETENDED[name] > gpu.capability:
        raise ValueError(f"CSR_ATTENTION_ARCH={name} is newer than {properties.name}; unset it, or name an older one")
    return gpu._replace(capability=PRETENDED[name], is_pretended=PRETENDED[name] != gpu.capability)


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    """Whether the package's own kernels, and cuSPARSE, can serve `device`. Any other gets plain PyTorch."""
    if hardware_refusal(device):
        return False
    if missing_extra():
        _warn_of_missing_extra()
    return not missing_extra()


@functools.cache
def _warn_of_missing_extra() -> None:
    warnings.warn(f"falling back on plain PyTorch, which is far slower: {missing_extra()}", stacklevel=2)


def kernel_refusal(device: torch.device) -> str | None:
    """Why they cannot."""
    return hardware_refusal(device) or missing_extra()


def hardware_refusal(device: torch.device) -> str | None:
    """Why they cannot, whatever is installed."""
    if device.type != "cuda":
        return "it needs CUDA tensors"
    if torch.version.cuda is None:  # on ROCm, tensors say "cuda" too, and report capabilities of AMD's own
        return "it needs an NVIDIA GPU"
    if describe(device).capability < OLDEST_CAPABILITY:
        return "it needs a GPU of compute capability {}.{} or more".format(*OLDEST_CAPABILITY)
    return None


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` current, for torch and CuPy alike."""
    return _NO_CHANGE if private.current_device() == device.index else torch.cuda.device(device)


class _Thread(threading.local):
    entered: int | None = None


_thread = _Thread()


def enter_context(index: int) -> None:
    """Binds the current device's context to this thread. Autograd's worker has none until it first calls CUDA."""
    if _thread.entered != index:
        require("cupy_backends.cuda.api.runtime").setDevice(index)
        _thread.entered = index


def stream_handle(device: torch.device) -> int:
    return private.stream_handle(device.index)


def cupy_stream(device: torch.device) -> Any:
    """Torch's current stream as a CuPy stream."""
    handle = stream_handle(device)
    return _cupy_streams.get((device.index, handle), lambda: require("cupy").cuda.Stream.from_external(_Stream(handle)))


class _Stream(NamedTuple):
    """Speaks CUDA's stream protocol, which torch's own streams do only from 2.10."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
