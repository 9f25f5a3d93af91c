"""Which engine serves a call: a pure function of the pattern's statistics, the shapes and the device."""

from dataclasses import dataclass
from types import ModuleType

from ..call.core import Call
from .fused import gather, tile
from .staged import engine as staged

ENGINES = {engine.NAME: engine for engine in (staged, gather, tile)}

QUICK_SECONDS = 100e-6
"""A step this quick is all launch overhead, so no plan can pay for itself."""
THIN_FILL = 0.025
"""Below this fill a plan grows past twice the size of the pattern."""
SMALL_PATTERN, THIN_GAIN = 150_000, 1.25
"""That is allowed only up to this many entries, where it is a megabyte or two, and only to win by this factor."""


@dataclass(frozen=True)
class Explanation:
    """Why a call gets its engine."""

    engine: str
    reason: str
    pattern: str
    fill: float | None = None  # the share of tile cells that are entries, if tiles were considered

    def __str__(self) -> str:
        fill = [] if self.fill is None else [f"fill:    {self.fill:.1%} of tile cells are entries"]
        return "\n".join([f"engine:  {self.engine}", f"reason:  {self.reason}", f"pattern: {self.pattern}", *fill])


def choose(call: Call, name: str) -> ModuleType:
    """The engine called `name`, or for "auto" the one with the lowest estimated cost."""
    query, key, value, bias, edge_key, edge_value = call.operands
    if not query.is_cuda or not isinstance(name, str):
        return _decide(call, name)[0]
    options = (bias is None, edge_key is None, edge_value is None, call.dropout is None, call.scale)
    facts = (name, query.dtype, query.shape, key.shape, value.shape, options)
    return call.pattern.store.recent(facts, lambda: _decide(call, name)[0])


def explain_choice(call: Call, name: str) -> Explanation:
    engine, reason, surveyed = _decide(call, name)
    pattern = call.pattern
    summary = f"shape {pattern.shape}, {pattern.nnz:,} entries, longest row {pattern.longest_row:,}"
    if surveyed:
        reason += f" (estimated step: gather {gather.cost(call) * 1e3:.3g} ms, tile {tile.cost(call) * 1e3:.3g} ms)"
    return Explanation(engine.NAME, reason, summary, tile.fill(call) if surveyed else None)


def _decide(call: Call, name: str) -> tuple[ModuleType, str, bool]:
    """The engine, the reason, and whether the pattern's tiles were counted."""
    if name != "auto":
        return _check_named(call, name)
    if refusal := gather.refusal(call):
        return staged, f"no fused engine can serve the call: {refusal}", False
    if call.is_empty:
        return staged, "there is nothing to compute", False
    if refusal := tile.refusal(call):
        return gather, f"tile cannot serve the call: {refusal}", False
    gather_cost = gather.cost(call)
    if gather_cost < QUICK_SECONDS:
        return gather, "the call is too small for a tile plan to pay", False
    is_thin = tile.fill(call) < THIN_FILL
    if (is_thin and call.pattern.nnz > SMALL_PATTERN) or gather_cost <= tile.cost(call) * (THIN_GAIN if is_thin else 1):
        return gather, "the rows share too few keys to fill tiles", True
    if refusal := tile.plan_refusal(call):
        return gather, f"tile cannot serve the call: {refusal}", True
    return tile, "the rows share enough keys for tensor cores to win", True


def _check_named(call: Call, name: str) -> tuple[ModuleType, str, bool]:
    if not isinstance(name, str) or name not in ENGINES:
        raise ValueError(f"engine must be 'auto', {', '.join(map(repr, ENGINES))}; got {name!r}")
    engine = ENGINES[name]
    refusal = engine.refusal(call)
    if refusal is None and engine is not staged and call.is_empty:
        return staged, "there is nothing to compute", False
    if refusal := refusal or (tile.plan_refusal(call) if engine is tile else None):
        raise ValueError(f"engine={name!r} cannot serve this call: {refusal}; use engine='auto'")
    return engine, "it was asked for by name", engine is tile
