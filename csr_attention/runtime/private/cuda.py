"""CUDA, without the objects that the public functions build."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _builtin(name: str) -> Any:
    """Unwrapped, since each step calls it often. A build without CUDA has none, and needs none."""
    return getattr(torch._C, name, None)


current_device: Callable[[], int] = _builtin("_cuda_getDevice")

is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms

stream_handle: Callable[[int], int] = _builtin("_cuda_getCurrentRawStream")
"""Of the current stream on the device with that index."""


if _precision := _builtin("_get_fp32_precision_getter"):  # from torch 2.9, where the older flag may refuse to answer

    def allows_tf32() -> bool:
        return _precision("cuda", "matmul") == "tf32"
else:

    def allows_tf32() -> bool:
        return torch.backends.cuda.matmul.allow_tf32


def stream_fields(device_index: int) -> tuple[int, int, int]:
    """What `stream_from` needs to name the current stream later."""
    return torch._C._cuda_getCurrentStream(device_index)


def stream_from(fields: tuple[int, int, int]) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=fields[0], device_index=fields[1], device_type=fields[2])


def _public_empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", _public_empty_strided)
"""A new tensor on the current device. Inductor's allocator takes half the time of the public one."""


def flash_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """That back end of torch's attention. `sdpa_kernel` would choose it for every thread of the process."""
    return torch._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]
