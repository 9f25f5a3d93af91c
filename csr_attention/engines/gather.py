"""The `gather` engine: fused kernels that walk the CSR pattern on CUDA cores. See kernels/gather.cu."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.cuda.launch import Kernel, describe, pointer, record
from ..pattern import Pattern
from . import fused
from .call import Call, Forward, Gradients, is_node_major
from .fused import Job, Pass, SplitLines, Variant
from .splitting import length_limit, split

NAME = "gather"
MAX_DIM = 512

SHORTEST_PIECE = 128
BUSY_ROWS = 4096

BYTES_PER_SECOND = 8.5e12
"""How fast the keys and values of entries arrive, mostly from L2, on an H100."""
LEAST_ENTRY_BYTES = 128


class Shape(NamedTuple):
    """How a pass is laid out on the GPU."""

    threads: int
    blocks: int  # that must fit on a multiprocessor, which caps registers
    unroll: int


class _LongRows(NamedTuple):
    limit: int
    pieces: Tensor | None = None
    split: SplitLines | None = None


def refusal(call: Call) -> str | None:
    query, _, value = call.operands[:3]
    if not query.is_cuda:
        return "it needs CUDA tensors"
    if query.dtype not in fused.ELEMENTS:
        return f"it needs float32, float16 or bfloat16, not {query.dtype}"
    if describe(query.device).capability < (8, 0):
        return "it needs a GPU of compute capability 8.0 or more"
    if max(query.shape[3], value.shape[3]) > MAX_DIM:
        return f"it needs head dimensions of at most {MAX_DIM}"
    return None


def cost(call: Call) -> float:
    query, _, value = call.operands[:3]
    batch, heads, _, dim = query.shape
    b, h, _, _ = call.pattern.shape
    entry_bytes = max((dim + value.shape[3]) * query.element_size(), LEAST_ENTRY_BYTES)
    return len(Pass) * call.pattern.nnz * (batch * heads // (b * h)) * entry_bytes / BYTES_PER_SECOND


def forward(call: Call, *, training: bool) -> Forward:
    with_residual = training and call.operands.query.dtype != torch.float32
    return fused.run_forward(call, _launch_forward, with_residual=with_residual)


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    job = Job(call)
    buffers = fused.start_backward(job, saved, grad_out, grad_lse)
    _launch(job, Pass.QUERY, job.variant, call.pattern, buffers.problem, buffers.grads)
    transpose = call.pattern.transpose() if job.variant.needs_positions else call.pattern.transpose_indices()
    _launch(job, Pass.KEY, job.key_pass_variant(), transpose, buffers.problem, buffers.grads)
    return fused.finish_backward(job, buffers)


def shape_of(which: Pass, variant: Variant) -> Shape:
    wide = max(variant.key_dim, variant.value_dim) * variant.dtype.itemsize > 32 * fused.VECTOR_BYTES
    if wide:
        return Shape(128, 1, 1)
    if variant.edge_key or variant.edge_value:
        return Shape(128, 1, 2)
    return Shape(128, 4, 4)


@functools.cache
def kernel(which: Pass, variant: Variant) -> tuple[Kernel, int]:
    """The kernel, and its threads per block."""
    shape = shape_of(which, variant)
    defines = {**variant.defines(which), "THREADS": shape.threads, "BLOCKS": shape.blocks, "UNROLL": shape.unroll}
    return Kernel("gather.cu", f"gather_{which.name.lower()}", defines), shape.threads


def _launch_forward(job: Job, problem: np.ndarray) -> None:
    _launch(job, Pass.FORWARD, job.variant, job.pattern, problem)


def _launch(job: Job, which: Pass, variant: Variant, pattern: Pattern, *structs: np.ndarray) -> None:
    """Runs one pass over `pattern`, which in the key pass is the transpose."""
    offset, columns = pattern.indices()
    b, h, lines, _ = pattern.shape
    long_rows = pattern.derived("long rows", lambda: _cut_long_rows(pattern))
    pieces = 0 if long_rows.split is None else long_rows.split.parts
    parts = job.empty_parts(which, long_rows.split)

    # Heads whose rows lie side by side, or are the same rows, go to neighbouring threads.
    is_key_pass = which == Pass.KEY
    *sharing, _ = schedule = job.schedule(job.heads_per_unit if is_key_pass else 1)
    if is_node_major(job.query if is_key_pass else job.key):
        interleave = schedule.units_per_pattern
    else:
        interleave = 1 if is_key_pass else job.heads_per_unit

    order = pattern.order if is_key_pass else None
    csr = (offset.data_ptr(), columns.data_ptr(), pointer(order), b * h, lines, columns.shape[2])
    walk = record((*csr, long_rows.limit, pointer(long_rows.pieces), pieces, pointer(parts), *sharing, interleave))
    launch, threads = kernel(which, variant)
    teams = (pieces + b * h * lines) * schedule.sharers
    launch(job.device, -(-teams * variant.lanes // threads), threads, *structs, walk)
    job.merge(which, structs[-1], long_rows.split, parts)


def _cut_long_rows(pattern: Pattern) -> _LongRows:
    b, h, rows, _ = pattern.shape
    limit = length_limit(pattern.nnz, b * h * rows, pattern.longest_row, shortest=SHORTEST_PIECE, busy=BUSY_ROWS)
    if pattern.longest_row <= limit:
        return _LongRows(limit)
    cut = split(pattern.offset[..., :-1].flatten(), pattern.offset[..., 1:].flatten(), limit)
    lines = torch.stack([cut.segments // rows, cut.segments % rows, cut.first_parts, cut.part_counts], dim=1)
    return _LongRows(limit, cut.pieces, SplitLines(lines.int(), len(cut.pieces)))
