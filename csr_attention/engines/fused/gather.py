"""The `gather` engine: fused kernels that walk a pattern's rows on CUDA cores. See kernels/gather/passes.cu."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call.core import Call
from ...call.layouts import swaps_heads_and_rows
from ...pattern import Pattern
from ...runtime.gpus import kernel_refusal, runs_kernels
from ...runtime.launch import Kernel
from ...runtime.structs import Pointer
from ..interface import Estimate
from ..structs import Gradients, Problem, Schedule, SplitBuffers
from .architectures import Architecture, architecture_of
from .engine import FusedEngine
from .job import Job
from .runs import NO_RUNS, Runs, runs_of
from .variants import ELEMENTS, FEATURES, Pass, Variant

MAX_DIM = 512

CUT_LONG_ROWS = Kernel("gather/pieces.cu", "cut_long_rows", {})
CUT_THREADS = 256
SHORTEST_PIECE = 128
FEW_ENTRIES = 100_000
"""A pattern this small takes as long as its longest piece, so it is cut finer."""
BUSY_ROWS = 4096
"""Rows are cut above four times the mean. Fewer rows count as this many, so that a few long ones fill the GPU."""
SORTED_LINES = 4096
"""Uneven rows are sorted by length within groups of this many, as in the kernel."""

LEAST_ENTRY_BYTES = 128
ROW_ENTRIES = 7
"""Starting and finishing a row costs as much as this many entries."""
UNEVEN_COST = 1.15
"""Rows of uneven length leave lanes idle."""
LINE_BYTES, BURST_BYTES = 128, 256
"""With node-major rows, as many heads go at a time as stay in L2, but never less than a cache line of each row; and if
even that is too much, what memory serves at full speed."""


class Shape(NamedTuple):
    """How a pass is laid out on the GPU."""

    lanes: int  # threads that share a row
    unroll: int  # entries that they read at once
    max_threads: int  # in a block


class Walk(NamedTuple):
    offset: Pointer
    columns: Pointer
    order: Pointer
    patterns: int
    lines: int
    entries: int
    limit: int
    by_length: Pointer
    pieces: Pointer
    piece_count: int
    splits: SplitBuffers
    schedule: Schedule
    runs: Runs
    untransposed: Runs


class _Plan(NamedTuple):
    """How a pattern's rows are dealt out."""

    threads: int  # in a block
    limit: int  # longer rows are split
    by_length: Tensor | None  # see `_by_length`
    pieces: Tensor | None = None  # see kernels/common/pieces.cuh
    siblings: Tensor | None = None
    split_count: int = 0


class Gather(FusedEngine):
    name = "gather"
    options = FEATURES.keys()

    def refusal(self, call: Call) -> str | None:
        query = call.query
        if not runs_kernels(query.device):
            return kernel_refusal(query.device)
        if query.dtype not in ELEMENTS:
            return f"it needs float32, float16 or bfloat16, not {query.dtype}"
        if architecture_of(query.device) is None:
            return "it needs a GPU of compute capability 8.0 or more"
        if max(query.shape[3], call.value.shape[3]) > MAX_DIM:
            return f"it needs head dimensions of at most {MAX_DIM}"
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        batch, heads, rows, dim = call.query.shape
        b, h, _, _ = call.pattern.shape
        entries = batch * heads * (call.pattern.nnz / (b * h) + ROW_ENTRIES * rows)
        entry_bytes = max((dim + call.value.shape[3]) * call.query.itemsize, LEAST_ENTRY_BYTES)
        seconds = len(Pass) * entries * entry_bytes / _architecture(call).gather_bytes_per_second
        return Estimate(seconds * (UNEVEN_COST if _is_uneven(call.pattern) else 1))

    def extras(self, call: Call) -> Sequence[str]:
        return (*super().extras(call), "residual") if call.query.itemsize == 2 else ()

    def add_forward(self, job: Job, extras: Sequence[str]) -> None:
        _add_pass(job, Pass.FORWARD, job.pattern, problem=job.start_forward(extras))

    def add_backward(self, job: Job, deterministic: bool) -> None:
        problem, grads = job.start_backward()
        _add_pass(job, Pass.QUERY, job.pattern, problem=problem, grads=grads)
        if runs_of(job.pattern):
            transpose = job.pattern.private_runs_transpose()
        else:
            transpose = job.pattern.private_transpose(with_order=job.variant(Pass.KEY).needs_positions)
        _add_pass(job, Pass.KEY, transpose, problem=problem, grads=grads)


def shape_of(which: Pass, variant: Variant) -> Shape:
    """Keeps about 128 bytes in flight for each thread, and everything in registers."""
    vectors = variant.vectors
    if vectors > 64:
        return Shape(32, 1, 256)
    if variant.features & {"edge_key", "edge_value"}:
        return Shape(min(vectors, 32), 2 if vectors <= 32 else 1, 384)
    if vectors >= 8:  # two vectors to a lane halve the shuffles and exponentials
        return Shape(vectors // 2, 2, 384 if which == Pass.KEY and variant.dtype != torch.float32 else 512)
    return Shape(vectors, 4, 512)


@functools.cache
def kernel(which: Pass, variant: Variant) -> tuple[Kernel, Shape]:
    shape = shape_of(which, variant)
    defines = {**variant.defines(which), **{name.upper(): value for name, value in shape._asdict().items()}}
    return Kernel("gather/passes.cu", f"gather_{which.name.lower()}", defines, (Problem, Gradients, Walk)), shape


def _architecture(call: Call) -> Architecture:
    architecture = architecture_of(call.query.device)
    assert architecture is not None, "the choice of engine asks for a refusal first"
    return architecture


def _add_pass(job: Job, which: Pass, pattern: Pattern, **structs: Any) -> None:
    """One pass over `pattern`, which in the key pass is the transpose."""
    runs = runs_of(pattern)
    offset, columns = (None, None) if runs else pattern.indices()
    b, h, lines, _ = pattern.shape
    plan = pattern.derived("gather plan", lambda: _plan(pattern))
    schedule = job.schedule(job.heads_per_unit if which == Pass.KEY else 1)
    splits = plan.split_count * schedule.batch_heads
    walk = Walk(
        offset=offset,
        columns=columns,
        order=pattern.order if which == Pass.KEY and not runs else None,
        patterns=b * h,
        lines=lines,
        entries=0 if runs else pattern.num_slots,
        limit=plan.limit,
        by_length=plan.by_length,
        pieces=plan.pieces,
        piece_count=plan.split_count,
        splits=job.split_buffers(which, plan.siblings, lines=splits, counters=splits),
        schedule=schedule._replace(interleave=_interleave(job, which, schedule.units_per_pattern)),
        runs=runs or NO_RUNS,
        untransposed=runs and runs_of(job.pattern) or NO_RUNS,
    )
    launch, shape = kernel(which, job.variant(which)._replace(reads_runs=runs is not None))
    threads = min(plan.threads, shape.max_threads)
    subwarps = splits + b * h * lines * schedule.batch_heads
    job.recipe.launch(launch, -(-subwarps * shape.lanes // threads), threads, **structs, walk=walk)


def _interleave(job: Job, which: Pass, units: int) -> int:
    """Heads whose rows lie side by side, or are the same rows, go to neighbouring threads."""
    gathered = job.query if which == Pass.KEY else job.key
    if not swaps_heads_and_rows(gathered.layout):
        return 1 if which == Pass.KEY else job.heads_per_unit
    if job.heads != job.key.shape[1]:
        return units
    _, _, length, dim = gathered.shape
    row_bytes, cache_bytes = dim * job.dtype.itemsize, _architecture(job.call).gather_cache_bytes
    counts = [count for count in range(1, units + 1) if units % count == 0]
    cached = [count for count in counts if LINE_BYTES <= count * row_bytes <= cache_bytes / (2 * length)]
    return cached[-1] if cached else next((count for count in counts if count * row_bytes >= BURST_BYTES), units)


def _is_uneven(pattern: Pattern) -> bool:
    b, h, rows, _ = pattern.shape
    return pattern.longest_row * b * h * rows > 2 * pattern.nnz


def _plan(pattern: Pattern) -> _Plan:
    b, h, rows, _ = pattern.shape
    # A block lasts as long as its longest row, so uneven rows want small blocks. Long, even rows that start together
    # sweep the keys in step, and find each other's in L1.
    threads = 64 if _is_uneven(pattern) else 512 if pattern.nnz >= SHORTEST_PIECE * b * h * rows else 128
    shortest = SHORTEST_PIECE if pattern.nnz > FEW_ENTRIES else SHORTEST_PIECE // 4
    limit = min(max(shortest, 4 * pattern.nnz // max(b * h * rows, BUSY_ROWS)), pattern.longest_row)
    by_length = _by_length(pattern) if _is_uneven(pattern) and b * h * rows > SORTED_LINES else None
    if pattern.longest_row == limit:
        return _Plan(threads, limit, by_length)

    lengths, most_splits = pattern.storage.row_lengths(), 2 * pattern.nnz // limit
    pieces, siblings, count = lengths.new_empty(most_splits, 4), lengths.new_empty(most_splits, 2), lengths.new_zeros(1)
    CUT_LONG_ROWS(
        pattern.device, -(-b * h * rows // CUT_THREADS), CUT_THREADS,
        lengths=lengths, offset=None if runs_of(pattern) else pattern.indices()[0], patterns=b * h, rows=rows,
        limit=limit, pieces=pieces, siblings=siblings, split_count=count,
    )  # fmt: skip
    return _Plan(threads, limit, by_length, pieces, siblings, int(count))


def _by_length(pattern: Pattern) -> Tensor:
    """Sorts the rows by length, so that a warp's rows end together; but only within groups, which keeps locality."""
    lengths = pattern.storage.row_lengths().flatten()
    groups = torch.nn.functional.pad(lengths, (0, -len(lengths) % SORTED_LINES), value=-1).view(-1, SORTED_LINES)
    return groups.argsort(dim=1, descending=True, stable=True).short()
