"""The one bounded cache, for all that is remembered by a key that the caller's data decides."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_MISSING: Any = object()


class Cache(Generic[Value]):
    """Keeps the `capacity` most recently used values. Threads may share it; a copy or a pickle of it is empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """The value under `key`, from `build()` if there is none. Threads that miss together may each build one."""
        value = self.find(key, _MISSING)
        return self.put(key, build()) if value is _MISSING else value

    def find(self, key: Hashable, default: Any = None) -> Any:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return default

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._values[key] = value
            while len(self._values) > self.capacity:
                self.discard_oldest()
        return value

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def discard_oldest(self) -> None:
        with contextlib.suppress(KeyError):
            self._values.popitem(last=False)

    def values(self) -> list[Value]:
        """From the least to the most recently used."""
        with self._lock:
            return list(self._values.values())

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.capacity,)
