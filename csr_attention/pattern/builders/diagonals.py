"""Patterns made of evenly spaced diagonals, whose size is known before any row is made."""

from .. import Pattern
from ..checks import MAX_SIZE, Summary
from ..limits import check_total
from ..storage.runs import Runs, Sizes
from .positions import Placement, between

ALL = 2 * MAX_SIZE
"""More diagonals than lie between any query and any key."""


def diagonals(where: Placement, back: int, ahead: int, step: int = 1) -> Pattern:
    """Each query attends to its position, and to `back` keys before it and `ahead` after it, `step` apart."""
    back, ahead = (min(count, ALL // step + 1) for count in (back, ahead))
    shifts, n, num_keys = range(-back * step, ahead * step + 1, step), where.n, where.num_keys
    totals = [_count(start, n, num_keys, shifts) for start in where.starts]
    if step > 1:
        check_total("entries", len(totals) * max(totals), where.device)
        position = where.positions()
        return Pattern._of(between(position + shifts[0], position + shifts[-1], num_keys, step))

    # A row is longest at an end of the queries, or where the band leaves the first key.
    rows = {min(max(back, start), start + n - 1) for start in where.starts} if n else set()
    longest = max((_count(row, 1, num_keys, shifts) for row in rows), default=0)
    sizes = Sizes(Summary(sum(totals), longest), max(totals))
    height = n if n and min(totals) == n * num_keys else 1
    position = where._replace(n=n // height).positions()[..., None]
    starts, stops = ((position + shift).clamp_(0, num_keys).int() for shift in (shifts.start, shifts.stop))
    has_empty = any(_count(row, 1, num_keys, shifts) == 0 for start in where.starts for row in (start, start + n - 1))
    known = {"known_sizes": sizes, "known_width": 1 if height == 1 else None}
    runs = Runs.of_table(starts, stops, height, n, num_keys, **known, is_band=not has_empty, slides=not has_empty)
    return Pattern._of(runs.without_empty() if has_empty else runs)


def _count(start: int, n: int, num_keys: int, shifts: range) -> int:
    """The pairs of a query from `start` on and a key that lies one of `shifts` from it."""

    def ramp(x: int) -> int:
        """The sum of `max(x + shift, 0)`."""
        rising = shifts[max((-x - shifts.start) // shifts.step + 1, 0) :]
        return len(rising) * (2 * x + rising[0] + rising[-1]) // 2 if rising else 0

    return ramp(start + n) - ramp(start) - ramp(start + n - num_keys) + ramp(start - num_keys)
