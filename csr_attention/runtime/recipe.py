"""A few launches worked out once and run many times, because on small problems the host's work is most of a step.

A `Recipe` is declared, and gives a `Routine`, which runs. `routine_for` declares it once for all sizes.
"""

import array
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache import Cache
from .captures import is_capturing
from .gpus import enter_context
from .launch import Kernel, launch_function, load_together
from .private import current_device, empty_strided, stream_handle
from .sizes import Size, generalised
from .structs import SLOT_BYTES, Placeholder, Pointer, address_of, slots_of
from .workspace import SHARED_SCRATCH_BYTES, Workspace, new_scratch, workspace_for

RECIPES_KEPT, BRANCHES_KEPT = 512, 32
"""So many keys, and for each so many ways in which sizes have led through its declaration."""

_SCRATCH_ALIGNMENT = 256
_SCRATCH, _COUNTERS, _SLOTS = -3, -2, -1  # their places in the list of a run's values

_general: Cache[list[Callable[[Any], Any]]] = Cache(RECIPES_KEPT)


class TensorSpec(NamedTuple):
    """What a kernel needs of a tensor. Every run of a routine has one of this shape and these strides."""

    address: Pointer
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @property
    def layout(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.shape, self.strides

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Recipe:
    """Outputs, buffers and launches on the current stream. Each run is given `count` numbers and addresses."""

    def __init__(self, device: torch.device, count: int = 0) -> None:
        self.device, self.given = device, [Placeholder(place) for place in range(count)]
        self._held: list[Any] = []
        self._outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = []
        self._zeroed: list[int] = []
        self._skipped: list[int] = []  # places among the results
        self._scratch_bytes = self._counter_count = 0
        self._template: list[int] = []
        self._blanks: list[tuple[int, int]] = []  # a slot of the template, and the value that each run adds to it
        self._placed: dict[int, tuple[Any, int]] = {}
        self._launches: list[tuple[Any, ...]] = []

    def output(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None, *, zeroed: bool = False
    ) -> TensorSpec:
        """A new tensor in each run; by default, a contiguous one."""
        strides = strides or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        address = Placeholder(len(self.given) + len(self._outputs))
        if zeroed:
            self._zeroed.append(len(self._outputs))
        self._outputs.append((tuple(shape), tuple(strides), dtype))
        return TensorSpec(address, shape, strides, dtype)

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

    def launch(self, kernel: Kernel, blocks: int, threads: int, shared: int | None = None, /, **arguments: Any) -> None:
        """As a call of the kernel, perhaps with less `shared` memory. A tensor among the arguments is kept."""
        if blocks:
            table = self._append([Placeholder(_SLOTS, self._place(each)) for each in kernel.in_order(arguments)])
            self._launches.append((kernel, blocks, threads, kernel.shared_bytes if shared is None else shared, table))

    def routine(self) -> "Routine":
        return Routine(self.device, self.steps(), self._held)

    def steps(self) -> tuple[Any, ...]:
        """All that was declared, as `Routine` takes it."""
        lists: Any = self._outputs, self._zeroed, self._skipped, self._template, self._blanks, self._launches
        return *map(tuple, lists), self._scratch_bytes, self._counter_count

    def _place(self, argument: Any) -> int:
        """Where it starts in the template, in bytes. Launches that are given the same struct share it."""
        if not isinstance(argument, tuple):
            return self._append([argument])
        if id(argument) not in self._placed:
            self._placed[id(argument)] = argument, self._append(slots_of(argument))
        return self._placed[id(argument)][1]

    def _append(self, slots: list[Any]) -> int:
        start = len(self._template)
        for place in [place for place, slot in enumerate(slots) if type(slot) is not int]:
            slot = slots[place]
            if type(slot) is Placeholder:
                self._blanks.append((start + place, slot.source))
                slots[place] = slot.offset
            elif type(slot) is not Size:
                self._held.append(slot)
                slots[place] = address_of(slot)
        self._template += slots
        return SLOT_BYTES * start


class Routine:
    """A recipe for one set of sizes, and for the stream that was current when it was made."""

    def __init__(self, device: torch.device, steps: tuple[Any, ...], held: Any) -> None:
        self._device, self._index, self._stream, self.held = device, device.index, stream_handle(device.index), held
        self._outputs, self._zeroed, self._skipped, template, self._blanks, self._launches, scratch, counters = steps
        self._own_bytes = scratch if scratch > SHARED_SCRATCH_BYTES else 0
        self._needs = scratch - self._own_bytes, counters
        self._template, self._launch = array.array("q", struct.pack(f"{len(template)}q", *template)), launch_function()
        self._workspace: Workspace | None = None
        self.is_loaded = all([device.index in launch[0].handles for launch in self._launches])  # noqa: C419

    def load(self, *others: "Routine") -> None:
        """Its kernels and those of `others`, side by side. A first run does so for its own."""
        load_together([launch[0] for routine in (self, *others) for launch in routine._launches], self._device)
        self.is_loaded = True

    def meta_outputs(self) -> list[Tensor]:
        return [torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in self._outputs]

    def makes_like(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the outputs have the shapes and dtypes of `tensors`."""
        made = [(t.shape, t.dtype) for place, t in enumerate(tensors) if place not in self._skipped]
        return [(shape, dtype) for shape, _, dtype in self._outputs] == made

    def run(self, values: list[int]) -> list[Any]:
        """Launches, and returns the outputs. `values` are those that the recipe is given, and the list is added to."""
        if current_device() != self._index:
            with torch.cuda.device(self._device):
                return self.run(values)
        if not self.is_loaded:
            self.load()
        outputs: list[Any] = []
        for shape, strides, dtype in self._outputs:
            outputs.append(output := empty_strided(shape, strides, dtype))
            values.append(output.data_ptr())
        for place in self._zeroed:
            outputs[place].zero_()
        for place in self._skipped:
            outputs.insert(place, None)
        workspace, stream = self._workspace, self._stream
        if workspace is None or is_capturing(stream):
            workspace = workspace_for(self._device, stream, *self._needs)
            self._workspace = workspace if workspace.is_lasting else None

        slots = self._template[:]
        start = slots.buffer_info()[0]
        values += workspace.addresses
        values.append(start)
        if self._own_bytes:
            scratch = new_scratch(self._own_bytes)  # which lives until the launches are queued
            values[_SCRATCH] = scratch.data_ptr()
        for place, source in self._blanks:
            slots[place] += values[source]
        enter_context(index := self._index)
        with workspace.lock:
            for kernel, blocks, threads, shared_bytes, table in self._launches:
                self._launch(kernel.handles[index], blocks, 1, 1, threads, 1, 1, shared_bytes, stream, start + table, 0)
        return outputs


def routine_for(key: Hashable, device: torch.device, declare: Callable[..., Recipe], *sizes: Any) -> Routine:
    """`declare(*sizes).routine()`, by arithmetic alone once a call with this key has had sizes like these.

    `sizes` are the arguments of `generalised`. The key must stand for all else that `declare` reads.
    """
    branches = _general.get((key, device), list)
    for general in branches:
        if steps := general(sizes):
            return Routine(device, steps, sizes)
    general = generalised(lambda *stand_ins: declare(*stand_ins).steps(), sizes)
    branches[:] = general, *branches[: BRANCHES_KEPT - 1]
    return Routine(device, general(sizes), sizes)
