"""Whether what a file holds can fit in this process's memory."""

from ..limits import memory_limit


def check_room(what: str, nbytes: int) -> None:
    if nbytes > 2**24 and nbytes > (room := memory_limit(less_used=True)):
        raise ValueError(
            f"reading {what} needs about {nbytes / 2**20:,.0f} MiB of memory, and the limit here is "
            f"{room / 2**20:,.0f} MiB; use a smaller file, or allow the process more"
        )
