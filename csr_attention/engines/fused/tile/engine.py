"""The `tile` engine: tensor cores on condensed tiles of any pattern."""

import math
from collections.abc import Sequence

import torch

from ....call.core import Call
from ....pattern import Pattern
from ....runtime.gpus import kernel_refusal, runs_kernels
from ...interface import Estimate
from ..architectures import TileBackEnd, architecture_of
from ..engine import FusedEngine
from ..job import Job, heads_per_unit
from ..variants import Pass, features_of, needs_positions
from . import planner
from .plan import TILE, Plan, Positions
from .planner import Geometry

MAX_PACK = 32
SCALES = (1e-30, 1e30)

QUICK_SECONDS = 100e-6
"""A step this quick is all launch overhead, so no plan can pay for itself."""
THIN_FILL = 0.025
"""Below this fill a plan grows past twice the size of the pattern."""
SMALL_PATTERN, THIN_GAIN = 150_000, 1.25
"""That is allowed only up to this many entries, where it is a megabyte or two, and only to win by this factor."""

BIAS_COST, DROPOUT_COST = 3.5, 2.3
"""Both need each cell's place among the entries, which slows tiles this much more than it does `gather`."""
KEY_PASS_SHARE = 0.4
"""The key pass's share of a tile's time."""
SCATTER_TILES = 4
"""Scattering a tile's key and value gradients costs as much as this many tiles of the key pass."""
LEAST_SCATTER_PACK = 8


class Tile(FusedEngine):
    name = "tile"
    options = ("key_padding_mask", "attn_mask", "is_causal", "query_start", "bias", "dropout_p")

    def refusal(self, call: Call) -> str | None:
        query = call.query
        if not runs_kernels(query.device):
            return kernel_refusal(query.device)
        if query.dtype not in (torch.float16, torch.bfloat16):
            return f"it needs float16 or bfloat16, not {query.dtype}"
        architecture = architecture_of(query.device)
        if architecture is None or architecture.tiles is None:
            return "it needs a Hopper GPU (compute capability 9.0)"
        if _widest_dim(call) > architecture.tiles.MAX_DIM:
            return f"it needs head dimensions of at most {architecture.tiles.MAX_DIM}"
        if not SCALES[0] <= call.scale <= SCALES[1]:
            return f"it needs a positive scale, from {SCALES[0]} to {SCALES[1]}"
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        if to_beat < QUICK_SECONDS:
            return Estimate(math.inf, "the call is too small for a tile plan to pay")
        seconds, fill = _seconds(call), _fill(call)
        is_wasteful = fill < THIN_FILL and (call.pattern.nnz > SMALL_PATTERN or to_beat <= seconds * THIN_GAIN)
        if is_wasteful and seconds < to_beat:
            seconds = math.inf
        if seconds < to_beat:
            return Estimate(seconds, "the rows share enough keys for tensor cores to win", fill)
        return Estimate(seconds, "the rows share too few keys to fill tiles", fill)

    def plan_refusal(self, call: Call) -> str | None:
        if planner.forward_plan(call.pattern, geometry_of(call)) is None:
            return "the pattern repeats a column within a row, and a tile's bit cannot count repeats"
        return None

    def add_forward(self, job: Job, extras: Sequence[str]) -> None:
        plan, problem = _plan(job), job.start_forward(extras)
        _back_end(job.call).add_pass(job, Pass.FORWARD, plan, _positions(job, plan), problem)

    def add_backward(self, job: Job, deterministic: bool) -> None:
        plan, geometry, back_end = _plan(job), geometry_of(job.call), _back_end(job.call)
        scatter = not deterministic and _scatter_pays(job.pattern, geometry)
        problem, grads = job.start_backward(key_pass=not scatter)
        back_end.add_pass(job, Pass.QUERY, plan, _positions(job, plan), problem, grads, scatter=scatter)
        if not scatter:
            transposed = planner.transposed_plan(job.pattern, geometry, plan)
            back_end.add_pass(job, Pass.KEY, transposed, _positions(job, transposed, plan), problem, grads)


def geometry_of(call: Call) -> Geometry:
    bands = _back_end(call).most_bands(_widest_dim(call), needs_positions=needs_positions(features_of(call.options)))
    return Geometry(math.gcd(heads_per_unit(call), MAX_PACK), *bands)


def _back_end(call: Call) -> TileBackEnd:
    architecture = architecture_of(call.query.device)
    assert architecture is not None and architecture.tiles is not None, "the choice of engine asks for a refusal first"
    return architecture.tiles


def _widest_dim(call: Call) -> int:
    return max(call.query.shape[3], call.value.shape[3])


def _fill(call: Call) -> float:
    """The share of the tiles' cells that are entries, in the thinner of the call's plans, estimated from a sample."""
    pattern, geometry = call.pattern, geometry_of(call)
    if _scatter_pays(pattern, geometry):
        return pattern.nnz * geometry.pack / (planner.survey(pattern, geometry).band_tiles * TILE * TILE)
    return pattern.nnz / (planner.unpacked_tiles(pattern, geometry) * TILE * TILE)


def _seconds(call: Call) -> float:
    batch, heads, rows, _ = call.query.shape
    pattern, geometry = call.pattern, geometry_of(call)
    per_tile, per_band = _back_end(call).SECONDS[max(32, 1 << (_widest_dim(call) - 1).bit_length())]
    per_tile *= BIAS_COST if "bias" in call.options else DROPOUT_COST if call.dropout is not None else 1

    row_tiles = planner.survey(pattern, geometry).band_tiles
    key_tiles = planner.unpacked_tiles(pattern, geometry) * geometry.pack
    key_tiles = SCATTER_TILES * row_tiles if _scatter_pays(pattern, geometry) else key_tiles
    tiles = ((1 - KEY_PASS_SHARE) * row_tiles + KEY_PASS_SHARE * key_tiles) / math.prod(pattern.shape[:2])
    return batch * heads // geometry.pack * (tiles * per_tile + -(-rows // geometry.height(1)) * per_band)


def _plan(job: Job) -> Plan:
    plan = planner.forward_plan(job.pattern, geometry_of(job.call))
    assert plan is not None, "the choice of engine asks plan_refusal first"
    return plan


def _positions(job: Job, plan: Plan, source: Plan | None = None) -> Positions | None:
    if not job.variant(Pass.FORWARD).needs_positions:
        return None
    return planner.positions(job.pattern, geometry_of(job.call), plan, source)


def _scatter_pays(pattern: Pattern, geometry: Geometry) -> bool:
    """Whether atomics from the query pass beat a key pass."""
    layout = planner.survey(pattern, geometry)
    if geometry.pack < LEAST_SCATTER_PACK or layout.bands > 1:
        return False
    return planner.unpacked_tiles(pattern, geometry) * geometry.pack > SCATTER_TILES * layout.band_tiles
