"""Keeps what is derived from a pattern, and makes it safe to use from any thread, CUDA stream or CUDA graph."""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import captures
from .cache import Cache
from .private import stream_fields, stream_from, stream_handle, unobserved

Value = TypeVar("Value")

RECENT_CAPACITY = 64


class Store:
    """Values built on first need. A stream or a graph that asks for one may use the tensors in all of them.

    What is built during a capture has no contents until a replay, so only that graph keeps it. And a store that was
    made during one keeps nothing else, since each replay may change what it was made for.
    """

    def __init__(self, device: torch.device, **first: Any) -> None:
        self._device, self._gpu = device, device.index if device.type == "cuda" else None
        self._items: dict[Hashable, _Item] = {key: _Item(value, self._gpu) for key, value in first.items()}
        self._recent: Cache[Any] = Cache(RECENT_CAPACITY)
        self._streams = _current_stream(self._gpu)  # those that have been given every item
        self._lock = threading.RLock()
        self._is_replayed, self._is_of_graph = self._is_capturing(), False
        captures.release_finished()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        item = self._items.get(key)
        if item is None:
            if (keeper := self._keeper()) is not self:
                self._claim()
                return keeper.get(key, build)
            with self._lock, unobserved():
                item = self._items.get(key) or self._add(key, _Item(build(), self._gpu))
        self._claim()
        return item.value

    def recent(self, key: Hashable, build: Callable[..., Value], *arguments: Any) -> Value:
        """For small values that vary with the call. They may refer to the other values, but hold no indices."""
        self._claim()
        found = self._recent.find(key)
        if found is None:
            if (keeper := self._keeper()) is not self:
                return keeper.recent(key, build, *arguments)
            with unobserved():
                found = self._recent.put(key, build(*arguments))
        return found

    def put(self, key: Hashable, value: Any) -> None:
        """For a value whose contents do not wait for a replay."""
        with self._lock:
            self._add(key, _Item(value, self._gpu))

    def find(self, key: Hashable) -> Any:
        """The value or None, without making its tensors ready for this stream."""
        return (item := self._items.get(key)) and item.value

    def take(self, key: Hashable) -> Any:
        """Removes a value that nothing else refers to, and returns it, or None."""
        if key not in self._items:
            return None
        with self._lock:
            self._claim()
            item = self._items.pop(key, None)
        return item and item.value

    def values(self) -> list[Any]:
        return [item.value for item in list(self._items.values())]

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in(tuple(self.values()))

    def _add(self, key: Hashable, item: "_Item") -> "_Item":
        self._streams = self._streams & item.streams
        return self._items.setdefault(key, item)

    def _is_capturing(self) -> bool:
        return self._gpu is not None and captures.is_capturing(stream_handle(self._gpu))

    def _keeper(self) -> "Store":
        """Where a new value goes."""
        if self._gpu is None or self._is_of_graph:
            return self
        if self._is_capturing():
            return captures.held(stream_handle(self._gpu), ("new values", self), self._for_graph)
        return Store(self._device) if self._is_replayed else self

    def _for_graph(self) -> "Store":
        store = Store(self._device)
        store._is_of_graph = True
        return store

    def _claim(self) -> None:
        if self._gpu is None:
            return
        stream = stream_handle(self._gpu)
        if stream == captures.DEFAULT_STREAM and stream in self._streams:
            return
        if captures.is_capturing(stream):  # a capture starts on an idle device, and may not wait for other work
            captures.held(stream, self, lambda: self)
        elif stream not in self._streams:
            with self._lock:
                for item in self._items.values():
                    if stream not in item.streams:
                        item.share_with(torch.cuda.current_stream(self._gpu))
                self._streams.add(stream)


class _Item:
    def __init__(self, value: Any, gpu: int | None) -> None:
        self.value, self.streams = value, _current_stream(gpu)
        if gpu is not None:
            self._home = stream_fields(gpu)  # far cheaper than a Stream, let alone an event

    def share_with(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait for the build, and the allocator wait for `stream` before it reuses the memory."""
        stream.wait_stream(stream_from(self._home))
        with unobserved():
            for tensor in tensors_in(self.value):
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        self.streams.add(stream.cuda_stream)


def _current_stream(gpu: int | None) -> set[int]:
    return set() if gpu is None else {stream_handle(gpu)}


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, at any depth of tuples, caches, and objects that list theirs, as stores do."""
    if isinstance(value, Tensor):
        yield value
    elif hasattr(value, "tensors") and callable(value.tensors):
        yield from value.tensors()
    elif isinstance(value, tuple | Cache):
        for part in value.values() if isinstance(value, Cache) else value:
            yield from tensors_in(part)
