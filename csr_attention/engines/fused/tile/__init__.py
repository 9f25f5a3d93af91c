"""The `tile` engine: Hopper's tensor cores on condensed tiles of any pattern."""

import math

import torch
from torch import Tensor

from ....call.core import Call, Forward, Gradients
from ....pattern import Pattern
from ....runtime.launch import describe
from .. import job as fused
from ..job import AddLaunches, Job, Pass
from . import planner
from .launch import add_pass, most_bands
from .plan import TILE, Plan, Positions
from .planner import Geometry

NAME = "tile"
MAX_DIM = 128
MAX_PACK = 32
SCALES = (1e-30, 1e30)

SECONDS = {32: (10e-9, 14e-9), 64: (11.3e-9, 29e-9), 128: (16e-9, 58e-9)}
"""By padded head dimension: a band's tile, and a band's start and finish, over all three passes on an H100."""
BIAS_COST, DROPOUT_COST = 3.5, 2.3
"""Both need each cell's place among the entries, which slows tiles this much more than it does `gather`."""
KEY_PASS_SHARE = 0.4
"""The key pass's share of a tile's time."""
SCATTER_TILES = 4
"""Scattering a tile's key and value gradients costs as much as this many tiles of the key pass."""
LEAST_SCATTER_PACK = 8


def refusal(call: Call) -> str | None:
    """The reasons that take no plan to see; `plan_refusal` has the other."""
    query, _, value, _, edge_key, edge_value = call.operands
    if not query.is_cuda:
        return "it needs CUDA tensors"
    if query.dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16, not {query.dtype}"
    if describe(query.device).capability != (9, 0):
        return "it needs a Hopper GPU (compute capability 9.0)"
    if max(query.shape[3], value.shape[3]) > MAX_DIM:
        return f"it needs head dimensions of at most {MAX_DIM}"
    if edge_key is not None or edge_value is not None:
        return "it does not take edge_key or edge_value"
    if not SCALES[0] <= call.scale <= SCALES[1]:
        return f"it needs a positive scale, from {SCALES[0]} to {SCALES[1]}"
    return None


def plan_refusal(call: Call) -> str | None:
    if planner.forward_plan(call.pattern, geometry_of(call)) is None:
        return "the pattern repeats a column within a row, and a tile's bit cannot count repeats"
    return None


def geometry_of(call: Call) -> Geometry:
    query, _, value, bias = call.operands[:4]
    dim, needs_positions = max(query.shape[3], value.shape[3]), bias is not None or call.dropout is not None
    return Geometry(math.gcd(fused.heads_per_unit(call), MAX_PACK), *most_bands(dim, needs_positions=needs_positions))


def fill(call: Call) -> float:
    """The share of the tiles' cells that are entries, in the thinner of the call's plans, estimated from a sample."""
    pattern, geometry = call.pattern, geometry_of(call)
    if _scatter_pays(pattern, geometry):
        return pattern.nnz * geometry.pack / (planner.survey(pattern, geometry).band_tiles * TILE * TILE)
    return pattern.nnz / (planner.unpacked_tiles(pattern, geometry) * TILE * TILE)


def cost(call: Call) -> float:
    query, _, value = call.operands[:3]
    batch, heads, rows, dim = query.shape
    pattern, geometry = call.pattern, geometry_of(call)
    per_tile, per_band = SECONDS[max(32, 1 << (max(dim, value.shape[3]) - 1).bit_length())]
    per_tile *= BIAS_COST if call.operands.bias is not None else DROPOUT_COST if call.dropout is not None else 1

    row_tiles = planner.survey(pattern, geometry).band_tiles
    key_tiles = planner.unpacked_tiles(pattern, geometry) * geometry.pack
    key_tiles = SCATTER_TILES * row_tiles if _scatter_pays(pattern, geometry) else key_tiles
    tiles = ((1 - KEY_PASS_SHARE) * row_tiles + KEY_PASS_SHARE * key_tiles) / math.prod(pattern.shape[:2])
    return batch * heads // geometry.pack * (tiles * per_tile + -(-rows // geometry.height(1)) * per_band)


def forward(call: Call, *, training: bool) -> Forward:
    return fused.run_forward(call, forward_launches(call, training=training))


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    return fused.run_backward(call, Forward(saved.out, saved.stats), grad_out, grad_lse, backward_launches())


def forward_launches(call: Call, *, training: bool) -> AddLaunches:
    return _add_forward


def backward_launches() -> AddLaunches:
    return _add_two_passes if torch.are_deterministic_algorithms_enabled() else _add_quickest_backward


def _add_forward(job: Job) -> None:
    plan = _plan(job)
    add_pass(job, Pass.FORWARD, plan, _positions(job, plan), job.start_forward(with_residual=False))


def _add_two_passes(job: Job) -> None:
    plan, structs = _plan(job), job.start_backward()
    add_pass(job, Pass.QUERY, plan, _positions(job, plan), *structs)
    transposed = planner.transposed_plan(job.pattern, geometry_of(job.call), plan)
    add_pass(job, Pass.KEY, transposed, _positions(job, transposed, plan), *structs)


def _add_quickest_backward(job: Job) -> None:
    plan = _plan(job)
    if _scatter_pays(job.pattern, geometry_of(job.call)):
        add_pass(job, Pass.QUERY, plan, _positions(job, plan), *job.start_backward(key_pass=False), scatter=True)
    else:
        _add_two_passes(job)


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
