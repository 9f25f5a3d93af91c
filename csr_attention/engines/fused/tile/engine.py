"""The `tile` engine: tensor cores on the tiles of any pattern."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....call.core import Call
from ....pattern import Pattern
from ....runtime.gpus import kernel_refusal, runs_kernels
from ...interface import Estimate
from ..architectures import TileBackEnd, architecture_of
from ..engine import FusedEngine
from ..job import Job, heads_per_unit
from ..runs import is_compact
from ..variants import Pass, features_of, needs_positions
from . import condenser, lister, marker
from .plan import TILE, Geometry, Plan, Planner, Positions

MAX_PACK = 32
SPLIT_BANDS = 1024
"""Where the host does not see how long the windows are, a launch has room for this many splits of one band."""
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
        if architecture.tiles is None:
            return "it needs a Hopper GPU (compute capability 9.0)"
        if _widest_dim(call) > architecture.tiles.MAX_DIM:
            return f"it needs head dimensions of at most {architecture.tiles.MAX_DIM}"
        if not SCALES[0] <= call.scale <= SCALES[1]:
            return f"it needs a positive scale, from {SCALES[0]} to {SCALES[1]}"
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        if to_beat < QUICK_SECONDS:
            return Estimate(math.inf, "the call is too small for a tile plan to pay")
        tiles = Tiles.of(call)
        seconds, fill = _seconds(call, tiles), tiles.fill
        is_wasteful = fill < THIN_FILL and (call.pattern.outline.nnz > SMALL_PATTERN or to_beat <= seconds * THIN_GAIN)
        if is_wasteful and seconds < to_beat:
            seconds = math.inf
        if seconds < to_beat:
            return Estimate(seconds, "the rows share enough keys for tensor cores to win", fill)
        return Estimate(seconds, "the rows share too few keys to fill tiles", fill)

    def plan_refusal(self, call: Call) -> str | None:
        pattern, geometry, planner = Tiles.of(call)
        return planner.refusal(pattern, geometry)

    def add_forward(self, job: Job, extras: Sequence[str]) -> None:
        tiles, problem = Tiles.of(job.call), job.start_forward(extras)
        _back_end(job.call).add_pass(job, Pass.FORWARD, *tiles.plan_for(job, Pass.FORWARD), problem)

    def add_backward(self, job: Job, deterministic: bool) -> None:
        tiles, back_end = Tiles.of(job.call), _back_end(job.call)
        scatter = not deterministic and tiles.scatter_pays
        problem, grads = job.start_backward(by_atomics=scatter)
        if scatter and lister.suits(job.call):
            back_end.add_pass(job, Pass.KEY, lister.plan(job.pattern, tiles.geometry.pack), None, problem, grads)
            return
        back_end.add_pass(job, Pass.QUERY, *tiles.plan_for(job, Pass.QUERY), problem, grads, scatter=scatter)
        if not scatter:
            back_end.add_pass(job, Pass.KEY, *tiles.plan_for(job, Pass.KEY), problem, grads)


class Tiles(NamedTuple):
    """A call's pattern, as the planner that suits it sees it."""

    pattern: Pattern
    geometry: Geometry
    planner: Planner

    @staticmethod
    def of(call: Call) -> "Tiles":
        geometry = geometry_of(call)
        return Tiles(call.pattern, geometry, marker if marker.suits(call.pattern, geometry) else condenser)

    @property
    def of_rows(self) -> float:
        return self.planner.tiling(self.pattern, self.geometry).band_tiles

    @property
    def of_keys(self) -> float:
        """For all the packed heads."""
        return self.planner.unpacked_tiles(self.pattern, self.geometry) * self.geometry.pack

    @property
    def scatter_pays(self) -> bool:
        """Whether atomics from the query pass beat a key pass."""
        if self.geometry.pack < LEAST_SCATTER_PACK or self.planner.tiling(self.pattern, self.geometry).bands > 1:
            return False
        return self.of_keys > SCATTER_TILES * self.of_rows

    @property
    def fill(self) -> float:
        """The share of the tiles' cells that are entries, in the thinner of the call's plans."""
        tiles = self.of_rows if self.scatter_pays else self.of_keys
        return self.pattern.outline.nnz * self.geometry.pack / (tiles * TILE * TILE)

    def plan_for(self, job: Job, which: Pass) -> tuple[Plan, Positions | None]:
        is_transposed, (pattern, geometry, planner) = which == Pass.KEY, self
        plan = (planner.transposed_plan if is_transposed else planner.forward_plan)(pattern, geometry)
        assert plan is not None, "the choice of engine asks plan_refusal first"
        needs_positions = job.variant(which).needs_positions
        return plan, planner.positions(pattern, geometry, is_transposed=is_transposed) if needs_positions else None


def geometry_of(call: Call) -> Geometry:
    bands = _back_end(call).most_bands(_widest_dim(call), needs_positions=needs_positions(features_of(call.options)))
    (batch, heads, _, _), (b, h, _, _), shared = call.query.shape, call.pattern.shape, heads_per_unit(call)
    batch_heads = batch * heads // (b * h * shared)
    counts_runs = call.dropout is not None and "bias" not in call.options and is_compact(call.pattern)
    return Geometry(math.gcd(shared, MAX_PACK), *bands, SPLIT_BANDS >> (batch_heads - 1).bit_length(), counts_runs)


def _back_end(call: Call) -> TileBackEnd:
    architecture = architecture_of(call.query.device)
    assert architecture.tiles is not None, "the choice of engine asks for a refusal first"
    return architecture.tiles


def _widest_dim(call: Call) -> int:
    return max(call.query.shape[3], call.value.shape[3])


def _seconds(call: Call, tiles: Tiles) -> float:
    (batch, heads, rows, _), geometry = call.query.shape, tiles.geometry
    per_tile, per_band = _back_end(call).SECONDS[max(32, 1 << (_widest_dim(call) - 1).bit_length())]
    per_tile *= BIAS_COST if "bias" in call.options else DROPOUT_COST if call.dropout is not None else 1

    of_rows = tiles.of_rows
    of_keys = SCATTER_TILES * of_rows if tiles.scatter_pays else tiles.of_keys
    count = ((1 - KEY_PASS_SHARE) * of_rows + KEY_PASS_SHARE * of_keys) / math.prod(call.pattern.shape[:2])
    return batch * heads // geometry.pack * (count * per_tile + -(-rows // geometry.height(1)) * per_band)
