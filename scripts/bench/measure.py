"""A step's time and memory, as a training loop meets them."""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

BATCHES, SETTLED = 7, 3
SECONDS = 0.42
"""For all the batches. An H100 reaches its power limit after some 40 ms of dense products, so within the first."""


def step_ms(step: Callable[[], Any], device: str, seconds: float = SECONDS) -> float:
    """The median of the last few batches of a step that is warm. Within a batch the steps queue up."""
    wait = torch.get_device_module(device).synchronize

    def batch(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - start) / count

    count = 1 + int(seconds / BATCHES / batch(2))
    times = [batch(count) for _ in range(BATCHES if count > 1 else SETTLED + 1)]
    return statistics.median(times[-SETTLED:]) * 1e3


@dataclass
class Memory:
    """Bytes of tensors, beyond those that existed before."""

    peak: int = 0
    kept: int = 0


@contextmanager
def memory(device: str) -> Iterator[Memory]:
    """Filled in when the block ends."""
    used = Memory()
    gc.collect()  # or what an earlier step left to the collector could be freed within the block, and hide its peak
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield used
        used.peak, used.kept = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield used
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    totals = list(itertools.accumulate((nbytes for _, nbytes in changes), initial=0))
    used.peak, used.kept = max(totals), totals[-1]
