"""Lets engines begin on a new pattern during its check, since the GPU would idle while the host prepares the call.

A survey's findings come back with the check's. Other work is queued behind them, on the guess that the pattern will be
used as the last one of its size class was. A wrong guess wastes that work, but costs no wait and changes no result.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..runtime.cache import Cache
from ..runtime.store import Store
from .storage.cuda import Check

PATIENCE, SIZE_CLASSES_KEPT = 2, 256
"""A precedent lapses once so many patterns in a row have followed it without setting another."""

Step = Callable[[], Any]
Beginning = Callable[[Check, Store], Any]
"""Launches work on a pattern that may yet fail its check. The store becomes the pattern's if it passes."""

SURVEYS: list[Callable[[Check, Store], Step | None]] = []
"""`tile` adds what fills a check's findings. It returns what keeps them once they have come."""


@dataclasses.dataclass
class _Precedent:
    engine: str
    begin: Beginning
    followers: int = 0


class _HeadStart(NamedTuple):
    engine: str
    work: Any


_precedents: Cache[_Precedent] = Cache(SIZE_CLASSES_KEPT)


def size_class_of(check: Check) -> Hashable:
    """The same within a factor of two."""
    (b, h, slots), segments = check.columns.shape, check.offset.shape[2]
    return check.offset.device, *map(int.bit_length, (b * h, segments - 1, check.num_keys, slots))


def set_precedent(size_class: Hashable, engine: str, begin: Beginning) -> None:
    """A pattern that has no size class could not have followed a precedent, and sets none."""
    if size_class is not None:
        _precedents.put(size_class, _Precedent(engine, begin))


def follow_precedent(size_class: Hashable, check: Check, store: Store) -> Step | None:
    if (precedent := _precedents.find(size_class)) is None or precedent.followers >= PATIENCE:
        return None
    precedent.followers += 1
    return lambda: store.put(_HeadStart, _HeadStart(precedent.engine, precedent.begin(check, store)))


def take(store: Store, engine: str) -> Any:
    """What was begun for this engine, or None. The store no longer holds it, nor what was begun for another."""
    start = store.take(_HeadStart)
    return start.work if start and start.engine == engine else None


def drop_unless_for(size_class: Hashable, store: Store, engine: str) -> None:
    """For a pattern that goes to this engine. If its precedent went to another, the next will not follow that."""
    if (start := store.find(_HeadStart)) and start.engine != engine:
        store.take(_HeadStart)
        _precedents.discard(size_class)
