"""Kernel arguments by field name. A `NamedTuple` stands for the CUDA struct of its name, and the compiler checks it.

Every scalar field takes one 8-byte slot. A field may also be another struct, or `Annotated[tuple[Item, ...], count]`.
The last may be `tuple[Item, ...]`: an array of at least one item, whose length a generated header decides.
"""

import array
import functools
import itertools
import operator
import typing
from collections.abc import Callable, Iterable, Iterator
from struct import pack, unpack
from typing import Annotated, Any, NamedTuple

import numpy as np
from torch import Tensor

INT_BYTES, SLOT_BYTES = 4, 8
_PADDED_SLOTS = 8  # the driver also copies the padding that a struct's alignment adds, and none is wider than this


class Placeholder:
    """A slot that each run of a `Routine` fills with one of its addresses or numbers, plus `offset`."""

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


class Divisor(NamedTuple):
    """See kernels/common/base.cuh. It is exact for any 32-bit dividend."""

    value: int
    shift: int
    fraction: int

    @staticmethod
    def of(value: int) -> "Divisor":
        if value <= 1:
            return Divisor(value, 0, 0)
        shift = (value - 1).bit_length()
        return Divisor(value, shift, -((value - (1 << shift) << 32) // value))


@functools.lru_cache(maxsize=64)
def float_bits(value: float) -> int:
    return int.from_bytes(array.array("f", (value,)), "little")


def double_bits(value: float) -> int:
    return unpack("q", pack("d", value))[0]


def slots_of(struct: tuple[Any, ...]) -> list[Any]:
    """The struct's numbers, tensors, placeholders and Nones in order, and padding."""
    slots = _flattened(struct)
    if (more := len(slots) - _slot_count(type(struct))) and not (more > 0 and _is_open(type(struct))):
        raise TypeError(f"{struct} does not have the layout of its type")
    return slots + [0] * (-len(slots) % _PADDED_SLOTS)


def address_of(slot: Tensor | int | None) -> int:
    """Or the number itself."""
    return slot.data_ptr() if isinstance(slot, Tensor) else slot or 0


def by_value(struct: tuple[Any, ...]) -> np.ndarray:
    """A struct without placeholders, as CuPy passes it to a kernel."""
    slots = [slot if type(slot) is int else address_of(slot) for slot in slots_of(struct)]
    return np.frombuffer(array.array("q", slots), _opaque_dtype(len(slots)))


@functools.cache
def layout_assertions(struct: type) -> str:
    """CUDA source that compiles only if the struct of this name has the same fields at the same offsets."""
    name, size = struct.__name__, SLOT_BYTES * _slot_count(struct)
    complaint = f'"{name} differs from its class in {struct.__module__}"'
    relation = ">=" if _is_open(struct) else "=="
    claims = [f"sizeof({name}) {relation} ({size} + alignof({name}) - 1) / alignof({name}) * alignof({name})"]
    for slot, path in enumerate(_paths(struct, f"(({name}*)0)[0]")):  # NVRTC lacks offsetof, but has its intrinsic
        claims.append(f"__INTADDR__(&{path}) == {SLOT_BYTES * slot} && sizeof({path}) <= {SLOT_BYTES}")
    return "".join(f"\nstatic_assert({claim}, {complaint});" for claim in claims)


def _flattened(struct: tuple[Any, ...]) -> list[Any]:
    read, arrays = _reader(type(struct))
    slots = list(read(struct))
    for place in arrays:
        items = slots[place]
        slots[place : place + 1] = itertools.chain(*map(_flattened, items)) if isinstance(items[0], tuple) else items
    return slots


@functools.cache
def _reader(struct: type) -> tuple[Callable[[Any], Iterable[Any]], list[int]]:
    """What reads all the fields in one call, at any depth but that of arrays; and the arrays' places, last first."""
    paths = list(_paths(struct, ""))
    fields = list(dict.fromkeys(path[1:].partition("[")[0] for path in paths))
    arrays = [place for place, field in enumerate(fields) if f".{field}" not in paths]
    return operator.attrgetter(*fields) if len(fields) > 1 else tuple, arrays[::-1]


def _paths(kind: Any, path: str) -> Iterator[str]:
    """A C++ expression for each slot of the value `path`."""
    if typing.get_origin(kind) is Annotated:
        items, count = typing.get_args(kind)
        for index in range(count):
            yield from _paths(typing.get_args(items)[0], f"{path}[{index}]")
    elif typing.get_origin(kind) is tuple:
        yield from _paths(typing.get_args(kind)[0], f"{path}[0]")
    elif hasattr(kind, "_fields"):
        for name, field in kind.__annotations__.items():
            yield from _paths(field, f"{path}.{name}")
    else:
        yield path


def _is_open(struct: type) -> bool:
    return typing.get_origin([*struct.__annotations__.values()][-1]) is tuple


@functools.cache
def _slot_count(struct: type) -> int:
    return len(list(_paths(struct, "")))


@functools.cache
def _opaque_dtype(slots: int) -> np.dtype:
    return np.dtype(f"V{SLOT_BYTES * slots}")
