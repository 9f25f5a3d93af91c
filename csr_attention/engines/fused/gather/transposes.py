"""The keys of a pattern of entries. A large one sets a precedent: the next is transposed behind its check."""

import functools

from torch import Tensor

from ....pattern import Pattern, head_start
from ....pattern.checks import MAX_SIZE
from ....pattern.limits import check_total
from ....pattern.storage.cuda import Check, find_repeats
from ....pattern.storage.radix import Transpose, transposed
from ....runtime.store import Store

FEWEST_EARLY = 1 << 20
"""Fewer entries are sorted faster than the host can ask for it."""


def transpose_of(pattern: Pattern, with_order: bool) -> Transpose:
    (b, h, _, keys), store = pattern.shape, pattern.store
    check_total("keys", b * h * (keys + 1))
    if b * h * pattern.num_slots >= FEWEST_EARLY:
        head_start.set_precedent(pattern.size_class, "gather", functools.partial(_transpose_early, with_order))
    if (early := head_start.take(store, "gather")) and (early[2] is not None or not with_order):
        return store.get((transpose_of, early[2] is not None), lambda: early)
    with_order = with_order or (transpose_of, True) in store
    return store.get((transpose_of, with_order), lambda: transposed(*pattern.indices(), keys, with_order))


def repeats_in(pattern: Pattern) -> Tensor:
    """`has_repeats`, left on the device. They lie side by side in the transpose that dropout's backward needs."""
    return pattern.derived(repeats_in, lambda: find_repeats(*transpose_of(pattern, True)[:2]))


def _transpose_early(with_order: bool, check: Check, store: Store) -> Transpose | None:
    b, h, _ = check.columns.shape
    if b * h * (check.num_keys + 1) > MAX_SIZE:
        return None
    return transposed(check.offset, check.columns, check.num_keys, with_order)
