"""Sorts a table of keys, blocks or ranges into a storage's tensors, without waiting for the device.

Results have a slot for each item of the table, and the slots left over are padding. See kernels/pattern/tables.cu.
"""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...runtime.cache import Cache
from ...runtime.gpus import runs_kernels
from ...runtime.launch import Kernel
from ...runtime.private import is_traced, stream_handle, transforms_active
from ...runtime.recipe import Recipe, Routine
from ...runtime.structs import INT_BYTES, Number, Pointer, View
from ..origin import packed
from .cuda import REPORT_BYTES, TYPES, add_verdict
from .runs import Runs

Kind = Literal["keys", "blocks", "ranges"]

THREADS, NARROWEST, WIDEST = 1024, 4, 4096
BUSY_BLOCKS = 512
RECIPES_KEPT = 64


class Table(NamedTuple):
    first: View
    stops: View
    heads: int
    lines: int
    width: int
    span: int
    share: int
    shares: int
    block_width: int
    keys: Number


class Items(NamedTuple):
    offset: Pointer
    starts: Pointer
    stops: Pointer = None


class Extras(NamedTuple):
    reports: Pointer
    copy: Pointer


_routines: Cache[Routine] = Cache(RECIPES_KEPT)


@functools.cache
def kernel(name: str, kind: Kind, dtype: torch.dtype) -> Kernel:
    defines = {"TABLE": f"k{kind.title()}", "INDEX_TYPE": TYPES[dtype]}
    return Kernel("pattern/tables.cu", name, defines, (Table, Items, Extras))


def of_keys(table: Tensor, keys: int) -> list[Tensor]:
    """`offset`, `columns`, and a copy of the table with -1 for whatever is not a key."""
    if has_kernels(table):
        return by_kernels("keys", table, keys)
    copy = table.where((table >= 0) & (table < keys), -1).int().contiguous()
    ordered = copy.sort().values
    return [*(t.contiguous() for t in packed(ordered, ordered)), copy]


def of_blocks(table: Tensor, keys: int, width: int) -> list[Tensor]:
    """`offset`, `starts` and `stops`."""
    if has_kernels(table):
        return by_kernels("blocks", table, keys, width=width)
    starts = table.clamp(-1, keys).long() * width
    return of_ranges(starts, starts + width, keys)


def of_ranges(starts: Tensor, stops: Tensor, keys: int) -> list[Tensor]:
    if has_kernels(starts):
        dtype = torch.promote_types(starts.dtype, stops.dtype)
        return by_kernels("ranges", starts.to(dtype), keys, stops.to(dtype))
    runs = Runs.of_ranges(starts, stops, 1, starts.shape[2], keys, slots=starts.shape[2] * starts.shape[3])
    return list(runs.tensors())


def has_kernels(table: Tensor) -> bool:
    is_plain = not is_traced(table) and not transforms_active()
    return is_plain and runs_kernels(table.device) and table.numel() > 0 and table.shape[3] <= WIDEST


def by_kernels(
    kind: Kind, table: Tensor, keys: int, stops: Tensor | None = None, *, width: int = 1, checks: bool = False
) -> list[Tensor]:
    """The three tensors, and if it `checks`, the verdict for a `Check`."""
    given = {"first": table} if stops is None else {"first": table, "stops": stops}
    given = {name: t if t.stride(3) == 1 else t.contiguous() for name, t in given.items()}
    device = table.device
    facts = (kind, width, checks, device, stream_handle(device.index), table.dtype, table.shape)
    strides = [t.stride() for t in given.values()]
    routine = _routines.get((*facts, *strides), lambda: _routine(kind, given, width, checks))
    return routine.run([keys, *[t.data_ptr() for t in given.values()]])


def _routine(kind: Kind, given: dict[str, Tensor], block_width: int, checks: bool) -> Routine:
    first = given["first"]
    (b, h, lines, width), recipe = first.shape, Recipe(first.device, 1 + len(given))
    keys, *addresses = recipe.given
    views = {name: View(address, *t.stride()[:3]) for address, (name, t) in zip(addresses, given.items())}
    span = max(1 << (width - 1).bit_length(), NARROWEST)
    share = max(-(-lines // THREADS), -(-b * h * lines // BUSY_BLOCKS), THREADS // span)
    shares = -(-lines // share)

    def output(*shape: int) -> Pointer:
        return recipe.output(shape, torch.int32).address

    offset, starts = output(b, h, lines + 1), output(b, h, lines * width)
    third = output(b, h, lines, width) if kind == "keys" else output(b, h, lines * width)
    sizes = [lines + 1, *[lines * width] * (1 if kind == "keys" else 2)]
    reports = recipe.scratch(b * h * shares * REPORT_BYTES)
    structs = {
        "table": Table(
            first=views["first"], stops=views.get("stops", View()), heads=h, lines=lines,
            width=width, span=span, share=min(share, lines), shares=shares, block_width=block_width, keys=keys,
        ),
        "loose": Items(*[recipe.scratch(b * h * size * INT_BYTES) for size in sizes]),
        "extras": Extras(reports=reports, copy=third),
    }  # fmt: skip
    launch = b * h * shares, THREADS
    recipe.launch(kernel("sort_lines", kind, first.dtype), *launch, **structs)
    recipe.launch(kernel("pack_lines", kind, first.dtype), *launch, **structs, packed=Items(offset, starts, third))
    if checks:
        add_verdict(recipe, reports, b * h * shares, offset, b * h * (lines + 1))
    return recipe.routine()
