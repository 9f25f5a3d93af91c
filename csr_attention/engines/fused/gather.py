"""The `gather` engine: fused kernels that walk the CSR pattern on CUDA cores. See kernels/gather/passes.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...call.core import Call, Forward, Gradients, swaps_heads_and_rows
from ...pattern import Pattern
from ...runtime.launch import Kernel, describe, pointer
from . import job as fused
from .job import AddLaunches, Job, Pass, Variant

NAME = "gather"
MAX_DIM = 512

CUT_LONG_ROWS = Kernel("gather/pieces.cu", "cut_long_rows", {})
CUT_THREADS = 256
SHORTEST_PIECE = 128
FEW_ENTRIES = 100_000
"""A pattern this small takes as long as its longest piece, so it is cut finer."""
BUSY_ROWS = 4096
"""Rows are cut above four times the mean. Fewer rows count as this many, so that a few long ones fill the GPU."""
RUN_LINES = 4096
"""Uneven rows are sorted by length within runs of this many, as in the kernel."""

BYTES_PER_SECOND = 8.5e12
"""How fast the keys and values of entries arrive, mostly from L2, on an H100."""
LEAST_ENTRY_BYTES = 128
ROW_ENTRIES = 7
"""Starting and finishing a row costs as much as this many entries."""
UNEVEN_COST = 1.15
"""Rows of uneven length leave lanes idle."""
CACHE_BYTES = 56e6
"""With node-major rows, as many heads go at a time as keep about this much in use, to stay in L2."""
LINE_BYTES, BURST_BYTES = 128, 256
"""But never less than a cache line of each row; and if even that is too much, what memory serves at full speed."""


class Shape(NamedTuple):
    """How a pass is laid out on the GPU."""

    lanes: int  # threads that share a row
    unroll: int  # entries that they read at once
    max_threads: int  # in a block


class _Walk(NamedTuple):
    """How a pattern's rows are dealt out."""

    threads: int  # in a block
    limit: int  # longer rows are cut into pieces
    by_length: Tensor | None  # see `_by_length`
    pieces: Tensor | None = None  # see kernels/common/pieces.cuh
    siblings: Tensor | None = None
    part_count: int = 0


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
    batch, heads, rows, dim = query.shape
    b, h, _, _ = call.pattern.shape
    entries = batch * heads * (call.pattern.nnz / (b * h) + ROW_ENTRIES * rows)
    entry_bytes = max((dim + value.shape[3]) * query.element_size(), LEAST_ENTRY_BYTES)
    return len(Pass) * entries * entry_bytes / BYTES_PER_SECOND * (UNEVEN_COST if _is_uneven(call.pattern) else 1)


def forward(call: Call, *, training: bool) -> Forward:
    return fused.run_forward(call, forward_launches(call, training=training))


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    return fused.run_backward(call, saved, grad_out, grad_lse, backward_launches())


def forward_launches(call: Call, *, training: bool) -> AddLaunches:
    keeps_residual = training and call.operands.query.dtype != torch.float32
    return _add_forward_with_residual if keeps_residual else _add_forward


def backward_launches() -> AddLaunches:
    return _add_backward


def shape_of(which: Pass, variant: Variant) -> Shape:
    """Keeps about 128 bytes in flight for each thread, and everything in registers."""
    vectors = variant.vectors
    if vectors > 64:
        return Shape(32, 1, 256)
    if variant.edge_key or variant.edge_value:
        return Shape(min(vectors, 32), 2 if vectors <= 32 else 1, 384)
    if vectors >= 8:  # two vectors to a lane halve the shuffles and exponentials
        return Shape(vectors // 2, 2, 384 if which == Pass.KEY and variant.dtype != torch.float32 else 512)
    return Shape(vectors, 4, 512)


@functools.cache
def kernel(which: Pass, variant: Variant) -> tuple[Kernel, Shape]:
    shape = shape_of(which, variant)
    defines = {**variant.defines(which), **{name.upper(): value for name, value in shape._asdict().items()}}
    return Kernel("gather/passes.cu", f"gather_{which.name.lower()}", defines), shape


def _add_forward(job: Job) -> None:
    _add_pass(job, Pass.FORWARD, job.pattern, job.start_forward(with_residual=False))


def _add_forward_with_residual(job: Job) -> None:
    _add_pass(job, Pass.FORWARD, job.pattern, job.start_forward(with_residual=True))


def _add_backward(job: Job) -> None:
    structs = job.start_backward()
    _add_pass(job, Pass.QUERY, job.pattern, *structs)
    transpose = job.pattern.private_transpose(with_order=job.variant(Pass.KEY).needs_positions)
    _add_pass(job, Pass.KEY, transpose, *structs)


def _add_pass(job: Job, which: Pass, pattern: Pattern, *structs: int) -> None:
    """One pass over `pattern`, which in the key pass is the transpose."""
    offset, columns = pattern.indices()
    b, h, lines, _ = pattern.shape
    walk = pattern.derived("gather walk", lambda: _plan_walk(pattern))
    is_key_pass = which == Pass.KEY
    sharing = job.sharing(job.heads_per_unit if is_key_pass else 1)

    parts = walk.part_count * sharing.sharers
    slots = [
        *(offset.data_ptr(), columns.data_ptr(), pointer(pattern.order if is_key_pass else None)),
        *(b * h, lines, columns.shape[2], walk.limit, pointer(walk.by_length), pointer(walk.pieces), walk.part_count),
        *fused.part_buffers(job, which, pointer(walk.siblings), parts, parts),
        *(*sharing, _interleave(job, which, sharing.units_per_pattern)),
    ]
    launch, shape = kernel(which, job.variant(which))
    threads = min(walk.threads, shape.max_threads)
    teams = parts + b * h * lines * sharing.sharers
    job.recipe.launch(launch, -(-teams * shape.lanes // threads), threads, *structs, job.recipe.struct(slots))


def _interleave(job: Job, which: Pass, units: int) -> int:
    """Heads whose rows lie side by side, or are the same rows, go to neighbouring threads."""
    gathered = job.query if which == Pass.KEY else job.key
    if not swaps_heads_and_rows(gathered[1:]):
        return 1 if which == Pass.KEY else job.heads_per_unit
    if job.heads != job.key.shape[1]:
        return units
    _, _, length, dim = gathered.shape
    row_bytes = dim * job.variant(which).dtype.itemsize
    counts = [count for count in range(1, units + 1) if units % count == 0]
    cached = [count for count in counts if LINE_BYTES <= count * row_bytes <= CACHE_BYTES / (2 * length)]
    return cached[-1] if cached else next((count for count in counts if count * row_bytes >= BURST_BYTES), units)


def _is_uneven(pattern: Pattern) -> bool:
    b, h, rows, _ = pattern.shape
    return pattern.longest_row * b * h * rows > 2 * pattern.nnz


def _plan_walk(pattern: Pattern) -> _Walk:
    b, h, rows, _ = pattern.shape
    # A block lasts as long as its longest row, so uneven rows want small blocks. Long, even rows that start together
    # sweep the keys in step, and find each other's in L1.
    threads = 64 if _is_uneven(pattern) else 512 if pattern.nnz >= SHORTEST_PIECE * b * h * rows else 128
    shortest = SHORTEST_PIECE if pattern.nnz > FEW_ENTRIES else SHORTEST_PIECE // 4
    limit = min(max(shortest, 4 * pattern.nnz // max(b * h * rows, BUSY_ROWS)), pattern.longest_row)
    by_length = _by_length(pattern) if _is_uneven(pattern) and b * h * rows > RUN_LINES else None
    if pattern.longest_row == limit:
        return _Walk(threads, limit, by_length)

    offset, most_parts = pattern.offset, 2 * pattern.nnz // limit
    pieces, siblings, count = offset.new_empty(most_parts, 4), offset.new_empty(most_parts, 2), offset.new_zeros(1)
    args = (offset.data_ptr(), b * h, rows, limit, pieces.data_ptr(), siblings.data_ptr(), count.data_ptr())
    CUT_LONG_ROWS(pattern.device, -(-b * h * rows // CUT_THREADS), CUT_THREADS, *args)
    return _Walk(threads, limit, by_length, pieces, siblings, int(count))


def _by_length(pattern: Pattern) -> Tensor:
    """Sorts the rows by length, so that a warp's rows end together; but only within runs, which keeps locality."""
    lengths = pattern.offset.diff().flatten()
    runs = torch.nn.functional.pad(lengths, (0, -len(lengths) % RUN_LINES), value=-1).view(-1, RUN_LINES)
    return runs.argsort(dim=1, descending=True, stable=True).short()
