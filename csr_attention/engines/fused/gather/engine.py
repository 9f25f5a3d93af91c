"""The `gather` engine: fused kernels that walk a pattern's rows on CUDA cores. See kernels/gather/passes.cu."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....call.core import Call
from ....call.layouts import swaps_heads_and_rows
from ....runtime.gpus import describe
from ....runtime.launch import Kernel
from ....runtime.structs import Divisor, Pointer
from ...interface import Estimate
from ...structs import Gradients, Problem, Schedule, SplitBuffers
from ..architectures import architecture_of, seconds
from ..engine import FusedEngine
from ..job import Job, divisors, heads_per_unit
from ..runs import Runs
from ..variants import FEATURES, Pass, Variant, needs_positions
from . import lines
from .lines import Dealt, Lines, Reading
from .shapes import WARP, Shape, shape_of, suits_tensor_cores
from .transposes import repeats_in

MAX_DIM = 576

LEAST_ENTRY_BYTES = 128
ROW_ENTRIES = 7
"""Starting and finishing a row costs as much as this many entries."""
UNEVEN_COST = 1.15
"""Rows of uneven length leave lanes idle."""
CACHED_SHARE = 1.07
"""Node-major rows mostly stay in L2 while so many times its size are in use."""
LINE_BYTES, BURST_BYTES = 128, 256
"""With node-major rows, as many heads go at a time as stay in L2, but never less than a cache line of each row; and if
even that is too much, what memory serves at full speed."""


class Walk(NamedTuple):
    lines: Lines
    untransposed: Runs
    parts: int
    limit: int
    cuts: Pointer
    pieces: Pointer
    most_splits: int
    split_groups: Divisor
    line_groups: Divisor
    by_length: Pointer
    splits: SplitBuffers
    schedule: Schedule


class Gather(FusedEngine):
    name = "gather"
    options = FEATURES.keys()

    def own_refusal(self, call: Call) -> str | None:
        if max(call.query.shape[3], call.value.shape[3]) > MAX_DIM:
            return f"it needs head dimensions of at most {MAX_DIM}"
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        batch, heads, rows, dim = call.query.shape
        b, h, _, _ = call.pattern.shape
        entries = batch * heads * (call.pattern.outline.nnz / (b * h) + ROW_ENTRIES * rows)
        entry_bytes = max((dim + call.value.shape[3] + call.edge_features) * call.query.itemsize, LEAST_ENTRY_BYTES)
        cycles = len(Pass) * entries * entry_bytes / architecture_of(call.query.device).gather_bytes
        return Estimate(seconds(call.query.device, cycles) * (UNEVEN_COST if lines.is_uneven(call.pattern) else 1))

    def extras(self, call: Call) -> Sequence[str]:
        return (*super().extras(call), "residual") if call.query.itemsize == 2 else ()

    def needs_no_plan(self, call: Call) -> bool:
        return lines.needs_no_plan(call.pattern, _batch_heads(call))

    def plans(self, call: Call, *, is_backward: bool) -> tuple[Dealt, ...]:
        pattern, batch_heads = call.pattern, _batch_heads(call)
        plans = [lines.rows_of(pattern, batch_heads)]
        if is_backward:
            with_order = needs_positions(FEATURES[name] for name in call.options)
            plans.append(lines.keys_of(pattern, batch_heads // heads_per_unit(call), with_order=with_order))
        if "dropout_p" in call.options and pattern.is_measured and not pattern.is_compact:
            plans = [dealt._replace(repeats=repeats_in(pattern)) for dealt in plans]
        return tuple(plans)

    def add_forward(self, job: Job, extras: Sequence[str], *plans: Dealt) -> None:
        _add_pass(job, Pass.FORWARD, plans[0], problem=job.start_forward(extras))

    def add_backward(self, job: Job, deterministic: bool, *plans: Dealt) -> None:
        problem, grads = job.start_backward()
        for which, dealt in zip((Pass.QUERY, Pass.KEY), plans or self.plans(job.call, is_backward=True)):
            _add_pass(job, which, dealt, problem=problem, grads=grads)
        for projection in job.projections.values():
            projection.add_gradients(problem, grads)


@functools.cache
def kernel(which: Pass, variant: Variant, reading: Reading = "Entries") -> tuple[Kernel, Shape]:
    shape = shape_of(which, variant)
    layout = {name.upper(): value for name, value in shape._asdict().items()}
    defines = {**variant.defines(which), **layout, "READING": f"k{reading}"}
    return Kernel("gather/passes.cu", f"gather_{which.name.lower()}", defines, (Problem, Gradients, Walk)), shape


def _batch_heads(call: Call) -> int:
    (batch, heads, _, _), (b, h, _, _) = call.query.shape, call.pattern.shape
    return batch * heads // (b * h)


def _add_pass(job: Job, which: Pass, dealt: Dealt, problem: Problem, **structs: Any) -> None:
    schedule = job.schedule(job.heads_per_unit if which == Pass.KEY else 1)
    variant = _variant(job, which)
    reading, walked, untransposed, plan, repeats = dealt
    if repeats is not None:
        problem = problem._replace(dropout=problem.dropout._replace(repeats=repeats))
    splits = plan.most_splits * schedule.batch_heads
    launch, shape = kernel(which, variant, reading)
    together = WARP // shape.lanes if variant.by_tensor_cores else 1
    whole_lines = 0 if plan.parts else walked.patterns * walked.count
    split_groups, line_groups = -(-plan.most_splits // together), -(-whole_lines // together)
    walk = Walk(
        lines=walked.at(job.indices) if job.indices else walked,
        untransposed=untransposed,
        parts=plan.parts,
        limit=plan.limit,
        cuts=plan.cuts,
        pieces=plan.pieces,
        most_splits=plan.most_splits,
        split_groups=Divisor.of(split_groups),
        line_groups=Divisor.of(line_groups),
        by_length=plan.by_length,
        splits=job.split_buffers(which, plan.siblings, lines=splits, counters=splits),
        schedule=schedule.interleaving(_interleave(job, which, variant, schedule.units_per_pattern.value)),
    )
    threads = min(plan.threads, shape.max_threads)
    subwarps = (split_groups + line_groups) * together * schedule.batch_heads
    job.recipe.launch(launch, -(-subwarps * shape.lanes // threads), threads, problem=problem, **structs, walk=walk)


def _variant(job: Job, which: Pass) -> Variant:
    variant = job.variant(which)._replace(key_holds_value=job.value_is_key)
    projects = any(each.is_spelled for each in job.projections.values()) if which == Pass.KEY else job.projections
    if projects and suits_tensor_cores(variant) and job.pattern.shape[1] == 1:
        return variant._replace(by_tensor_cores=describe(job.recipe.device).capability >= (8, 0))
    return variant


def _interleave(job: Job, which: Pass, variant: Variant, units: int) -> int:
    """Heads whose rows lie side by side, or are the same rows, go to neighbouring threads."""
    first, second = (job.query, job.inputs["grad_out"]) if which == Pass.KEY else (job.key, job.value)
    gathered = second if variant.key_dim == 1 else first
    if not swaps_heads_and_rows(gathered.layout):
        return 1 if which == Pass.KEY else job.heads_per_unit
    if job.heads != job.key.shape[1]:
        return units
    _, _, length, dim = gathered.shape
    row_bytes, cache_bytes = dim * job.dtype.itemsize, CACHED_SHARE * describe(job.recipe.device).cache_bytes
    is_one = variant.key_holds_value and which != Pass.KEY
    head_bytes = length * (first.shape[3] + (0 if is_one else second.shape[3])) * job.dtype.itemsize
    counts = divisors(units)
    cached = [count for count in counts if count * row_bytes >= LINE_BYTES and count * head_bytes <= cache_bytes]
    return cached[-1] if cached else next((count for count in counts if count * row_bytes >= BURST_BYTES), units)
