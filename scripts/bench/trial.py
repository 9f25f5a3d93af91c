"""One contestant on one problem: check it, then time it. Figures go into a row as they come, so a failure loses few."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import csr_attention
from csr_attention import Pattern, explain, sparse_attention
from csr_attention.diagnostics.measure import median_ms, peak_bytes
from csr_attention.diagnostics.reference import TOLERANCE

from .peers import PEERS
from .problem import Contestant, NotApplicable, Problem, by_autograd

ENGINES = ("auto", "staged", "gather", "tile")

PEER_TOLERANCE = 0.1
"""Some peers sum in bfloat16, so their check asks only whether they compute the same attention."""

POWER_SECONDS = 0.15
"""A GPU limits its power over less than this time. An H100 slows down after some 40 ms of dense products."""

Row = dict[str, Any]


@torch.autograd.set_multithreading_enabled(False)
def run(name: str, problem: Problem, row: Row, seconds: float) -> None:
    """Backwards run on the calling thread, except for "threaded_step_ms".

    By default torch hands a CUDA backward to a worker thread. A model pays for that once per step, not once per
    layer, and Paddle's recipe, which has no autograd, would not pay at all.
    """
    if name in PEERS:
        _check_and_time(PEERS[name](problem), problem, row, seconds, PEER_TOLERANCE)
        return
    pattern = Pattern(problem.offset, problem.columns, problem.num_keys)
    row["engine"], row["reason"] = _explained(name, problem, pattern)
    contestant = _engine(name, problem, pattern)
    _check_and_time(contestant, problem, row, seconds, TOLERANCE[problem.layout.dtype])

    inputs = sum(t.nbytes for t in (*problem.qkv, problem.grad_out))
    row["pattern_bytes"] = pattern.nbytes
    row["peak_bytes"] = inputs + pattern.nbytes + peak_bytes(contestant.step, problem.device)
    del contestant, pattern

    step, indices = _never_seen(name, problem)
    row["never_seen_peak_bytes"] = inputs + peak_bytes(lambda: step(*indices()), problem.device)
    row["never_seen_ms"] = median_ms(step, problem.device, seconds=seconds, arguments=indices)


def compile_only(name: str, problem: Problem) -> None:
    """Runs a contestant just enough to fill the caches of compiled code on disk."""
    if name in PEERS:
        contestant = PEERS[name](problem)
    else:
        pattern = Pattern(problem.offset, problem.columns, problem.num_keys)
        _explained(name, problem, pattern)
        contestant = _engine(name, problem, pattern)
    torch.cuda.empty_cache()
    contestant.forward()
    torch.cuda.empty_cache()
    contestant.step()


def _check_and_time(contestant: Contestant, problem: Problem, row: Row, seconds: float, tolerance: float) -> None:
    row["errors"] = problem.reference.errors(contestant.results(problem.reference.grad_out()))
    row["status"] = "ok" if max(row["errors"].values()) <= tolerance else "wrong"
    row["forward_ms"] = median_ms(contestant.forward, problem.device, seconds=seconds)
    _rest(problem.device)
    row["step_ms"] = median_ms(contestant.step, problem.device, seconds=seconds)
    if problem.device.type == "cuda":
        row["sustained_step_ms"] = _sustained_ms(contestant.step, row["step_ms"], problem.device, seconds / 2)
        _rest(problem.device)
        with torch.autograd.set_multithreading_enabled(True):
            row["threaded_step_ms"] = median_ms(contestant.step, problem.device, seconds=seconds / 2)


def _rest(device: torch.device) -> None:
    """Lets the GPU's power limit forget what ran before. The host spins, since a sleep would slow its next steps."""
    end = time.perf_counter() + (POWER_SECONDS if device.type == "cuda" else 0)
    while time.perf_counter() < end:
        pass


def _sustained_ms(step: Callable[[], Any], rested_ms: float, device: torch.device, seconds: float) -> float:
    """The step once the power limit has set in. A long one was timed that way already."""
    if rested_ms > POWER_SECONDS * 1e3 / 2:
        return rested_ms
    for _ in range(int(POWER_SECONDS * 1e3 / rested_ms)):
        step()
    return median_ms(step, device, seconds=seconds)


def _explained(name: str, problem: Problem, pattern: Pattern) -> tuple[str, str]:
    try:
        explanation = explain(*(t.detach().requires_grad_() for t in problem.qkv), pattern, engine=name)
    except ValueError as refusal:
        if name in ("auto", "staged"):  # these serve every valid call
            raise
        raise NotApplicable(str(refusal)) from None
    return explanation.engine, explanation.reason


def _engine(name: str, problem: Problem, pattern: Pattern) -> Contestant:
    return by_autograd(partial(sparse_attention, offset=pattern, engine=name), problem.qkv, problem.grad_out)


def _never_seen(name: str, problem: Problem) -> tuple[Callable[..., Any], Callable[[], tuple[Tensor, ...]]]:
    """A step that starts from raw indices, and a source of copies that no cache has met."""
    query, key, value = leaves = [t.detach().requires_grad_() for t in problem.qkv]

    def from_csr(offset: Tensor | Pattern, columns: Tensor | None = None) -> Any:
        out = sparse_attention(query, key, value, offset, columns, engine=name)
        return torch.autograd.grad(out, leaves, problem.grad_out)

    if (table := problem.table) is not None:
        return lambda table: from_csr(csr_attention.patterns.top_k(table)), lambda: (table.clone(),)
    return from_csr, lambda: (problem.offset.clone(), problem.columns.clone())
