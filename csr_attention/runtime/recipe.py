"""A few launches worked out once and run many times, because on small problems the host's work is most of a step."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import Kernel, enter_context, on_device
from .private import empty_strided

_DEFAULT_STREAM = 0  # which cannot be captured
_SCRATCH_ALIGNMENT = 256
_SCRATCH, _COUNTERS, _SLOTS = -3, -2, -1  # their places in the list of a run's values

_zeroed_counters: dict[tuple[int, int], Tensor] = {}


class Late(NamedTuple):
    """A slot that each run fills with one of its addresses or numbers, plus `offset`."""

    source: int
    offset: int = 0


Slots = Sequence[int | Late]


class Stub(NamedTuple):
    """A tensor that every run has, in the same shape and strides."""

    address: Late
    shape: Sequence[int]
    strides: Sequence[int]


class Recipe:
    """Built by declaring, in this order, inputs, then outputs, then anything else; used through `run`."""

    def __init__(self, device: torch.device, inputs: Sequence[Tensor | None], numbers: int) -> None:
        self.device = device
        self.numbers = [Late(i) for i in range(numbers)]
        self.inputs = [
            None if t is None else Stub(Late(numbers + i), t.shape, t.stride()) for i, t in enumerate(inputs)
        ]
        self._outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype, bool]] = []
        self._scratch_bytes = self._counter_count = 0
        self._template = array.array("q")
        self._late: list[tuple[int, int]] = []
        self._launches: list[tuple[Kernel, int, int, int]] = []

    def output(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False) -> Stub:
        """A new tensor in each run."""
        self._outputs.append((tuple(shape), tuple(strides), dtype, zeroed))
        return Stub(Late(len(self.numbers) + len(self.inputs) + len(self._outputs) - 1), shape, strides)

    def scratch(self, nbytes: int) -> Late:
        """Uninitialised memory that lasts for one run."""
        start = self._scratch_bytes
        self._scratch_bytes += -(-nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return Late(_SCRATCH, start)

    def counters(self, count: int) -> Late:
        """32-bit zeros, which every launch shares and must leave as zeros."""
        self._counter_count = max(self._counter_count, count)
        return Late(_COUNTERS)

    def struct(self, slots: Slots) -> int:
        """A kernel argument made of 8-byte slots. Returns where it starts among the recipe's, in bytes."""
        start = len(self._template)
        self._late += [(place, slot.source) for place, slot in enumerate(slots, start) if type(slot) is Late]
        self._template.fromlist([slot.offset if type(slot) is Late else slot for slot in slots])  # type: ignore[misc]
        return 8 * start

    def launch(self, kernel: Kernel, blocks: int, threads: int, *structs: int) -> None:
        self._launches.append((kernel, blocks, threads, self.struct([Late(_SLOTS, start) for start in structs])))

    def run(self, inputs: Sequence[Tensor | None], numbers: Sequence[int], stream: int) -> list[Tensor]:
        """Launches on `stream`, which is the device's current one, and returns the outputs."""
        device, size = self.device, self._scratch_bytes
        with on_device(device):
            outputs = []
            for shape, strides, dtype, zeroed in self._outputs:
                output = empty_strided(shape, strides, dtype)
                outputs.append(output.zero_() if zeroed else output)
            scratch = empty_strided((size,), (1,), torch.uint8) if size else None
            counters = _counters(device, stream, self._counter_count) if self._counter_count else None

            slots = self._template[:]
            addresses = [0 if t is None else t.data_ptr() for t in (*inputs, *outputs, scratch, counters)]
            values = [*numbers, *addresses, slots.buffer_info()[0]]
            for place, source in self._late:
                slots[place] += values[source]
            enter_context(device)
            for kernel, blocks, threads, table in self._launches:
                kernel.launch_packed(device, blocks, threads, stream, values[_SLOTS] + table)
        return outputs


def _counters(device: torch.device, stream: int, count: int) -> Tensor:
    """Launches on one stream run in turn, so they can share. Graphs may be replayed side by side, so they cannot."""
    if stream != _DEFAULT_STREAM and torch.cuda.is_current_stream_capturing():
        return torch.zeros(count, dtype=torch.int32, device=device)
    counters = _zeroed_counters.get((device.index, stream))
    if counters is None or counters.shape[0] < count:
        counters = _zeroed_counters[device.index, stream] = torch.zeros(count, dtype=torch.int32, device=device)
    return counters
