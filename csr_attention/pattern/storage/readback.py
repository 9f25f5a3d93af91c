"""Brings the findings of many launches to the host with one wait."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

PAGE = 64
"""Kernels leave their findings side by side, in pages of so many int64, so that a usual reading is one copy."""

Reading = Callable[[], list[int]]
"""Gives some numbers, and waits for the device if they have not arrived."""


class Readback:
    """The first `Reading` that has to wait fetches all that has been reserved.

    The GPU may be idle from then until the next launch, so kernels should leave the host nothing to add up.
    """

    def __init__(self, device: torch.device, *first_page: Tensor) -> None:
        self._device, self._pages = device, [*first_page]
        self._arrived: list[int] = []
        self._reserved, self._left = 0, PAGE * len(first_page)

    def reserve(self, *counts: int) -> tuple[int, list[Reading]]:
        """The address of some zeros, which launches on the current stream may fill, and a reading of each part."""
        if (total := sum(counts)) > self._left:
            self._reserved, self._left = self._reserved + self._left, max(total, PAGE)
            self._pages.append(torch.zeros(self._left, dtype=torch.int64, device=self._device))
        page, starts = self._pages[-1], [*itertools.accumulate(counts, initial=self._reserved)]
        address = page.data_ptr() + page.nbytes - self._left * torch.int64.itemsize
        self._reserved, self._left = starts[-1], self._left - total
        return address, [functools.partial(self._read, *part) for part in itertools.pairwise(starts)]

    def fetch(self, meanwhile: Sequence[Callable[[], object]] = ()) -> None:
        """Waits for all that has been reserved, but not for what is launched `meanwhile`, which reserves nothing."""
        numbers = torch.cat(self._pages) if len(self._pages) > 1 else self._pages[0]
        if meanwhile:
            stream, numbers = torch.cuda.current_stream(self._device), numbers.to("cpu", non_blocking=True)
            arrival = stream.record_event()
            for launch in meanwhile:
                launch()
            arrival.synchronize()
        self._arrived += numbers.tolist()
        self._pages, self._reserved, self._left = [], len(self._arrived), 0

    def _read(self, start: int, end: int) -> list[int]:
        if end > len(self._arrived):
            self.fetch()
        return self._arrived[start:end]
