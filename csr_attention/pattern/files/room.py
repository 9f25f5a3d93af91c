"""Whether what a file holds can fit in this process's memory."""

import contextlib
import math
import os
from pathlib import Path


def check_room(what: str, nbytes: int) -> None:
    if nbytes > 2**24 and nbytes > (room := _room()):
        raise ValueError(
            f"reading {what} needs about {nbytes / 2**20:,.0f} MiB of memory, and the limit here is "
            f"{room / 2**20:,.0f} MiB; use a smaller file, or allow the process more"
        )


def _room() -> float:
    """The machine's memory, or what `ulimit -v` leaves if that is less. Unlimited where the system does not tell."""
    room = math.inf
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        page = resource.getpagesize()
        room = os.sysconf("SC_PHYS_PAGES") * page
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit - int(Path("/proc/self/statm").read_text().split()[0]) * page)
    return room
