"""What surrounds all work on indices: sizes are refused before they are allocated, and the caller sees none of it."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from ..runtime.captures import refuse_waiting
from ..runtime.tracers import call_on_indices
from .checks import MAX_SIZE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ROW_BYTES = 24
"""The least memory that making a row takes: three 64-bit numbers."""

_SURELY_FITS = 1 << 26


def index_work(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a public function that computes on indices alone.

    Dispatch modes see none of its operations: selective checkpointing, for one, would save some and hand them to the
    caller's replay. Where it needs more memory than its checks foresaw, it is refused in their words.
    """

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.compiler.is_compiling():
            for argument in args:
                if getattr(argument, "is_measured", True) is False:
                    refuse_waiting(argument.device, function.__name__.strip("_"))  # type: ignore[attr-defined]
        try:
            return call_on_indices(function, *args, **kwargs)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error) and "bad_alloc" not in str(error):
                raise
        raise ValueError(_lack_of_memory(f"{function.__name__} needs more memory than is left"))

    return run


def check_total(what: str, count: int, device: torch.device | None = None, bytes_each: int = 4) -> int:
    """Refuses a pattern that 32-bit indices cannot address or, given the `device`, that cannot fit there."""
    if count > MAX_SIZE:
        raise ValueError(
            f"the pattern would have {count:,} {what} over all heads, and the limit is {MAX_SIZE:,}; "
            "share one pattern between heads, or split it by batch, heads or rows"
        )
    return count if device is None else check_memory(what, count, device, bytes_each)


def check_rows(count: int, device: torch.device) -> int:
    return check_total("rows", count, device, ROW_BYTES)


def check_memory(what: str, count: int, device: torch.device, bytes_each: int) -> int:
    """Only the CPU needs this: it may grant memory that it does not have, whereas a GPU refuses at once."""
    size = count * bytes_each
    if device.type == "cpu" and not torch.compiler.is_compiling() and size > _SURELY_FITS and size > memory_limit():
        raise ValueError(_lack_of_memory(f"{count:,} {what} need at least {size / 2**20:,.0f} MiB of memory"))
    return count


def memory_limit(*, less_used: bool = False) -> float:
    """The machine's memory in bytes, or `ulimit -v` if that is less. Infinite where the system does not tell.

    `less_used` takes the process's present size off `ulimit -v`.
    """
    limit = math.inf
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        page = resource.getpagesize()
        limit = os.sysconf("SC_PHYS_PAGES") * page
        if (allowed := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * page if less_used else 0
            limit = min(limit, allowed - used)
    return limit


def _lack_of_memory(need: str) -> str:
    return (
        f"{need}, and this process's limit is {memory_limit() / 2**20:,.0f} MiB; "
        "share one pattern between heads, split it by batch, heads or rows, or allow more memory"
    )
