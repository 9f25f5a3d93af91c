"""Adds a pass of the tile engine to a job, on either back end."""

import dataclasses
import math
from typing import Any

from ....call.layouts import VECTOR_BYTES, swaps_heads_and_rows
from ....runtime import gpus, tensor_maps
from ....runtime.structs import Divisor
from ....runtime.tensor_maps import TensorMap
from ...structs import Gradients, KeySums, Problem, Schedule, broadcast_view
from .. import marks
from ..architectures import architecture_of
from ..job import Job, divisors, least_divisor
from ..runs import runs_of
from ..totals import cleared_scratch
from ..variants import Pass
from . import ends
from .builds import WARPS, Build, Layout, TilePlan, is_latent, is_narrow
from .plan import TILE, CondensedPlan, ListedPlan, MarkedPlan, Plan, Positions, Work
from .relay import Relay

CACHED_SHARE = 0.38
"""Heads run side by side, so that long windows start early, as long as all that they stream fits in this much of L2."""
TALL_CACHED_SHARE = 5.7
"""Tall windows stream so little for their work that they can afford misses."""
BALANCED_ROUNDS = 8
"""But on a marked plan, which is small, no more heads run side by side than have this many rounds of tasks."""
SHARING_HEADS = 4
"""Without producers, a block waits whenever its plan misses L2, so this many heads take it together in any case."""
UNPACED_SHARE = 1.5
"""Keeping pace costs a few percent, and pays once what a pass scatters to is this many times L2."""
FEW_ROUNDS = 16
"""With fewer rounds of tasks than this, a last one that leaves most of the GPU idle is worth cutting finer."""
SHORTEST_TAIL_SPLIT, MOST_TAIL_SPLITS = 8, 8


def add_pass(
    job: Job,
    which: Pass,
    plan: Plan,
    positions: Positions | None,
    problem: Problem,
    grads: Gradients | None = None,
    *,
    scatter: bool = False,
) -> None:
    structs: dict[str, Any] = {"problem": problem}
    scatter = scatter or isinstance(plan, ListedPlan)
    if grads is not None:
        structs |= {"grads": grads, "key_sums": KeySums(grads.key, grads.value) if scatter else KeySums()}
    build, arguments = _prepare(job, which, plan, positions, scatter=scatter)
    if grads is not None and isinstance(plan, ListedPlan):
        structs["grads"], sums = grads._replace(heads_per_unit=plan.pack), ends.scattered_sums(job)
        with ends.around(job, problem, grads, sums):
            _launch(job, build, arguments._replace(query_sums=sums), structs)
    else:
        _launch(job, build, arguments, structs)


def add_relay(job: Job, plan: Plan, relay: Relay, problem: Problem, grads: Gradients) -> None:
    """A whole backward. Each window is one task, whatever pieces the plan has."""
    patterns, grid = math.prod(job.pattern.shape[:2]), marks.Grid.of(job.pattern, TILE)
    windows, unit_heads = patterns * plan.windows_per_pattern, patterns * job.heads_per_unit
    whole = dataclasses.replace(plan, work=Work(plan.work.pieces, None, windows, 0))
    build, arguments = _prepare(job, Pass.KEY, whole, None, relay=relay)
    arguments = arguments._replace(
        task_count=windows * relay.in_a_launch,
        schedule=arguments.schedule.interleaving(relay.side_by_side),
        query_sums=ends.relayed_sums(job, unit_heads * relay.in_a_launch),
        squares=marks.numbered(job.pattern, grid).tiles,
        closing_interleave=Divisor.of(relay.closing),
        period=Divisor.of(relay.period),
    )
    structs = {"problem": problem, "grads": grads, "key_sums": KeySums()}
    for first in range(0, arguments.schedule.batch_heads, relay.in_a_launch):
        closing = first + relay.in_a_launch - relay.closing
        arguments = arguments._replace(first_task=first * windows, first_closing_task=closing * windows)
        with ends.around(job, problem, grads, arguments.query_sums, first * unit_heads):
            _launch(job, build, arguments, structs)


def _launch(job: Job, build: Build, arguments: TilePlan, structs: dict[str, Any]) -> None:
    multiprocessors = gpus.describe(job.recipe.device).multiprocessors
    blocks = min(arguments.task_count, multiprocessors) if build.is_persistent else arguments.task_count
    job.recipe.launch(build.kernel, blocks, build.threads, **structs, plan=arguments)


def _prepare(
    job: Job, which: Pass, plan: Plan, positions: Positions | None, *, scatter: bool = False, relay: Relay | None = None
) -> tuple[Build, TilePlan]:
    work, variant = plan.work, job.variant(which)
    layout = Layout(type(plan), plan.bands, plan.pack, scatter, is_latent(variant) and job.value_is_key)
    layout = layout._replace(indirect=positions is not None and positions.entries is not None)
    if relay is not None:
        layout = layout._replace(relays=True, slides=relay.period > 1)
    build = architecture_of(job.recipe.device).back_end(variant).build(which, variant, layout)
    schedule = job.schedule(job.heads_per_unit if which == Pass.KEY and not scatter else plan.pack)
    multiprocessors = gpus.describe(job.recipe.device).multiprocessors

    whole_tasks = work.piece_count * schedule.batch_heads
    tail, tail_splits = _tail(work, whole_tasks, multiprocessors * build.workers)
    split_bands = (work.split_count * schedule.batch_heads + tail * tail_splits) * plan.bands
    is_paced = (
        build.is_persistent and scatter and which == Pass.QUERY and is_narrow(variant) and _outgrows_cache(job, work)
    )
    waits_for_plan = isinstance(plan, CondensedPlan) and not (build.is_persistent or scatter or "bias" in job.inputs)
    maps = build.box and _maps(job, which, *build.box)
    return build, TilePlan(
        streamed=maps or (TensorMap(), TensorMap()),
        has_maps=maps is not None,
        pieces=work.pieces,
        piece_count=Divisor.of(work.piece_count),
        windows_per_pattern=Divisor.of(plan.windows_per_pattern),
        task_count=whole_tasks + tail * (tail_splits - 1),
        first_tail_task=whole_tasks - tail,
        tail_splits=tail_splits,
        split_count=work.split_count,
        splits=job.split_buffers(which, work.siblings, lines=TILE * split_bands, counters=WARPS * split_bands),
        tasks_drawn=job.recipe.counters(1),
        pace=cleared_scratch(job.recipe, VECTOR_BYTES) if is_paced else None,
        schedule=schedule.interleaving(_interleave(job, which, plan, schedule, SHARING_HEADS * waits_for_plan)),
        sharing_batches=_sharing_batches(job, schedule),
        **_tiles(job, plan, positions),
    )


def _tiles(job: Job, plan: Plan, positions: Positions | None) -> dict[str, Any]:
    """The fields of a `TilePlan` that depend on the plan's format."""
    if isinstance(plan, CondensedPlan):
        return {"lines": plan.lines, "columns": plan.columns, "bits": plan.bits, "positions": positions or Positions()}
    runs = runs_of(job.pattern, with_lengths="bias" in job.call.options)
    if isinstance(plan, MarkedPlan):
        return {"runs": runs, "marked": plan.tiles, "bits": plan.bits, "kept_bits": len(plan.bits)}
    assert isinstance(plan, ListedPlan)
    return {"runs": runs, "columns": plan.rows}


def _maps(job: Job, which: Pass, lines: int, channels: int) -> tuple[TensorMap, TensorMap] | None:
    """Of the two streamed tensors."""
    streamed = (job.query, job.inputs["grad_out"]) if which == Pass.KEY else (job.key, job.value)
    first, second = (tensor_maps.tensor_map(job.recipe.device, tensor, lines, channels) for tensor in streamed)
    return (first, second) if first and second else None


def _tail(work: Work, tasks: int, workers: int) -> tuple[int, int]:
    """How many of the last tasks to cut, and into how many splits each. Uneven plans already end on short tasks."""
    last_round = tasks % workers
    if last_round == 0 or tasks > FEW_ROUNDS * workers:
        return 0, 1
    splits = min(workers // last_round, work.even_tiles // SHORTEST_TAIL_SPLIT, MOST_TAIL_SPLITS)
    return (last_round, splits) if splits > 1 else (0, 1)


def _outgrows_cache(job: Job, work: Work) -> bool:
    """Whether a head's keys, values and float32 sums do, under windows that are even enough to keep pace."""
    head_bytes = (job.dtype.itemsize + 4) * job.key.shape[2] * (job.key.shape[3] + job.value.shape[3])
    return head_bytes > int(UNPACED_SHARE * gpus.describe(job.recipe.device).cache_bytes) and work.even_tiles > 0


def _sharing_batches(job: Job, schedule: Schedule) -> int:
    """Batch elements that share a bias run side by side, unless it is the heads that share their memory."""
    is_shared = "bias" in job.inputs and broadcast_view(job.inputs["bias"]).batch_stride == 0
    is_apart = not (swaps_heads_and_rows(job.query.layout) or swaps_heads_and_rows(job.key.layout))
    return schedule.batch_heads // schedule.units_per_pattern.value if is_shared and is_apart else 1


def _interleave(job: Job, which: Pass, plan: Plan, schedule: Schedule, wanted: int) -> int:
    streamed, heads = (job.query, job.heads_per_unit) if which == Pass.KEY else (job.key, 1)
    if isinstance(plan, ListedPlan):  # its chunks are sized for one batch-head
        return 1
    if swaps_heads_and_rows(streamed.layout):
        return schedule.units_per_pattern.value
    head_bytes = job.dtype.itemsize * streamed.shape[2] * (job.key.shape[3] + job.value.shape[3])
    if "bias" in job.inputs and which == Pass.KEY and _sharing_batches(job, schedule) == 1:  # it is read out of order
        head_bytes += 4 * job.pattern.num_slots
    gpu = gpus.describe(job.recipe.device)
    budget = gpu.cache_bytes * (TALL_CACHED_SHARE if plan.bands > 1 else CACHED_SHARE)
    most = divisors(schedule.batch_heads, max(1, wanted, int(budget) // (heads * head_bytes)))[-1]
    if isinstance(plan, MarkedPlan) and plan.bands > 1:
        needed = BALANCED_ROUNDS * gpu.multiprocessors / plan.windows_per_pattern
        return min(most, least_divisor(schedule.batch_heads, needed) or most)
    return most
