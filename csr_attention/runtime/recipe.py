"""A few launches worked out once and run many times, because on small problems the host's work is most of a step."""

import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache import Cache
from .captures import is_capturing
from .gpus import STREAMS_KEPT, enter_context, on_device
from .launch import Kernel
from .private import empty_strided, unobserved
from .structs import SLOT_BYTES, Placeholder, Pointer, slots_of

_SCRATCH_ALIGNMENT = 256
_SCRATCH, _COUNTERS, _SLOTS = -3, -2, -1  # their places in the list of a run's values

_zeroed_counters: Cache[Tensor] = Cache(STREAMS_KEPT)


class TensorSpec(NamedTuple):
    """What a kernel needs of a tensor. In a recipe, every run has one of this shape and these strides."""

    address: Pointer
    shape: Sequence[int]
    strides: Sequence[int]

    @property
    def layout(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.shape, self.strides


class Recipe:
    """Built by declaring outputs, buffers and launches, and used through `run`."""

    def __init__(self, device: torch.device, inputs: Mapping[str, Tensor | None], numbers: Sequence[str]) -> None:
        self.device = device
        self.numbers = {name: Placeholder(place) for place, name in enumerate(numbers)}
        self.inputs = {
            name: TensorSpec(Placeholder(place), tensor.shape, tensor.stride())
            for place, (name, tensor) in enumerate(inputs.items(), len(numbers))
            if tensor is not None
        }
        self._given = len(numbers) + len(inputs)
        self._outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype, bool]] = []
        self._scratch_bytes = self._counter_count = 0
        self._template = array.array("q")
        self._blanks: list[tuple[int, int]] = []  # a slot of the template, and the value that each run adds to it
        self._placed: dict[int, tuple[Any, int]] = {}
        self._launches: list[tuple[Kernel, int, int, int]] = []

    def output(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False
    ) -> TensorSpec:
        """A new tensor in each run."""
        address = Placeholder(self._given + len(self._outputs))
        self._outputs.append((tuple(shape), tuple(strides), dtype, zeroed))
        return TensorSpec(address, shape, strides)

    def scratch(self, nbytes: int) -> Placeholder:
        """Uninitialised memory that lasts for one run."""
        start = self._scratch_bytes
        self._scratch_bytes += -(-nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return Placeholder(_SCRATCH, start)

    def counters(self, count: int, *, first: int = 0) -> Placeholder:
        """32-bit zeros from number `first` on, which every launch shares and must leave as zeros."""
        self._counter_count = max(self._counter_count, first + count)
        return Placeholder(_COUNTERS, first * torch.int32.itemsize)

    def launch(self, kernel: Kernel, blocks: int, threads: int, /, **structs: tuple[Any, ...]) -> None:
        """Tensors in `structs` must outlive the recipe's runs, as a pattern's plans do."""
        table = [Placeholder(_SLOTS, self._place(struct)) for struct in kernel.in_order(structs)]
        self._launches.append((kernel, blocks, threads, self._append(table)))

    def makes_like(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the outputs have the shapes and dtypes of `tensors`."""
        return [(shape, dtype) for shape, _, dtype, _ in self._outputs] == [(t.shape, t.dtype) for t in tensors]

    def run(self, values: list[int], stream: int) -> list[Tensor]:
        """Launches on `stream`, the device's current one, and returns the outputs.

        `values` are the numbers and then the inputs' addresses, as they were declared. The list is added to.
        """
        device, size, count = self.device, self._scratch_bytes, self._counter_count
        with on_device(device):
            outputs = []
            for shape, strides, dtype, zeroed in self._outputs:
                output = empty_strided(shape, strides, dtype)
                outputs.append(output.zero_() if zeroed else output)
                values.append(output.data_ptr())
            scratch = empty_strided((size,), (1,), torch.uint8) if size else None
            counters = _counters(device, stream, count) if count else None
            slots = self._template[:]
            values += _address(scratch), _address(counters), slots.buffer_info()[0]
            for place, source in self._blanks:
                slots[place] += values[source]
            enter_context(device)
            for kernel, blocks, threads, table in self._launches:
                kernel.launch_packed(device, blocks, threads, stream, values[_SLOTS] + table)
        return outputs

    def _place(self, struct: tuple[Any, ...]) -> int:
        """Where the struct starts in the template, in bytes. Launches that are given the same one share it."""
        if id(struct) not in self._placed:
            self._placed[id(struct)] = struct, self._append(slots_of(struct))
        return self._placed[id(struct)][1]

    def _append(self, slots: list[Any]) -> int:
        start = len(self._template)
        self._blanks += [(place, slot.source) for place, slot in enumerate(slots, start) if type(slot) is Placeholder]
        self._template.fromlist([slot.offset if type(slot) is Placeholder else slot for slot in slots])
        return SLOT_BYTES * start


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _counters(device: torch.device, stream: int, count: int) -> Tensor:
    """Launches on one stream run in turn, so they can share. Graphs may be replayed side by side, so they cannot."""
    is_shared = not is_capturing(stream)
    counters = _zeroed_counters.find((device.index, stream)) if is_shared else None
    if counters is None or counters.shape[0] < count:
        with unobserved():
            counters = torch.zeros(count, dtype=torch.int32, device=device)
        if is_shared:
            _zeroed_counters.put((device.index, stream), counters)
    return counters
