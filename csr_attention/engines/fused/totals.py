"""Gradients that are sums over many rows: of learnt tensors, sinks and weights. See kernels/functions/totals.cuh."""

from typing import NamedTuple

import torch

from ...call.layouts import VECTOR_BYTES
from ...runtime.launch import Kernel
from ...runtime.recipe import Recipe, TensorSpec
from ...runtime.structs import Pointer, View
from ..structs import Total

THREADS = 256
EXACT_BYTES = 80
MOST_COPIES, COPIED_ELEMENTS = 64, 1 << 16
"""A tensor has as many copies as hold this many elements together."""
SECTOR_ELEMENTS = 8
"""Atomics wait for each other within so many floats."""


class Clearing(NamedTuple):
    vectors: Pointer
    count: int  # type: ignore[assignment]


class Rounding(NamedTuple):
    total: Total
    ways: int
    is_exact: bool
    gradient: Pointer
    count: int  # type: ignore[assignment]
    bytes: int
    is_bfloat: bool


class SinkTerms(NamedTuple):
    logits: Pointer
    logits_stride: int
    terms: View
    heads: int
    rows: int
    count: int  # type: ignore[assignment]
    total: Total


CLEAR_TOTALS, ROUND_TOTAL, SUM_SINK_TERMS = (
    Kernel("functions/totals.cu", name, {}, (Clearing, Rounding, SinkTerms))
    for name in ("clear_totals", "round_total", "sum_sink_terms")
)


def clear(recipe: Recipe, memory: Pointer, nbytes: int) -> None:
    """Up to a whole vector."""
    vectors = -(-nbytes // VECTOR_BYTES)
    recipe.launch(CLEAR_TOTALS, -(-vectors // THREADS), THREADS, job=Clearing(memory, vectors))


def cleared_scratch(recipe: Recipe, nbytes: int) -> Pointer:
    clear(recipe, scratch := recipe.scratch(nbytes), nbytes)
    return scratch


class Totals:
    """Declares the sums of a backward, and the launches that `finish` them into contiguous gradients."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._last: list[tuple[Kernel, int, tuple[object, ...]]] = []

    def of_learnt(self, gradient: TensorSpec, *, ways: int, is_exact: bool) -> Total:
        """For the passes to add to."""
        length = -(-gradient.elements // (ways * SECTOR_ELEMENTS)) * SECTOR_ELEMENTS
        copies = min(1 << max(COPIED_ELEMENTS // max(ways * length, 1), 1).bit_length() - 1, MOST_COPIES)
        nbytes = copies * ways * length * (EXACT_BYTES if is_exact else 4)
        total = Total(cleared_scratch(self._recipe, nbytes), copies, length)
        self._round(gradient, total, ways, is_exact)
        return total

    def of_sinks(self, gradient: TensorSpec, logits: TensorSpec, terms: View, batch: int, rows: int) -> None:
        """From the `terms` that the passes leave for every row."""
        heads, copies = gradient.shape[0], min(1 << (batch * rows // THREADS).bit_length(), MOST_COPIES)
        total = Total(self._recipe.scratch(4 * copies * heads), copies, heads)
        job = SinkTerms(logits.address, logits.strides[0], terms, heads, rows, batch * rows, total)
        self._last.append((SUM_SINK_TERMS, copies * heads, job))
        self._round(gradient, total, 1, False)

    def of_copies(self, gradient: TensorSpec, copies: int) -> Pointer:
        """For a kernel that writes every element of every copy."""
        total = Total(self._recipe.scratch(4 * copies * gradient.elements), copies, gradient.elements)
        self._round(gradient, total, 1, False)
        return total.sums

    def finish(self) -> None:
        for kernel, blocks, job in self._last:
            self._recipe.launch(kernel, blocks, THREADS, job=job)

    def _round(self, gradient: TensorSpec, total: Total, ways: int, is_exact: bool) -> None:
        address, _, _, dtype = gradient
        job = Rounding(total, ways, is_exact, address, gradient.elements, dtype.itemsize, dtype == torch.bfloat16)
        self._last.append((ROUND_TOTAL, -(-job.count // THREADS), job))
