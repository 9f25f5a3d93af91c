"""Lets engines begin on a new pattern while it is being checked, on the guess that it will be used as the last one was.

A guess only changes when work is done, never what comes of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..runtime.cache import Cache
from ..runtime.store import Store
from .storage.cuda import Check, SizeClass

Value = TypeVar("Value")

FollowUp = Callable[[], Any]
"""Launches work whose results the host does not read. It keeps the GPU busy once the check is done."""

STARTERS: list[Callable[[Check, Store], FollowUp | None]] = []
"""Engines add theirs. They run before the check is read, and what they reserve in its `readback` comes with it. The
store becomes the pattern's if the check passes."""

SIZE_CLASSES_KEPT = 256


@dataclasses.dataclass
class _Precedent(Generic[Value]):
    setter: SizeClass
    value: Value | None
    followers: int = 0


class Precedents(Generic[Value]):
    """What the last pattern of each size class needed. It lapses if more than `patience` in a row have not."""

    def __init__(self, patience: int) -> None:
        self._patience, self._last = patience, Cache[_Precedent[Value]](SIZE_CLASSES_KEPT)

    def set(self, size_class: SizeClass | None, value: Value) -> None:
        """A pattern that has no size class could not have followed a precedent, and sets none."""
        if size_class is not None:
            self._last.put(size_class, _Precedent(size_class, value))

    def renew(self, size_class: SizeClass | None, build: Callable[[], Value]) -> Value:
        """Sets the value that the class set last, or else a new one."""
        last = self._last.find(size_class)
        value = last.value if last and last.setter == size_class and last.value is not None else build()
        self.set(size_class, value)
        return value

    def follow(self, size_class: SizeClass) -> Value | None:
        precedent = self._last.find(size_class) or self._last.put(size_class, self._borrowed(size_class))
        if precedent.followers >= self._patience:
            return None
        precedent.followers += 1
        return precedent.value

    def _borrowed(self, size_class: SizeClass) -> _Precedent[Value]:
        """The first pattern of a class goes by the latest of the neighbouring ones."""
        for other in reversed(self._last.values()):
            if other.value is not None and size_class.adjoins(other.setter):
                return dataclasses.replace(other)
        return _Precedent(size_class, None)
