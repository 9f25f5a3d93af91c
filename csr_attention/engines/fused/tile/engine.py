"""The `tile` engine: tensor cores on the tiles of any pattern."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....call.core import Call
from ....pattern import Pattern
from ....runtime import gpus
from ....runtime.private import is_deterministic
from ...interface import Estimate
from .. import architectures
from ..architectures import architecture_of
from ..engine import FusedEngine
from ..gather.engine import Gather
from ..job import Job, heads_per_unit
from ..variants import Pass, Variant, variant_of
from . import condenser, launches, lister, marker
from .builds import LATENT, WIDE_BYTES, has_bias, is_latent, is_narrow
from .plan import TILE, CondensedPlan, Geometry, Plan, Planner, Positions
from .relay import relay_for

MAX_PACK = 32
"""Latent heads, whose windows are never tall, may fill a band."""
SPLIT_BANDS = 1024
"""Where the host does not see how long the windows are, a launch has room for this many splits of one band."""
SCALES = (1e-30, 1e30)
VARIANTS_KEPT = 256

QUICK_SECONDS = 100e-6
"""A step this quick is all launch overhead, so no plan can pay for itself."""
THIN_FILL = 0.025
"""Below this fill a plan grows past twice the size of the pattern."""
SMALL_PATTERN, THIN_GAIN = 150_000, 1.25
"""That is allowed only up to this many entries, where it is a megabyte or two, and only to win by this factor."""

BIAS_COST = 1.8
"""A bias needs each cell's place among the entries, which slows tiles this much more than it does `gather`."""
KEY_PASS_SHARE = 0.4
"""The key pass's share of a tile's time."""
SCATTER_TILES = 4
"""Scattering a tile's key and value gradients costs as much as this many tiles of the key pass."""
LEAST_SCATTER_PACK = 8
STEP_PRODUCTS = 9
"""Of a tile with its lines, over the three passes."""

Fields = tuple[Any, ...]
"""Those of a `CondensedPlan`."""


class Tile(FusedEngine):
    name = "tile"
    options = (
        *("key_padding_mask", "attn_mask", "is_causal", "query_start"),
        *("bias", "dropout_p", "score_mod", "sink_logits"),
    )

    def own_refusal(self, call: Call) -> str | None:
        query = call.query
        if not architecture_of(query.device).back_ends:
            return "it needs a GPU of compute capability 8.0 or more"
        if query.dtype == torch.float32 and not gpus.allows_tf32():
            return "it multiplies float32 as TF32, which needs torch.set_float32_matmul_precision('high')"
        if _traits_of(call, variant_of(call)) is None:
            latent = ", or on Hopper keys of {} with values of {}".format(*LATENT) * (query.itemsize == 2)
            return f"it needs head dimensions of at most {WIDE_BYTES // query.itemsize}{latent}"
        if not SCALES[0] <= call.scale <= SCALES[1]:
            return f"it needs a positive scale, from {SCALES[0]} to {SCALES[1]}"
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        if to_beat < QUICK_SECONDS:
            return Estimate(math.inf, "the call is too small for a tile plan to pay")
        seconds, fill = _seconds_and_fill(call, Tiles.of(call))
        is_wasteful = fill < THIN_FILL and (call.pattern.outline.nnz > SMALL_PATTERN or to_beat <= seconds * THIN_GAIN)
        if is_wasteful and seconds < to_beat:
            seconds = math.inf
        if seconds < to_beat:
            return Estimate(seconds, "the rows share enough keys for tensor cores to win", fill)
        return Estimate(seconds, "the rows share too few keys to fill tiles", fill)

    def plan_refusal(self, call: Call) -> str | None:
        pattern, _, _, geometry, planner, _ = Tiles.of(call)
        return planner.refusal(pattern, geometry)

    def plans(self, call: Call, *, is_backward: bool) -> tuple[Fields, ...] | None:
        """Unless the launches also read runs or positions, or may be `gather`'s."""
        tiles = Tiles.of(call)
        if call.pattern.is_compact or has_bias(tiles.variant) or is_latent(tiles.variant):
            return None
        has_key_pass = is_backward and not tiles.adds_by_atomics(is_deterministic())
        passes = (Pass.QUERY, Pass.KEY) if has_key_pass else (Pass.QUERY,)
        return tuple([tuple(vars(tiles.plan_for(which)[0]).values()) for which in passes])

    def add_forward(self, job: Job, extras: Sequence[str], *plans: Fields) -> None:
        tiles, problem = Tiles.of(job.call)._replace(given=plans), job.start_forward(extras)
        launches.add_pass(job, Pass.FORWARD, *tiles.plan_for(Pass.FORWARD), problem)

    def add_backward(self, job: Job, deterministic: bool, *plans: Fields) -> None:
        tiles = Tiles.of(job.call)._replace(given=plans)
        if deterministic and is_latent(tiles.variant):
            Gather().add_backward(job, deterministic)
            return
        scatter = tiles.adds_by_atomics(deterministic)
        may_skip_tiles = scatter or "is_causal" in job.call.options
        problem, grads = job.start_backward(by_atomics=scatter, writes_hidden=not may_skip_tiles)
        if scatter and is_narrow(tiles.variant) and lister.suits(job.call):
            launches.add_pass(job, Pass.KEY, lister.plan(job.pattern, tiles.geometry.pack), None, problem, grads)
            return
        if not scatter and (relay := relay_for(job, plan := tiles.plan_for(Pass.KEY)[0])):
            launches.add_relay(job, plan, relay, problem, grads)
            return
        launches.add_pass(job, Pass.QUERY, *tiles.plan_for(Pass.QUERY), problem, grads, scatter=scatter)
        if not scatter:
            launches.add_pass(job, Pass.KEY, *tiles.plan_for(Pass.KEY), problem, grads)


class Traits(NamedTuple):
    """What a GPU's tiles make of a variant, whatever the pattern."""

    most_pack: int
    most_bands: tuple[int, int]
    tile_cycles: float
    band_cycles: float


class Tiles(NamedTuple):
    """A call's pattern, as the planner that suits it sees it."""

    pattern: Pattern
    variant: Variant
    traits: Traits
    geometry: Geometry
    planner: Planner
    given: tuple[Fields, ...] = ()  # the forward's plan and its transpose, as stand-ins for any pattern's

    @staticmethod
    def of(call: Call) -> "Tiles":
        memo = {} if call.options or call.memo is None else call.memo
        if Tiles not in memo:
            traits = _traits_of(call, variant := variant_of(call))
            assert traits is not None, "the choice of engine asks refusal first"
            geometry = _geometry_of(call, traits)
            memo[Tiles] = variant, traits, geometry, marker if marker.suits(call.pattern, geometry) else condenser
        return Tiles(call.pattern, *memo[Tiles])

    @property
    def of_rows(self) -> float:
        return self.planner.tiling(self.pattern, self.geometry).band_tiles

    @property
    def of_keys(self) -> float:
        """For all the packed heads."""
        return self.planner.unpacked_tiles(self.pattern, self.geometry) * self.geometry.pack

    @property
    def scatters(self) -> bool:
        """Whether atomics from the query pass beat a key pass. Latent heads are too wide for one."""
        pattern, variant, _, geometry, planner, _ = self
        if geometry.pack < LEAST_SCATTER_PACK or not is_narrow(variant) or variant.dtype.itemsize > 2:
            return is_latent(variant)
        bands, of_rows = planner.tiling(pattern, geometry)
        return bands == 1 and self.of_keys > SCATTER_TILES * of_rows

    def adds_by_atomics(self, deterministic: bool) -> bool:
        return not deterministic and self.scatters

    def plan_for(self, which: Pass) -> tuple[Plan, Positions | None]:
        is_transposed, (pattern, variant, _, geometry, planner, given) = which == Pass.KEY, self
        if given:
            work, bands, height, *others = given[is_transposed]
            return CondensedPlan(work, int(bands), int(height), *others), None
        plan = (planner.transposed_plan if is_transposed else planner.forward_plan)(pattern, geometry)
        return plan, planner.positions(pattern, geometry, is_transposed=is_transposed) if has_bias(variant) else None


def _traits_of(call: Call, variant: Variant) -> Traits | None:
    return _traits(gpus.describe(call.query.device).capability, variant)


@functools.lru_cache(VARIANTS_KEPT)
def _traits(capability: tuple[int, int], variant: Variant) -> Traits | None:
    if not (architecture := architectures.of_capability(capability)).serves(variant):
        return None
    back_end = architecture.back_end(variant)
    per_tile, per_band = back_end.cycles(variant)
    per_tile *= BIAS_COST if has_bias(variant) else 1
    per_tile = max(per_tile, STEP_PRODUCTS * TILE * TILE * variant.row_bytes / 2 / architecture.products)
    return Traits(TILE if is_latent(variant) else MAX_PACK, back_end.most_bands(variant), per_tile, per_band)


def _geometry_of(call: Call, traits: Traits) -> Geometry:
    (batch, heads, _, _), (b, h, _, _), shared = call.query.shape, call.pattern.shape, heads_per_unit(call)
    batch_heads, pack = batch * heads // (b * h * shared), math.gcd(shared, traits.most_pack)
    return Geometry(pack, *traits.most_bands, SPLIT_BANDS >> (batch_heads - 1).bit_length())


def _seconds_and_fill(call: Call, tiles: Tiles) -> tuple[float, float]:
    """The fill is the share of the tiles' cells that are entries, in the thinner of the call's plans."""
    (batch, heads, rows, _), (pattern, _, (_, _, per_tile, per_band), geometry, _, _) = call.query.shape, tiles
    of_rows, scatters = tiles.of_rows, tiles.scatters
    of_keys = SCATTER_TILES * of_rows if scatters else tiles.of_keys
    fill = pattern.outline.nnz * geometry.pack / ((of_rows if scatters else of_keys) * TILE * TILE)
    count = ((1 - KEY_PASS_SHARE) * of_rows + KEY_PASS_SHARE * of_keys) / math.prod(pattern.shape[:2])
    cycles = batch * heads // geometry.pack * (count * per_tile + -(-rows // geometry.height(1)) * per_band)
    return architectures.seconds(pattern.device, cycles), fill
