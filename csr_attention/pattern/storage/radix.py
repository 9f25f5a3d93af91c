"""A stable radix sort, which transposes CSR indices and orders lines. See kernels/pattern/transpose.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import Kernel
from ...runtime.recipe import Recipe, routine_for
from ...runtime.structs import INT_BYTES, Pointer

THREADS, COUNTING_THREADS = 512, 1024
BATCH, BUSY_BLOCKS, DIGIT_BITS = 3072, 264, 8

Transpose = tuple[Tensor, Tensor, Tensor | None]
"""Its offset, its columns and perhaps its order."""


class Moving(NamedTuple):
    cells: Pointer = None
    slots: Pointer = None


class Sorted(NamedTuple):
    keys: Pointer = None
    rows: Pointer = None
    order: Pointer = None


class Sorting(NamedTuple):
    offset: Pointer
    columns: Pointer
    counts: Pointer
    rows: int
    keys: int
    slots: int
    shares: int
    share: int
    bits: int


class _Lists(NamedTuple):
    """What is sorted. Without an `offset`, each list is one row, and has no padding."""

    columns: Pointer
    patterns: int
    slots: int
    bits: int  # of a column
    offset: Pointer = None
    rows: int = 1
    keys: int = 0


COUNT_DIGITS, MOVE_ENTRIES, FINISH_TRANSPOSE = (
    Kernel("pattern/transpose.cu", name, {}, (Sorting, Moving, Sorted))
    for name in ("count_digits", "move_entries", "finish_transpose")
)


def transposed(offset: Tensor, columns: Tensor, keys: int, with_order: bool) -> Transpose:
    """As `csr.transposed`. Sorting by `torch.sort` would move three times the bytes."""
    (b, h, slots), device = columns.shape, offset.device
    lists = _Lists(columns, b * h, slots, max(keys - 1, 1).bit_length(), offset, offset.shape[2] - 1, keys)
    return tuple(routine_for(_transpose, device, _transpose, device, lists, b, h, with_order).run([]))


def add_argsort(
    recipe: Recipe, numbers: Pointer, lists: int, length: int, bits: int, order: Pointer, ranges: Pointer = None
) -> None:
    """Finds the int64 `order` of each list of int32, none of them negative. Torch's sort takes the host far longer.

    `ranges` is `[lists, 2]`: 0, and how many numbers of each list to sort.
    """
    rows = recipe.scratch(lists * length * INT_BYTES)
    _add_rounds(recipe, _Lists(numbers, lists, length, bits, ranges), rows, order)


def _transpose(device: torch.device, lists: _Lists, b: int, h: int, with_order: bool) -> Recipe:
    recipe = Recipe(device)
    offset, rows = (recipe.output((b, h, size), torch.int32).address for size in (lists.keys + 1, lists.slots))
    order = recipe.output((b, h, lists.slots), torch.int64).address if with_order else None
    recipe.skip_outputs(not with_order)
    sorting, result = _add_rounds(recipe, lists, rows, order)
    recipe.launch(FINISH_TRANSPOSE, b * h * sorting.shares, THREADS, sorting=sorting, sorted=result, offset=offset)
    return recipe


def _add_rounds(recipe: Recipe, lists: _Lists, rows: Pointer, order: Pointer) -> tuple[Sorting, Sorted]:
    rounds, batches = -(-lists.bits // DIGIT_BITS), max(-(-lists.slots // BATCH), 1)
    shares = min(max(batches, lists.keys // BATCH), max(BUSY_BLOCKS // max(lists.patterns, 1), 1))
    blocks, nbytes = lists.patterns * shares, lists.patterns * lists.slots * INT_BYTES
    sorting = Sorting(
        offset=lists.offset, columns=lists.columns, counts=recipe.scratch(blocks * INT_BYTES << DIGIT_BITS),
        rows=lists.rows, keys=lists.keys, slots=lists.slots, shares=shares, share=-(-batches // shares) * BATCH,
        bits=-(-lists.bits // rounds),
    )  # fmt: skip
    rooms = range(min(rounds - 1, 2))
    buffers = [Moving(recipe.scratch(2 * nbytes), recipe.scratch(nbytes) if order else None) for _ in rooms]
    result = Sorted(buffers[(rounds - 1) % 2].cells if rounds > 2 else recipe.scratch(nbytes), rows, order)
    source = Moving()
    for number in range(rounds):
        shared = {"sorting": sorting, "source": source, "round": number}
        source, last = (buffers[number % 2], Sorted()) if number < rounds - 1 else (Moving(), result)
        recipe.launch(COUNT_DIGITS, blocks, COUNTING_THREADS, **shared)
        recipe.launch(MOVE_ENTRIES, blocks, THREADS, **shared, target=source, sorted=last)
    return sorting, result
