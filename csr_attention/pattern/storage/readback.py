"""Brings the findings of many launches to the host with one wait."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Reading = Callable[[], list[int]]
"""Gives a tensor's values, and waits for the device if they have not arrived."""


class Readback:
    """The first `Reading` that has to wait fetches every tensor that has been added.

    The GPU may be idle from then until the next launch, so kernels should leave the host nothing to add up.
    """

    def __init__(self) -> None:
        self._arrived: list[int] = []
        self._pending: list[Tensor] = []
        self._count = 0

    def add(self, numbers: Tensor) -> Reading:
        """For a few integers in one dimension, which launches on the current stream fill."""
        return self.add_parts(numbers, [numbers.numel()])[0]

    def add_parts(self, numbers: Tensor, sizes: Iterable[int]) -> list[Reading]:
        self._pending.append(numbers)
        starts = [*itertools.accumulate(sizes, initial=self._count)]
        self._count = starts[-1]
        return [functools.partial(self._read, *part) for part in itertools.pairwise(starts)]

    def fetch(self, meanwhile: Sequence[Callable[[], object]] = ()) -> None:
        """Waits for all that has been added, but not for what is launched `meanwhile`."""
        numbers = torch.cat(self._pending) if len(self._pending) > 1 else self._pending[0]
        if meanwhile:
            stream, numbers = torch.cuda.current_stream(numbers.device), numbers.to("cpu", non_blocking=True)
            arrival = stream.record_event()
            for launch in meanwhile:
                launch()
            arrival.synchronize()
        self._arrived += numbers.tolist()
        self._pending.clear()

    def _read(self, start: int, end: int) -> list[int]:
        if end > len(self._arrived):
            self.fetch()
        return self._arrived[start:end]
