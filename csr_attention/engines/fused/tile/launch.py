"""Launches the tile kernels. See kernels/tile/sm90/pipeline.cuh."""

import functools
from typing import NamedTuple

from ....call.core import swaps_heads_and_rows
from ....runtime import tensor_maps
from ....runtime.launch import Kernel, describe, pointer
from ....runtime.recipe import Slots
from ..job import ABSENT, Job, Pass, Sharing, Variant, part_buffers
from .plan import TILE, Plan, Positions

SHARED_BYTES = 227 * 1024
WARPGROUP = 128
PANEL = 64
"""Wider lines are stored, and copied, this many channels at a time."""
BOX_LINES = 16
"""A producer warp's share of a tile, which the copy engine fetches as one box."""

CACHED_BYTES = 20e6
"""Heads run side by side, so that long windows start early, as long as all that they stream fits in this much L2."""
TALL_CACHED_BYTES = 300e6
"""Tall windows stream so little for their work that they can afford misses."""
FEW_ROUNDS = 16
"""With fewer rounds of tasks than this, a last one that leaves most teams idle is worth cutting finer."""
SHORTEST_TAIL_PART, MOST_TAIL_PARTS = 8, 8


class Shape(NamedTuple):
    """How a pass is laid out on a multiprocessor."""

    teams: int
    held_stages: int


def most_bands(dim: int, *, needs_positions: bool) -> tuple[int, int]:
    """How many warpgroups fit in a multiprocessor's registers: in the forward and query pass, and in the key pass."""
    return (3, 3) if dim <= PANEL else (2, 2) if needs_positions else (3, 2)


def shape_of(which: Pass, variant: Variant, bands: int, scatter: bool) -> Shape:
    """Wide lines leave shared memory for two teams, and one held stage in the backward."""
    is_wide = max(variant.key_dim, variant.value_dim) > PANEL
    if bands > 1:
        return Shape(1, 1 if is_wide and which != Pass.FORWARD else 2)
    if is_wide or scatter:
        return Shape(2, 1)
    return Shape(4 if which == Pass.FORWARD and not variant.needs_positions else 3, 1)


@functools.cache
def kernel(which: Pass, variant: Variant, bands: int, pack: int, scatter: bool) -> tuple[Kernel, int]:
    """The kernel, and its teams."""
    shape = shape_of(which, variant, bands, scatter)
    layout = {"TEAMS": shape.teams, "BANDS": bands, "HELD_STAGES": shape.held_stages, "PACK": pack, "SCATTER": scatter}
    defines = {**variant.defines(which), **layout, "LANES": max(variant.vectors, 2)}
    name = f"tile_{which.name.lower()}"
    return Kernel(f"tile/sm90/{which.name.lower()}.cu", name, defines, shared_bytes=SHARED_BYTES), shape.teams


def add_pass(
    job: Job, which: Pass, plan: Plan, positions: Positions | None, *structs: int, scatter: bool = False
) -> None:
    """`structs` are the problem and, in the backward, the gradients."""
    pack = TILE * plan.bands // plan.height
    launch, teams = kernel(which, job.variant(which), plan.bands, pack, scatter)
    sharing = job.sharing(job.heads_per_unit if which == Pass.KEY else pack)
    multiprocessors = describe(job.recipe.device).multiprocessors

    whole_tasks = plan.piece_count * sharing.sharers
    tail, tail_parts = _tail(plan, whole_tasks, multiprocessors * teams)
    tasks = whole_tasks + tail * (tail_parts - 1)
    part_bands = (plan.part_count * sharing.sharers + tail * tail_parts) * plan.bands

    slots = [
        *_maps(job, which, plan),
        *[t.data_ptr() for t in (plan.lines, plan.columns, plan.bits, plan.pieces)],
        *(plan.piece_count, plan.windows_per_pattern, *map(pointer, positions or (None, None))),
        *(tasks, whole_tasks - tail, tail_parts, plan.part_count),
        *part_buffers(job, which, plan.siblings.data_ptr(), TILE * part_bands, 4 * part_bands),
        *(job.recipe.counters(1), *sharing, _interleave(job, which, plan, sharing)),
    ]
    structs += (job.recipe.struct([*slots, *[0] * (-len(slots) % tensor_maps.ALIGNMENT)]),)
    if which == Pass.QUERY:
        structs += (job.recipe.struct(job.key_sums if scatter else ABSENT * 2),)
    job.recipe.launch(launch, min(tasks, multiprocessors), (1 + teams * plan.bands) * WARPGROUP, *structs)


def _maps(job: Job, which: Pass, plan: Plan) -> Slots:
    """The maps of the two streamed tensors, and whether there are any. Only tall windows use them."""
    if plan.bands > 1:
        channels = PANEL if max(job.key.shape[3], job.value.shape[3]) > PANEL // 2 else PANEL // 2
        streamed = (job.query, job.grad_out) if which == Pass.KEY else (job.key, job.value)
        first, second = (tensor_maps.tensor_map(job.recipe.device, stub, BOX_LINES, channels) for stub in streamed)
        if first and second:
            return (*first, *second, True)
    return (0,) * 2 * tensor_maps.SLOTS + (False,)


def _tail(plan: Plan, tasks: int, teams: int) -> tuple[int, int]:
    """How many of the last tasks to cut, and into how many parts each. Uneven plans already end on short tasks."""
    last_round, mean = tasks % teams, plan.tile_count / plan.piece_count
    if plan.part_count or last_round == 0 or tasks > FEW_ROUNDS * teams or plan.longest > 1.25 * mean:
        return 0, 1
    parts = min(teams // last_round, int(mean) // SHORTEST_TAIL_PART, MOST_TAIL_PARTS)
    return (last_round, parts) if parts > 1 else (0, 1)


def _interleave(job: Job, which: Pass, plan: Plan, sharing: Sharing) -> int:
    streamed, heads = (job.query, job.heads_per_unit) if which == Pass.KEY else (job.key, 1)
    if swaps_heads_and_rows(streamed[1:]):
        return sharing.units_per_pattern
    head_bytes = 2 * streamed.shape[2] * (job.key.shape[3] + job.value.shape[3])
    budget = TALL_CACHED_BYTES if plan.bands > 1 else CACHED_BYTES
    most = max(1, min(sharing.sharers, int(budget / (heads * head_bytes))))
    return next(count for count in range(most, 0, -1) if sharing.sharers % count == 0)
