"""The tile engine's back end for Hopper: `wgmma`, fed by TMA and `cp.async`. See kernels/tile/sm90/pipeline.cuh."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from ....call.layouts import swaps_heads_and_rows
from ....runtime import gpus, tensor_maps
from ....runtime.launch import Kernel
from ....runtime.structs import Pointer
from ....runtime.tensor_maps import TensorMap
from ...structs import Gradients, KeySums, Problem, Schedule, SplitBuffers
from ..job import Job
from ..runs import NO_RUNS, Runs, runs_of
from ..variants import Pass, Variant
from .plan import TILE, CondensedPlan, MarkedPlan, Plan, Positions, Work

MAX_DIM = 128
SECONDS: Mapping[int, tuple[float, float]] = {32: (10e-9, 14e-9), 64: (11.3e-9, 29e-9), 128: (16e-9, 58e-9)}

SHARED_BYTES = 227 * 1024
WARPGROUP, WARPS = 128, 4
PANEL = 64
"""Wider lines are stored, and copied, this many channels at a time."""
BOX_LINES = 16
"""A producer warp's share of a tile, which TMA fetches as one box."""

CACHED_BYTES = 20e6
"""Heads run side by side, so that long windows start early, as long as all that they stream fits in this much L2."""
TALL_CACHED_BYTES = 300e6
"""Tall windows stream so little for their work that they can afford misses."""
FEW_ROUNDS = 16
"""With fewer rounds of tasks than this, a last one that leaves most pipelines idle is worth cutting finer."""
SHORTEST_TAIL_SPLIT, MOST_TAIL_SPLITS = 8, 8


class MarkedTiles(NamedTuple):
    marks: Pointer = None
    before: Pointer = None
    first_bits: Pointer = None
    words: int = 0


class TilePlan(NamedTuple):
    streamed: Annotated[tuple[TensorMap, ...], 2]
    has_maps: bool
    pieces: Pointer
    piece_count: int
    windows_per_pattern: int
    task_count: int
    first_tail_task: int
    tail_splits: int
    split_count: int
    splits: SplitBuffers
    tasks_drawn: Pointer
    schedule: Schedule
    bits: Pointer
    lines: Pointer = None
    columns: Pointer = None
    first_positions: Pointer = None
    positions: Pointer = None
    runs: Runs = NO_RUNS
    marked: MarkedTiles = MarkedTiles()


class Shape(NamedTuple):
    """How a pass is laid out on a multiprocessor."""

    pipelines: int
    held_stages: int


def most_bands(dim: int, *, needs_positions: bool) -> tuple[int, int]:
    """How many warpgroups fit in a multiprocessor's registers: in the forward and query pass, and in the key pass."""
    return (3, 3) if dim <= PANEL else (2, 2) if needs_positions else (3, 2)


def shape_of(which: Pass, variant: Variant, bands: int, scatter: bool) -> Shape:
    """Wide lines leave shared memory for two pipelines, and one held stage in the backward."""
    is_wide = variant.dim > PANEL
    if bands > 1:
        return Shape(1, 1 if is_wide and which != Pass.FORWARD else 2)
    if is_wide or scatter:
        return Shape(2, 1)
    return Shape(4 if which == Pass.FORWARD and not variant.needs_positions else 3, 1)


@functools.cache
def kernel(which: Pass, variant: Variant, bands: int, pack: int, scatter: bool) -> tuple[Kernel, int]:
    """The kernel, and its pipelines."""
    shape = shape_of(which, variant, bands, scatter)
    layout = {
        "PIPELINES": shape.pipelines,
        "BANDS": bands,
        "HELD_STAGES": shape.held_stages,
        "PACK": pack,
        "SCATTER": scatter,
    }
    defines = {**variant.defines(which), **layout, "LANES": max(variant.vectors, 2)}
    name, structs = which.name.lower(), (Problem, Gradients, TilePlan, KeySums)
    return Kernel(f"tile/sm90/{name}.cu", f"tile_{name}", defines, structs, shared_bytes=SHARED_BYTES), shape.pipelines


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
    work, pack = plan.work, TILE * plan.bands // plan.height
    variant = job.variant(which)._replace(reads_runs=isinstance(plan, MarkedPlan))
    launch, pipelines = kernel(which, variant, plan.bands, pack, scatter)
    schedule = job.schedule(job.heads_per_unit if which == Pass.KEY else pack)
    multiprocessors = gpus.describe(job.recipe.device).multiprocessors

    whole_tasks = work.piece_count * schedule.batch_heads
    tail, tail_splits = _tail(work, whole_tasks, multiprocessors * pipelines)
    split_bands = (work.split_count * schedule.batch_heads + tail * tail_splits) * plan.bands
    maps = _maps(job, which, plan)
    arguments = TilePlan(
        streamed=maps or (TensorMap(), TensorMap()),
        has_maps=maps is not None,
        pieces=work.pieces,
        piece_count=work.piece_count,
        windows_per_pattern=plan.windows_per_pattern,
        task_count=whole_tasks + tail * (tail_splits - 1),
        first_tail_task=whole_tasks - tail,
        tail_splits=tail_splits,
        split_count=work.split_count,
        splits=job.split_buffers(which, work.siblings, lines=TILE * split_bands, counters=WARPS * split_bands),
        tasks_drawn=job.recipe.counters(1),
        schedule=schedule._replace(interleave=_interleave(job, which, plan, schedule)),
        **_tiles(job, plan, positions),
    )
    structs: dict[str, Any] = {"problem": problem, "plan": arguments}
    if grads is not None:
        structs["grads"] = grads
        if which == Pass.QUERY:
            structs["key_sums"] = KeySums(grads.key, grads.value) if scatter else KeySums()
    job.recipe.launch(
        launch, min(arguments.task_count, multiprocessors), (1 + pipelines * plan.bands) * WARPGROUP, **structs
    )


def _tiles(job: Job, plan: Plan, positions: Positions | None) -> dict[str, Any]:
    """The fields of a `TilePlan` that depend on the plan's format."""
    if isinstance(plan, MarkedPlan):
        marked = MarkedTiles(plan.marks, plan.before, plan.first_bits, plan.marks.shape[1])
        return {"bits": plan.bits, "runs": runs_of(job.pattern), "marked": marked}
    assert isinstance(plan, CondensedPlan)
    arrays = {"lines": plan.lines, "columns": plan.columns, "bits": plan.bits}
    return {**arrays, "first_positions": positions.first, "positions": positions.entries} if positions else arrays


def _maps(job: Job, which: Pass, plan: Plan) -> tuple[TensorMap, TensorMap] | None:
    """Of the two streamed tensors. Only tall windows use them."""
    if plan.bands == 1:
        return None
    channels = PANEL if job.variant(which).dim > PANEL // 2 else PANEL // 2
    streamed = (job.query, job.inputs["grad_out"]) if which == Pass.KEY else (job.key, job.value)
    first, second = (tensor_maps.tensor_map(job.recipe.device, tensor, BOX_LINES, channels) for tensor in streamed)
    return (first, second) if first and second else None


def _tail(work: Work, tasks: int, pipelines: int) -> tuple[int, int]:
    """How many of the last tasks to cut, and into how many splits each. Uneven plans already end on short tasks."""
    last_round, mean = tasks % pipelines, work.tile_count / work.piece_count
    if work.split_count or last_round == 0 or tasks > FEW_ROUNDS * pipelines or work.longest > 1.25 * mean:
        return 0, 1
    splits = min(pipelines // last_round, int(mean) // SHORTEST_TAIL_SPLIT, MOST_TAIL_SPLITS)
    return (last_round, splits) if splits > 1 else (0, 1)


def _interleave(job: Job, which: Pass, plan: Plan, schedule: Schedule) -> int:
    streamed, heads = (job.query, job.heads_per_unit) if which == Pass.KEY else (job.key, 1)
    if swaps_heads_and_rows(streamed.layout):
        return schedule.units_per_pattern
    head_bytes = 2 * streamed.shape[2] * (job.key.shape[3] + job.value.shape[3])
    budget = TALL_CACHED_BYTES if plan.bands > 1 else CACHED_BYTES
    most = max(1, min(schedule.batch_heads, int(budget / (heads * head_bytes))))
    return next(count for count in range(most, 0, -1) if schedule.batch_heads % count == 0)
