"""The time and the memory that a function takes, on either device."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

FEWEST_RUNS, MOST_RUNS = 3, 40


def median_ms(
    function: Callable[..., Any],
    device: torch.device,
    *,
    seconds: float,
    arguments: Callable[[], tuple[Any, ...]] = tuple,
) -> float:
    """The median time of `function(*arguments())` after one warm-up, over as many runs as fit in `seconds`.

    `arguments` is not timed. Each run starts on an idle device, so the host's share of the work counts.
    """
    function(*arguments())
    times: list[float] = []
    while len(times) < FEWEST_RUNS or (sum(times) < seconds * 1e3 and len(times) < MOST_RUNS):
        times.append(_elapsed_ms(function, arguments(), device))
    return statistics.median(times)


def peak_bytes(function: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that `function()` holds at once, beyond what existed before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate((nbytes for _, nbytes in changes), initial=0))


def _elapsed_ms(function: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        function(*arguments)
        return (time.perf_counter() - began) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    function(*arguments)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
