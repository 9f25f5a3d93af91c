"""Lets engines begin on a new pattern while it is being checked, on the guess that it will be used as the last one was.

A guess only changes when work is done, never what comes of it.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from ..runtime.cache import Cache
from .storage.cuda import Check

Value = TypeVar("Value")

FollowUp = Callable[[Any], Any]
"""Is given the pattern, as soon as the check has passed."""

STARTERS: list[Callable[[Check], FollowUp | None]] = []
"""Engines add theirs. They run before the check is read, and what they add to its `readback` comes with it."""

SIZE_CLASSES_KEPT = 256


@dataclasses.dataclass
class _Precedent(Generic[Value]):
    value: Value
    followers: int = 0


class Precedents(Generic[Value]):
    """What the last pattern of each size class needed. It lapses if more than `patience` in a row have not."""

    def __init__(self, patience: int) -> None:
        self._patience, self._last = patience, Cache[_Precedent[Value]](SIZE_CLASSES_KEPT)

    def set(self, size_class: Hashable, value: Value) -> None:
        """A pattern that has no size class could not have followed a precedent, and sets none."""
        if size_class is not None:
            self._last.put(size_class, _Precedent(value))

    def follow(self, size_class: Hashable) -> Value | None:
        precedent = self._last.find(size_class)
        if precedent is None or precedent.followers >= self._patience:
            return None
        precedent.followers += 1
        return precedent.value


class HeadStart:
    """What the starters make of one check."""

    def __init__(self) -> None:
        self._size_class: Hashable = None
        self._follow_ups: list[FollowUp | None] = []

    def take(self, check: Check) -> None:
        self._size_class, self._follow_ups = check.size_class, [starter(check) for starter in STARTERS]

    def hand_to(self, pattern: Any) -> None:
        pattern.size_class = self._size_class
        for follow_up in filter(None, self._follow_ups):
            follow_up(pattern)
