"""Checks bare CSR indices on the device. See kernels/pattern/indices.cu."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import Kernel
from ...runtime.recipe import Recipe, routine_for
from ...runtime.structs import INT_BYTES, Pointer

THREADS, MOST_BLOCKS, EMPTYING_BLOCKS = 1024, 256, 8
REPORT_INTS, FINDINGS = 3, 61
REPORT_BYTES = REPORT_INTS * INT_BYTES

TYPES = {torch.int32: "int", torch.int64: "i64"}


class Csr(NamedTuple):
    patterns: int
    rows: int
    entries: int
    keys: int


@functools.cache
def check_kernel(offset_dtype: torch.dtype = torch.int32, column_dtype: torch.dtype = torch.int32) -> Kernel:
    defines = {"OFFSET_TYPE": TYPES[offset_dtype], "COLUMN_TYPE": TYPES[column_dtype]}
    return Kernel("pattern/indices.cu", "copy_checked", defines, (Csr,))


CHECK_EDGES, GIVE_VERDICT, FIND_REPEATS = (
    Kernel("pattern/indices.cu", name, check_kernel().defines, (Csr,))
    for name in ("check_edges", "give_verdict", "find_repeats")
)


class Check:
    """Int32 indices, and the `verdict` on them that the host has yet to read. Kernels may read them, whatever it is.

    The verdict ends with `FINDINGS` int64 zeros. What kernels leave there comes to the host with it.
    """

    def __init__(self, offset: Tensor, columns: Tensor, num_keys: int, verdict: Tensor) -> None:
        self.offset, self.columns, self.num_keys, self._verdict = offset, columns, num_keys, verdict
        self.findings_address = verdict.data_ptr() + REPORT_INTS * torch.int64.itemsize
        self.findings: list[int] = []

    def summary(self, meanwhile: Callable[[], object] | None = None) -> tuple[int, int] | None:
        """The number of entries and the longest row, or None if a block met a fault.

        It waits for all that has been launched, but not for what is launched `meanwhile`.
        """
        verdict = self._verdict
        if meanwhile:
            stream, verdict = torch.cuda.current_stream(verdict.device), verdict.to("cpu", non_blocking=True)
            arrival = stream.record_event()
            meanwhile()
            arrival.synchronize()
        longest_row, entries, faults, *self.findings = verdict.tolist()
        return None if faults else (entries, longest_row)


def add_verdict(recipe: Recipe, reports: Pointer, report_count: int, offset: Pointer, count: int) -> Recipe:
    """Its output is the verdict for a `Check`, which starts with the `Report`s joined. A fault empties every row."""
    verdict = recipe.output([length := REPORT_INTS + FINDINGS], torch.int64).address
    found = {"reports": reports, "report_count": report_count, "verdict": verdict, "length": length}
    recipe.launch(GIVE_VERDICT, EMPTYING_BLOCKS, THREADS, **found, offset=offset, count=count)
    return recipe


def verdict_of(report: Tensor, offset: Tensor) -> Tensor:
    """For the one `Report` that this tensor starts with."""
    device, sizes = offset.device, (report, 1, offset, offset.numel())
    return routine_for(GIVE_VERDICT, device, lambda *sizes: add_verdict(Recipe(device), *sizes), *sizes).run([])[0]


def copy_checked(offset: Tensor, columns: Tensor, num_keys: int) -> Check:
    (b, h, entries), device, kernel = columns.shape, offset.device, check_kernel(offset.dtype, columns.dtype)
    sizes = device, offset.contiguous(), columns.contiguous(), b, h, Csr(b * h, offset.shape[2] - 1, entries, num_keys)
    offset, columns, verdict = routine_for(kernel, device, functools.partial(_copy, kernel), *sizes).run([])
    return Check(offset, columns, num_keys, verdict)


def _copy(kernel: Kernel, device: torch.device, offset: Pointer, columns: Pointer, b: int, h: int, csr: Csr) -> Recipe:
    recipe, blocks = Recipe(device), _blocks(csr)
    own_offset, own_columns = (recipe.output((b, h, size), torch.int32).address for size in (csr.rows + 1, csr.entries))
    results = {"own_offset": own_offset, "own_columns": own_columns, "reports": recipe.scratch(blocks * REPORT_BYTES)}
    recipe.launch(kernel, blocks, THREADS, csr=csr, offset=offset, columns=columns, **results)
    return add_verdict(recipe, results["reports"], blocks, own_offset, csr.patterns * (csr.rows + 1))


def verdict_on_edges(edge_index: Tensor, offset: Tensor, num_keys: int) -> Tensor:
    """For a `Check` of what sorting these edges gave. An edge that strays out of range is a fault."""
    ends, device, csr = edge_index.long(), offset.device, Csr(1, offset.shape[2] - 1, edge_index.shape[1], num_keys)

    def declare(csr: Csr, ends: Pointer, end_stride: int, edge_stride: int, offset: Pointer) -> Recipe:
        recipe, blocks = Recipe(device), _blocks(csr)
        edges = {"ends": ends, "end_stride": end_stride, "edge_stride": edge_stride}
        reports = recipe.scratch(blocks * REPORT_BYTES)
        recipe.launch(CHECK_EDGES, blocks, THREADS, csr=csr, **edges, offset=offset, reports=reports)
        return add_verdict(recipe, reports, blocks, offset, csr.rows + 1)

    return routine_for(CHECK_EDGES, device, declare, csr, ends, *ends.stride(), offset).run([])[0]


def find_repeats(offset: Tensor, columns: Tensor) -> Tensor:
    """One int32: whether any of these sorted rows lists a column twice."""
    (b, h, entries), device = columns.shape, offset.device

    def declare(csr: Csr, offset: Pointer, columns: Pointer) -> Recipe:
        recipe = Recipe(device)
        found = recipe.output([1], torch.int32, zeroed=True).address
        recipe.launch(FIND_REPEATS, _blocks(csr), THREADS, csr=csr, offset=offset, columns=columns, found=found)
        return recipe

    csr = Csr(b * h, offset.shape[2] - 1, entries, keys=0)
    return routine_for(FIND_REPEATS, device, declare, csr, offset, columns).run([])[0]


def _blocks(csr: Csr) -> int:
    return min(csr.patterns * max(csr.rows + 1, csr.entries) // (2 * THREADS) + 1, MOST_BLOCKS)
