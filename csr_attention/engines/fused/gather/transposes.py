"""The keys of a pattern of entries. If the last one of about its size needed them, a new one gets them at once.

They are sorted behind the check, while the host reads it and prepares the forward. A wrong guess only wastes work.
"""

import functools
from collections.abc import Hashable

from torch import Tensor

from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....pattern.head_start import FOLLOW_UPS, Step
from ....pattern.limits import check_total
from ....pattern.storage.cuda import Check, find_repeats
from ....pattern.storage.radix import Transpose, transposed
from ....runtime.cache import Cache
from ....runtime.store import Store

FEWEST_EARLY = 1 << 20
"""Fewer entries are sorted faster than the host can ask for it."""
PATIENCE, SIZES_KEPT = 2, 256
"""After so many patterns in a row that did not need theirs, the next is not transposed early."""

_precedents: Cache[tuple[bool, int]] = Cache(SIZES_KEPT)
"""For each size: whether the last transpose had an order, and how many patterns may yet follow it."""


def transpose_of(pattern: Pattern, with_order: bool) -> Transpose:
    b, h, _, keys = pattern.shape
    check_total("keys", b * h * (keys + 1))
    if pattern.is_measured and (size := _size_of(pattern.indices()[1], keys)):
        _precedents.put(size, (with_order, PATIENCE))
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


def _size_of(columns: Tensor, keys: int) -> Hashable:
    """The same within a factor of two, and None for a pattern that is never transposed early."""
    b, h, slots = columns.shape
    if b * h * slots < FEWEST_EARLY or b * h * (keys + 1) > MAX_SIZE:
        return None
    return columns.device, *map(int.bit_length, (b * h, keys, slots))


def _transpose_early(check: Check, store: Store) -> Step | None:
    with_order, followers = _precedents.find(size := _size_of(check.columns, check.num_keys), (False, 0))
    if not followers:
        return None
    _precedents.put(size, (with_order, followers - 1))
    build = functools.partial(transposed, check.offset, check.columns, check.num_keys, with_order)
    return lambda: store.get(_transpose_early, build)


FOLLOW_UPS.append(_transpose_early)
