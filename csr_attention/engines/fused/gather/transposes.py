"""The keys of a pattern of entries. If the last one of its size class needed them, a new one gets them at once.

They are sorted behind the check, while the host reads it and prepares the forward.
"""

import functools

from torch import Tensor

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.head_start import STARTERS, FollowUp, Precedents
from ....pattern.limits import check_total
from ....pattern.storage.cuda import Check, find_repeats
from ....pattern.storage.radix import Transpose, transposed
from ....runtime.store import Store

FEWEST_EARLY = 1 << 20
"""Fewer entries are sorted faster than the host can ask for it."""

_with_order = Precedents[bool](patience=2)


def transpose_of(pattern: Pattern, with_order: bool) -> Transpose:
    b, h, _, keys = pattern.shape
    check_total("keys", b * h * (keys + 1))
    _with_order.set(pattern.size_class, with_order)
    if (early := pattern.store.take(_transpose_early)) and (early[2] is not None or not with_order):
        return pattern.derived((transpose_of, early[2] is not None), lambda: early)
    with_order = with_order or (transpose_of, True) in pattern.store
    return pattern.derived((transpose_of, with_order), lambda: transposed(*pattern.indices(), keys, with_order))


def drop_early_transpose(pattern: Pattern) -> None:
    """For a pattern that goes to another engine, whatever its precedent did."""
    pattern.store.take(_transpose_early)


def repeats_in(pattern: Pattern) -> Tensor:
    """`has_repeats`, left on the device. They lie side by side in the transpose that dropout's backward needs."""
    return pattern.derived(repeats_in, lambda: find_repeats(*transpose_of(pattern, True)[:2]))


def _transpose_early(check: Check, store: Store) -> FollowUp | None:
    b, h, slots = check.columns.shape
    if b * h * slots < FEWEST_EARLY or b * h * (check.num_keys + 1) > MAX_SIZE:
        return None
    if (with_order := _with_order.follow(check.size_class)) is None:
        return None
    build = functools.partial(transposed, check.offset, check.columns, check.num_keys, with_order)
    return lambda: store.get(_transpose_early, build)


STARTERS.append(_transpose_early)
