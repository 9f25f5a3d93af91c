"""When a key pass finds the query gradients too, in five products instead of seven. See kernels/tile/sm90/relay.cuh.

Its windows run whole and in order, and each may have to wait for the one before. In a band that costs little, but any
other pattern may have a long window that would hold up all the later ones.
"""

import math
from typing import NamedTuple

from ....pattern import Runs
from ....runtime import gpus
from ..architectures import architecture_of
from ..functions import functions_of
from ..job import Job, divisors, least_divisor
from ..variants import Pass
from .plan import TILE, MarkedPlan, Plan

BANDS = 2
SHORTEST_ROW = 1024
"""On average. With shorter rows, passing over the float32 sums costs what the two products would."""
LEAST_ROUNDS = 12
"""Of tasks in a launch. With fewer, the last one may waste more than is saved."""
FILLS, STEP_FILLS = 1.5, 3
"""How often the windows along a longest row must fill the GPU, over the heads that run side by side. Over the key heads
that close a launch, so that it does not end on a few long tasks; and over query heads, so that tasks do not tread on
each other."""
EVEN, EVEN_STEPS = 0.75, 2
"""Rows that average this share of the longest make even tasks, which need only start this many steps apart."""
MOST_BYTES = 512 << 20
"""Of float32 sums. Further heads take further launches."""


class Relay(NamedTuple):
    side_by_side: int  # batch-heads
    closing: int  # a multiple of that: so many run side by side at the end of a launch
    in_a_launch: int
    period: int  # at least the tiles of a window if the band slides over more rows than those, and otherwise 1


def relay_for(job: Job, plan: Plan) -> Relay | None:
    """`plan` is the transposed one. As few heads as will do run side by side, so that their sums stay in L2."""
    pattern, variant, runs = job.pattern, job.variant(Pass.KEY), job.pattern.storage
    if not (isinstance(runs, Runs) and runs.is_band and isinstance(plan, MarkedPlan) and plan.bands == BANDS):
        return None
    learns = any(function.learnt for _, function, _ in functions_of(job.call))
    if learns or not architecture_of(pattern.device).back_end(variant).can_relay(variant):
        return None
    (b, h, rows, _), (nnz, longest_row) = pattern.shape, pattern.outline
    in_a_launch, workers = _fitting(job), gpus.describe(pattern.device).multiprocessors
    mean_row = nnz / max(b * h * rows, 1)
    if mean_row < SHORTEST_ROW or in_a_launch * b * h * plan.windows_per_pattern < LEAST_ROUNDS * workers:
        return None
    if mean_row >= EVEN * longest_row and "is_causal" not in job.call.options:
        steps = _tiles_across(min(longest_row, rows), plan) * job.heads_per_unit
        needed = to_close = EVEN_STEPS * workers / steps
    else:
        windows = math.ceil(min(longest_row, rows) / plan.height)
        needed = STEP_FILLS / job.heads_per_unit * workers / windows
        to_close = max(FILLS * workers / windows, needed)
    if not (closing := least_divisor(in_a_launch, to_close)):
        return None
    across = _tiles_across(longest_row, plan)
    period = across if runs.slides and across * TILE < rows else 1
    return Relay(least_divisor(closing, needed), closing, in_a_launch, period)


def _tiles_across(rows: int, plan: Plan) -> int:
    """The most that a window has in a band that slides, where each key has at most so many `rows`."""
    return (rows + plan.height) // TILE + 2


def _fitting(job: Job) -> int:
    """The batch-heads of a launch, or 0. Only those of one pattern can be divided among launches."""
    (batch, heads, rows, dim), batch_heads = job.query.shape, job.schedule(job.heads_per_unit).batch_heads
    counts = divisors(batch_heads, MOST_BYTES // (4 * batch * heads * rows * dim // batch_heads))
    return max((count for count in counts if count == batch_heads or job.pattern.shape[:2] == (1, 1)), default=0)
