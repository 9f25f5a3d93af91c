"""Brings the findings of many launches to the host with one wait."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Reading = Callable[[], np.ndarray]
"""Gives a tensor's values, and waits for the device if they have not arrived."""


class Readback:
    """The first `Reading` that has to wait fetches every tensor that has been added."""

    def __init__(self) -> None:
        self._arrived: list[np.ndarray] = []
        self._pending: list[Tensor] = []

    def add(self, numbers: Tensor) -> Reading:
        """For a small 1-D int32 tensor, which launches on the current stream fill."""
        self._pending.append(numbers)
        return functools.partial(self._read, len(self._arrived) + len(self._pending) - 1)

    def _read(self, place: int) -> np.ndarray:
        if place >= len(self._arrived):
            pending, start = self._pending, 0
            joined = (torch.cat(pending) if len(pending) > 1 else pending[0]).cpu().numpy()
            for numbers in pending:
                self._arrived.append(joined[start : (start := start + numbers.numel())])
            pending.clear()
        return self._arrived[place]
