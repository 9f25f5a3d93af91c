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
from .plan import TILE

THREADS, HEADS, CHANNELS, FEWEST_LANES = 256, 8, 16, 4
PROGRESS_WORDS = 2
RELAYED_ROUNDS = 16
"""A relay rounds most sums itself, so a warp that finishes rows takes this many times as many."""


class QuerySums(NamedTuple):
    data: Pointer = None
    progress: Pointer = None
    groups: int = 0
    rows: int = 0
    held: int = 0


class Rows(NamedTuple):
    runs: Runs
    schedule: Schedule
    first: int
    count: int  # type: ignore[assignment]


@functools.cache
def kernel(name: str, variant: Variant, *, relays: bool) -> Kernel:
    defines = {**variant.defines(Pass.QUERY), "LANES": _lanes(variant), "RELAYS": relays, "ROUNDS": _rounds(relays)}
    return Kernel("tile/ends.cu", name, defines, (Problem, Gradients, Rows, QuerySums))


def scattered_sums(job: Job) -> QuerySums:
    batch, heads, rows, dim = job.query.shape
    data = job.recipe.scratch(4 * batch * heads * rows * (dim + -dim % CHANNELS))
    return QuerySums(data, None, heads // HEADS, rows, batch * heads)


def relayed_sums(job: Job, held: int) -> QuerySums:
    """With room for so many heads."""
    _, heads, rows, dim = job.query.shape
    tiles = -(-rows // TILE)
    data, progress = (job.recipe.scratch(4 * held * tiles * words) for words in (TILE * dim, PROGRESS_WORDS))
    return QuerySums(data, progress, heads, tiles * TILE, held)


@contextlib.contextmanager
def around(job: Job, problem: Problem, grads: Gradients, sums: QuerySums, first_head: int = 0) -> Iterator[None]:
    """The launch within must add to the `sums`, of as many heads as they hold. Heads count through the batch."""
    variant, group, lines = job.variant(Pass.QUERY), job.heads // sums.groups, sums.held * sums.rows
    rows = Rows(runs_of(job.pattern, with_lengths=False), job.schedule(group), first_head * sums.rows, lines // group)
    blocks, relays = -(-lines * _lanes(variant) // THREADS), sums.progress is not None
    structs = {"problem": problem, "grads": grads, "rows": rows, "query_sums": sums}
    job.recipe.launch(kernel("start_rows", variant, relays=relays), blocks, THREADS, **structs)
    yield
    job.recipe.launch(kernel("finish_rows", variant, relays=relays), -(-blocks // _rounds(relays)), THREADS, **structs)


def _lanes(variant: Variant) -> int:
    return max(variant.vectors // 2, FEWEST_LANES)


def _rounds(relays: bool) -> int:
    return RELAYED_ROUNDS if relays else 1
