"""The one bounded cache, for all that is remembered by a key that the caller's data decides."""

import itertools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_MISSING: Any = object()

_clock = itertools.count()
_last_use = operator.attrgetter("last_use")


class _Entry(Generic[Value]):
    __slots__ = ("key", "last_use", "value")

    def __init__(self, key: Hashable, value: Value) -> None:
        self.key, self.value, self.last_use = key, value, next(_clock)


class Cache(Generic[Value]):
    """Keeps up to `capacity` of the most recently used values. Threads may share it; a copy or a pickle is empty.

    Entries are stamped rather than kept in order, so that a hit hashes its key once. Every call has several hits.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[Hashable, _Entry[Value]] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """The value under `key`, from `build()` if there is none. Threads that miss together may each build one."""
        value = self.find(key, _MISSING)
        return self.put(key, build()) if value is _MISSING else value

    def find(self, key: Hashable, default: Any = None) -> Any:
        if (entry := self._entries.get(key)) is None:
            return default
        entry.last_use = next(_clock)
        return entry.value

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._entries[key] = _Entry(key, value)
            if len(self._entries) > self.capacity:
                self.discard_oldest(1 + self.capacity // 16)  # several, since it takes a search
        return value

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def discard_oldest(self, count: int = 1) -> None:
        for entry in sorted(self._entries.values(), key=_last_use)[:count]:
            self.discard(entry.key)

    def values(self) -> list[Value]:
        """From the least to the most recently used."""
        return [entry.value for entry in sorted(self._entries.values(), key=_last_use)]

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.capacity,)
