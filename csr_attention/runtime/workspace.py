"""The memory that kernels need only while a forward or a backward runs."""

import threading

import torch
from torch import Tensor

from .cache import Cache
from .captures import is_capturing
from .gpus import STREAMS_KEPT
from .private import empty_strided, unobserved

SHARED_SCRATCH_BYTES = 1 << 20
"""A stream keeps up to this much. A routine that needs more takes `new_scratch` for each run."""


class Workspace:
    """Uninitialised scratch, and 32-bit counters that each launch finds and leaves as zeros.

    Launches on one stream run in turn, so they can share one, provided that a thread holds `lock` over all of a run's.
    """

    def __init__(self, scratch: Tensor, counters: Tensor, *, is_lasting: bool) -> None:
        self.scratch, self.counters, self.is_lasting = scratch, counters, is_lasting
        self.addresses, self.sizes = (scratch.data_ptr(), counters.data_ptr()), (scratch.numel(), counters.numel())
        self.lock = threading.Lock()


_shared: Cache[Workspace] = Cache(STREAMS_KEPT)


def workspace_for(device: torch.device, stream: int, scratch_bytes: int, counters: int) -> Workspace:
    """`device` and `stream` are the current ones. Unless the result `is_lasting`, it is for one run.

    A stream's grows by powers of two, since the routines that hold a smaller one keep it alive.
    """
    if is_capturing(stream):  # graphs may be replayed side by side, so they share nothing
        return _allocate(device, scratch_bytes, counters, is_lasting=False)
    found = _shared.find((device.index, stream))
    sizes = found.sizes if found else (0, 0)
    if found and scratch_bytes <= sizes[0] and counters <= sizes[1]:
        return found
    grown = [1 << max(needed - 1, had - 1, 0).bit_length() for needed, had in zip((scratch_bytes, counters), sizes)]
    return _shared.put((device.index, stream), _allocate(device, *grown, is_lasting=True))


def _allocate(device: torch.device, scratch_bytes: int, counters: int, *, is_lasting: bool) -> Workspace:
    with unobserved():
        zeros = torch.zeros(counters, dtype=torch.int32, device=device)
        return Workspace(new_scratch(scratch_bytes), zeros, is_lasting=is_lasting)


def new_scratch(nbytes: int) -> Tensor:
    return empty_strided((nbytes,), (1,), torch.uint8)
