"""A few launches worked out once and run many times, because on small problems the host's work is most of a step."""

import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .captures import is_capturing
from .gpus import enter_context
from .launch import Kernel, Launcher
from .private import current_device, empty_strided, stream_handle
from .structs import SLOT_BYTES, Placeholder, Pointer, address_of, slots_of
from .workspace import Workspace, workspace_for

_SCRATCH_ALIGNMENT = 256
_SCRATCH, _COUNTERS, _SLOTS = -3, -2, -1  # their places in the list of a run's values


class TensorSpec(NamedTuple):
    """What a kernel needs of a tensor. In a recipe, every run has one of this shape and these strides."""

    address: Pointer
    shape: Sequence[int]
    strides: Sequence[int]

    @property
    def layout(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.shape, self.strides


class Recipe:
    """Built by declaring outputs, buffers and launches, and used through `run`, all on one stream."""

    def __init__(self, device: torch.device, inputs: Mapping[str, Tensor], numbers: Sequence[str]) -> None:
        self.device, self._index, self._stream = device, device.index, stream_handle(device.index)
        self.numbers = {name: Placeholder(place) for place, name in enumerate(numbers)}
        self.inputs = {
            name: TensorSpec(Placeholder(place), tensor.shape, tensor.stride())
            for place, (name, tensor) in enumerate(inputs.items(), len(numbers))
        }
        self._input_places = {id(tensor): place for place, tensor in enumerate(inputs.values(), len(numbers))}
        self._held: list[Any] = []
        self._given = len(numbers) + len(inputs)
        self._outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = []
        self._zeroed: list[int] = []
        self._skipped: list[int] = []  # places among the results
        self._scratch_bytes = self._counter_count = 0
        self._template = array.array("q")
        self._blanks: list[tuple[int, int]] = []  # a slot of the template, and the value that each run adds to it
        self._placed: dict[int, tuple[Any, int]] = {}
        self._launches: list[tuple[Launcher, int]] = []
        self._workspace: Workspace | None = None

    def output(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False
    ) -> TensorSpec:
        """A new tensor in each run."""
        address = Placeholder(self._given + len(self._outputs))
        if zeroed:
            self._zeroed.append(len(self._outputs))
        self._outputs.append((tuple(shape), tuple(strides), dtype))
        return TensorSpec(address, shape, strides)

    def skip_outputs(self, count: int) -> None:
        """A run returns None for each."""
        first = len(self._outputs) + len(self._skipped)
        self._skipped += range(first, first + count)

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
        """A tensor in `structs` is kept, unless it is one of the inputs: then each run brings its own."""
        table = [Placeholder(_SLOTS, self._place(struct)) for struct in kernel.in_order(structs)]
        self._launches.append((kernel.launcher(self.device, blocks, threads, self._stream), self._append(table)))

    def finished(self) -> "Recipe":
        """Lets go of the inputs that it was declared with."""
        self._placed.clear()
        return self

    def makes_like(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the outputs have the shapes and dtypes of `tensors`."""
        made = [(t.shape, t.dtype) for place, t in enumerate(tensors) if place not in self._skipped]
        return [(shape, dtype) for shape, _, dtype in self._outputs] == made

    def run(self, values: list[int]) -> list[Any]:
        """Launches, and returns the outputs. The recipe's stream must be its device's current one.

        `values` are the numbers and then the inputs' addresses, as they were declared. The list is added to.
        """
        if current_device() != self._index:
            with torch.cuda.device(self.device):
                return self.run(values)
        outputs: list[Any] = []
        for shape, strides, dtype in self._outputs:
            outputs.append(output := empty_strided(shape, strides, dtype))
            values.append(output.data_ptr())
        for place in self._zeroed:
            outputs[place].zero_()
        for place in self._skipped:
            outputs.insert(place, None)
        workspace = self._workspace
        if workspace is None or is_capturing(self._stream):
            workspace = workspace_for(self.device, self._stream, self._scratch_bytes, self._counter_count)
            self._workspace = workspace if workspace.is_lasting else None

        slots = self._template[:]
        start = slots.buffer_info()[0]
        values += workspace.addresses
        values.append(start)
        for place, source in self._blanks:
            slots[place] += values[source]
        enter_context(self._index)
        with workspace.lock:
            for launch, table in self._launches:
                launch(start + table, 0)
        return outputs

    def _place(self, struct: tuple[Any, ...]) -> int:
        """Where the struct starts in the template, in bytes. Launches that are given the same one share it."""
        if id(struct) not in self._placed:
            self._placed[id(struct)] = struct, self._append(slots_of(struct))
        return self._placed[id(struct)][1]

    def _append(self, slots: list[Any]) -> int:
        start = len(self._template)
        for place in [place for place, slot in enumerate(slots) if type(slot) is not int]:
            slot = slots[place]
            if type(slot) is Placeholder:
                self._blanks.append((start + place, slot.source))
                slots[place] = slot.offset
            elif id(slot) in self._input_places:
                self._blanks.append((start + place, self._input_places[id(slot)]))
                slots[place] = 0
            else:
                self._held.append(slot)
                slots[place] = address_of(slot)
        self._template.fromlist(slots)
        return SLOT_BYTES * start
