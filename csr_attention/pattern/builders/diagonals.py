"""Patterns made of evenly spaced diagonals, whose size is known before any row is made."""

from .. import Pattern
from ..checks import MAX_SIZE
from ..limits import check_total
from .positions import Placement, between

ALL = 2 * MAX_SIZE
"""More diagonals than lie between any query and any key."""


def diagonals(where: Placement, back: int, ahead: int, step: int = 1) -> Pattern:
    """Each query attends to its position, and to `back` keys before it and `ahead` after it, `step` apart."""
    back, ahead = (min(count, ALL // step + 1) for count in (back, ahead))
    totals = [
        _count(start, where.n, where.num_keys, range(-back * step, ahead * step + 1, step)) for start in where.starts
    ]
    check_total("entries", len(totals) * max(totals), where.device)
    position = where.positions()
    return Pattern._of(between(position - back * step, position + ahead * step, where.num_keys, step))


def _count(start: int, n: int, num_keys: int, shifts: range) -> int:
    """The pairs of a query from `start` on and a key that lies one of `shifts` from it."""

    def ramp(x: int) -> int:
        """The sum of `max(x + shift, 0)`."""
        rising = shifts[max((-x - shifts.start) // shifts.step + 1, 0) :]
        return len(rising) * (2 * x + rising[0] + rising[-1]) // 2 if rising else 0

    return ramp(start + n) - ramp(start) - ramp(start + n - num_keys) + ramp(start - num_keys)
