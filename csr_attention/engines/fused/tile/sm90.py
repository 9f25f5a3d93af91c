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
from ..marks import MarkedTiles
from ..runs import NO_RUNS, Runs, runs_of
from ..variants import Pass, Variant
from . import ends
from .ends import QuerySums
from .plan import TILE, CondensedPlan, ListedPlan, MarkedPlan, Plan, Positions, Work

MAX_DIM = 128
SECONDS: Mapping[int, tuple[float, float]] = {32: (10e-9, 14e-9), 64: (11.3e-9, 29e-9), 128: (16e-9, 58e-9)}

SHARED_BYTES = 227 * 1024
WARPGROUP, WARPS = 128, 4
PANEL = 64
"""Wider lines are stored, and copied, this many channels at a time."""

CACHED_BYTES = 20e6
"""Heads run side by side, so that long windows start early, as long as all that they stream fits in this much L2."""
TALL_CACHED_BYTES = 300e6
"""Tall windows stream so little for their work that they can afford misses."""
FEW_ROUNDS = 16
"""With fewer rounds of tasks than this, a last one that leaves most pipelines idle is worth cutting finer."""
SHORTEST_TAIL_SPLIT, MOST_TAIL_SPLITS = 8, 8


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
    bits: Pointer = None
    lines: Pointer = None
    columns: Pointer = None
    first_positions: Pointer = None
    positions: Pointer = None
    runs: Runs = NO_RUNS
    marked: MarkedTiles = MarkedTiles()
    kept_bits: int = 0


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


class Layout(NamedTuple):
    """What a kernel is compiled for, beside its variant."""

    format: type[Plan] = CondensedPlan
    bands: int = 1
    pack: int = 1
    scatter: bool = False
    positions_from_runs: bool = False


@functools.cache
def kernel(which: Pass, variant: Variant, layout: Layout) -> tuple[Kernel, int]:
    """The kernel, and its pipelines."""
    shape = shape_of(which, variant, layout.bands, layout.scatter)
    named = {**layout._asdict(), **shape._asdict(), "format": layout.format.__name__, "lanes": max(variant.vectors, 2)}
    defines = {**variant.defines(which), **{name.upper(): value for name, value in named.items()}}
    name, structs = which.name.lower(), (Problem, Gradients, TilePlan, KeySums, *[QuerySums] * (which == Pass.KEY))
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
    if grads is None:
        _add_launch(job, which, plan, positions, problem=problem)
    elif which == Pass.QUERY:
        key_sums = KeySums(grads.key, grads.value) if scatter else KeySums()
        _add_launch(job, which, plan, positions, scatter, problem=problem, grads=grads, key_sums=key_sums)
    elif isinstance(plan, ListedPlan):
        grads, key_sums = grads._replace(heads_per_unit=plan.pack), KeySums(grads.key, grads.value)
        with ends.around(job, problem, grads) as sums:
            _add_launch(job, which, plan, None, True, problem=problem, grads=grads, key_sums=key_sums, query_sums=sums)
    else:
        _add_launch(
            job, which, plan, positions, problem=problem, grads=grads, key_sums=KeySums(), query_sums=QuerySums()
        )


def _add_launch(
    job: Job, which: Pass, plan: Plan, positions: Positions | None, scatter: bool = False, **structs: Any
) -> None:
    work, variant = plan.work, job.variant(which)
    layout = Layout(type(plan), plan.bands, plan.pack, scatter, variant.needs_positions and positions is None)
    launch, pipelines = kernel(which, variant, layout)
    schedule = job.schedule(job.heads_per_unit if which == Pass.KEY and not scatter else plan.pack)
    multiprocessors = gpus.describe(job.recipe.device).multiprocessors

    whole_tasks = work.piece_count * schedule.batch_heads
    tail, tail_splits = _tail(work, whole_tasks, multiprocessors * pipelines)
    split_bands = (work.split_count * schedule.batch_heads + tail * tail_splits) * plan.bands
    maps = _maps(job, which, plan, pipelines)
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
        **_tiles(job, plan, positions, layout),
    )
    blocks, threads = min(arguments.task_count, multiprocessors), (1 + pipelines * plan.bands) * WARPGROUP
    job.recipe.launch(launch, blocks, threads, **structs, plan=arguments)


def _tiles(job: Job, plan: Plan, positions: Positions | None, layout: Layout) -> dict[str, Any]:
    """The fields of a `TilePlan` that depend on the plan's format."""
    fields: dict[str, Any] = {}
    if layout.positions_from_runs or not isinstance(plan, CondensedPlan):
        fields["runs"] = runs_of(job.pattern, with_lengths=layout.positions_from_runs)
    if positions:
        fields |= {"first_positions": positions.first, "positions": positions.entries}
    if isinstance(plan, MarkedPlan):
        return {**fields, "marked": plan.tiles, "bits": plan.bits, "kept_bits": len(plan.bits)}
    if isinstance(plan, ListedPlan):
        return {**fields, "columns": plan.rows}
    assert isinstance(plan, CondensedPlan)
    return {**fields, "lines": plan.lines, "columns": plan.columns, "bits": plan.bits}


def _maps(job: Job, which: Pass, plan: Plan, pipelines: int) -> tuple[TensorMap, TensorMap] | None:
    """Of the two streamed tensors, for boxes of a producer warp's share of a tile."""
    if plan.bands == 1 and not isinstance(plan, MarkedPlan):
        return None
    lines = TILE // (WARPS // pipelines)
    channels = PANEL if job.variant(which).dim > PANEL // 2 else PANEL // 2
    streamed = (job.query, job.inputs["grad_out"]) if which == Pass.KEY else (job.key, job.value)
    first, second = (tensor_maps.tensor_map(job.recipe.device, tensor, lines, channels) for tensor in streamed)
    return (first, second) if first and second else None


def _tail(work: Work, tasks: int, pipelines: int) -> tuple[int, int]:
    """How many of the last tasks to cut, and into how many splits each. Uneven plans already end on short tasks."""
    last_round = tasks % pipelines
    if last_round == 0 or tasks > FEW_ROUNDS * pipelines:
        return 0, 1
    splits = min(pipelines // last_round, int(work.even_tiles) // SHORTEST_TAIL_SPLIT, MOST_TAIL_SPLITS)
    return (last_round, splits) if splits > 1 else (0, 1)


def _interleave(job: Job, which: Pass, plan: Plan, schedule: Schedule) -> int:
    streamed, heads = (job.query, job.heads_per_unit) if which == Pass.KEY else (job.key, 1)
    if isinstance(plan, ListedPlan):  # its chunks are sized for one batch-head
        return 1
    if swaps_heads_and_rows(streamed.layout):
        return schedule.units_per_pattern
    head_bytes = 2 * streamed.shape[2] * (job.key.shape[3] + job.value.shape[3])
    budget = TALL_CACHED_BYTES if plan.bands > 1 else CACHED_BYTES
    most = max(1, min(schedule.batch_heads, int(budget / (heads * head_bytes))))
    return next(count for count in range(most, 0, -1) if schedule.batch_heads % count == 0)
