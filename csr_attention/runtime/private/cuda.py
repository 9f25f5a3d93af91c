"""CUDA, without the objects that the public functions build."""

from collections.abc import Sequence

import torch
from torch import Tensor


def current_device() -> int:
    return torch._C._cuda_getDevice()


def stream_handle(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def stream_fields(device_index: int) -> tuple[int, int, int]:
    """What `stream_from` needs to name the current stream later."""
    return torch._C._cuda_getCurrentStream(device_index)


def stream_from(fields: tuple[int, int, int]) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=fields[0], device_index=fields[1], device_type=fields[2])


def _public_empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", _public_empty_strided)
"""A new tensor on the current device. Inductor's allocator takes half the time of the public one."""
