"""Kernel arguments by field name. A `NamedTuple` stands for the CUDA struct of its name, and the compiler checks it.

Every scalar field takes one 8-byte slot. A field may also be another struct, or `Annotated[tuple[Item, ...], count]`.
"""

import array
import functools
import typing
from collections.abc import Iterator
from struct import pack, unpack
from typing import Annotated, Any, NamedTuple

import numpy as np
from torch import Tensor

SLOT_BYTES = 8
_PADDED_SLOTS = 8  # the driver also copies the padding that a struct's alignment adds, and none is wider than this


class Placeholder:
    """A slot that each run of a `Recipe` fills with one of its addresses or numbers, plus `offset`."""

    __slots__ = ("offset", "source")

    def __init__(self, source: int, offset: int = 0) -> None:
        self.source, self.offset = source, offset


Number = int | Placeholder
Pointer = Tensor | Placeholder | None


class View(NamedTuple):
    """See kernels/common/base.cuh."""

    data: Pointer = None
    batch_stride: int = 0
    head_stride: int = 0
    row_stride: int = 0


@functools.lru_cache(maxsize=64)
def float_bits(value: float) -> int:
    return int.from_bytes(array.array("f", (value,)), "little")


def double_bits(value: float) -> int:
    return unpack("q", pack("d", value))[0]


def slots_of(struct: tuple[Any, ...]) -> list[Any]:
    """The struct's numbers, tensors and placeholders in order, and padding."""
    slots: list[Any] = []
    _flatten(struct, slots)
    if len(slots) != _slot_count(type(struct)):
        raise TypeError(f"{struct} does not have the layout of its type")
    return slots + [0] * (-len(slots) % _PADDED_SLOTS)


def by_value(struct: tuple[Any, ...]) -> np.ndarray:
    """A struct without placeholders, as CuPy passes it to a kernel."""
    packed = array.array("q", [slot if type(slot) is int else slot.data_ptr() for slot in slots_of(struct)])
    return np.frombuffer(packed, _opaque_dtype(len(packed)))


@functools.cache
def layout_assertions(struct: type) -> str:
    """CUDA source that compiles only if the struct of this name has the same fields at the same offsets."""
    name, size = struct.__name__, SLOT_BYTES * _slot_count(struct)
    complaint = f'"{name} differs from its class in {struct.__module__}"'
    claims = [f"sizeof({name}) == ({size} + alignof({name}) - 1) / alignof({name}) * alignof({name})"]
    for slot, path in enumerate(_paths(struct, f"(({name}*)0)[0]")):  # NVRTC lacks offsetof, but has its intrinsic
        claims.append(f"__INTADDR__(&{path}) == {SLOT_BYTES * slot} && sizeof({path}) <= {SLOT_BYTES}")
    return "".join(f"\nstatic_assert({claim}, {complaint});" for claim in claims)


def _flatten(fields: tuple[Any, ...], slots: list[Any]) -> None:
    for field in fields:
        if type(field) is int or type(field) is Placeholder:
            slots.append(field)
        elif isinstance(field, tuple):
            _flatten(field, slots)
        else:
            slots.append(field if isinstance(field, Tensor) else int(field or 0))


def _paths(kind: Any, path: str) -> Iterator[str]:
    """A C++ expression for each slot of the value `path`."""
    if typing.get_origin(kind) is Annotated:
        items, count = typing.get_args(kind)
        for index in range(count):
            yield from _paths(typing.get_args(items)[0], f"{path}[{index}]")
    elif hasattr(kind, "_fields"):
        for name, field in kind.__annotations__.items():
            yield from _paths(field, f"{path}.{name}")
    else:
        yield path


@functools.cache
def _slot_count(struct: type) -> int:
    return len(list(_paths(struct, "")))


@functools.cache
def _opaque_dtype(slots: int) -> np.dtype:
    return np.dtype(f"V{SLOT_BYTES * slots}")
