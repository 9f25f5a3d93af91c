"""Gives each piece of a call that is spread over processes its own dropout mask, although all drew the same seed."""

from .engines.call import Dropout

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its multiples differ throughout both 32-bit halves, which the hash reads apart


def forked(dropout: Dropout | None, stream: int) -> Dropout | None:
    """The dropout of piece number `stream`. It draws nothing, so the processes' generators stay in step."""
    if dropout is None:
        return None
    return dropout._replace(seed=dropout.seed ^ (stream * _GOLDEN_RATIO % (1 << 62)))
