"""Which engine serves a call: a pure function of the pattern's statistics, the shapes and the device."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..call.core import Call
from ..pattern import head_start
from ..runtime.gpus import allows_tf32
from ..runtime.private import unobserved
from .chunked.engine import Chunked
from .fused.gather.engine import Gather
from .fused.tile.engine import Tile
from .interface import Engine, Estimate
from .staged.engine import Staged

REFERENCE = Staged()
"""It serves what no other need: empty calls and higher derivatives."""

ENGINES: dict[str, Engine] = {"staged": REFERENCE, "gather": Gather(), "tile": Tile(), "chunked": Chunked()}
"""They are asked for their estimates in this order, the cheapest to ask first. The earlier one wins a tie."""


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


class _Decision(NamedTuple):
    engine: Engine
    estimates: dict[str, Estimate]
    refusals: dict[str, str]


def choose(call: Call, name: str) -> Engine:
    """The engine called `name`, or for "auto" the one with the lowest estimated cost."""
    if (memo := call.memo) is None or type(name) is not str:
        return _look_up(call, name)
    asked = (name, _may_round(call), *call.options)
    if (engine := memo.get(asked)) is None:
        _check_name(name)
        with unobserved():
            engine = memo[asked] = _decide(call, name).engine
    return engine


def _look_up(call: Call, name: str) -> Engine:
    query, key, value, pattern, scale, options, _ = call
    _check_name(name)
    facts = (name, _may_round(call), query.dtype, query.shape, key.shape, value.shape, scale, *options)
    return pattern.for_alike(facts, _decide, call, name).engine


def _may_round(call: Call) -> bool:
    """The one setting of torch's that the choice follows."""
    return call.query.dtype is torch.float32 and allows_tf32()


def explain_choice(call: Call, name: str) -> Explanation:
    _check_name(name)
    engine, estimates, refusals = _decide(call, name)
    if call.is_empty:
        reason = "there is nothing to compute"
    elif name == "auto":
        reason = _reason(estimates, refusals)
    else:
        reason, estimates = "it was asked for by name", {name: engine.estimate(call, math.inf)}
    pattern = call.pattern
    (nnz, longest), bound = pattern.outline, "" if pattern.is_measured else "at most "
    summary = f"shape {pattern.shape}, {bound}{nnz:,} entries, longest row {bound}{longest:,}"
    fill = next((estimate.fill for estimate in estimates.values() if estimate.fill is not None), None)
    return Explanation(engine.name, reason, summary, fill)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in ENGINES):
        raise ValueError(f"engine must be 'auto', {', '.join(map(repr, ENGINES))}; got {name!r}")


def _decide(call: Call, name: str) -> _Decision:
    able, refusals = [], {}
    for each in ENGINES if name == "auto" else [name]:
        if refusal := _refusal(ENGINES[each], call):
            refusals[each] = refusal
        else:
            able.append(each)
    if able and call.is_empty:
        return _Decision(REFERENCE, {}, refusals)

    estimates: dict[str, Estimate] = {}
    if len(able) > 1:
        to_beat = math.inf
        for each in able:
            estimates[each] = estimate = ENGINES[each].estimate(call, to_beat)
            to_beat = min(to_beat, estimate.seconds)
        able.sort(key=lambda each: estimates[each].seconds)
    for each in able:
        if not (refusal := ENGINES[each].plan_refusal(call)):
            if (size_class := call.pattern.size_class) is not None:
                head_start.drop_unless_for(size_class, call.pattern.store, each)
            return _Decision(ENGINES[each], estimates, refusals)
        refusals[each] = refusal
    raise ValueError(f"engine={name!r} cannot serve this call: {refusals.popitem()[1]}; use engine='auto'")


def _refusal(engine: Engine, call: Call) -> str | None:
    unserved = call.options and [name for name in call.options if name not in engine.options]
    return engine.refusal(call) or (f"it does not take {' or '.join(unserved)}" if unserved else None)


def _reason(estimates: dict[str, Estimate], refusals: dict[str, str]) -> str:
    refusers = defaultdict(list)
    for name, refusal in refusals.items():
        refusers[refusal].append(name)
    notes = [f"{' and '.join(names)} cannot serve the call: {refusal}" for refusal, names in refusers.items()]
    notes += [estimate.remark for name, estimate in estimates.items() if estimate.remark and name not in refusals]
    times = [
        f"{name} {_rounded(seconds * 1e3):,g} ms" for name, (seconds, *_) in estimates.items() if seconds < math.inf
    ]
    reason = "; ".join(notes) or "it is estimated to be the quickest"
    return f"{reason} (estimated step: {', '.join(times)})" if len(times) > 1 else reason


def _rounded(estimate: float) -> float:
    return float(f"{estimate:.3g}")
