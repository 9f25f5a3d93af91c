"""Brings the findings of many launches to the host with one wait."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Reading = Callable[[], list[int]]
"""Gives a tensor's values, and waits for the device if they have not arrived."""


class Readback:
    """The first `Reading` that has to wait fetches every tensor that has been added.

    The GPU is idle from then until the next launch, so kernels should leave the host nothing to add up.
    """

    def __init__(self) -> None:
        self._arrived: list[int] = []
        self._pending: list[Tensor] = []
        self._count = 0

    def add(self, numbers: Tensor) -> Reading:
        """For a few integers in one dimension, which launches on the current stream fill."""
        self._pending.append(numbers)
        start, self._count = self._count, self._count + numbers.numel()
        return functools.partial(self._read, start, self._count)

    def _read(self, start: int, end: int) -> list[int]:
        if end > len(self._arrived):
            self._arrived += (torch.cat(self._pending) if len(self._pending) > 1 else self._pending[0]).tolist()
            self._pending.clear()
        return self._arrived[start:end]
