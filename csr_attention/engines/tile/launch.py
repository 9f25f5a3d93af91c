"""Launches the tile kernels. See kernels/tile_pipeline.cuh."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ...backends.cuda.launch import Kernel, describe, pointer, record
from ..call import is_node_major
from ..fused import Job, Pass, Variant
from .plan import Plan, Positions

SHARED_BYTES = 227 * 1024
WARPGROUP = 128

CACHED_BYTES = 40e6
"""Heads run side by side, so that long windows start early, as long as all that they stream fits in this much L2."""


class Shape(NamedTuple):
    """How a pass is laid out on a multiprocessor."""

    teams: int
    held_stages: int


def consumers(key_dim: int, value_dim: int) -> int:
    """How many warpgroups' sums fit in a multiprocessor's registers."""
    return 3 if max(key_dim, value_dim) <= 64 else 2


def shape_of(which: Pass, variant: Variant, bands: int, scatter: bool) -> Shape:
    count = consumers(variant.key_dim, variant.value_dim)
    if scatter:
        return Shape(2, 1)
    roomy = (count == 3 and bands > 1) or (which == Pass.FORWARD and (count == 3 or bands > 1))
    return Shape(count // bands, 2 if roomy else 1)


@functools.cache
def kernel(which: Pass, variant: Variant, bands: int, pack: int, scatter: bool) -> tuple[Kernel, int]:
    """The kernel, and its teams."""
    shape = shape_of(which, variant, bands, scatter)
    layout = {"TEAMS": shape.teams, "BANDS": bands, "HELD_STAGES": shape.held_stages, "PACK": pack, "SCATTER": scatter}
    name = f"tile_{which.name.lower()}"
    return Kernel(f"{name}.cu", name, {**variant.defines(which), **layout}, shared_bytes=SHARED_BYTES), shape.teams


def run_pass(
    job: Job,
    which: Pass,
    plan: Plan,
    positions: Positions | None,
    *structs: np.ndarray,
    key_sums: np.ndarray | None = None,
) -> None:
    """`structs` are the problem and, in the backward, the gradients. With `key_sums` the query pass scatters."""
    is_key_pass = which == Pass.KEY
    pack = 64 * plan.bands // plan.height
    *sharing, _ = schedule = job.schedule(job.heads_per_unit if is_key_pass else pack)
    parts = job.empty_parts(which, plan.split)
    tasks_drawn = torch.zeros(1, dtype=torch.int32, device=job.device)

    pieces = plan.pieces.shape[0]
    arrays = [t.data_ptr() for t in (plan.lines, plan.columns, plan.bits, plan.pieces)]
    arrays += (pieces, plan.windows_per_pattern, *map(pointer, positions or (None, None)), pointer(parts))
    args = [*structs, record((*arrays, tasks_drawn.data_ptr(), *sharing, _interleave(job, is_key_pass, *sharing[1:])))]
    if which == Pass.QUERY:
        args.append(record([0] * 8) if key_sums is None else key_sums)

    variant = job.key_pass_variant() if is_key_pass else job.variant
    launch, teams = kernel(which, variant, plan.bands, pack, key_sums is not None)
    blocks = min(pieces * schedule.sharers, describe(job.device).multiprocessors)
    launch(job.device, blocks, (1 + teams * plan.bands) * WARPGROUP, *args)
    job.merge(which, structs[-1], plan.split, parts)


def _interleave(job: Job, is_key_pass: bool, units: int, sharers: int) -> int:
    streamed = job.query if is_key_pass else job.key
    if is_node_major(streamed):
        return units
    head_bytes = streamed.shape[2] * (job.variant.key_dim + job.variant.value_dim) * streamed.element_size()
    return _largest_divisor(sharers, int(CACHED_BYTES / head_bytes / (job.heads_per_unit if is_key_pass else 1)))


@functools.lru_cache(maxsize=1024)
def _largest_divisor(number: int, at_most: int) -> int:
    return next(d for d in range(max(1, min(number, at_most)), 0, -1) if number % d == 0)
