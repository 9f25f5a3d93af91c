"""The launches before and after a key pass that also finds the query gradients. See kernels/tile/ends.cu."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ....runtime.launch import Kernel
from ....runtime.structs import Pointer
from ...structs import Gradients, Problem, Schedule
from ..job import Job
from ..runs import Runs, runs_of
from ..variants import Pass, Variant

THREADS, HEADS, CHANNELS, FEWEST_LANES = 256, 8, 16, 4


class QuerySums(NamedTuple):
    data: Pointer = None
    groups: int = 0
    rows: int = 0


class Rows(NamedTuple):
    runs: Runs
    schedule: Schedule
    count: int  # type: ignore[assignment]


@functools.cache
def kernel(name: str, variant: Variant) -> Kernel:
    defines = {**variant.defines(Pass.QUERY), "LANES": _lanes(variant)}
    return Kernel("tile/ends.cu", name, defines, (Problem, Gradients, Rows, QuerySums))


@contextlib.contextmanager
def around(job: Job, problem: Problem, grads: Gradients) -> Iterator[QuerySums]:
    """Gives the sums that the launch within must add to."""
    variant, rows = job.variant(Pass.QUERY), job.query.shape[2]
    count, channels = job.batch * job.heads * rows, variant.key_dim + -variant.key_dim % CHANNELS
    sums = QuerySums(job.recipe.scratch(4 * count * channels), job.heads // HEADS, rows)
    every_row = Rows(runs_of(job.pattern, with_lengths=False), job.schedule(HEADS), count // HEADS)
    launch = -(-count * _lanes(variant) // THREADS), THREADS
    structs = {"problem": problem, "grads": grads, "rows": every_row, "query_sums": sums}
    job.recipe.launch(kernel("start_rows", variant), *launch, **structs)
    yield sums
    job.recipe.launch(kernel("finish_rows", variant), *launch, **structs)


def _lanes(variant: Variant) -> int:
    return max(variant.vectors // 2, FEWEST_LANES)
